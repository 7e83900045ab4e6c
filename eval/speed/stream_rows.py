"""How long one of 1,024 ranks takes to find its place among 1.28 billion samples."""

import pickle
import tempfile
import time
from pathlib import Path

from measure import Row, Settings, in_new_process, megabytes, reset_peak

from vlp.data.corpus import Corpus, DataSettings
from vlp.data.loader import Layout
from vlp.data.shards import index_files
from vlp.data.shards.scan import Contents

SHARDS, SAMPLES_IN_A_SHARD = 128_000, 10_000


def _seek(folder: str) -> tuple[float, float]:
    """Rank 0's work (read the index, check each file), then what any rank does with its result."""
    before, started = reset_peak(), time.perf_counter()
    corpus = Corpus.open(DataSettings(train=folder, lanes=64), needs_captions=True)
    order = pickle.loads(pickle.dumps(corpus)).order(seed=0)
    shards, _ = order.locate(order.batch(70_000, 16_384)[Layout(16_384, 1024, 1000).own])
    assert (order.orders[0].samples, len(shards)) == (SHARDS * SAMPLES_IN_A_SHARD, 16)
    return time.perf_counter() - started, megabytes("VmHWM") - before


def seek(_: Settings) -> list[Row]:
    count = SAMPLES_IN_A_SHARD
    entry = Contents(0, count, count, 0, 0, {"caption": count, "url": count}, "0" * 16, "0" * 16)
    names = [f"{number:08d}.tar" for number in range(SHARDS)]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            Path(folder, name).touch()
        manifest = index_files.manifest_text(dict.fromkeys(names, entry))
        Path(folder, index_files.MANIFEST).write_text(manifest)
        taken, peak = in_new_process(_seek, folder)
    return [
        Row("seek_time", "the budget", "s", taken, 10),
        Row("seek_memory", "the budget", "MB", peak, 500),
    ]


ROWS = {"seek": seek}
