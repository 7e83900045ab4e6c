"""The published ViT-B/16 SuperClass on a GPU: its utilisation, and its speed beside CLIP's."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import workloads
from measure import Row, Settings, Skipped, matmul_rate
from training_rows import flops_per_sample, training_row
from turns import Side, running, stop_and_note_memory
from workloads import B16, COMPILED, ENDLESS, ON_GPU, STEPS_IN_A_LINE, WORKERS, Towers

from vlp.train.monitor import flops

RECIPE = "paper/superclass-b16-512m"
# Each of 8 GPUs gets 2,048 of the recipe's 16,384 samples, which is 8 of the towers' batches.
ACCUMULATION = 8
_REHEARSED = Towers(width=64, layers=2, patch=16, size=32, text_width=64, text_layers=2, batch=8)


def towers_and_shards(settings: Settings) -> tuple[Towers, Path]:
    if not (ON_GPU or settings.rehearse):
        raise Skipped("it needs a GPU")
    has_photos = settings.data and (settings.data / "coco").is_dir()
    shards = workloads.coco(settings, 256) if has_photos else workloads.drawn(settings)
    return _REHEARSED if settings.rehearse else B16, shards


def recipe(towers: Towers, shards: Path, batch: int, log_every: int) -> dict[str, Any]:
    """The published recipe with another batch. Its own settings choose the micro-batch."""
    train = {"steps": ENDLESS, "batch_size": batch, "log_every": log_every}
    return {
        "base": RECIPE,
        "data": {"train": str(shards), "workers": WORKERS},
        "model": {"image": towers.recipe("superclass", shards)["model"]["image"]},
        "train": train | {"checkpoint_every": None},
        "engine": {"peak_tflops": 1},
    }


def _details(side: Side, batch: int, lines: int) -> dict[str, Any]:
    """What explains a low figure: the run's notes, and its wait for data in the last lines."""
    logged = map(json.loads, side.marked.read_text().split("\n")[:-1][-lines:])
    printed = side.output.read_text(errors="replace").splitlines()
    return {
        "batch": batch,
        "data_wait": statistics.median_high(line["data_wait"] for line in logged),
        "notes": [line for line in printed if not line.startswith("training ")][-8:],
    }


def b16(settings: Settings) -> Iterator[Row]:
    """Utilisation comes first, so that a peer that fails or compiles slowly cannot lose it."""
    towers, shards = towers_and_shards(settings)
    large = ACCUMULATION * towers.batch
    accumulating = workloads.ours(settings, recipe(towers, shards, large, 1))
    # open_clip's accumulation runs each forward pass twice, so both sides race without any.
    own = workloads.ours(settings, recipe(towers, shards, towers.batch, STEPS_IN_A_LINE))
    peer = workloads.peer(settings, "trainer", towers, shards, *COMPILED)
    # A turn is long beside the batches that workers have ready at its start.
    turns, lines = 3 if settings.quick else 7, 5
    rate = matmul_rate()
    peak = flops.peak(torch.device("cuda"), "bf16") if ON_GPU else rate
    with running() as stack:
        # The peer takes minutes to compile, so it does that while our runs start.
        peer.start(stack)
        accumulating.start(stack)
        accumulating.advance(3)
        peer.pause()
        accumulating.advance(lines)  # This uses up the batches that gathered during compilation.
        speed = lines * large / statistics.median(accumulating.advance(lines) for _ in range(turns))
        stop_and_note_memory(accumulating)
        yield Row(
            "b16_mfu",
            "the GPU's peak" if ON_GPU else "the CPU's matmul rate",
            "TFLOP/s",
            flops_per_sample(accumulating) * speed / 1e12,
            peak / 1e12,
            details=_details(accumulating, large, lines)
            | {"samples_per_s": round(speed), "peak_mb": round(accumulating.peak_mb)},
        )

        peer.resume()
        own.start(stack)
        own.advance(3)
        peer.pause()
        peer.advance(3)
        for _ in range(turns):
            for side in (own, peer):
                side.seconds.append(side.advance(lines))
        for side in (own, peer):
            stop_and_note_memory(side)
    samples = lines * STEPS_IN_A_LINE * towers.batch
    row = training_row("b16_vs_clip", "open_clip's CLIP", samples, own, peer, rate)
    yield replace(row, details=_details(own, towers.batch, lines - 1))


ROWS = {"b16": b16}
