"""A store that throttles, fails or lies is waited out, and its secrets are never stored."""

import shutil
import signal
import socket
import time
from email.utils import formatdate

import pytest

from tests.support.data import tree
from tests.support.running import (
    VLP,
    assert_identical,
    deepspeed,
    finish,
    logged,
    quick,
    quick_words,
    refused,
    run,
    started,
    train_words,
    vlp,
    wait_for,
)
from tests.support.servers import http_server
from vlp import InputError
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.shards import retries, storage
from vlp.errors import Interrupted, redacted

pytestmark = pytest.mark.usefixtures("fresh_cache")
# With two shards open at a time, the last ones are first needed halfway through the run.
EPOCH = ["train.steps=9", "train.batch_size=10", "data.open_shards=2"]
RECIPE = "tiny/dcl"  # It counts no tokens, and so reads no shard before its first step.


@pytest.fixture(scope="module")
def from_disk(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk") / "run"
    quick(RECIPE, shards, folder, *EPOCH)
    return folder


@pytest.fixture(scope="module")
def last_shard(shards):
    """The name of the shard that the run needs last."""
    corpus = Corpus.open(DataSettings(train=str(shards), open_shards=2), needs_captions=False)
    order = corpus.order(0)
    met = [n for step in range(9) for n in order.locate(order.batch(step, 10))[0].tolist()]
    last = max(set(met), key=met.index)
    assert met.index(last) >= 20
    return corpus.shards[last].file.name


def throttle(server, name, until, headers=None):
    """Answer 429 to downloads of a shard while `until()` is false. Returns the times of those."""
    times = []

    def refuse(path):
        # Its size is asked for once, before the first step.
        if name in path and server.requests[name] > 1 and not until():
            times.append(time.monotonic())
            return 429, headers or {}

    server.refuse = refuse
    return times


@pytest.mark.slow
def test_a_run_outlasts_30_seconds_of_throttling(shards, from_disk, last_shard, tmp_path):
    with http_server(shards) as server:
        times = throttle(server, last_shard, lambda: times and time.monotonic() > times[0] + 30)
        # The wait is longer than a silent worker is allowed to be.
        quick(RECIPE, server.url, tmp_path / "run", *EPOCH, "data.workers=1", "engine.timeout=10")
    assert 5 < len(times) < 15
    assert_identical(tmp_path / "run", from_disk)


@pytest.mark.slow
def test_two_ranks_save_in_a_longer_outage_and_resume_to_the_same_bits(
    shards, last_shard, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLP_RETRY_SECONDS", "2")
    with http_server(shards) as server:
        words = train_words(RECIPE, server.url, tmp_path / "run", *EPOCH, "data.workers=1")
        throttle(server, last_shard, lambda: False)
        done = run([*deepspeed(2), *words], code=75)
        assert f"Cannot read {server.url}/{last_shard}" in done.stderr
        (saved,) = (tmp_path / "run/checkpoints").iterdir()
        assert saved.name == f"step-{logged(tmp_path / 'run')[-1]['step']:08d}" != "step-00000009"
        server.refuse = lambda _: None
        run([*deepspeed(2), *words])
    run([*deepspeed(2), *train_words(RECIPE, shards, tmp_path / "disk", *EPOCH)])
    assert_identical(tmp_path / "run", tmp_path / "disk")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stop_signal_ends_the_wait_and_saves(shards, from_disk, last_shard, tmp_path, workers):
    with http_server(shards) as server:
        times = throttle(server, last_shard, lambda: False)
        words = quick_words(RECIPE, server.url, tmp_path / "run", *EPOCH, f"data.workers={workers}")
        with started([*VLP, "train", *words]) as process:
            wait_for(lambda: len(times) > 4 and logged(tmp_path / "run"), process)
            process.send_signal(signal.SIGTERM)
            assert finish(process, patience=60).returncode == 75
        assert list((tmp_path / "run/checkpoints").iterdir())
        server.refuse = lambda _: None
        vlp("train", *words)
    assert_identical(tmp_path / "run", from_disk)


@pytest.mark.slow
@pytest.mark.parametrize("spelled", [lambda: "2", lambda: formatdate(time.time() + 3, usegmt=True)])
def test_retry_after_is_honoured(shards, spelled):
    times = []

    def refuse(_):
        times.append(time.monotonic())
        return (503, {"Retry-After": spelled()}) if len(times) == 1 else None

    with http_server(shards) as server:
        server.refuse = refuse
        assert storage.read_small(f"{server.url}/vlp-build.json")
    assert len(times) == 2 and times[1] - times[0] >= 2


def test_a_wait_beyond_the_limit_is_not_begun(shards):
    with http_server(shards) as server:
        server.refuse = lambda _: (429, {"Retry-After": "3600"})
        with pytest.raises(Interrupted, match=r"HTTP 429 \(tries: 1\)"):
            storage.read_small(f"{server.url}/vlp-build.json")


def test_a_host_that_never_answered_is_a_mistake_and_no_outage(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_WAIT", 0.001)
    monkeypatch.setattr(retries, "_answering_hosts", set())
    with socket.socket() as deaf, pytest.raises(InputError, match="tries: 6") as raised:
        deaf.bind(("127.0.0.1", 0))
        vlp("shards", "inspect", f"http://127.0.0.1:{deaf.getsockname()[1]}/a.tar")
    assert raised.value.exit_code == 2


LIES = {
    "a page": lambda _: b"<html>Please log in</html>",
    "a long page": lambda data: b"<html>".ljust(len(data)),
    "flipped bytes": lambda data: data[:700] + bytes([data[700] ^ 1]) + data[701:],
}


@pytest.mark.slow
@pytest.mark.parametrize("lie", LIES)
def test_one_bad_download_is_fetched_again(shards, from_disk, last_shard, tmp_path, lie):
    with http_server(shards) as server:
        server.tamper = lambda name, data: (
            LIES[lie](data) if name == last_shard and server.gets[name] == 1 else data
        )
        quick(RECIPE, server.url, tmp_path / "run", *EPOCH, "data.max_damaged=0")
    assert_identical(tmp_path / "run", from_disk)
    assert server.gets[last_shard] == 2


@pytest.mark.slow
@pytest.mark.parametrize("lie", LIES)
def test_a_store_that_has_been_mended_is_read_again(shards, last_shard, tmp_path, monkeypatch, lie):
    monkeypatch.setenv("VLP_RETRY_SECONDS", "0.1")
    with http_server(shards) as server:
        words = ["shards", "build", server.url, "--out", tmp_path / "out"]
        server.tamper = lambda name, data: LIES[lie](data) if name == last_shard else data
        assert last_shard in refused(*words)
        server.tamper = lambda _, data: data
        assert vlp(*words)["samples"] == 90


@pytest.mark.slow
def test_a_shard_that_is_damaged_at_its_store_is_fetched_twice_and_no_more(
    shards, last_shard, tmp_path
):
    with http_server(shards) as server:
        server.tamper = lambda name, data: (
            LIES["flipped bytes"](data) if name == last_shard else data
        )
        three_epochs = [*EPOCH, "train.steps=27", "data.workers=2"]
        assert quick(RECIPE, server.url, tmp_path / "run", *three_epochs)["damaged"] == 3
    assert server.gets[last_shard] == 2


def test_a_hub_shard_of_equal_size_is_told_apart_by_its_content():
    first, second = (storage.describe("hf://a/b.tar", {"size": 9, "blob_id": n}) for n in "12")
    assert first != second


def test_a_run_stores_no_secret_and_resumes_with_a_new_signature(
    shards, from_disk, last_shard, tmp_path, capsys
):
    valid = ["sig=SECRET1"]
    copy = shutil.copytree(shards, tmp_path / "site")

    def refuse(path):
        has_expired = last_shard in path and server.requests[last_shard] > 1 and len(valid) == 1
        return (403, {}) if valid[-1] not in path or has_expired else None

    with http_server(copy) as server:
        server.refuse = refuse
        url = server.url.replace("://", "://me:SECRET0@") + "/shard-{000000..000003}.tar?"
        message = refused("train", *quick_words(RECIPE, url + valid[0], tmp_path / "run", *EPOCH))
        assert "HTTP 403" in message and list((tmp_path / "run/checkpoints").iterdir())
        valid.append("sig=SECRET2")
        quick(RECIPE, url + valid[1], tmp_path / "run", *EPOCH)
    assert_identical(tmp_path / "run", from_disk)
    assert server.gets["vlp-index.json"]
    written = b"".join(tree(tmp_path / "run").values())
    assert b"SECRET" not in written + (message + capsys.readouterr().err).encode()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Read ftp://me:p@ss@host/a.tar.", "Read ftp://host/a.tar."),
        ("https://token@host/a?x=1&sig=a.b%3D. Check it", "https://host/a. Check it"),
        ("http://a/1.tar?s=1::http://a/2.tar?s=2", "http://a/1.tar::http://a/2.tar"),
        (
            "pipe:curl -H 'Authorization: Bearer abc' 'http://a/b?s=1'",
            "pipe:curl -H 'Authorization: Bearer ...' 'http://a/b'",
        ),
        ("pipe:curl -u me:abc http://a/b", "pipe:curl -u me:... http://a/b"),
        ("s3://a/shard-??.tar", None),
        ("hf://datasets/a/b@main/c.tar", None),
        ("abfs://container@account/a.tar", None),
        ("What is 1+1=?", None),
    ],
)
def test_only_secrets_are_left_out(text, shown):
    assert redacted({"a": [text, 1]}) == {"a": [shown or text, 1]}
