"""The loader's CUDA path, rehearsed on a CPU with a recording stand-in for `torch.cuda`."""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from tests.support.data import encoded, noise
from tests.support.running import PATIENCE
from vlp.data import loader
from vlp.data.batch import Batch, Inputs
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.images import jpeg
from vlp.data.limits import BadSample
from vlp.data.loader import Layout, load_steps
from vlp.data.stream import Stream
from vlp.data.views import RandomView

CPU, GPU = torch.device("cpu"), torch.device("cuda", 3)


class Call(NamedTuple):
    name: str
    gpu: int
    stream: str


class RecordingCuda:
    """As in CUDA, each thread starts on GPU 0 and on its default stream.

    It also counts the batches that are alive. A pinned one lasts until its copy has been awaited.
    """

    def __init__(self):
        self.calls, self.alive, self.peak = [], Counter(), Counter()
        self._thread, self._counting, self._being_copied = threading.local(), threading.RLock(), []

    def note(self, name):
        self.calls.append(Call(name, self.current_device(), self.current_stream().name))

    def count(self, kind, change):
        with self._counting:
            self.alive[kind] += change
            self.peak[kind] = max(self.peak[kind], self.alive[kind])

    def tracked(self, kind, batch):
        self.count(kind, 1)
        weakref.finalize(batch, self.count, kind, -1)
        return batch

    def set_device(self, index):
        self._thread.gpu = index

    def current_device(self):
        return getattr(self._thread, "gpu", 0)

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", None) or FakeStream(self, "default")

    def Stream(self):
        self.note("new stream")
        return FakeStream(self, "side")

    @contextmanager
    def stream(self, stream):
        self.note("enter stream")
        self._thread.stream = stream
        yield
        self._thread.stream = None

    def Event(self, blocking):
        return FakeEvent(self)


class FakeStream(NamedTuple):
    cuda: RecordingCuda
    name: str

    def wait_stream(self, other):
        self.cuda.note(f"{self.name} waits for {other.name}")

    def synchronize(self):
        self.cuda.note(f"drain {self.name}")


class FakeEvent:
    def __init__(self, cuda):
        self.cuda, self.covered = cuda, []

    def record(self):
        self.cuda.note("record")
        self.covered += self.cuda._being_copied
        self.cuda._being_copied.clear()

    def synchronize(self):
        self.covered.clear()


@pytest.fixture
def cuda(monkeypatch):
    fake, to = RecordingCuda(), Batch.to
    fake.set_device(GPU.index)

    def pin_memory(batch):
        fake.note("pin")
        return fake.tracked("pinned", replace(batch))

    def copy(batch, device):
        if device.type != "cuda":
            return to(batch, device)
        fake.note("copy")
        fake._being_copied.append(batch)
        return fake.tracked("device", to(batch, CPU))

    monkeypatch.setattr(torch, "get_device_module", lambda _: fake)
    monkeypatch.setattr(Batch, "pin_memory", pin_memory)
    monkeypatch.setattr(Batch, "to", copy)
    return fake


@pytest.fixture
def stream(shards):
    return Stream(Corpus.open(DataSettings(train=str(shards)), True), Inputs((RandomView(8),)), 0)


@pytest.mark.parametrize("device", [GPU, torch.device("cuda")])
def test_the_copy_thread_pins_and_copies_on_the_ranks_own_gpu(cuda, stream, device):
    with load_steps(stream, Layout(6, micro_batch_size=3), range(3), device, 1, PATIENCE) as steps:
        pixels = torch.cat([batch.views[0] for batches in steps for batch in batches])
    assert torch.equal(pixels, stream.batch(np.arange(18)).views[0])
    assert {call.gpu for call in cuda.calls} == {GPU.index}
    work = [(call.name, call.stream) for call in cuda.calls if "stream" not in call.name]
    micro_batch = [("pin", "side"), ("copy", "side"), ("record", "side")]
    assert work == 3 * [*micro_batch, *micro_batch, ("default waits for side", "default")]


def test_a_step_ahead_opens_no_context_on_gpu_0(cuda):
    assert list(loader.a_step_ahead(iter([[], []]), GPU)) == [[], []]
    assert {call.gpu for call in cuda.calls} == {GPU.index}


@pytest.mark.slow
@pytest.mark.parametrize("device", [GPU, CPU], ids=str)
@pytest.mark.parametrize(("passes", "workers"), [(1, 2), (9, 2), (4, 0)])
def test_batches_held_is_what_the_loader_holds(cuda, stream, monkeypatch, device, passes, workers):
    """A micro-batch counts as host memory from the moment that a worker is asked for it."""

    may_move = threading.Semaphore(passes)

    class Counted(list):
        def __iter__(self):
            for number in super().__iter__():
                cuda.count("host", 1)
                yield number

    def counting_loader(dataset, sampler, **options):
        return DataLoader(dataset, sampler=Counted(sampler), **options)

    def moved(batch, *more, move=loader._moved):
        # A real copy takes longer than the loop needs to let go of the step before.
        assert may_move.acquire(timeout=PATIENCE)
        result = move(batch, *more)
        weakref.finalize(result if device == CPU else batch, cuda.count, "host", -1)
        return result

    monkeypatch.setattr(loader, "DataLoader", counting_loader)
    monkeypatch.setattr(loader, "_moved", moved)
    layout, steps = Layout(passes, micro_batch_size=1), range(8)
    with load_steps(stream, layout, steps, device, workers, PATIENCE) as data:
        for _ in data:
            may_move.release(passes)
    for kind, most in loader.batches_held(layout, workers, device == GPU)._asdict().items():
        # How far the copy thread gets before the loop lets go of a step is a matter of timing.
        least = passes if (kind, device) == ("device", GPU) else most - 1
        assert least <= cuda.peak[kind] <= most, kind


def test_host_memory_of_a_gpus_loader_does_not_grow_with_the_step():
    short, long = (Layout(256 * passes, micro_batch_size=256) for passes in (1, 400))
    assert loader.batches_held(short, 30, True)[:2] == (61, 2)
    assert loader.batches_held(long, 30, True)[:2] == (61, 2)
    assert loader.batches_held(Layout(4096), 30, True)[:2] == (31, 2)


def test_the_callers_stream_is_drained_before_nvjpeg_runs(cuda, monkeypatch):
    def decode_jpeg(files, *_):
        cuda.note("decode")
        if not len(files[0]):
            raise RuntimeError("Failed to get image info")
        return [torch.zeros(3, 2, 4)]

    monkeypatch.setattr("torchvision.io.decode_jpeg", decode_jpeg)
    with cuda.stream(cuda.Stream()):
        cuda.calls.clear()
        assert jpeg._decode_all([torch.ones(1)], GPU)[0].shape == (2, 4, 3)
        with pytest.raises(BadSample):
            jpeg._decode_all([torch.ones(0)], GPU)
    assert [call.name for call in cuda.calls] == 2 * ["drain side", "decode"]


def photo_like(seed):
    """Smooth, and with its chroma whole, so that two decoders differ by rounding alone."""
    return encoded(noise(seed, (8, 6)).resize((320, 240), Image.Resampling.BICUBIC), subsampling=0)


def assert_decodes_as_the_cpu_does(device, keep_busy):
    """Two micro-batches are filled in, each behind queued work that has yet to read its input."""
    crops = [np.tile([40, 8, 224, 224, 0], (16, 1))]
    parts = [jpeg.Jpegs.of([photo_like(first + n) for n in range(16)]) for first in (0, 16)]
    views = [torch.zeros(16, 112, 112, 3, dtype=torch.uint8, device=device) for _ in parts]
    sums = []
    for part, view in zip(parts, views, strict=True):
        # These have the size of a decoded picture, so the decoder is handed their memory.
        bystanders = [torch.ones(3, 240, 320, dtype=torch.uint8, device=device) for _ in range(16)]
        keep_busy()
        sums += [each.sum() for each in bystanders]
        del bystanders
        part.fill_in([view], crops)
    assert torch.stack(sums).tolist() == [3 * 240 * 320] * 32
    for part, view in zip(parts, views, strict=True):
        expected = torch.zeros_like(view, device=CPU)
        part.fill_in([expected], crops)
        assert (view.cpu().float() - expected).abs().mean((1, 2, 3)).max() < 2


@pytest.mark.gpu
def test_nvjpeg_gives_the_cpus_pixels_while_the_stream_is_busy():
    with torch.cuda.stream(torch.cuda.Stream()):
        # The first round loads kernels and fills the allocator's pool, which both make it wait.
        for _ in range(4):
            assert_decodes_as_the_cpu_does("cuda", lambda: torch.cuda._sleep(200_000_000))
