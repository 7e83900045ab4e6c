"""Shards behind a network: fetching ahead, stored spans, and reads that overlap decoding."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.data import damage_images, pairs, write_tar
from tests.support.running import PATIENCE, vlp
from tests.support.servers import http_server
from vlp.data import fetcher
from vlp.data.batch import Inputs
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.loader import Layout, load_steps
from vlp.data.shards import index, reader
from vlp.data.shards.reader import ShardReader
from vlp.data.stream import Stream
from vlp.data.views import RandomView

pytestmark = pytest.mark.usefixtures("fresh_cache")
CPU = torch.device("cpu")


def stream_of(source, **settings):
    corpus = Corpus.open(DataSettings(train=str(source), **settings), True)
    return Stream(corpus, Inputs((RandomView(8),)), 0)


@pytest.fixture(scope="module")
def small_shards(tmp_path_factory):
    """40 indexed shards of 2 samples."""
    folder = tmp_path_factory.mktemp("small")
    for number in range(40):
        write_tar(folder / f"{number:02d}.tar", pairs([2 * number, 2 * number + 1]))
    vlp("shards", "index", folder)
    return folder


@pytest.fixture
def scans(monkeypatch):
    made, scan = [], index.scan
    monkeypatch.setattr(index, "scan", lambda *given: made.append(1) or scan(*given))
    return made


class TestFetcher:
    @pytest.mark.slow
    def test_16_downloads_run_at_once_before_the_first_step_is_asked_for(self, small_shards):
        under_way, all_started, may_end = [], threading.Event(), threading.Event()

        def hold(name):
            if name.endswith(".tar"):
                under_way.append(name)
                if len(under_way) >= 16:
                    all_started.set()
                may_end.wait(PATIENCE)

        with http_server(small_shards, before_get=hold) as server:
            stream = stream_of(server.url)
            with load_steps(stream, Layout(80), range(1), CPU, 0, 0) as steps:
                assert all_started.wait(PATIENCE)
                may_end.set()
                [batch] = next(steps)
        assert torch.equal(batch.views[0], stream_of(small_shards).batch(batch.positions).views[0])
        assert sorted(under_way) == sorted(path.name for path in small_shards.glob("*.tar"))

    @pytest.fixture
    def asked(self, monkeypatch):
        shards = []
        monkeypatch.setattr(fetcher.Fetcher, "_ask_for", lambda _, shard: shards.append(shard))
        return shards

    def test_it_keeps_a_window_ahead_of_what_the_workers_prefetch(self, small_shards, asked):
        """A window is 2 steps here, and the workers are 4 steps ahead of the loop."""
        with http_server(small_shards) as server:
            stream = stream_of(server.url, lanes=1, open_shards=2)
            with load_steps(stream, Layout(2), range(3, 40), CPU, 2, PATIENCE) as steps:
                for step, _ in enumerate(islice(steps, 6), 3):
                    shards, _ = stream.order.locate(np.arange(2 * 3, 2 * (step + 4 + 2 + 1)))
                    needed = {stream.shards[shard].file for shard in shards}
                    assert needed <= {shard.file for shard in asked}
                    assert len(asked) <= len(needed) + 2

    def test_each_epoch_asks_for_a_ranks_own_shards_and_none_past_the_end(
        self, small_shards, asked
    ):
        with http_server(small_shards) as server:
            stream = stream_of(server.url, lanes=2, open_shards=4)
        rows, steps = slice(2, 4), range(50)
        ahead = fetcher.Fetcher(stream, 4, rows, steps, lead=0)
        for step in steps:
            ahead.look_ahead(step)
        positions = np.concatenate([stream.order.batch(step, 4, rows) for step in steps])
        needed = {stream.shards[shard].file for shard in stream.order.locate(positions)[0]}
        assert {shard.file for shard in asked} == needed
        assert len(needed) < len(asked) <= 50


class TestStoredSpans:
    def test_those_beside_remote_shards_are_fetched_once_and_spare_the_scan(self, shards, scans):
        with http_server(shards) as server:
            first, second = (stream_of(server.url).batch(np.arange(90)) for _ in range(2))
        assert not scans
        assert [count for name, count in server.gets.items() if name.endswith(".spans")] == [1] * 4
        assert not first.damage
        assert torch.equal(second.views[0], stream_of(shards).batch(np.arange(90)).views[0])

    def test_absent_damaged_and_foreign_ones_give_way_to_a_scan(self, shards, scans, tmp_path):
        site = shutil.copytree(shards, tmp_path / "site")
        absent, cut, foreign, sound = sorted(site.glob("vlp-index/*.spans"))
        shutil.move(absent, foreign)
        cut.write_bytes(cut.read_bytes()[:-8])
        with http_server(site) as server:
            batch = stream_of(server.url).batch(np.arange(90))
        assert len(scans) == 3
        assert server.gets[f"vlp-index/{sound.name}"] == 1
        assert torch.equal(batch.views[0], stream_of(shards).batch(np.arange(90)).views[0])

    def test_of_readers_that_meet_a_shard_together_one_scans_it(
        self, shards, tmp_path, monkeypatch
    ):
        bare = shutil.copytree(shards, tmp_path / "bare", ignore=shutil.ignore_patterns("*.spans"))
        found, scans, scan = index.open_shards(str(bare)), [], index.scan

        def slow_scan(*given):
            scans.append(1)
            time.sleep(0.2)
            return scan(*given)

        monkeypatch.setattr(index, "scan", slow_scan)
        with ThreadPoolExecutor(4) as pool:
            keys = set(pool.map(lambda _: ShardReader(found).read(0, 3).key, range(4)))
        assert len(keys) == len(scans) == 1


class TestReads:
    @pytest.fixture
    def opened(self, shards):
        """A stream whose shards are open, so that each further read is a sample's."""
        stream = stream_of(shards)
        stream.batch(np.arange(90))
        return stream

    def test_after_two_slow_reads_the_others_run_together(self, opened, monkeypatch):
        expected, pread = opened.batch(np.arange(18)), os.pread
        together, reads = threading.Barrier(8, timeout=PATIENCE), []

        def slow_pread(*given):
            reads.append(given)
            time.sleep(0.002)
            if len(reads) > 2:
                together.wait()
            return pread(*given)

        monkeypatch.setattr(os, "pread", slow_pread)
        assert torch.equal(opened.batch(np.arange(18)).views[0], expected.views[0])
        assert len(reads) == 18

    @pytest.mark.parametrize(
        ("slow", "inline"), [((), 90), ((0, 30, 60), 90), ((40, 42, 44, 46), 47)]
    )
    def test_only_frequent_slow_reads_start_threads(self, opened, monkeypatch, slow, inline):
        threads, pread = [], os.pread

        def noted_pread(*given):
            threads.append(threading.get_ident())
            return pread(*given)

        def clock():
            """A second passes in each of the `slow` reads, and no time in the others."""
            return sum(read < len(threads) for read in slow)

        monkeypatch.setattr(reader, "time", SimpleNamespace(perf_counter=clock))
        monkeypatch.setattr(os, "pread", noted_pread)
        opened.batch(np.arange(90))
        assert (threads.count(threading.get_ident()), len(threads)) == (inline, 90)

    def test_threads_read_a_bounded_way_ahead(self, shards, monkeypatch):
        monkeypatch.setattr(reader, "_SLOW_READ_SECONDS", 0)
        source = ShardReader(index.open_shards(str(shards)))
        places = source.places()
        list(islice(source.read_each(places), 3))
        assert len(list(places)) == 90 - 3 - reader._READS_AHEAD

    @pytest.mark.parametrize("has_pread", [True, False])
    def test_threads_give_the_same_batch_with_damage_and_few_open_files(
        self, shards, tmp_path, monkeypatch, has_pread
    ):
        rotten = shutil.copytree(shards, tmp_path / "rotten")
        damage_images(rotten / "shard-000001.tar", 2)
        stream = stream_of(rotten)
        monkeypatch.setattr(reader, "_SLOW_READ_SECONDS", PATIENCE)
        expected = stream.batch(np.arange(90))
        monkeypatch.setattr(reader, "_SLOW_READ_SECONDS", 0)
        if not has_pread:
            monkeypatch.delattr(os, "pread")
        stream._reader = ShardReader(stream.shards, keep_open=1)
        batch = stream.batch(np.arange(90))
        assert len(batch.damage) == 2
        assert batch.damage == expected.damage
        assert torch.equal(batch.views[0], expected.views[0])

    def test_an_error_in_a_thread_reaches_the_caller(self, shards, tmp_path, monkeypatch):
        monkeypatch.setattr(reader, "_SLOW_READ_SECONDS", 0)
        copy = shutil.copytree(shards, tmp_path / "copy")
        source = ShardReader(index.open_shards(str(copy)))
        (copy / "shard-000001.tar").unlink()
        samples = source.read_each(source.places())
        assert len(list(islice(samples, 25))) == 25
        with pytest.raises(FileNotFoundError, match="shard-000001"):
            next(samples)
