"""The share of its local rate that the loader keeps on a slow server and a slow file system.

A turn is one whole epoch with one worker, from an empty cache, with the loader's start. The delays
are added outside vlp: by the server, and by a library in front of libc's reads.
"""

import ctypes
import shutil
import subprocess
import tempfile
import threading
import time
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
import workloads
from measure import Row, Settings, Skipped, from_turns, in_new_process

from vlp.data.batch import Inputs
from vlp.data.build.encode import ImageOptions
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.loader import Layout, load_steps
from vlp.data.stream import Stream
from vlp.text.tokens import TextForm
from vlp.utils import host

REQUEST_SECONDS, READ_SECONDS = 0.020, 0.002
# Small shards make many requests, and the epoch passes through three shuffle windows.
SAMPLES, SHARD_SAMPLES, OPEN_SHARDS, BATCH = 3072, 64, 16, 256


class _SlowHandler(SimpleHTTPRequestHandler):
    def parse_request(self) -> bool:
        time.sleep(REQUEST_SECONDS)
        return super().parse_request()

    def log_message(self, *_: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # A connection beyond the default of 5 would wait for a second.


def _shards(settings: Settings) -> Path:
    image = ImageOptions(shortest_side=256)
    return workloads.flickr(settings, SAMPLES, image=image, shard_samples=SHARD_SAMPLES)


def _epoch_seconds(corpus: Corpus, scratch: Path) -> float:
    inputs = Inputs((corpus.settings.training_view(224),), (TextForm("sequence"),))
    inputs.texts[0](["The tokenizer loads once in a run."])
    with tempfile.TemporaryDirectory(dir=scratch) as cache, host.environment(VLP_CACHE=cache):
        stream, steps = Stream(corpus, inputs, 0), range(SAMPLES // BATCH)
        started = time.perf_counter()
        with load_steps(stream, Layout(BATCH), steps, torch.device("cpu"), 1, 600) as data:
            sound = sum(len(batch) - len(batch.damage) for [batch] in data)
            taken = time.perf_counter() - started
    if sound != corpus.samples:
        raise RuntimeError(f"The epoch gave {sound} sound samples of {corpus.samples}.")
    return taken


def _race(name: str, slow: str, local: Path, settings: Settings) -> Row:
    corpora = [
        Corpus.open(DataSettings(train=source, open_shards=OPEN_SHARDS), needs_captions=True)
        for source in (slow, str(local))
    ]
    turns = [
        [_epoch_seconds(corpus, settings.scratch) for corpus in corpora]
        for _ in range(1 if settings.quick else 5)
    ]
    return from_turns(name, "the local disk", SAMPLES, *zip(*turns, strict=True))


def slow_server(settings: Settings) -> list[Row]:
    shards = _shards(settings)
    with _Server(("127.0.0.1", 0), partial(_SlowHandler, directory=str(shards))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            return [in_new_process(_race, "loader_remote", url, shards, settings)]
        finally:
            server.shutdown()


def _race_with_slow_reads(slow: Path, local: Path, settings: Settings) -> Row:
    row = _race("loader_slow_reads", str(slow), local, settings)
    delayed = ctypes.CDLL(None).delayed_reads()
    if delayed < SAMPLES:
        raise RuntimeError(f"Only {delayed} reads were delayed, so the loader reads another way.")
    return replace(row, details={"delayed_reads": delayed})


def slow_reads(settings: Settings) -> list[Row]:
    if not (compiler := shutil.which("cc")):
        raise Skipped("it needs a C compiler")
    shards, folder = _shards(settings), workloads.new_folder(settings).resolve()
    slow, library = shutil.copytree(shards, folder / "shards"), folder / "slow_reads.so"
    source = Path(__file__).with_name("slow_reads.c")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    delay = {"SLOW_FOLDER": str(slow), "SLOW_MICROSECONDS": f"{READ_SECONDS * 1e6:.0f}"}
    with host.environment(**delay, LD_PRELOAD=str(library)):
        return [in_new_process(_race_with_slow_reads, slow, shards, settings)]


ROWS = {"loader_remote": slow_server, "loader_slow_reads": slow_reads}
