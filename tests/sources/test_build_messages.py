"""What a build shows of its source, and that its advice works."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.data import captions_by_source, shard_of, write, write_images
from tests.support.running import refused, vlp
from tests.support.sources import csv_text
from vlp import cli
from vlp.data import build_shards


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path, *(f"{n}.jpg" for n in range(5)))
    rows = [
        (f"{n}.jpg", f"view {n}\n" + "on and " * 99, "test" if n else "train") for n in range(5)
    ]
    return write(tmp_path / "t.csv", csv_text([("image", "caption", "split"), *rows]))


def test_a_build_prints_three_pairs_on_a_line_each(table, capsys):
    assert cli.main(["shards", "build", "t.csv", "--out", "out", "--split", "test"]) == 0
    printed = capsys.readouterr()
    pairs = [line for line in printed.err.splitlines() if line.startswith("  ")]
    assert [line[:16] for line in pairs] == [f'  {n}.jpg: "view {n}' for n in (1, 2, 3)]
    assert max(map(len, pairs)) < 100
    assert "Left out: 1 (not chosen: 1)" in printed.out


def test_a_preview_writes_nothing(table, tmp_path):
    before = sorted(tmp_path.iterdir())
    shown = vlp("shards", "build", table, "--preview", "--out", "out", "--where", "split=test")
    assert [pair["image"] for pair in shown["preview"]] == ["1.jpg", "2.jpg", "3.jpg"]
    assert build_shards(table, preview=True, where="split=test") == shown
    assert sorted(tmp_path.iterdir()) == before
    assert "Add --out DIR" in refused("shards", "build", table)
    assert "check --images" in refused(
        "shards", "build", write("u.csv", "image,text\ngone.jpg,x\n"), "--preview"
    )


def test_built_shards_keep_their_splits(table, capsys):
    build_shards(table, "all")
    assert build_shards("all", "one", split="train").left_out == {"not chosen": 4}
    capsys.readouterr()
    assert build_shards("all", "again").samples == 5
    assert "All splits of all are read" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["table", "conversations", "folder", "shards"])
def test_text_that_was_left_unused_is_named_with_a_flag_that_works(table, kind, capsys):
    text = "a grey heron"
    turns = [{"from": "human", "value": "What?"}, {"from": "gpt", "value": text}]
    write_images("f", "0.jpg")
    source = {
        "table": write("u.csv", f"image,category,Product name\n0.jpg,bird,{text}\n"),
        "conversations": write("c.json", json.dumps([{"image": "0.jpg", "conversations": turns}])),
        "folder": write("f/0.desc", text).parent,
        "shards": shard_of(table.parent / "s/0.tar", [{"id": "x y", "meta": {"alt": text}}]),
    }[kind]
    vlp("shards", "build", source, "--out", "first")
    advice = re.search(r"get no captions.* add (--.*)\.$", capsys.readouterr().err, re.MULTILINE)
    vlp("shards", "build", source, "--out", "second", *shlex.split(advice[1]))
    assert list(captions_by_source(table.parent / "second").values()) == [[text]]
    assert "warning" not in capsys.readouterr().err


def test_file_names_and_raw_json_are_counted_and_shown(table, capsys):
    texts = ["IMG_7.JPG", "old/1.jpg", '{"score": 3}', "a print of the file x.png", "[sic]"]
    rows = [(f"{n}.jpg", text) for n, text in enumerate(texts)]
    built = build_shards(write("u.csv", csv_text([("image", "caption"), *rows])), "out")
    assert built.doubtful_captions == {"file name": 2, "raw JSON": 1}
    assert "only a file name: 2, such as 'IMG_7.JPG'" in capsys.readouterr().err


def test_evaluation_and_tools_take_the_same_flags(table, capsys):
    lit = shutil.copytree(Path(__file__).parents[1] / "released/stored/lit/model", "lit")
    write("u.txt", "image^text^lang\n0.jpg^a dog^en\n1.jpg^a cat^en\n2.jpg^un chat^fr\n")
    flags = ["--delimiter", "^", "--where", "lang=en"]
    assert vlp("eval", "retrieval", lit, "u.txt", *flags)["samples"] == 2
    assert vlp("embed", lit, "u.txt", "--out", "e.npy", *flags)["samples"] == 2
    assert vlp("search", lit, "u.txt", "a dog", *flags)["samples"] == 2
    rows = [(f"{n}.jpg", "ab"[n % 2], "train" if n < 2 else "test") for n in range(4)]
    labelled = write("l.csv", csv_text([("image", "label", "split"), *rows]))
    vlp("eval", "knn", lit, labelled, "--split", "test", "--train", labelled, "--k", 1)
    assert "Choose with --train-split." in capsys.readouterr().err
