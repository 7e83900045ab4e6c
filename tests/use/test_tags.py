"""Tags with probabilities: `Model.tag`, `vlp tag` on any source, and `vlp eval tags`."""

import csv
import io
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score

import vlp as library
from tests.support.data import encoded, read_samples, write, write_tar
from tests.support.running import refused, train, vlp
from vlp import cli
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.held_out import HeldOut
from vlp.report import write_report
from vlp.text import words

pytestmark = pytest.mark.slow

COLOURS = {"红色": (220, 30, 30), "蓝色": (30, 30, 220), "绿色": (30, 200, 30)}
MENTIONED = {"红色": 0.9, "蓝色": 0.6, "绿色": 0.3}


def colour_shard(path, count, seed):
    """Plain pictures with Chinese captions, which name each colour with a known probability."""
    generator, members = random.Random(seed), []
    for number in range(count):
        name = [*COLOURS][number % 3]
        shade = tuple(value + generator.randint(-25, 25) for value in COLOURS[name])
        said = name if generator.random() < MENTIONED[name] else generator.choice(["漂亮", "普通"])
        members.append((f"{number}.png", encoded(Image.new("RGB", (32, 32), shade), "PNG")))
        members.append((f"{number}.txt", f"一张{said}的照片在桌子上"))
    return write_tar(path, members).parent


@pytest.fixture(scope="module")
def chinese(tmp_path_factory):
    return colour_shard(tmp_path_factory.mktemp("chinese") / "a.tar", 900, 0)


@pytest.fixture(scope="module", params=["words", "clip"])
def tagger(request, chinese, tower, tmp_path_factory):
    keys = [f"init_from={tower}", f"objective.tokenizer={request.param}", "objective.held_out=0.4"]
    keys += [
        "objective.vocabulary=seen",
        "optimizer.lr=0.02",
        "train.steps=60",
        "engine.name=torch",
    ]
    train("tiny/head", chinese, folder := tmp_path_factory.mktemp("tagger"), *keys)
    return folder


def test_a_probability_is_how_often_a_caption_uses_the_word(tagger, chinese):
    pictures = [Image.new("RGB", (32, 32), shade) for shade in COLOURS.values()]
    probabilities = library.load(tagger, "cpu").tag(pictures, COLOURS)
    corpus, by_colour = Corpus.open(DataSettings(train=str(chinese)), True), [[], [], []]
    for sample, (caption,) in HeldOut.choose(corpus, 0.4).samples(corpus):
        by_colour[colour := int(sample.key) % 3].append([*COLOURS][colour] in caption)
    shares = torch.tensor([sum(each) / len(each) for each in by_colour])
    torch.testing.assert_close(probabilities, shares.diag(), atol=0.03, rtol=0)


def test_chinese_gets_words_and_no_particles(tagger, chinese):
    result = vlp("tag", tagger, chinese, "--threshold", 0.75)
    assert {tag["word"] for tag in result["images"][0]["tags"]} == {"红色"}
    assert not any(each["tags"] for each in result["images"][2::3][:50])
    listed = cli.run(["shards", "inspect", str(chinese)]).text
    assert "照片 的" in listed and "\ufffd" not in listed


def test_a_precision_chooses_the_threshold_that_gives_it_on_new_images(tagger, tmp_path):
    test = colour_shard(tmp_path / "a.tar", 600, 1)
    flags = ["--words", write(tmp_path / "words.txt", "\n".join(COLOURS))]
    scores = vlp("eval", "tags", tagger, test, *flags)["calibration"]
    assert scores["error"] < 0.04
    truth = [each["txt"].decode() for each in read_samples(test)]
    for precision in (0.65, 0.8):
        tagged = vlp("tag", tagger, test, "--precision", precision)["images"]
        right = [t["word"] in truth[int(Path(e["image"]).stem)] for e in tagged for t in e["tags"]]
        assert len(right) > 150 and np.mean(right) > precision - 0.03
    assert "No threshold gave" in refused("tag", tagger, test, "--precision", 0.99)


def test_every_way_in_and_out_gives_the_models_probabilities(head, shards, tmp_path):
    paths = sorted(shards.parent.glob("images/*"))[:5]
    folder = tmp_path / "photos"
    folder.mkdir()
    names = ["=1+1.jpg", 'b,"c.jpg', "猫.jpg", "d.jpg", "e.jpg"]
    for path, name in zip(paths, names, strict=True):
        shutil.copy(path, folder / name)
    write(folder / "broken.jpg", "no")
    moved = shutil.copytree(head / "model", tmp_path / "moved")
    listed = vlp("tag", moved, *paths, "--threshold", 0.05)["images"]
    known = sorted({tag["word"] for each in listed for tag in each["tags"]})
    table = library.load(head, "cpu").tag(paths, known)
    expected = {
        (name, word): pytest.approx(p, abs=1e-5)
        for name, row in zip(names, table.tolist(), strict=True)
        for word, p in zip(known, row, strict=True)
        if p >= 0.05
    }
    by_name = zip(names, listed, strict=True)
    assert (
        {(n, t["word"]): t["probability"] for n, e in by_name for t in e["tags"]} == expected != {}
    )
    assert not words.FUNCTION_WORDS & {*known}

    for _ in range(2):  # The second replaces the first.
        result = vlp("tag", head, folder, "--threshold", 0.05, "--out", tmp_path / "t.parquet")
    rows = pq.read_table(tmp_path / "t.parquet").to_pylist()
    assert {(row["key"], row["word"]): row["probability"] for row in rows} == expected
    assert (result["samples"], result["rejected"]) == (5, 1)
    source = write(tmp_path / "list.csv", "image\nd.jpg\n=1+1.jpg\n")
    vlp("tag", head, source, "--images", folder, "--threshold", 1, "--out", tmp_path / "t.csv")
    rows = csv.DictReader(io.StringIO((tmp_path / "t.csv").read_text("utf-8-sig")))
    assert sorted((row["key"], row["word"]) for row in rows) == [("'=1+1.jpg", ""), ("d.jpg", "")]


def test_function_words_come_only_on_request(head, shards):
    def listed(*flags):
        tagged = vlp("tag", head, shards, "--threshold", 0.01, *flags)["images"]
        return {tag["word"] for each in tagged for tag in each["tags"]}

    added = listed("--function-words") - listed()
    assert added and added <= words.FUNCTION_WORDS


def test_the_task_gives_scikit_learns_map_and_the_report_draws_it(head, shards, tmp_path):
    run = shutil.copytree(head, tmp_path / "run")
    result, samples = vlp("eval", "tags", run, shards, "--top-words", 12), read_samples(shards)
    names = [*result["per_class"]]
    truth = [
        [
            any(
                n in c.replace(",", " ").replace(".", " ").lower().split()
                for c in s["json"]["captions"]
            )
            for n in names
        ]
        for s in samples
    ]
    probabilities = library.load(head, "cpu").tag([each["jpg"] for each in samples], names)
    assert len(names) == 12 and result["chance"] == pytest.approx(np.mean(truth))
    assert result["metrics"] == {
        "map": pytest.approx(average_precision_score(truth, probabilities), 1e-3)
    }
    write_report([run], tmp_path / "report.html")
    assert "true probabilities lie on the dashed line" in (tmp_path / "report.html").read_text()


def test_a_head_without_a_calibration_says_so(tower, shards, capsys):
    picture = shards.parent / "images/0000.jpg"
    probabilities = library.load(tower, "cpu").tag(picture, ["red", "zebra"])
    assert 0 < probabilities[0, 0] < 1 and probabilities[0, 1] == 0
    messages = capsys.readouterr().err
    assert "has no calibration" in messages and "get 0: zebra" in messages
    assert "nothing to go by" in refused("tag", tower, picture, "--precision", 0.8)


def test_bad_requests_are_refused_and_nothing_is_lost(head, lit, shards, tmp_path):
    mine = write(tmp_path / "mine.csv", "image,caption\n")
    assert "no earlier output" in refused("tag", head, shards, "--out", mine)
    assert mine.read_text() == "image,caption\n"
    assert "one source alone" in refused("tag", head, shards.parent / "images/0000.jpg", shards)
    assert "must end in" in refused("tag", head, shards, "--out", tmp_path / "t.xlsx")
    assert "not both" in refused("tag", head, shards, "--threshold", 0.5, "--precision", 0.5)
    assert "no SuperClass head" in refused("eval", "tags", lit, shards)
    phrases = write(tmp_path / "words.txt", "red\nred star\n")
    assert "single words, not red star" in refused("eval", "tags", head, shards, "--words", phrases)
