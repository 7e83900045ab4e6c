"""Each way of saving the same table gives the same samples."""

import csv
import json
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import jpeg, write, write_images
from tests.support.sources import captions, csv_text, read, refusal, rejected
from vlp.data.sources import Record, open_source

ROWS = [
    ("a.jpg", 'Un café, "très" bon; ça va'),
    ("Sub Dir/Été v1.2.JPG", "two\nlines"),
    ("b.png", "NA"),
    ("c.jpg", "007"),
    ("c.jpg", "null"),
]
EXPECTED = {name: [text for other, text in ROWS if other == name] for name, _ in ROWS}
OBJECTS = [{"image": name, "caption": text} for name, text in ROWS]


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path, *EXPECTED)
    return tmp_path


def delimited(rows=ROWS, header=("image", "caption"), **dialect):
    return csv_text([header, *rows] if header else rows, **{"lineterminator": "\n"} | dialect)


CLEAN = delimited()
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
FORMS = {
    "clean.csv": CLEAN,
    "semicolons.csv": delimited(delimiter=";"),
    "tabs.csv": delimited(delimiter="\t"),
    "open_clip.tsv": delimited(header=("filepath", "title"), delimiter="\t"),
    "pipes.txt": delimited(delimiter="|"),
    "all-quoted.CSV": delimited(quoting=csv.QUOTE_ALL),
    "windows.csv": CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "no-last-end.csv": CLEAN.rstrip(),
    "sep-line.csv": "sep=;\n" + delimited(delimiter=";"),
    "title.csv": "Photos, autumn\nExported: today\n\n" + CLEAN,
    "title-that-is-a-name.csv": "Image\n\n" + CLEAN,
    "empty-rows.csv": CLEAN.replace("b.png", ",\n  \n\nb.png") + ",\n,\n",
    "padded-header.csv": delimited(header=(" IMAGE ", "Caption ")),
    "unknown-header.csv": delimited(header=("Bild", "Beschreibung")),
    "no-header.csv": delimited(header=None),
    "no-header-reversed.tsv": delimited([row[::-1] for row in ROWS], None, delimiter="\t"),
    "trailing-separator.csv": delimited([(*row, "") for row in ROWS], ("image", "caption", "")),
    "space-after-separator.csv": delimited(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "repeated-header.csv": delimited(ROWS[:2]) + "\ufeff" + delimited(ROWS[2:]),
    "backslashes.csv": CLEAN.replace("/", "\\"),
    "other-machine.csv": delimited(
        [("C:\\Users\\me\\" + n.replace("/", "\\"), t) for n, t in ROWS]
    ),
    "other-case.csv": delimited([(name.swapcase(), text) for name, text in ROWS]),
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "list-cell.csv": delimited([*ROWS[:3], ("c.jpg", "['007', 'null']")]),
    "numpy-cell.csv": delimited([*ROWS[:3], ("c.jpg", "['007' 'null']")]),
    "numbered.csv": delimited(
        [*ROWS[:3], ("c.jpg", "007", "null")], ("image", "caption_1", "caption_2")
    ),
    **{
        f"{encoding}.csv": CLEAN.encode(encoding)
        for encoding in (
            "utf-8-sig",
            "utf-16",
            "utf-16-le",
            "utf-16-be",
            "utf-32",
            "cp1252",
            "mac_roman",
            "cp850",
        )
    },
    "lines.jsonl": JSON_LINES,
    "lines.json": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "comma-after-line.jsonl": JSON_LINES.replace("}\n", "},\n", 1),
    "comma-after-value.jsonl": JSON_LINES.replace("}\n", ",}\n", 1),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "array.json": json.dumps(OBJECTS, indent=1).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "columns.json": json.dumps({"image": [n for n, _ in ROWS], "caption": [t for _, t in ROWS]}),
    "pandas.json": json.dumps({k: dict(enumerate(row[k] for row in OBJECTS)) for k in OBJECTS[0]}),
    "mapping.json": json.dumps(EXPECTED),
    "lists.jsonl": "\n".join(json.dumps({"file_name": n, "text": t}) for n, t in EXPECTED.items()),
}


@pytest.mark.parametrize("name", FORMS)
def test_any_usual_form_gives_the_clean_files_samples(folder, name):
    assert captions(write(folder / name, FORMS[name])) == EXPECTED


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Собака бежит по зелёной траве за мячом", "cp1251"),
        ("芝生の上を走る茶色い犬の写真です", "cp932"),
    ],
)
def test_legacy_encodings_of_other_scripts(folder, text, encoding):
    path = write(folder / "t.csv", delimited([("a.jpg", text)]).encode(encoding))
    assert captions(path) == captions(path, encoding=encoding) == {"a.jpg": [text]}


def test_xlsx_gives_what_the_sheet_shows(folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the export"])
    sheet = book.create_sheet("Photos")
    for row in [["My photos"], [], ["Image", "Caption"], *ROWS[:3], [], ["c.jpg", 7], ROWS[4]]:
        sheet.append(row)
    sheet["B8"].number_format = "000"
    book.save(folder / "t.xlsx")
    assert captions(folder / "t.xlsx") == EXPECTED
    book.copy_worksheet(sheet)
    book.save(folder / "t.xlsx")
    assert "Choose one with sheet." in refusal(folder / "t.xlsx")
    assert captions(folder / "t.xlsx", sheet="Photos") == EXPECTED


def test_parquet_with_paths_or_with_hugging_faces_bytes(folder):
    pq.write_table(pa.Table.from_pylist(OBJECTS), folder / "paths.parquet")
    assert captions(folder / "paths.parquet") == EXPECTED
    rows = [{"image": {"bytes": jpeg(n), "path": "same.jpg"}, "label": 1 - n} for n in range(2)]
    described = {"info": {"features": {"label": {"names": ["zebra", "ant"]}}}}
    table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(described)})
    pq.write_table(table, write(folder / "hub/part.parquet", b""))
    examples = read(folder / "hub")
    assert examples.classes == ["zebra", "ant"]
    assert [(e.image.read(), e.label) for e in examples.entries] == [
        (jpeg(0), "ant"),
        (jpeg(1), "zebra"),
    ]


@pytest.mark.parametrize("layout", ["{}#0\t{}\n", "{}\t{}\n"])
def test_bare_quotes_are_text_and_swallow_no_row(folder, layout):
    rows = [("a.jpg", '" Stop " , it says'), ("b.png", '"opens a quote'), ("c.jpg", 'a pipe of 5"')]
    path = write(folder / "t.txt", "".join(layout.format(*row) for row in rows))
    assert captions(path) == {name: [text] for name, text in rows}


def test_coco_and_karpathy(tmp_path):
    write_images(tmp_path / "val2017", "a.jpg", "b.jpg")
    images = [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b.jpg"}]
    notes = [{"image_id": i, "caption": text} for i, text in ((7, "x"), (8, "y"), (7, "z "))]
    path = write(
        tmp_path / "annotations/captions_val2017.json",
        json.dumps({"images": images, "annotations": notes}),
    )
    assert captions(path) == {"a.jpg": ["x", "z"], "b.jpg": ["y"]}

    images = [
        {"filepath": "val2017", "filename": name, "split": split, "sentences": [{"raw": split}]}
        for name, split in (("a.jpg", "train"), ("b.jpg", "test"))
    ]
    path = write(tmp_path / "dataset_coco.json", json.dumps({"images": images}))
    assert captions(path, split="test") == {"val2017/b.jpg": ["test"]}
    assert "Did you mean 'test'" in refusal(path, split="tests")


def test_folders(tmp_path):
    write_images(
        tmp_path, "bare/a.jpg", "bare/.hidden.jpg", "hub/a.jpg", "pairs/x/a.b.jpg", "pairs/c.png"
    )
    write_images(
        tmp_path, "sets/train/dog/1.jpg", "sets/train/cat/deep/1.jpg", "sets/val/cat/1.jpg"
    )
    write(tmp_path / "hub/metadata.jsonl", '{"file_name": "a.jpg", "text": "hello"}\n')
    write(tmp_path / "pairs/x/a.b.txt", "café\r\nsecond\r\n".encode("cp1252"))
    write(tmp_path / "pairs/c.png.TXT", "third")
    assert captions(tmp_path / "bare") == {"a.jpg": []}
    assert captions(tmp_path / "hub") == {"a.jpg": ["hello"]}
    assert captions(tmp_path / "pairs") == {"x/a.b.jpg": ["café", "second"], "c.png": ["third"]}
    assert [entry.label for entry in read(tmp_path / "sets/train").entries] == ["cat", "dog"]
    assert "splits, not classes" in refusal(tmp_path / "sets")


def test_columns_are_asked_for_joined_and_kept(folder):
    path = write(folder / "t.csv", "photo,Brand,title,description,sku\na.jpg,Acme,Mug,A mug,007\n")
    assert "title, description. Choose one with caption_column" in refusal(path)
    assert "Did you mean 'title'" in refusal(path, caption_column="titel")
    assert captions(path, caption_column="4") == {"a.jpg": ["A mug"]}
    (entry,) = read(path, caption_template="{brand} {title}!").entries
    assert (entry.captions, entry.extras["sku"]) == (["Acme Mug!"], "007")
    assert "with image_column" in refusal(
        write(folder / "u.csv", "front,back,text\na.jpg,c.jpg,x\n")
    )


def test_rewrites_join_as_extra_captions(folder):
    path = write(folder / "t.csv", "image,caption\na.jpg,one\ngone.jpg,two\nc.jpg,three\n")
    files = tuple(str(write(folder / f"{n}.txt", f"{n}1\n{n}2\n{n}3\n")) for n in "xy")
    entries = read(path, rewrites=files).entries
    assert [entry.captions for entry in entries] == [["one", "x1", "y1"], ["three", "x3", "y3"]]
    assert entries[0].extras == {"rewrites": 2}
    assert "fewer lines" in refusal(path, rewrites=(str(write(folder / "z.txt", "z1\n")),))


@pytest.mark.parametrize(
    "content", ["url,caption\nhttp://127.0.0.1/a.jpg,x\n", "http://127.0.0.1/a.jpg\n"]
)
def test_urls_are_img2datasets_job(tmp_path, content):
    assert f"img2dataset --url_list '{tmp_path}/my urls.csv'" in refusal(
        write(tmp_path / "my urls.csv", content)
    )


@pytest.mark.parametrize(
    ("name", "content", "extra"),
    [
        ("fenced.csv", f"```csv\n{CLEAN}```\n", 1),
        ("total.csv", CLEAN + "Total,5\n", 1),
        ("units.csv", CLEAN.replace("caption\n", "caption\n,(text)\n"), 1),
        ("fenced.jsonl", f"```json\n{JSON_LINES}```\n", 2),
        ("comment.jsonl", "// exported today\n" + JSON_LINES, 1),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_row_that_is_no_sample_is_rejected_and_harms_no_other(folder, name, content, extra):
    examples = read(write(folder / name, content))
    assert {entry.name: entry.captions for entry in examples.entries} == EXPECTED
    assert len(examples.rejections) == extra


def test_a_bad_row_is_rejected_with_its_line_and_reason(folder):
    bad = ["a.jpg,", "gone.jpg,x", "a.jpg,x,y", "a.jpg,#REF!", "a.jpg," + "x" * 100_001]
    content = (CLEAN + "a.jpg,é\n" * 3 + "\n".join(bad)).encode() + b"\na.jpg,\xff\n"
    reasons = [
        "no caption",
        "missing image",
        "too many cells",
        "spreadsheet error",
        "caption too long",
        "bad text encoding",
    ]
    assert rejected(write(folder / "t.csv", content)) == list(enumerate(reasons, 11))
    deep = '{"image": "a.jpg", "caption": "x", "more": ' + "[" * 70 + "]" * 70 + "}"
    content = JSON_LINES + "\n".join(['{"image": "a.jpg"', "3", deep, "[" * 100_000])
    reasons = ["bad JSON", "not a JSON object", "JSON too deep", "JSON too deep"]
    assert rejected(write(folder / "t.jsonl", content)) == list(enumerate(reasons, 6))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "image,caption\n", "no rows"),
        ("t.csv", "x,y\n1,2\n", "no column of image files"),
        ("t.json", '[{"image": "a.jpg"', "not valid JSON"),
        ("t.json", "[" * 100_000, "deeper than the limit"),
        ("t.xlsx", b"PK\x03\x04cut", "not a whole xlsx"),
        ("t.xls", b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        ("t.parquet", b"PAR1cut", "not a whole Parquet"),
    ],
    ids=lambda value: value[:12],
)
def test_an_unreadable_file_is_refused(folder, name, content, cause):
    assert cause in refusal(write(folder / name, content))


def test_a_relative_path_never_falls_back_to_a_namesake(folder):
    rows = open_source(str(write(folder / "t.csv", "image,caption\ncats/a.jpg,x\n"))).rows
    assert not any(isinstance(row, Record) for row in rows)


def test_two_folders_of_another_machine_never_share_one_here(folder):
    rows = "image,caption\n/old/train/a.jpg,x\n/old/train/c.jpg,y\n/old/val/a.jpg,z\n"
    assert rejected(write(folder / "t.csv", rows)) == [(4, "missing image")]


def test_a_parquet_folders_splits_are_not_merged(folder):
    for name, row in (
        ("train-00000-of-00002", 0),
        ("train-00001-of-00002", 2),
        ("test-00000-of-00001", 3),
    ):
        pq.write_table(pa.Table.from_pylist([OBJECTS[row]]), folder / f"{name}.parquet")
    assert "test, train. Choose with split" in refusal(folder)
    assert captions(folder, split="train").keys() == {"a.jpg", "b.png"}


def test_no_data_row_is_taken_for_the_header(tmp_path):
    write_images(tmp_path, "0.jpg", "1.jpg", "2.jpg")
    ids = write(tmp_path / "ids.csv", '0,"open quote\n1,plain\n2,a 12" pipe\n')
    expected = {"0.jpg": ['"open quote'], "1.jpg": ["plain"], "2.jpg": ['a 12" pipe']}
    assert captions(ids, image_column="1", caption_column="2") == expected
    assert rejected(write(tmp_path / "a.csv", "x.heic,a car\n0.jpg,a bus\n1.jpg,a cat\n")) == [
        (1, "missing image")
    ]
    german = write(tmp_path / "b.csv", "Bild,Beschreibung,Preis\n,kein Foto,3\n0.jpg,ein Bus,4\n")
    assert read(german).entries[0].extras == {"Preis": "4"}


def test_a_template_joins_a_list_as_text_and_local_images_win_over_urls(folder):
    row = {"image_id": "a", "url": "http://127.0.0.1/a", "brand": "Ü", "tags": ["café", "thé"]}
    path = write(folder / "t.jsonl", json.dumps(row))
    assert captions(path, images=str(folder), caption_template="{brand} {tags}") == {
        "a.jpg": ["Ü café, thé"]
    }


def test_a_metadata_file_wins_over_the_tar_that_its_images_came_from(folder):
    write(folder / "images.tar", bytes(1024))
    write(folder / "metadata.csv", CLEAN)
    assert captions(folder) == EXPECTED
