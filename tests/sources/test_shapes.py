"""Paths, keys, filters, several photos, and caption files in other places."""

import base64
import json

import pytest

from tests.support.data import jpeg, write, write_images
from tests.support.sources import captions, csv_text, json_lines, read, refusal, rejected

TEXTS = {"s1.jpg": ["a tram in the rain"], "s2.jpg": ["figs, sliced"]}
ROWS = [(name, text) for name, (text,) in TEXTS.items()]
STEMS = [(name[:2], text) for name, text in ROWS]


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path, *TEXTS)
    return tmp_path


def turns(answer, who="from", what="value", names=("human", "gpt")):
    return [{who: names[0], what: "<image>\nDescribe it."}, {who: names[1], what: answer}]


def task(name, text):
    result = [{"id": "x7", "type": "textarea", "value": {"text": [text]}}]
    return {
        "data": {"picture": f"/data/upload/3/{name}"},
        "annotations": [{"result": result}],
        "created_at": "2023-05-06T07:08:09.1Z",
    }


SHAPES = {
    "by-id.json": {f"id{n}": {"file": name, "text": t} for n, (name, t) in enumerate(ROWS)},
    "by-id-other-names.json": {f"id{n}": {"x": name, "y": t} for n, (name, t) in enumerate(ROWS)},
    "by-stem.json": dict(STEMS),
    "by-stem-lists.json": {stem: [text] for stem, text in STEMS},
    "by-stem-objects.json": {stem: {"caption": text, "size": 3} for stem, text in STEMS},
    "by-stem-lists-of-objects.json": {stem: [{"caption": text}] for stem, text in STEMS},
    "wrapped-mapping.json": {"version": 2, "captions": dict(ROWS)},
    "by-column-and-stem.json": {"caption": dict(STEMS), "year": {"s1": 1, "s2": 2}},
    "pandas-split.json": {"columns": ["image", "text"], "index": [0, 1], "data": ROWS},
    "pairs.json": ROWS,
    "two-lists.json": {"licenses": [{"id": 1}], "items": [{"file": n, "text": t} for n, t in ROWS]},
    "named-lists.json": {f"shop {n}": [{"file": n, "text": t}] for n, t in ROWS},
    "label-studio.json": [task(*row) for row in ROWS],
    "nested.json": [{"image": {"file_name": n}, "meta": {"caption": t}} for n, t in ROWS],
    "chat.json": [
        {"images": [n], "messages": turns(t, "role", "content", ("user", "assistant"))}
        for n, t in ROWS
    ],
    "mapping-lines.jsonl": json_lines({name: text} for name, text in ROWS),
    "ids.csv": csv_text([("id", "caption"), *STEMS]),
    "ids-unknown-header.csv": csv_text([("Nummer", "Bildtext"), *STEMS]),
    "ids-no-header.tsv": csv_text(STEMS, delimiter="\t"),
    "name-space-text.txt": "".join(f"{name} {text}\n" for name, text in ROWS),
    "stem-space-text.txt": "".join(f"{stem} {text}\n" for stem, text in STEMS),
    "quoted-spaces.txt": csv_text([("image", "caption"), *ROWS], delimiter=" "),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_needs_no_option(folder, name):
    content = json.dumps(SHAPES[name]) if name.endswith(".json") else SHAPES[name]
    assert captions(write(folder / name, content)) == TEXTS


@pytest.mark.parametrize(
    "column",
    ["conversations", "conversations.*.value", "conversations[-1].value", "conversations.1"],
)
def test_a_conversations_answers_are_captions_on_request(folder, column):
    items = [{"image": name, "conversations": turns(text)} for name, text in ROWS]
    assert captions(write(folder / "t.json", json.dumps(items)), caption_column=column) == TEXTS


def test_conversations_stay_apart_if_no_captions_are_wanted(folder):
    items = [{"image": "s1.jpg", "conversations": turns(text)} for _, text in ROWS]
    path = write(folder / "t.json", json.dumps(items))
    assert [entry.captions for entry in read(path, caption_column="none").entries] == [[], []]


def test_a_text_after_a_name_may_end_in_another_name(folder):
    path = write(folder / "t.txt", "s1.jpg a copy, s2.jpg\ns2.jpg a copy, s1.jpg\n")
    assert captions(path)["s1.jpg"] == ["a copy, s2.jpg"]


def test_a_path_serves_every_option_and_leads_into_json_in_a_cell(folder):
    meta = [
        {"f": name, "say": {"en": text, "fr": "du texte"}, "kind": name[1]} for name, text in ROWS
    ]
    path = write(folder / "t.csv", csv_text([("n", "m"), *enumerate(map(json.dumps, meta), 50)]))
    assert "m.say.en, m.say.fr. Choose" in refusal(path)
    assert "m.say.en, m.say.fr. Choose" in refusal(path, caption_column="m")
    assert "Did you mean 'm.say.en'" in refusal(path, caption_column="m.says.en")
    assert captions(path, image_column="m.f", caption_column="m.say.en") == TEXTS
    options = {"label_column": "m.kind", "group_column": "m.kind", "where": "m.kind=2"}
    (entry,) = read(path, caption_template="{m.say.fr}!", **options).entries
    assert (entry.captions, entry.label, entry.extras["m.kind"]) == (["du texte!"], "2", "2")


def test_where_chooses_rows(folder):
    rows = [("s1.jpg", "one", "en", 1.0), ("s1.jpg", "eins", "de", 1), ("s2.jpg", "un", "ＦR ", 0)]
    items = [dict(zip(("image", "text", "Lang", "ok"), row, strict=True)) for row in rows]
    path = write(folder / "t.jsonl", json_lines(items))
    assert captions(path, where=["lang=en", "lang=fr"]) == {"s1.jpg": ["one"], "s2.jpg": ["un"]}
    assert captions(path, where=["ok=1", "lang!=de"]) == {"s1.jpg": ["one"]}
    assert "Choose from: de, en, fr" in refusal(path, where="lang=it")
    assert "has ok=0 and lang=en" in refusal(path, where=["ok=0", "lang=en"])
    assert "Did you mean 'Lang'" in refusal(path, where="Lng=en")
    assert "Write FIELD=VALUE" in refusal(path, where="lang")


def test_where_matches_whole_numbers_and_warns_of_a_mistyped_exclusion(folder, capsys):
    rows = [("image", "caption", "ok"), ("s1.jpg", "one", "1.0"), ("s2.jpg", "two", "1.05")]
    path = write(folder / "t.csv", csv_text(rows))
    assert captions(path, where="ok=1") == {"s1.jpg": ["one"]}
    assert captions(path, where="ok!=1") == {"s2.jpg": ["two"]}
    assert "warning" not in capsys.readouterr().err
    assert len(captions(path, where="caption!=onee")) == 2
    assert "has caption=onee. Did you mean 'one'" in capsys.readouterr().err


def split_sources():
    rows = [(*ROWS[0], "TRAIN"), (*ROWS[1], "Test")]
    images = [{"id": n, "file_name": name, "split": s} for n, (name, _, s) in enumerate(rows)]
    notes = [{"image_id": n, "caption": text} for n, (_, text, _) in enumerate(rows)]
    return {
        "t.csv": csv_text([("image", "caption", "Split"), *rows]),
        "set.csv": csv_text([("image", "caption", "set"), *rows]),
        "bare.csv": csv_text(rows),
        "keys.json": json.dumps({s: [{"image": name, "text": t}] for name, t, s in rows}),
        "coco.json": json.dumps({"images": images, "annotations": notes}),
        "chat.jsonl": json_lines(
            {"image": n, "conversations": turns(t), "split": s} for n, t, s in rows
        ),
    }


@pytest.mark.parametrize("name", split_sources())
def test_splits_are_chosen_or_warned_of(folder, name, capsys):
    path = write(folder / name, split_sources()[name])
    assert list(captions(path, split="test")) == ["s2.jpg"]
    assert len(captions(path, split="Train,test")) == 2
    assert "All splits" not in capsys.readouterr().err
    assert len(captions(path)) == 2
    assert "train (1), test (1). Choose with split." in capsys.readouterr().err
    assert "Did you mean 'test'" in refusal(path, split="tests")


def test_a_class_called_train_is_no_split(folder):
    path = write(folder / "t.csv", "image,label\ns1.jpg,train\ns2.jpg,bus\n")
    assert "no column of splits" in refusal(path, split="train")


def test_flagged_captions_are_left_out_and_counted(folder, capsys):
    images = [{"id": n, "file_name": name} for n, name in enumerate(TEXTS)]
    notes = [
        {"image_id": 0, "caption": "a tram", "is_rejected": False},
        {"image_id": 0, "caption": "zzz", "is_rejected": True},
        {"image_id": 0, "caption": "Too dark.", "is_precanned": True},
        {"image_id": 1, "caption": "Too dark.", "is_precanned": 1},
    ]
    examples = read(write(folder / "t.json", json.dumps({"images": images, "annotations": notes})))
    assert [entry.captions for entry in examples.entries] == [["a tram"]]
    assert [(row.source, row.reason) for row in examples.rejections] == [("s2.jpg", "no caption")]
    assert "is_rejected (1), is_precanned (2)" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        "title,Photo 1,Photo 2,Photo 3\na jar,s1.jpg,s2.jpg,\n",
        "title,image,image2\na jar,s1.jpg,s2.jpg\n",
        "title,photos\na jar,s1.jpg|s2.jpg\n",
        "a jar,s1.jpg|s2.jpg\n",
        "s1.jpg|s2.jpg,a jar\n",
        'title,photos\na jar,"s1.jpg, s2.jpg"\n',
        "title,photos\na jar,s1.jpg; s2.jpg;\n",
        'title,photos\na jar,"/old/s1.jpg\n/old/s2.jpg"\n',
        "title,photos\na jar,s1|s2\n",
        "title,photos\na jar,\"['s1.jpg', 's2.jpg']\"\n",
        '{"title": "a jar", "shots": ["s1.jpg", "s2.jpg"]}',
        '[{"title": "a jar", "shots": [{"src": "s1.jpg"}, {"src": "s2.jpg"}]}]',
    ],
)
def test_a_row_may_have_several_photos(folder, content):
    assert captions(write(folder / "t.txt", content)) == {name: ["a jar"] for name in TEXTS}


def test_several_photos_share_a_rewrite_and_are_rejected_one_by_one(folder):
    write_images(folder, "x.jpg y.jpg")
    path = write(folder / "t.csv", "front,back,text\ns1.jpg,gone.jpg,a\ns2.jpg,x.jpg y.jpg,b\n")
    rewrites = (str(write(folder / "more.txt", "A\nB\n")),)
    examples = read(path, image_column="front,back", rewrites=rewrites)
    assert [entry.captions for entry in examples.entries] == [["a", "A"], ["b", "B"], ["b", "B"]]
    assert [row.source for row in examples.rejections] == ["gone.jpg"]


def test_numbered_captions_are_not_given_to_all_numbered_images(folder):
    path = write(folder / "t.csv", "image_0,image_1,caption_0,caption_1\ns1.jpg,s2.jpg,a,b\n")
    assert "image_0, image_1. Choose" in refusal(path)


def test_a_line_may_be_a_name_and_a_label(folder):
    write_images(folder, "my cat.jpg")
    examples = read(write(folder / "val.txt", "s1.jpg 1\nmy cat.jpg 0\ns2.jpg  1\n"))
    assert [(e.label, e.captions) for e in examples.entries] == [("1", []), ("0", []), ("1", [])]


def test_ids_may_lack_their_zeros_and_an_exact_name_wins(tmp_path):
    names = ["0042.jpg", "COCO_val2014_000000000009.jpg", "5.jpg", "05.jpg", "01.jpg", "001.jpg"]
    write_images(tmp_path, *names)
    rows = [{"image_id": each, "caption": "x"} for each in (42, 9.0, "5", 1, "042")]
    path = write(tmp_path / "t.jsonl", json_lines(rows))
    assert [entry.name for entry in read(path).entries] == names[:3]
    assert rejected(path) == [(4, "ambiguous image name"), (5, "missing image")]


def test_row_one_is_never_offered_as_the_columns_names(folder):
    path = write(folder / "t.tsv", "s0\tits image is gone\n" + csv_text(STEMS, delimiter="\t"))
    assert rejected(path) == [(1, "missing image")]
    assert "give a number from 1 to 2" in refusal(path, image_column="s1")
    message = refusal(write(folder / "u.tsv", "zz1\tsome text\nzz2\tmore text\n"))
    assert "image_column: 1, 2." in message and "some text" not in message


def test_messages_stay_short(folder):
    encoded = base64.b64encode(jpeg(0)).decode()
    assert "base64, which vlp does not" in refusal(write(folder / "t.tsv", f"7\t{encoded}\n"))
    long = "word " * 5000
    assert len(refusal(write(folder / "t.csv", f"caption,{long}\nx,y\n"))) < 400
    assert len(refusal(write(folder / "t.csv", f"image,caption\n{long}.jpg,y\n"))) < 500


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("u.txt", "link\talt\nhttp://127.0.0.1/a\tx\n", "tsv --url_col link --caption_col alt"),
        ("u.csv", "url;text\nhttp://127.0.0.1/a;x\n", "urls.csv --input_format csv --url_col url"),
        ("u.csv", "http://127.0.0.1/a,a b\n", "Add a header line"),
    ],
)
def test_the_advice_for_urls_fits_the_file(tmp_path, name, content, advice):
    message = refusal(write(tmp_path / name, content))
    assert advice in message and "--resize_mode keep_ratio" in message


def test_caption_files_may_have_another_ending(folder):
    for stem, text in STEMS:
        write(folder / f"{stem}.caption", text)
        write(folder / f"{stem}.tags", "tag")
        write(folder / f"{stem}.json", json.dumps({"m": {"long": text.upper()}}, indent=1))
    assert captions(folder) == TEXTS
    assert captions(folder, caption_ending="tags")["s1.jpg"] == ["tag"]
    assert captions(folder, caption_ending=".json", caption_column="m.long")["s2.jpg"] == [
        "FIGS, SLICED"
    ]
    assert captions(folder, caption_column="none")["s1.jpg"] == []
    assert "has a .cap file" in refusal(folder, caption_ending=".cap")


def test_caption_files_may_lie_in_a_parallel_tree(tmp_path):
    write_images(tmp_path, "photos/x/1.jpg", "photos/y/1.jpg")
    for kind in "xy":
        write(tmp_path / f"en/{kind}/1.txt", f"an {kind}")
        write(tmp_path / f"boxes/{kind}/1.txt", "0 0.5 0.5 0.1 0.1")
    assert captions(tmp_path) == {"photos/x/1.jpg": ["an x"], "photos/y/1.jpg": ["an y"]}
    write(tmp_path / "de/1.txt", "of which image?")
    assert len(captions(tmp_path)) == 2
    write(tmp_path / "de/x/1.txt", "ein x")
    assert f"with images={tmp_path / 'photos'}" in refusal(tmp_path)
    expected = {"x/1.jpg": ["an x"], "y/1.jpg": ["an y"]}
    assert captions(tmp_path / "en", images=str(tmp_path / "photos")) == expected


def test_legacy_caption_files_get_one_warning(folder, capsys):
    text = "Żółty pociąg jedzie przez łąkę"
    for stem, _ in STEMS:
        write(folder / f"{stem}.txt", text.encode("cp1250"))
    assert captions(folder) == {name: [text] for name in TEXTS}
    assert capsys.readouterr().err.count("not UTF-8: 2") == 1
