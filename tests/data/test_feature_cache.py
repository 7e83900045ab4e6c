"""The one cache of frozen encoders' features, as training fills it and evaluation shares it."""

import json
import os
import shutil
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.support.data import damage_images, jpeg, pairs, write_tar
from tests.support.running import finish, free_port, losses, started, train, train_words, vlp
from vlp.data.features.image_cache import FeatureCache
from vlp.data.features.store import FeatureStore
from vlp.data.shards.reader import ShardReader
from vlp.models.text.pretrained import LibraryText

pytestmark = pytest.mark.slow


@pytest.fixture
def encoded_rows(fresh_cache, monkeypatch):
    rows, add = [], FeatureStore.add

    def counting(store, keys, values):
        rows.extend([len(keys)] * (store.folder.name != "unreadable"))
        add(store, keys, values)

    monkeypatch.setattr(FeatureStore, "add", counting)
    return rows


@pytest.fixture
def shard_reads(monkeypatch):
    reads, fetch = [], ShardReader._fetch
    monkeypatch.setattr(ShardReader, "_fetch", lambda *at: reads.append(at) or fetch(*at))
    return reads


@pytest.fixture
def lit(tower):
    def trained(shards, run_dir, *overrides):
        keys = [f"init_from={tower}", "train.steps=8", "engine.name=torch", *overrides]
        return train("tiny/lit", shards, run_dir, "objective.vocabulary=seen", *keys)

    return trained


@pytest.fixture
def rotten(tmp_path):
    members = [
        *pairs(range(197)),
        *((f"bad{n}.{x}", f"no {n}") for n in (1, 2) for x in ("jpg", "txt")),
    ]
    return write_tar(tmp_path / "rotten/a.tar", members).parent


def stored(cache):
    return sorted(cache.glob("features/*/*.safetensors"))


def test_each_image_is_encoded_once_and_a_cut_cache_carries_on(
    shards, lit, tmp_path, encoded_rows, fresh_cache
):
    lit(shards, tmp_path / "a")
    lit(shards, tmp_path / "b", "train.seed=1")
    assert sum(encoded_rows) == 90
    lost = stored(fresh_cache)[0]
    rows = len(load_file(lost)["keys"])
    lost.write_bytes(lost.read_bytes()[:-200])
    lit(shards, tmp_path / "c")
    assert sum(encoded_rows) == 90 + rows
    np.testing.assert_allclose(losses(tmp_path / "a"), losses(tmp_path / "c"), rtol=1e-5)


def test_training_and_evaluation_find_each_others_features(
    shards, lit, tower, tmp_path, encoded_rows
):
    assert vlp("eval", "retrieval", tower, shards, "--limit", 30)["encoded_images"] == 30
    lit(shutil.copytree(shards, tmp_path / "moved"), tmp_path / "run")
    assert sum(encoded_rows) == 90
    cached = vlp("eval", "retrieval", tmp_path / "run", shards)
    fresh = vlp("eval", "retrieval", tmp_path / "run", shards, "--no-cache")
    assert (cached["encoded_images"], cached["metrics"]) == (0, fresh["metrics"])


def test_steps_read_no_shard_and_damaged_captions_are_listed_again(
    shards, lit, tmp_path, encoded_rows, fresh_cache, shard_reads
):
    lit(shards, tmp_path / "a")
    shard_reads.clear()
    lit(shards, tmp_path / "b")
    assert shard_reads == []
    first, second, *_ = fresh_cache.glob("captions/*")
    first.write_bytes(first.read_bytes()[:-1])
    lit(shards, tmp_path / "cut")
    assert len(shard_reads) in (15, 25)  # One shard is read once.
    second.unlink()
    lit(shards, tmp_path / "lost")
    assert sum(encoded_rows) == 90
    assert losses(tmp_path / "b") == losses(tmp_path / "cut") == losses(tmp_path / "lost")


def test_cached_captions_are_as_good_or_as_bad_as_the_shards(lit, tmp_path, monkeypatch):
    members = pairs(range(400))
    odd = {"bad": b"caf\xe9", "marked": "\ufeffa café 猫".encode(), "silent": None}
    for key, text in odd.items():
        members += [(f"{key}.jpg", jpeg(0)), *([(f"{key}.txt", text)] if text else [])]
    folder = write_tar(tmp_path / "shards/a.tar", members).parent
    cached = lit(folder, tmp_path / "a", "train.steps=14")
    monkeypatch.setattr(FeatureCache, "bytes_free", lambda _: -1)
    plain = lit(folder, tmp_path / "b", "train.steps=14")
    assert cached["damaged"] == plain["damaged"] >= 2
    np.testing.assert_allclose(losses(tmp_path / "a"), losses(tmp_path / "b"), rtol=1e-4)


def test_it_is_keyed_by_weights_preprocessing_and_images(shards, lit, tmp_path, encoded_rows):
    lit(shards, tmp_path / "a")
    lit(shards, tmp_path / "b", "model.image.crop_fraction=0.8")
    train("tiny/superclass", shards, tmp_path / "other", "train.steps=1", "engine.name=torch")
    lit(shards, tmp_path / "c", f"init_from={tmp_path / 'other'}")
    vlp("shards", "build", shards, "--out", tmp_path / "shuffled", "--seed", 5)
    lit(tmp_path / "shuffled", tmp_path / "d")
    assert sum(encoded_rows) == 3 * 90


def test_a_single_pass_and_fresh_crops_skip_it(shards, lit, tmp_path, encoded_rows):
    lit(shards, tmp_path / "a", "train.steps=2")
    lit(shards, tmp_path / "b", "objective.fresh_crops=true")
    assert not encoded_rows
    assert losses(tmp_path / "a")[0] != losses(tmp_path / "b")[0]


def test_without_room_for_it_the_result_is_the_same(
    rotten, lit, tmp_path, encoded_rows, shard_reads, monkeypatch, capsys
):
    keys = "data.max_damaged=0.1"
    with monkeypatch.context() as patch:
        patch.setattr(FeatureCache, "bytes_free", lambda _: 1000)
        plain = lit(rotten, tmp_path / "a", keys)
    assert "encoded at every step" in capsys.readouterr().err
    assert not encoded_rows
    assert lit(rotten, tmp_path / "b", keys)["damaged"] == plain["damaged"] > 0
    np.testing.assert_allclose(losses(tmp_path / "a"), losses(tmp_path / "b"), rtol=1e-4)
    shard_reads.clear()
    lit(rotten, tmp_path / "c", keys)
    assert shard_reads == []  # The bad images are not tried again.


def test_a_rotten_copy_does_not_spoil_the_healthy_shards_features(lit, tmp_path, encoded_rows):
    healthy = write_tar(tmp_path / "healthy/a.tar", pairs(range(200))).parent
    vlp("shards", "index", healthy)
    rotten = shutil.copytree(healthy, tmp_path / "rotten")
    damage_images(rotten / "a.tar", 1, skip=21)  # between the places that staleness is probed at
    # 256 positions visit each of the 200 samples once or twice.
    assert lit(rotten, tmp_path / "a")["damaged"] in (1, 2)
    assert lit(healthy, tmp_path / "b")["damaged"] == 0
    assert sum(encoded_rows) == 200


def test_a_frozen_text_encoder_runs_once_for_each_caption(
    shards, lit, text_encoder, tmp_path, fresh_cache, monkeypatch
):
    encoded, pooled = [], LibraryText.pooled
    monkeypatch.setattr(LibraryText, "pooled", lambda m, t: encoded.append(len(t)) or pooled(m, t))
    keys = [f"model.text={text_encoder}", "objective.unlocked_text_groups=1", "train.steps=9"]
    lit(shards, tmp_path / "a", *keys)
    rows = (shards.parent / "train.csv").read_text().splitlines()[1:]
    assert len({row.partition(",")[2] for row in rows}) <= sum(encoded) <= len(rows) + 1
    encoded.clear()
    lit(shards, tmp_path / "b", *keys)
    assert encoded == [1]  # It finds the width.
    monkeypatch.setattr("vlp.data.features.store.bytes_free", lambda: -(10**9))
    lit(shards, tmp_path / "live", *keys)
    assert sum(encoded) >= 9 * 32
    np.testing.assert_allclose(losses(tmp_path / "a"), losses(tmp_path / "live"), rtol=1e-4)


COUNTING_RANK = """
import json, sys
from vlp.data.features.store import FeatureStore
from vlp.train import train

rows, add = [], FeatureStore.add
FeatureStore.add = lambda store, keys, values: rows.append(len(keys)) or add(store, keys, values)
recipe, *keys = json.loads(sys.argv[1])
train(recipe, keys)
print(sum(rows))
"""


def test_machines_with_caches_of_their_own_encode_each_image_once(
    shards, lit, tower, tmp_path, fresh_cache
):
    keys = [f"init_from={tower}", "train.steps=8", "objective.vocabulary=seen"]
    words = train_words("tiny/lit", shards, tmp_path / "two", *keys)
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    with ExitStack() as stack:
        machines = [
            stack.enter_context(
                started(
                    [sys.executable, "-c", COUNTING_RANK, json.dumps(words)],
                    env=os.environ | job | {"RANK": rank, "VLP_CACHE": str(tmp_path / rank)},
                )
            )
            for rank in "01"
        ]
        ends = [*map(finish, machines)]
    assert [each.returncode for each in ends] == [0, 0], ends
    counts = [int(each.stdout.split()[-1]) for each in ends]
    assert sum(counts) == 90 and min(counts) >= 40
    first, second = ([path.name for path in stored(tmp_path / rank)] for rank in "01")
    assert first == second
    lit(shards, tmp_path / "one")
    np.testing.assert_allclose(losses(tmp_path / "two"), losses(tmp_path / "one"), rtol=1e-4)
