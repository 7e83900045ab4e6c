"""A valid file is read as its format says, from its first line to its last."""

import csv
import gzip
import json
import os
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.data import write, write_images
from tests.support.sources import captions, csv_text, json_lines, read, refusal, rejected

NAMES = ["a.jpg", "b.png", "c d.jpg"]
PIECES = [*",;|\t\"' \n#\\{:é", "\r\n", '""', ", ", "a dog", "12", "caption", "image", "sep=;"]
PIECES += [*NAMES, "gone.jpg", "\nb.png,", "\na.jpg\t", "\n7,", "a.jpg#1 ", "a.jpg|b.png"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=7).map("".join).filter(str.strip)
PAIRS = st.lists(st.tuples(st.sampled_from(NAMES), TEXTS), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_images(folder := tmp_path_factory.mktemp("valid"), *NAMES)
    return folder


def by_image(pairs):
    result = {}
    for name, text in pairs:
        result.setdefault(name, []).append(text.replace("\r\n", "\n").strip())
    return result


@settings(max_examples=120)
@given(
    pairs=PAIRS,
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    order=st.sampled_from([1, -1]),
    name=st.sampled_from(["t.csv", "t.txt"]),
)
def test_each_caption_that_csv_writes_comes_back(folder, pairs, separator, quoting, order, name):
    rows = [row[::order] for row in [("image", "caption"), *pairs]]
    path = write(folder / name, csv_text(rows, delimiter=separator, quoting=quoting))
    assert captions(path) == by_image(pairs)


@given(pairs=PAIRS, separator=st.sampled_from(",;\t|:^ "))
def test_without_a_header_the_options_settle_any_doubt(folder, pairs, separator):
    path = write(folder / "t.csv", csv_text(pairs, delimiter=separator))
    options = {"delimiter": separator, "image_column": "1", "caption_column": "2"}
    assert captions(path, **options) == by_image(pairs)


@pytest.mark.slow
@given(pairs=PAIRS, indent=st.sampled_from([None, 0, 2]), is_ascii=st.booleans())
def test_each_caption_that_json_dumps_comes_back(folder, pairs, indent, is_ascii):
    rows = [{"image": name, "caption": text} for name, text in pairs]
    lists = {name: [text for other, text in pairs if other == name] for name, _ in pairs}
    for document in (rows, {"data": rows}, lists, dict(enumerate(rows))):
        with (folder / "t.json").open("w", encoding="utf-8") as file:
            json.dump(document, file, indent=indent, ensure_ascii=is_ascii)
        assert captions(folder / "t.json") == by_image(pairs)
    assert captions(write(folder / "t.jsonl", json_lines(rows))) == by_image(pairs)


def test_only_an_invalid_file_is_mended_and_that_is_said(folder, capsys):
    valid = 'image,caption\na.jpg,"a sign\nb.png,was its source"\n'
    assert captions(write(folder / "t.csv", valid)) == {"a.jpg": ["a sign\nb.png,was its source"]}
    assert capsys.readouterr().err == ""
    invalid = "image,caption\n" + "b.png,fine\n" * 400 + 'a.jpg,"Stop" it says\n'
    assert captions(write(folder / "t.csv", invalid))["a.jpg"] == ['"Stop" it says']
    assert "not valid CSV, first on line 402" in capsys.readouterr().err


def test_a_cell_may_have_any_number_of_lines(folder):
    text = "\n".join(f"{n},b.png" for n in range(1500))
    assert captions(write(folder / "t.csv", csv_text([("a.jpg", text)]))) == {"a.jpg": [text]}


def test_a_delimiter_is_checked(folder):
    path = write(folder / "t.csv", "a.jpg\tone, two\n")
    assert captions(path, delimiter="tab") == captions(path, delimiter="\\t")
    assert "one character" in refusal(path, delimiter="::")
    assert "does not apply" in refusal(write(folder / "t.json", '{"a.jpg": "x"}'), delimiter=",")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (repr(["it's", 'a "big" "red" bus']), ["it's", 'a "big" "red" bus']),
        ("['one'\n 'two']", ["one", "two"]),
        ("['one', nan]", ["one"]),
        ('{"text": ["one", "two"]}', ["one", "two"]),
        ("[...]", ["[...]"]),
        ("[1999]", ["[1999]"]),
        ("['tis] a ['twas']", ["['tis] a ['twas']"]),
    ],
)
def test_a_list_in_a_cell_keeps_each_text(folder, cell, expected):
    path = write(folder / "t.csv", csv_text([("image", "caption"), ("a.jpg", cell)]))
    assert captions(path) == {"a.jpg": expected}


def test_a_column_or_a_key_that_comes_late_counts(folder):
    early = [{"image": "a.jpg", "text_1": "early"}] * 700
    late = {"image": "b.png", "text_1": "one", "text_2": "two"}
    cells = [late.keys(), *([*row.values(), ""] for row in early), late.values()]
    for name, content in {
        "t.csv": csv_text(cells),
        "t.jsonl": json_lines([*early, late]),
        "t.json": json.dumps([*early, late]),
    }.items():
        assert captions(write(folder / name, content))["b.png"] == ["one", "two"]
    path = write(folder / "t.jsonl", json_lines([*early, {"image": "b.png", "caption": "other"}]))
    assert "text_1, caption. Choose" in refusal(path)
    assert captions(path, caption_column="text_1,caption")["b.png"] == ["other"]


def test_a_late_column_without_a_header_and_a_late_path_count(folder):
    path = write(folder / "t.csv", "a.jpg,first,\n" * 300 + "b.png,first,second\n")
    assert captions(path, caption_column="2,3")["b.png"] == ["first", "second"]
    rows = [{"image": "a.jpg", "m": {"x": "one"}}] * 300 + [{"image": "b.png", "m": {"y": "two"}}]
    path = write(folder / "t.jsonl", json_lines(rows))
    assert captions(path, caption_column="m.x,m.y")["b.png"] == ["two"]


@pytest.mark.parametrize(
    "text",
    [
        '{"a.jpg": "one", "a.jpg": "two"}',
        '{"a.jpg": ["one"], "a.jpg": ["two"]}',
        '{"a.jpg": {"text": "one"}, "a.jpg": {"text": "two"}}',
        '[{"image": "a.jpg", "caption": "one", "caption": "two"}]',
        '{"all": [{"image": "a.jpg", "text": "one"}], "all": [{"image": "a.jpg", "text": "two"}]}',
    ],
)
def test_a_repeated_key_keeps_every_value(folder, text):
    assert captions(write(folder / "t.json", text)) == {"a.jpg": ["one", "two"]}


def test_two_rows_in_one_object_are_rejected_and_not_crossed(folder):
    crossed = '{"image": "a.jpg", "text": "one", "image": "b.png", "text": "two"}\n'
    path = write(folder / "t.jsonl", '{"image": "a.jpg", "text": "fine"}\n' + crossed)
    assert rejected(path) == [(2, "repeated key")]


@pytest.mark.slow
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_pipes_and_gzip_give_every_row(folder, tmp_path, pack, ending):
    texts = [f"caption number {n} of a long table" for n in range(3000)]
    rows = [{"image": "a.jpg", "caption": text} for text in texts]
    text = json_lines(rows) if ending == "jsonl" else csv_text([rows[0], *map(dict.values, rows)])
    content = pack(text.encode())
    assert captions(write(folder / f"t.{ending}.gz", content)) == {"a.jpg": texts}
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[content], daemon=True)
    writer.start()
    assert read(pipe, images=str(folder)).entries[0].captions == texts
