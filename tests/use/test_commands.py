"""`vlp embed`, `search`, `tag` and `shards filter`."""

import csv
import random
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import vlp as library
from tests.support.data import captions_by_source, encoded, jpeg, read_samples, tree, write
from tests.support.running import VLP, refused, started, train, vlp, wait_for
from tests.support.scenes import NAMES, picture
from vlp.data import synthetic
from vlp.data.sources import eval_dataset
from vlp.models.text.vocabulary import Vocabulary
from vlp.tools.tagger import Tagger
from vlp.utils import tables


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(eval_dataset, "_BLOCK_ENTRIES", 40)


def drawn(path, colour, shape, seed=0):
    return write(path, encoded(synthetic.draw(colour, shape, random.Random(seed)), "PNG"))


def table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])
    return path


def scores_of(folder):
    return list(csv.DictReader((folder / "scores.csv").open(newline="")))


def test_embed_writes_each_images_features_beside_its_key(lit, shards, tmp_path, small_blocks):
    model = library.load(lit, "cpu")
    result = vlp("embed", lit, shards, "--out", tmp_path / "a.parquet")
    stored = pq.read_table(tmp_path / "a.parquet").to_pydict()
    assert (result["samples"], len(set(stored["key"]))) == (90, 90)
    paths = [shards.parent / key for key in stored["key"]]
    torch.testing.assert_close(torch.tensor(stored["embedding"]), model.encode_images(paths))
    assert vlp("embed", lit, shards, "--out", tmp_path / "a.npy", "--pooled")["encoded_images"] == 0
    assert (tmp_path / "a.keys.txt").read_text().splitlines() == stored["key"]
    torch.testing.assert_close(
        torch.tensor(np.load(tmp_path / "a.npy")), model.image_features(paths)
    )


def test_embed_counts_what_it_cannot_read_and_replaces_only_its_own_files(tower, tmp_path):
    for name, content in {"a.jpg": jpeg(0), "b.jpg": "no", "c\nd\u202f.jpg": jpeg(1)}.items():
        write(tmp_path / "images" / name, content)
    words = "embed", tower, tmp_path / "images", "--out"
    for name in ("a.npy", "a.parquet") * 2:
        assert vlp(*words, tmp_path / name)["rejected"] == 1
    assert (tmp_path / "a.keys.txt").read_text() == "a.jpg\nc\\nd\u202f.jpg\n"
    for name in ("mine.npy", "mine.parquet"):
        assert "no earlier output" in refused(*words, write(tmp_path / name, "mine"))
    assert ".parquet or .npy" in refused(*words, tmp_path / "a.csv")


@pytest.mark.slow
def test_embed_carries_on_after_a_kill(tower, tmp_path, fresh_cache):
    for number in range(1500):
        write(tmp_path / f"images/{number}.jpg", jpeg(number))
    words = ["embed", tower, tmp_path / "images", "--out", tmp_path / "a.npy"]
    with started([*VLP, *words]) as process:
        wait_for(lambda: any(fresh_cache.glob("features/*/[!.]*.safetensors")), process)
    result = vlp(*words)
    assert result["encoded_images"] < result["samples"] == 1500
    last = (tmp_path / "a.keys.txt").read_text().split()[-1]
    expected = library.load(tower, "cpu").encode_images(tmp_path / "images" / last)
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "a.npy")[-1:]), expected)


@pytest.mark.parametrize("name", ["tower", "lit"])
def test_search_ranks_as_the_model_scores(name, shards, request, small_blocks):
    folder, paths = request.getfixturevalue(name), sorted((shards.parent / "images").iterdir())
    best = library.load(folder, "cpu").score(paths, "a red star")[:, 0].topk(5)
    hits = vlp("search", folder, shards, "--top", 5, "a red star")["hits"]
    assert [shards.parent / hit["key"] for hit in hits] == [paths[index] for index in best.indices]
    assert [hit["score"] for hit in hits] == pytest.approx(best.values.tolist(), abs=1e-4)
    result = vlp("search", folder, shards, "--image", paths[7])
    assert (result["hits"][0]["key"], result["encoded_images"]) == ("images/0007.jpg", 0)
    assert result["hits"][0]["score"] == pytest.approx(1)


def test_search_refuses_what_it_cannot_answer(tower, shards, capsys):
    vlp("search", tower, shards, "red zebra")
    assert "leaves out: zebra." in capsys.readouterr().err
    with pytest.raises(FileNotFoundError):
        vlp("search", tower, shards, "red-star.jpg")
    assert "met no word" in refused("search", tower, shards, "zebra")
    assert "not both" in refused("search", tower, shards)
    assert "empty" in refused("search", tower, shards, " ")


@pytest.mark.slow
def test_tag_gives_whole_words_that_take_several_tokens(tmp_path, capsys):
    words, rows = {"red": "vermilionish", "blue": "ultramarinish"}, []
    for number, colour in enumerate([*words] * 16):
        write(
            tmp_path / f"{number}.png",
            encoded(picture(np.full((4, 4), NAMES.index(colour))), "PNG"),
        )
        rows.append(
            (f"{number}.png", f"the {words[colour]} {('square', 'picture')[number // 2 % 2]}")
        )
    vlp("shards", "build", table(tmp_path / "table.csv", rows), "--out", tmp_path / "shards")
    train(
        "tiny/superclass",
        tmp_path / "shards",
        tmp_path / "run",
        "objective.vocabulary=seen",
        "engine.name=torch",
    )
    images = tmp_path / "0.png", tmp_path / "1.png"
    result = vlp("tag", tmp_path / "run", *images)
    listed = [[tag["word"] for tag in each["tags"]] for each in result["images"]]
    assert [each[0] for each in listed] == list(words.values())
    assert {*listed[0], *listed[1]} <= {*words.values(), "square", "picture"}

    moved = shutil.copytree(tmp_path / "run/model", tmp_path / "moved")
    assert vlp("tag", moved, *images)["words_from"] == "tokens"
    given = write(tmp_path / "words.txt", "ultramarinish\nvermilionish\nzebra\n")
    tags = vlp("tag", moved, images[0], "--words", given)["images"][0]["tags"]
    assert [tag["word"] for tag in tags] == list(words.values())
    assert "leaves out: zebra" in capsys.readouterr().err


def test_tag_leaves_out_a_word_that_was_counted_but_has_no_row(tower):
    model = library.load(tower, "cpu")
    head = model.network.head
    head.vocabulary = Vocabulary(len(head.idf.frequency), 1)
    head.vocabulary.choose(torch.tensor(head.spec.text_form().content(["red"])[0]))
    assert Tagger(model, ["red", "blue"]).words == ["red"]


def test_tag_needs_a_head(lit, shards):
    assert "no SuperClass head" in refused("tag", lit, shards.parent / "images/0000.jpg")


@pytest.mark.parametrize("name", ["tower", "lit"])
def test_the_filter_drops_swapped_captions(name, request, tmp_path, small_blocks):
    pairs, rows = synthetic.SEEN[:50], []
    for number, pair in enumerate(pairs):
        drawn(tmp_path / f"{number}.png", *pair, number)
        others = [other for other in pairs if not set(other) & set(pair)]
        captioned = random.Random(number).choice(others) if number % 5 == 0 else pair
        rows += [
            (f"{number}.png", each.format(" ".join(captioned))) for each in synthetic.TEMPLATES[:2]
        ]
    vlp(
        "shards",
        "build",
        table(tmp_path / "table.csv", rows),
        "--out",
        source := tmp_path / "shards",
    )
    before, folder, out = tree(source), request.getfixturevalue(name), tmp_path / "out"
    result = vlp("shards", "filter", source, "--model", folder, "--keep", 0.8, "--out", out)
    listed = scores_of(out)
    is_true = [int(row["source"][:-4]) % 5 > 0 for row in listed]
    assert roc_auc_score(is_true, [float(row["score"]) for row in listed]) > 0.85
    expected = library.load(folder, "cpu").score(
        tmp_path / listed[0]["source"], listed[0]["caption"]
    )
    assert float(listed[0]["caption_score"]) == pytest.approx(expected.item(), abs=1e-4)

    best = sorted({(-float(row["score"]), row["source"]) for row in listed})[
        : round(0.8 * len(pairs))
    ]
    assert captions_by_source(out) == {name: captions_by_source(source)[name] for _, name in best}
    assert {row["source"] for row in listed if row["decision"] == "kept"} == {
        name for _, name in best
    }
    assert all(s["png"] == (tmp_path / s["json"]["source"]).read_bytes() for s in read_samples(out))
    assert (result["kept"], len(listed), tree(source)) == (len(best), len(rows), before)
    assert vlp("shards", "verify", out)["samples"] == len(best)


def test_the_filter_drops_texts_and_near_duplicates_and_keeps_text_as_text(tower, tmp_path):
    rows = [
        (drawn(tmp_path / f"{n}.png", *pair, n), " ".join(pair))
        for n, pair in enumerate(synthetic.SEEN)
    ]
    rows += [
        (drawn(tmp_path / "unnamed.png", *synthetic.SEEN[0], 99), "=1+1"),
        (write(tmp_path / "bad.png", "no"), "x"),
    ]
    write(tmp_path / "test/copy.jpg", encoded(Image.open(rows[20][0]).resize((80, 80)), quality=90))
    text, out = " ".join(synthetic.SEEN[0]), tmp_path / "out"
    words = (
        "shards",
        "filter",
        table(tmp_path / "t.csv", rows),
        "--model",
        tower,
        "--keep",
        1,
        "--out",
        out,
    )
    result = vlp(
        *words,
        "--drop-text",
        text,
        "--drop-above",
        0.85,
        "--drop-near",
        tmp_path / "test",
        "--near-above",
        0.99,
    )
    decisions = {row["source"]: row["decision"] for row in scores_of(out)}
    expected = {
        "0.png": "matches a text",
        "unnamed.png": "matches a text",
        "20.png": "near-duplicate",
        "bad.png": "unreadable image",
    }
    assert expected.items() <= decisions.items()
    assert result["kept"] == len(captions_by_source(out)) > 0.7 * len(rows)
    assert "'=1+1" in [row["caption"] for row in scores_of(out)]
    assert "--overwrite" in refused(*words)
    assert vlp(*words, "--overwrite")["kept"] == len(rows) - 1


def test_a_carriage_return_in_a_cell_begins_no_row():
    assert tables.csv_text([["a\r=1+1", -1], ["b", "-1"]]) == '"a\r=1+1",-1\nb,\'-1\n'


def test_embed_spells_out_a_class_name_that_is_not_utf_8(tower, tmp_path):
    for number, name in enumerate(("caf\udce9", "tea")):
        write(tmp_path / "images" / name / "a.jpg", jpeg(number))
    vlp("embed", tower, tmp_path / "images", "--out", tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet")["label"].to_pylist() == ["caf\\udce9", "tea"]


def test_the_filter_never_writes_into_its_source(tower, shards):
    for out in (shards, shards / "best", shards.parent):
        assert "Choose another" in refused(
            "shards", "filter", shards, "--model", tower, "--keep", 1, "--out", out
        )


def test_the_filter_never_writes_into_an_evaluation_set(tower, shards, tmp_path):
    held_out = shutil.copytree(shards, tmp_path / "held-out")
    words = "shards", "filter", shards, "--model", tower, "--out", held_out, "--overwrite"
    assert "Choose another" in refused(*words, "--keep", 1, "--drop-near", held_out)
    assert "above 0" in refused(*words, "--keep", 0)


def test_the_filter_matches_whole_words_in_any_script_and_every_true_copy(tower, tmp_path, capsys):
    captions = ["a CAT's bowl", "cattle", "一只狗在跑", "un café  noir", "zebra"]
    rows = [(write(tmp_path / f"{n}.jpg", jpeg(n)), text) for n, text in enumerate(captions)]
    rows += [(write(tmp_path / f"test/{n}.jpg", jpeg(n)), "red") for n in range(10, 30)]
    source, out = table(tmp_path / "t.csv", rows), tmp_path / "out"
    texts = "--drop-text", "cat", "狗", " cafe\u0301 noir", "--drop-above", 1
    copies = "--drop-near", tmp_path / "test", "--near-above", 1
    words = "shards", "filter", source, "--model", tower, "--keep", 1, "--out", out
    result = vlp(*words, *texts, *copies)
    assert result["dropped"] == {"matches a text": 3, "near-duplicate": 20}
    kept = [row["caption"] for row in scores_of(out) if row["decision"] == "kept"]
    assert kept == ["cattle", "zebra"]
    assert result["unknown_captions"] == sum(float(r["score"]) == 0 for r in scores_of(out)) >= 3
    assert "only captions can match: cat, 狗" in capsys.readouterr().err
