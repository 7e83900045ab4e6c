"""Near copies, captions judged by folds, and the audit's table and page."""

import csv
import random
import shlex

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageEnhance
from sklearn.metrics import roc_auc_score

from tests.support.browser import HOSTILE, drawn
from tests.support.data import captions_by_source, encoded, noise, read_samples, tree, write
from tests.support.running import deepspeed, quick, refused, run, vlp
from tests.support.sources import csv_text
from vlp.data import synthetic
from vlp.data.sources.eval_dataset import Blocks
from vlp.inference import load
from vlp.tools.curation import folds, neighbours
from vlp.tools.curation.survey import Survey

RESNET = "timm:resnet18.a1_in1k", "--image-size", 64


def table(path, rows):
    return write(path, csv_text([("image", "caption"), *rows]))


@pytest.mark.parametrize("limit", [10**6, 0], ids=["all pairs", "faiss"])
def test_planted_groups_are_found_and_nothing_else(limit, monkeypatch):
    monkeypatch.setattr(neighbours, "MOST_FOR_ALL_PAIRS", limit)
    generator = np.random.default_rng(0)
    vectors = generator.normal(size=(4000, 96)).astype(np.float32)
    expected = np.arange(4000)
    expected[3000:3500], expected[3500:3540] = np.arange(500), 777
    vectors = vectors[expected] + 0.2 * generator.normal(size=vectors.shape).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    groups = neighbours.groups_of(4000, neighbours.close_pairs(vectors, 0.85))
    np.testing.assert_array_equal(groups, expected)


@pytest.fixture(scope="module")
def with_copies(tmp_path_factory):
    """80 blurred patterns, and a smaller or a brighter copy of the first 20."""
    folder, rows = tmp_path_factory.mktemp("copies"), []
    for number in range(80):
        image = noise(number, (5, 5)).resize((96, 96), Image.Resampling.BICUBIC)
        rows.append(
            (write(folder / f"{number}.jpg", encoded(image, quality=90)).name, f"pattern {number}")
        )
        if number < 20:
            copy = ImageEnhance.Brightness(image).enhance(1 + number % 2 / 10).resize((80, 80))
            rows.append(
                (write(folder / f"{number}-copy.jpg", encoded(copy, quality=90)).name, "again")
            )
    return table(folder / "pairs.csv", rows)


@pytest.mark.slow
def test_drop_similar_keeps_the_larger_of_each_pair(with_copies, tmp_path):
    result = vlp(
        "shards", "filter", with_copies, "--drop-similar", "--model", *RESNET, "--out", tmp_path
    )
    assert captions_by_source(tmp_path).keys() == {f"{number}.jpg" for number in range(80)}
    assert result["dropped"] == {"near copy": 20}


def test_a_rejected_row_has_a_cell_for_its_copy_group(with_copies, tower, tmp_path):
    rows = [(str(with_copies.with_name(f"{number}.jpg")), "a pattern") for number in range(8)]
    source = table(tmp_path / "pairs.csv", [*rows, ("absent.jpg", "nothing")])
    flags = "--drop-similar", "--model", tower, "--selection", tmp_path / "kept.txt"
    with open(vlp("shards", "filter", source, *flags)["scores"], newline="") as file:
        written = list(csv.reader(file))
    assert (written[0][-1], written[-1][0]) == ("copy_group", "absent.jpg")
    assert [len(row) for row in written] == [8] * 10


@pytest.mark.slow
def test_a_split_keeps_near_copies_together_and_the_audit_sees_where_one_does_not(
    with_copies, tmp_path, capsys
):
    def crossing(folder):
        result = vlp("shards", "audit", folder, "--model", *RESNET, "--out", tmp_path / "audit")
        train, val = (
            {n.split(".")[0].split("-")[0] for n in captions_by_source(folder / part)}
            for part in ("train", "val")
        )
        (finding,) = (f for f in result["findings"] if f["name"] == "near copy in the other set")
        assert finding["count"] == len(train & val)
        return finding

    vlp("shards", "build", with_copies, "--val-fraction", 0.4, "--out", plain := tmp_path / "plain")
    assert (finding := crossing(plain))["count"] > 3
    words = (
        "shards",
        "filter",
        plain / "train",
        "--image-size",
        64,
        "--selection",
        tmp_path / "kept.txt",
    )
    assert vlp(*words, *shlex.split(finding["flag"]))["dropped"] == {
        "near-duplicate": finding["count"]
    }
    assert "misses most" not in capsys.readouterr().err
    vlp(*words, "--model", RESNET[0], "--drop-near", plain / "val")
    assert "At its default of 0.95, --near-above misses most" in capsys.readouterr().err
    split = "--val-fraction", 0.4, "--model", *RESNET, "--out", tmp_path / "together"
    assert vlp("shards", "filter", with_copies, *split)["kept"] == 100
    assert crossing(tmp_path / "together")["count"] == 0


@pytest.fixture(scope="module")
def planted(tower, tmp_path_factory):
    """Shards in which every tenth colour is wrong, and a head that took two steps on them."""
    folder, generator, rows = tmp_path_factory.mktemp("planted"), random.Random(1), []
    for number, (colour, shape) in enumerate(synthetic.SEEN * 21):
        write(folder / f"{number}.png", encoded(synthetic.draw(colour, shape, generator), "PNG"))
        said = (
            generator.choice([c for c in synthetic.COLOURS if c != colour])
            if number % 10 == 0
            else colour
        )
        rows.append((f"{number}.png", f"a {said} {shape}"))
    vlp("shards", "build", table(folder / "pairs.csv", rows), "--out", folder / "shards")
    quick("tiny/head", folder / "shards", folder / "head", f"init_from={tower}")
    return folder / "shards", folder / "head"


@pytest.mark.slow
def test_the_audit_names_the_wrong_word_and_the_right_one(planted, tmp_path):
    shards, head = planted
    result = vlp("shards", "audit", shards, "--model", head, "--out", tmp_path)
    rows = pq.read_table(result["table"]).to_pylist()
    assert (result["folds"], len(rows)) == (5, 21 * len(synthetic.SEEN))
    numbers = [int(row["key"][:-4]) for row in rows]
    scores = [dict(row["word_scores"][0])[row["captions"][0].split()[1]] for row in rows]
    assert roc_auc_score([number % 10 > 0 for number in numbers], scores) > 0.95
    wrong = [(n, row) for n, row in zip(numbers, rows, strict=True) if n % 10 == 0]
    assert (
        np.mean(
            [synthetic.SEEN[n % len(synthetic.SEEN)][0] in r["omitted_words"] for n, r in wrong]
        )
        > 0.7
    )
    for row, score in zip(rows, scores, strict=True):
        assert (row["captions"][0].split()[1] in row["unsupported_words"][0]) == (score < -2)


def test_no_sample_is_judged_by_a_head_that_saw_it(tower, shards, tmp_path, monkeypatch):
    """A word that one image alone has is unknown to every head but those that trained on it."""
    monkeypatch.setattr(folds, "_LEAST_STEPS", 5)
    images = sorted((shards.parent / "images").iterdir())[:20]
    rows = [
        (image, f"{'xy'[n % 2] * 3} {chr(97 + n)}own {k}")
        for n, image in enumerate(images)
        for k in range(3)
    ]
    words = "shards", "audit", table(tmp_path / "pairs.csv", rows), "--model", tower, "--folds", 3
    result = vlp(*words, "--similar-above", 1, "--out", tmp_path / "audit")
    scores = pq.read_table(result["table"])["word_scores"].to_pylist()
    assert {word for sample in scores for caption in sample for word, _ in caption} == {
        "xxx",
        "yyy",
    }


def test_a_run_is_known_to_have_seen_its_own_data_and_no_other(planted, with_copies):
    shards, head = planted
    sources = shards, shards.parent / "pairs.csv", with_copies
    seen = [folds.may_have_seen(load(head, "cpu"), Survey(Blocks(str(each)))) for each in sources]
    assert seen == [True, True, False]


def test_single_captions_are_ranked_and_the_groups_column_is_carried(
    lit, catalogue, shards, tmp_path
):
    result = vlp(
        "shards",
        "filter",
        shards,
        "--model",
        lit,
        "--keep",
        0.5,
        "--by-caption",
        "--out",
        tmp_path / "a",
    )
    with open(result["scores"], newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: -float(row["caption_score"]))
    assert [row["decision"] for row in rows] == ["kept"] * 135 + ["low score"] * 135
    kept = {
        (name, text) for name, texts in captions_by_source(tmp_path / "a").items() for text in texts
    }
    assert kept == {(row["source"], row["caption"]) for row in rows[:135]}
    vlp("shards", "filter", catalogue, "--rule", "price<5", "--out", tmp_path / "b")
    assert (tmp_path / "b/vlp-group.txt").read_text() == "sku"
    assert len(read_samples(tmp_path / "b")) == 25


@pytest.mark.slow
def test_two_ranks_give_one_ranks_selection_and_a_second_pass_encodes_nothing(
    lit, shards, tmp_path, fresh_cache
):
    words = [
        "shards",
        "filter",
        shards,
        "--model",
        lit,
        "--keep",
        0.5,
        "--drop-similar",
        "--selection",
    ]
    run([*deepspeed(2, "vlp"), *words, tmp_path / "a.txt"])
    cached = tree(fresh_cache / "features")
    assert vlp(*words, tmp_path / "b.txt")["encoded_images"] == 0
    assert tree(fresh_cache / "features") == cached and len({k.split("/")[0] for k in cached}) == 2
    assert (tmp_path / "a.txt").read_text() == (tmp_path / "b.txt").read_text()


@pytest.mark.slow
def test_the_page_shows_each_finding_whose_flag_drops_just_that_many(opened, tower, tmp_path):
    generator, rows = random.Random(0), []
    for number, pair in enumerate(synthetic.SEEN):
        image = synthetic.draw(*pair, generator)
        rows.append((write(tmp_path / f"{number}.png", encoded(image, "PNG")).name, " ".join(pair)))
    faults = {
        "markup": (noise(1, (40, 40)), HOSTILE),
        "file-name": (noise(2, (40, 40)), "=IMG_1.jpg"),
        "url": (noise(3, (40, 40)), "www.example.com"),
        "boilerplate": (noise(4, (40, 40)), "No caption"),
        "other script": (noise(5, (40, 40)), "красная звезда"),
        "tiny": (noise(6, (9, 9)), "a red ring"),
        "blank": (Image.new("RGB", (40, 40), "red"), "a blue ring"),
        "extreme shape": (noise(7, (200, 30)), "a blue star"),
        "identical": (image, "a green star"),
    }
    rows += [
        (write(tmp_path / f"{name}.png", encoded(i, "PNG")).name, text)
        for name, (i, text) in faults.items()
    ]
    source = table(tmp_path / "pairs.csv", rows)
    plain = vlp("shards", "audit", source, "--out", tmp_path / "audit")
    found = {each["name"]: each for each in plain["findings"] if each["count"]}
    assert {name: each["count"] for name, each in found.items()} == dict.fromkeys(faults, 1)
    listed = {row["key"]: row["findings"] for row in pq.read_table(plain["table"]).to_pylist()}
    assert {k: v for k, v in listed.items() if v} == {f"{name}.png": [name] for name in faults}
    for name, finding in found.items():
        kept = tmp_path / "kept.txt"
        vlp("shards", "filter", source, *shlex.split(finding["flag"]), "--selection", kept)
        assert listed.keys() - {*kept.read_text().splitlines()} == {f"{name}.png"}
    assert "'=IMG_1.jpg" in (tmp_path / "kept.txt.scores.csv").read_text()

    result = vlp("shards", "audit", source, "--model", tower, "--out", tmp_path / "audit")
    with opened(tmp_path / "audit/audit.html") as page:
        titles = [each["title"] for each in result["findings"] if each["count"]]
        assert page.locator("#findings a").all_text_contents() == titles
        assert "Captions that do not fit their image" in titles
        assert page.locator(".finding").count() == len(titles)
        assert drawn(page, ".finding img:not([alt^='blank'])") > len(titles)
        assert HOSTILE in page.locator("body").text_content()
        assert page.locator("mark").count() > 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    write(tmp_path / "mine/audit.html", "my own page")
    assert "no earlier output" in refused("shards", "audit", source, "--out", tmp_path / "mine")
