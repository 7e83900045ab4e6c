"""Which caption a visit draws: originals, LaCLIP's rewrites, and weights between kinds."""

from collections import Counter

import numpy as np
import pytest

from tests.support.data import read_samples, shard_of, write, write_images
from tests.support.running import quick, quick_words, refused, vlp, weights
from vlp.data.batch import Inputs
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.stream import Stream
from vlp.text import tokenizer
from vlp.text.tokens import TextForm

VISITS = 2000


def shares(shards, **settings):
    corpus = Corpus.open(DataSettings(train=str(shards), **settings), True)
    batch = Stream(corpus, Inputs(texts=(TextForm("sequence"),)), 0).batch(np.arange(VISITS))
    rows = Counter(tuple(row.tolist()) for row in batch.captions.ids.split(batch.captions.sizes))
    return {tokenizer.decode(row[1:-1]): count / VISITS for row, count in rows.items()}


@pytest.fixture
def rewritten(tmp_path):
    write_images(tmp_path, "a.jpg")
    table = write(tmp_path / "t.csv", "image,caption\na.jpg,dog\n")
    texts = ["a hound", "a puppy", "my pet", "failed"]
    files = [write(tmp_path / f"{n}.txt", f"{text}\n") for n, text in enumerate(texts)]
    vlp(
        "shards", "build", table, "--out", tmp_path / "shards", "--workers", 1, "--rewrites", *files
    )
    return tmp_path / "shards"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chances", "original", "each_rewrite"),
    [
        (None, 0.4, 0.2),
        ({"original": 3, "rewrites": 2}, 0.7, 0.1),
        ({"original": 0, "rewrites": 1}, 0.25, 0.25),
    ],
)
def test_rewrites_are_drawn_and_one_of_a_single_word_gives_the_original(
    rewritten, chances, original, each_rewrite
):
    expected = {"dog": original} | dict.fromkeys(["a hound", "a puppy", "my pet"], each_rewrite)
    assert shares(rewritten, caption_weights=chances) == pytest.approx(expected, abs=0.035)


@pytest.mark.slow
@pytest.mark.parametrize("field", ["synthetic", "rewrites"])
def test_a_field_is_a_kind_and_a_sample_without_it_gives_its_original(tmp_path, field):
    samples = [{"captions": ["dog"], field: ["a hound", "a puppy"]}, {"captions": ["cat"]}]
    shard = shard_of(tmp_path / "a.tar", samples)
    assert shares(shard) == {"dog": 0.5, "cat": 0.5}
    mixed = {"dog": 0.1, "a hound": 0.2, "a puppy": 0.2, "cat": 0.5}
    found = shares(shard, caption_weights={"original": 0.2, field: 0.8})
    assert found == pytest.approx(mixed, abs=0.035)
    assert shares(shard, caption_weights={field: 1}).keys() == {"a hound", "a puppy", "cat"}


def test_a_rebuild_still_tells_rewrites_from_originals(rewritten, tmp_path):
    more = write(tmp_path / "more.txt", "the beast\n")
    vlp("shards", "build", rewritten, "--out", tmp_path / "again", "--rewrites", more)
    [sample] = read_samples(tmp_path / "again")
    assert sample["json"]["captions"][: -sample["json"]["rewrites"]] == ["dog"]


def test_a_fields_captions_are_not_counted_as_rewrites(tmp_path):
    sample = {"captions": ["dog", "a hound"], "rewrites": 1, "alt": ["a puppy", "my pet"]}
    shard = shard_of(tmp_path / "a.tar", [sample])
    vlp("shards", "build", shard, "--out", tmp_path / "again", "--caption-column", "alt")
    [rebuilt] = read_samples(tmp_path / "again")
    assert rebuilt["json"]["captions"] == ["a puppy", "my pet"]
    assert "rewrites" not in rebuilt["json"]


def test_the_idf_counts_the_caption_that_was_drawn(rewritten, tmp_path):
    only = ["data.caption_weights.original=1", "objective.vocabulary=seen"]
    quick("tiny/superclass", rewritten, tmp_path / "run", *only)
    counted = weights(tmp_path / "run")["head.idf.frequency"]
    assert counted[tokenizer.encode(["dog"])[0]] == counted.sum() == 16


@pytest.mark.parametrize(
    ("chances", "cause"),
    [
        ("{synthetic: 1}", "names 'synthetic'"),
        ("{original: 0}", "a weight above 0"),
        ("{original: -1}", "data.caption_weights"),
    ],
)
def test_bad_weights_are_refused(rewritten, tmp_path, chances, cause):
    words = quick_words("tiny/superclass", rewritten, tmp_path / "run")
    assert cause in refused("train", *words, f"data.caption_weights={chances}")
