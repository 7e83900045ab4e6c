import os
import re
import shutil

import fsspec
import pytest

from tests.support.data import pairs, write_tar
from tests.support.running import (
    VLP,
    assert_close_losses,
    assert_identical,
    deepspeed,
    refused,
    run,
    train,
    train_words,
    vlp,
)
from tests.support.servers import http_server, s3_server
from vlp.data.shards import storage

pytestmark = pytest.mark.usefixtures("fresh_cache")
EPOCH = ["train.epochs=1", "train.batch_size=10"]


@pytest.fixture(scope="module")
def from_disk(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk") / "run"
    train("tiny/superclass", shards, folder, *EPOCH)
    return folder


@pytest.fixture(scope="module")
def s3(shards, tmp_path_factory):
    log = tmp_path_factory.mktemp("s3") / "log"
    with s3_server(log) as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        fsspec.filesystem("s3").put(str(shards), "bucket/shards", recursive=True)
        yield log


@pytest.mark.slow
def test_two_ranks_read_a_server_that_drops_connections_and_fetch_each_byte_once(
    shards, from_disk, tmp_path
):
    with http_server(shards, drop_after=50_000, busy_answers=1) as server:
        words = train_words(
            "tiny/superclass", server.url, tmp_path / "run", *EPOCH, "data.workers=2"
        )
        run([*deepspeed(2), *words])
    assert_close_losses(tmp_path / "run", from_disk)
    for shard in shards.glob("*.tar"):
        assert server.sent[shard.name] <= 1.2 * shard.stat().st_size
        assert 3 < server.requests[shard.name] <= 6


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [True, False])
def test_shards_with_no_index_are_fetched_once_too(shards, from_disk, tmp_path, ranges):
    bare = shutil.copytree(shards, tmp_path / "bare", ignore=shutil.ignore_patterns("vlp-*"))
    with http_server(bare, ranges=ranges) as server:
        train(
            "tiny/superclass", server.url + "/shard-{000000..000003}.tar", tmp_path / "run", *EPOCH
        )
    assert_identical(tmp_path / "run", from_disk)
    assert server.sent == {shard.name: shard.stat().st_size for shard in bare.glob("*.tar")}


@pytest.mark.slow
def test_s3_gives_the_same_losses_in_one_request_for_each_shard(s3, from_disk, tmp_path):
    seen = len(s3.read_text())
    run(
        [
            *deepspeed(2),
            *train_words("tiny/superclass", "s3://bucket/shards", tmp_path / "run", *EPOCH),
        ]
    )
    assert_close_losses(tmp_path / "run", from_disk)
    fetched = re.findall(r"GET /bucket/shards/(\S+\.tar) ", s3.read_text()[seen:])
    assert sorted(fetched) == [f"shard-{number:06d}.tar" for number in range(4)]


def test_s3_patterns_indexing_and_errors(s3, shards):
    fsspec.filesystem("s3").put(str(shards / "shard-000003.tar"), "bucket/bare/a.tar")
    assert vlp("shards", "inspect", "s3://bucket/shards/*[01].tar")["samples"] == 50
    assert vlp("shards", "index", "s3://bucket/bare")["index"] == [
        "s3://bucket/bare/vlp-index.json"
    ]
    assert fsspec.filesystem("s3").cat_file("bucket/bare/vlp-index/a.tar.spans") == (
        (shards / "vlp-index/shard-000003.tar.spans").read_bytes()
    )
    assert storage.filesystem("s3://bucket").s3.meta.config.max_pool_connections == 16
    assert "Missing shards" in refused("shards", "inspect", "s3://bucket/bare/b.tar")
    assert "no shards" in refused("shards", "inspect", "s3://no-such-bucket/x")


@pytest.mark.slow
def test_a_fresh_machine_resumes_from_the_mirror(s3, shards, from_disk, tmp_path):
    mirrored = [*EPOCH, "train.mirror=s3://bucket/mirror", "train.checkpoint_every=3"]
    train("tiny/superclass", shards, tmp_path / "first", *mirrored)
    remote = fsspec.filesystem("s3", use_listings_cache=False)
    assert [name[-1] for name in remote.glob("bucket/mirror/step-*")] == ["6", "9"]
    remote.pipe_file("bucket/mirror/step-00000009/weights.safetensors", b"damaged")
    done = run(
        [*VLP, "train", *train_words("tiny/superclass", shards, tmp_path / "second", *mirrored)]
    )
    assert "step-00000009 is damaged" in done.stderr
    assert "Resuming after step 6" in done.stderr
    assert_identical(tmp_path / "second", from_disk)


def test_retries_are_bounded_and_a_signed_query_stays_private(shards, monkeypatch):
    monkeypatch.setenv("VLP_RETRY_SECONDS", "0.2")
    with http_server(shards, drop_after=0) as server:
        message = refused("shards", "inspect", f"{server.url}/shard-000000.tar?signature=secret")
        assert "Missing shards" in refused("shards", "inspect", f"{server.url}/absent.tar")
    assert "shard-000000.tar" in message and "VLP_RETRY_SECONDS" in message
    assert "secret" not in message


def test_a_replaced_remote_shard_is_fetched_again(tmp_path):
    shard = write_tar(tmp_path / "site/a.tar", pairs(range(2)))
    with http_server(shard.parent) as server:
        assert vlp("shards", "inspect", f"{server.url}/a.tar")["samples"] == 2
        write_tar(shard, pairs(range(3)))
        os.utime(shard, (1, 1))
        assert vlp("shards", "inspect", f"{server.url}/a.tar")["samples"] == 3


def test_the_local_copies_keep_to_their_limit(
    shards, from_disk, tmp_path, fresh_cache, monkeypatch
):
    monkeypatch.setenv("VLP_SHARD_CACHE_GB", "0.0003")
    with http_server(shards) as server:
        vlp("shards", "inspect", server.url)
        assert 0 < sum(path.stat().st_size for path in fresh_cache.glob("shards/*.tar")) <= 300_000
        train("tiny/superclass", server.url, tmp_path / "run", *EPOCH)
    assert_identical(tmp_path / "run", from_disk)
