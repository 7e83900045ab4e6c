import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support.data import damage_images, encoded, jpeg, noise, pairs, write_tar
from tests.support.running import logged, losses, refused, train, train_words, vlp, weights
from vlp.data import feature_cache
from vlp.data.batch import Inputs
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.shards.reader import ShardReader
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


@pytest.mark.slow
class TestFeatureCache:
    @pytest.fixture
    def encoded_rows(self, fresh_cache, monkeypatch):
        rows, decode = [], feature_cache._Decoder.__getitem__

        def counting(decoder, index):
            rows.append(len(decoder.parts[index][1]))
            return decode(decoder, index)

        monkeypatch.setattr(feature_cache._Decoder, "__getitem__", counting)
        return rows

    def lit(self, shards, tower, run_dir, *overrides):
        return train("tiny/lit", shards, run_dir, f"init_from={tower}", "train.steps=8", *overrides)

    def test_each_image_is_encoded_once_and_a_cut_cache_carries_on(
        self, shards, tower, tmp_path, encoded_rows, fresh_cache
    ):
        self.lit(shards, tower, tmp_path / "a")
        self.lit(shards, tower, tmp_path / "b", "train.seed=1")
        assert sum(encoded_rows) == 90
        lost = max(fresh_cache.glob("features/*/*.npy"), key=lambda path: path.stat().st_size)
        lost.write_bytes(lost.read_bytes()[:-200])
        self.lit(shards, tower, tmp_path / "c")
        assert sum(encoded_rows) == 90 + 25
        assert losses(tmp_path / "a") == losses(tmp_path / "c")

    def test_steps_read_no_shard_and_damaged_captions_are_cached_again(
        self, shards, tower, tmp_path, encoded_rows, fresh_cache, monkeypatch
    ):
        reads, fetch = [], ShardReader._fetch
        monkeypatch.setattr(ShardReader, "_fetch", lambda *at: reads.append(at) or fetch(*at))
        self.lit(shards, tower, tmp_path / "a")
        reads.clear()
        self.lit(shards, tower, tmp_path / "b")
        assert reads == []
        first, second, *_ = fresh_cache.glob("features/*/*.texts")
        first.write_bytes(first.read_bytes()[:-1])
        self.lit(shards, tower, tmp_path / "cut")
        assert len(reads) == sum(encoded_rows) - 90 in (15, 25)  # One shard is read once.
        second.unlink()
        self.lit(shards, tower, tmp_path / "lost")
        assert losses(tmp_path / "b") == losses(tmp_path / "cut") == losses(tmp_path / "lost")

    def test_cached_captions_are_as_good_or_as_bad_as_the_shards(
        self, tower, tmp_path, fresh_cache
    ):
        members = pairs(range(400))
        odd = {"bad": b"caf\xe9", "marked": "\ufeffa café 猫".encode(), "silent": None}
        for key, text in odd.items():
            members += [(f"{key}.jpg", jpeg(0)), *([(f"{key}.txt", text)] if text else [])]
        folder = write_tar(tmp_path / "shards/a.tar", members).parent
        cached = self.lit(folder, tower, tmp_path / "a", "train.steps=14")
        (texts,) = fresh_cache.glob("features/*/*.texts")
        texts.unlink()
        plain = self.lit(folder, tower, tmp_path / "b", "train.steps=14")
        assert cached["damaged"] == plain["damaged"] >= 2
        assert losses(tmp_path / "a") == losses(tmp_path / "b")

    def test_it_is_keyed_by_weights_preprocessing_and_shards(
        self, shards, tower, tmp_path, encoded_rows
    ):
        self.lit(shards, tower, tmp_path / "a")
        self.lit(shards, tower, tmp_path / "b", "model.image.crop_fraction=0.8")
        train("tiny/superclass", shards, tmp_path / "other", "train.steps=1")
        self.lit(shards, tmp_path / "other", tmp_path / "c")
        vlp("shards", "build", shards, "--out", tmp_path / "shuffled", "--seed", 5)
        self.lit(tmp_path / "shuffled", tower, tmp_path / "d")
        assert sum(encoded_rows) == 4 * 90

    def test_a_single_pass_and_fresh_crops_skip_it(self, shards, tower, tmp_path, encoded_rows):
        self.lit(shards, tower, tmp_path / "a", "train.steps=2")
        self.lit(shards, tower, tmp_path / "b", "objective.fresh_crops=true")
        assert not encoded_rows
        assert losses(tmp_path / "a")[0] != losses(tmp_path / "b")[0]

    def test_without_room_for_it_the_result_is_the_same(
        self, rotten, tower, tmp_path, encoded_rows, monkeypatch, capsys
    ):
        with monkeypatch.context() as patch:
            patch.setattr(feature_cache.FeatureCache, "bytes_free", lambda _: 1000)
            plain = self.lit(rotten, tower, tmp_path / "a")
        assert "encoded at every step" in capsys.readouterr().err
        assert not encoded_rows
        assert self.lit(rotten, tower, tmp_path / "b")["damaged"] == plain["damaged"] > 0
        np.testing.assert_allclose(losses(tmp_path / "a"), losses(tmp_path / "b"), rtol=1e-4)

    def test_a_rotten_copy_does_not_spoil_the_healthy_shards_features(
        self, tower, tmp_path, fresh_cache
    ):
        healthy = write_tar(tmp_path / "healthy/a.tar", pairs(range(200))).parent
        vlp("shards", "index", healthy)
        rotten = shutil.copytree(healthy, tmp_path / "rotten")
        damage_images(
            rotten / "a.tar", 1, skip=21
        )  # between the places that staleness is probed at
        # 256 positions visit each of the 200 samples once or twice.
        assert self.lit(rotten, tower, tmp_path / "a")["damaged"] in (1, 2)
        assert self.lit(healthy, tower, tmp_path / "b")["damaged"] == 0
        assert len(list(fresh_cache.glob("features/*/*.npy"))) == 1
