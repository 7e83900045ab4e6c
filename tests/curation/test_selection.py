"""Training on a selection, in shards that stay as they are."""

import shutil
from collections import Counter

import numpy as np
import pytest

from tests.support.data import captions_by_source, pairs, tree, write, write_tar
from tests.support.many_runs import train_until
from tests.support.running import assert_identical, quick_words, refused, vlp
from vlp.data.batch import Inputs
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.stream import Stream
from vlp.text.tokens import TextForm


def selected(shards, path):
    vlp("shards", "filter", shards, "--drop-text", "red", "star", "--selection", path)
    return path


def visited(settings, seed, epochs):
    corpus = Corpus.open(settings, needs_captions=True)
    stream = Stream(corpus, Inputs(texts=(TextForm("bag"),)), seed)
    for epoch in range(epochs):
        positions = np.arange(epoch * corpus.samples, (epoch + 1) * corpus.samples)
        yield Counter(
            stream.decode_each(positions, lambda s, _: s.metadata().get("source", s.key), [])
        )


@pytest.mark.parametrize("name", ["kept.parquet", "kept.txt"])
@pytest.mark.parametrize("seed", [0, 1])
def test_each_epoch_visits_each_kept_sample_once_and_no_other(name, seed, shards, tmp_path):
    before = tree(shards)
    settings = DataSettings(train=str(shards), selection=str(selected(shards, tmp_path / name)))
    captions = captions_by_source(shards).items()
    kept = Counter(key for key, texts in captions if not {"red", "star"} & {*texts[0].split()})
    assert 0 < len(kept) < 90
    assert [*visited(settings, seed, 3)] == [kept] * 3
    assert tree(shards) == before


def test_another_tools_shards_of_which_one_keeps_nothing(tmp_path):
    for number, keys in enumerate([range(5), range(5, 9), range(9, 14)]):
        write_tar(tmp_path / f"shards/{number}.tar", [("notes.txt", "no image"), *pairs(keys)])
    listed = write(tmp_path / "keys.txt", "1\n3\n2.tar/13\n")
    vlp(
        "shards",
        "filter",
        tmp_path / "shards",
        "--keys",
        listed,
        "--selection",
        tmp_path / "a.parquet",
    )
    for path in (listed, tmp_path / "a.parquet"):
        settings = DataSettings(train=str(tmp_path / "shards"), selection=str(path))
        assert [*visited(settings, 0, 2)] == [Counter(["1", "3", "13"])] * 2


def test_the_idf_counts_only_the_selection(shards, tmp_path):
    settings = DataSettings(
        train=str(shards), selection=str(selected(shards, tmp_path / "a.parquet"))
    )
    form = TextForm("bag")
    ((red,),) = form.content(["red"])
    whole, part = (
        Corpus.open(each, True).token_counts(form, complete=True)[1][red]
        for each in (DataSettings(train=str(shards)), settings)
    )
    assert (whole > 0, part) == (True, 0)


def test_a_run_resumes_after_both_have_moved_but_not_on_another_selection(shards, tmp_path):
    def words(name, data, selection):
        keys = f"data.selection={selection}", "train.steps=4", "objective.vocabulary=seen"
        return quick_words("tiny/superclass", data, tmp_path / name, *keys)

    first = selected(shards, tmp_path / "a.parquet")
    train_until(words("whole", shards, first))
    train_until([*words("resumed", shards, first), "stop_at=2"])
    vlp(
        "shards",
        "filter",
        shards,
        "--drop-text",
        "blue",
        "--selection",
        other := tmp_path / "b.txt",
    )
    assert "does not select the samples that" in refused("train", *words("resumed", shards, other))
    moved = shutil.copytree(shards, tmp_path / "moved")
    train_until(words("resumed", moved, first.rename(tmp_path / "c.parquet")))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def test_a_selection_of_other_shards_or_a_damaged_one_is_refused(shards, catalogue, tmp_path):
    def message(data, selection):
        return refused(
            "train",
            *quick_words("tiny/clip", data, tmp_path / "run", f"data.selection={selection}"),
        )

    path = selected(shards, tmp_path / "a.parquet")
    assert "was not made from" in message(catalogue, path)
    assert "has a key of" in message(shards, write(tmp_path / "keys.txt", "nothing"))
    assert "does not exist" in message(shards, tmp_path / "gone.txt")
    both = DataSettings(train=[str(shards), str(catalogue)], selection=str(path))
    alone = DataSettings(train=str(shards), selection=str(path))
    assert Corpus.open(both, True).samples == Corpus.open(alone, True).samples + 60
    assert "is damaged" in message(shards, write(path, path.read_bytes()[:-20]))
