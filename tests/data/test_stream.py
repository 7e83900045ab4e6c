import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support.data import damage_images, encoded, noise, pairs, write_tar
from tests.support.running import logged, losses, refused, train, train_words, weights
from vlp.data.batch import Inputs
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.stream import Stream
from vlp.data.views import RandomView
from vlp.text import tokenizer
from vlp.text.tokens import TextForm

INPUTS = Inputs((RandomView(16, (0.3, 1), True),), (TextForm("sequence"),))


def stream(shards, seed=0):
    return Stream(Corpus.open(DataSettings(train=str(shards)), True), INPUTS, seed)


def texts(batch):
    rows = batch.captions.ids.split(batch.captions.sizes)
    return [tokenizer.decode(row[1:-1].tolist()) for row in rows]


def test_a_position_gives_one_sample_whatever_it_is_batched_with(shards):
    whole, chosen = stream(shards).batch(np.arange(200)), np.array([199, 3, 91])
    part = stream(shards).batch(chosen)
    assert torch.equal(part.views[0], whole.views[0][chosen])
    assert texts(part) == [texts(whole)[index] for index in chosen]
    assert not torch.equal(stream(shards, seed=1).batch(chosen).views[0], part.views[0])


def test_each_visit_draws_a_caption_and_a_crop(tmp_path):
    members = [
        ("a.png", encoded(noise(0, (64, 64)), "PNG")),
        ("a.json", '{"captions": ["x", "y", "z"]}'),
    ]
    batch = stream(write_tar(tmp_path / "one.tar", members)).batch(np.arange(600))
    assert all(170 < count < 230 for count in Counter(texts(batch)).values())
    assert len(batch.views[0].flatten(1).unique(dim=0)) > 500


def test_a_data_set_smaller_than_a_batch_trains(tmp_path):
    shard = write_tar(tmp_path / "three.tar", pairs(range(3)))
    found = train("tiny/superclass", shard, tmp_path / "run", "train.steps=2", "data.workers=2")
    assert found["samples"] == weights(tmp_path / "run")["head.idf.captions"] == 64


@pytest.fixture
def rotten(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "rotten")
    damage_images(copy / "shard-000001.tar", 2)
    return copy


@pytest.mark.slow
def test_damaged_samples_are_replaced_alike_in_every_layout_and_counted(rotten, tmp_path, capsys):
    sizes = ["train.batch_size=30", "train.epochs=2"]
    whole = train("tiny/superclass", rotten, tmp_path / "a", *sizes)
    assert "shard-000001.tar is replaced" in capsys.readouterr().err
    split = train(
        "tiny/superclass",
        rotten,
        tmp_path / "b",
        *sizes,
        "train.micro_batch_size=7",
        "data.workers=2",
    )
    assert whole["damaged"] == split["damaged"] == logged(tmp_path / "a")[-1]["damaged"] == 4
    np.testing.assert_allclose(losses(tmp_path / "a"), losses(tmp_path / "b"), rtol=1e-4)


@pytest.mark.slow
def test_too_much_damage_stops_the_run_and_names_the_shard(rotten, tmp_path):
    message = refused("train", *train_words("tiny/superclass", rotten, tmp_path / "run"))
    assert "shard-000001.tar" in message
    assert "data.max_damaged" in message


def test_cut_captions_are_counted(tmp_path):
    members = [*pairs(range(3)), pairs([3])[0], ("3.txt", "long " * 80)]
    found = train(
        "tiny/superclass", write_tar(tmp_path / "a.tar", members), tmp_path / "run", "train.steps=1"
    )
    assert found["captions_cut"] == 8
