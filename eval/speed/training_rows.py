"""Whole training runs, loader included, beside open_clip's trainer and a dense SuperClass."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import same_work
import torch
import workloads
from bare import Stepper
from measure import Row, Settings, Skipped, from_turns, matmul_rate, race
from turns import Side, running, take_turns
from workloads import B16, COMPILED, ON_GPU, SMALL, STEPS_IN_A_LINE, Towers

EPOCHS = 10
_CHECKED = replace(SMALL, batch=16)


def flops_per_sample(side: Side) -> float:
    """From our log, whose peak is 1 TFLOP/s. The fastest line has lost the fewest digits."""
    lines = map(json.loads, side.marked.read_text().split("\n")[:-1])
    line = max(lines, key=lambda line: line["samples_per_s"])
    return line["mfu"] * 1e12 / line["samples_per_s"]


def _ours(settings: Settings, objective: str, towers: Towers, shards: Path) -> Side:
    recipe = towers.recipe(objective, shards) | {"engine": {"peak_tflops": 1}}
    return workloads.ours(settings, recipe)


def training_row(name: str, against: str, samples: int, own: Side, peer: Side, rate: float) -> Row:
    row = from_turns(name, against, samples, own.seconds, peer.seconds)
    share = flops_per_sample(own) * row.ours / rate
    return replace(row, ours_peak_mb=own.peak_mb, peer_peak_mb=peer.peak_mb, matmul_share=share)


def _checked(row: Row, objective: str, shards: Path, towers: Towers = _CHECKED) -> Row:
    gap = same_work.largest_gap(objective, towers, shards)
    return replace(row, details={"largest_loss_gap": gap})


@cache
def _small_tower(settings: Settings) -> dict[str, Row]:
    """Four runs give three rows."""
    shards = workloads.flickr(settings, 1024 if settings.quick else 6000)
    superclass, clip = (_ours(settings, name, SMALL, shards) for name in ("superclass", "clip"))
    dense, trainer = (
        workloads.peer(settings, r, SMALL, shards, *COMPILED) for r in ("dense", "trainer")
    )
    turns, lines, before = *((2, 1) if settings.quick else (7, 2)), matmul_rate()
    take_turns([superclass, dense, clip, trainer], 1 + ON_GPU + (not settings.quick), turns, lines)
    samples, rate = lines * STEPS_IN_A_LINE * SMALL.batch, max(before, matmul_rate())
    rows = [
        _checked(
            training_row("superclass", "dense SuperClass", samples, superclass, dense, rate),
            "superclass",
            shards,
        ),
        training_row("superclass_vs_clip", "open_clip's CLIP", samples, superclass, trainer, rate),
        _checked(
            training_row("clip", "open_clip's CLIP", samples, clip, trainer, rate), "clip", shards
        ),
    ]
    return {row.name: row for row in rows}


@cache
def _accumulated(settings: Settings) -> dict[str, Row]:
    """A large batch costs CLIP a second forward pass, and SuperClass nothing."""
    shards = workloads.flickr(settings, 1024 if settings.quick else 6000)
    towers, checked = replace(SMALL, accumulation=8), replace(SMALL, batch=4, accumulation=8)
    superclass, clip = (_ours(settings, name, towers, shards) for name in ("superclass", "clip"))
    trainer, before = workloads.peer(settings, "trainer", towers, shards, *COMPILED), matmul_rate()
    take_turns([superclass, clip, trainer], 1 + ON_GPU, 1 if settings.quick else 3, 1)
    samples, rate = STEPS_IN_A_LINE * towers.step_samples, max(before, matmul_rate())
    peers = training_row("accumulated", "open_clip's CLIP", samples, superclass, trainer, rate)
    ours = training_row("accumulated_own", "vlp's CLIP", samples, superclass, clip, rate)
    rows = [_checked(peers, "superclass", shards, checked), _checked(ours, "clip", shards, checked)]
    return {row.name: row for row in rows}


def one_of(rows: Callable[[Settings], dict[str, Row]], name: str, settings: Settings) -> list[Row]:
    return [rows(settings)[name]]


def b16_cpu(settings: Settings) -> list[Row]:
    """The published ViT-B/16 at 224 px, with a batch that a CPU can take."""
    if ON_GPU:
        raise Skipped("a GPU has the row b16")
    towers, shards = replace(B16, batch=16), workloads.coco(settings, 256)
    ours = _ours(settings, "superclass", towers, shards)
    peer, before = workloads.peer(settings, "trainer", towers, shards), matmul_rate()
    take_turns([ours, peer], 1, 1 if settings.quick else 3, 1)
    rate = max(before, matmul_rate())
    row = training_row("b16_cpu", "open_clip's CLIP", towers.batch, ours, peer, rate)
    return [_checked(row, "superclass", shards, replace(B16, batch=2))]


def lit(settings: Settings) -> list[Row]:
    """All the time from the first image to the last step counts, so neither side compiles."""
    steps = STEPS_IN_A_LINE * (1 if settings.quick else 4)
    shards = workloads.flickr(settings, steps * SMALL.batch)
    own = _ours(settings, "lit", SMALL, shards)
    locked = ["--lock-image", "--lock-image-unlocked-groups", 1]
    peer, rate = workloads.peer(settings, "trainer", SMALL, shards, *locked), matmul_rate()
    with running() as stack:
        for side, start in ((own, "Image features:"), (peer, "Start epoch 0")):
            side.start(stack)
            side.run_until(start)
        for epoch in range(EPOCHS):
            for side in (own, peer):
                lines = steps // STEPS_IN_A_LINE + (epoch == 0 and ON_GPU)  # step 1 has its own
                side.seconds.append(side.advance(lines))
                side.note_memory()
    samples = steps * SMALL.batch
    later = from_turns("", "", samples, own.seconds[1:], peer.seconds[1:])
    own.seconds, peer.seconds = [sum(own.seconds)], [sum(peer.seconds)]
    row = training_row("lit", "open_clip --lock-image", EPOCHS * samples, own, peer, rate)
    return [_checked(replace(row, spread=later.spread), "lit", shards)]


def engine(settings: Settings) -> list[Row]:
    """Both sides step one tuned model on one batch, so that only the engine and the loop differ."""
    stepper = Stepper(SMALL.recipe("superclass", workloads.flickr(settings, 1024)))
    batch, objective = stepper.batch(0), stepper.job.objective
    optimizer = torch.optim.AdamW(objective.parameters(), 1e-6, fused=True)

    def bare() -> None:
        objective.before_step([batch], objective.step)
        with objective.context.autocast():
            loss = objective(batch).terms["classification"].sum / len(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    own, turns = partial(stepper.step, batch), 2 if settings.quick else 41
    row = race("engine", "bare PyTorch", len(batch), own, bare, turns)
    share = stepper.job.utilisation.flops_at(0) * row.ours / matmul_rate()
    return [replace(row, matmul_share=share, details={"engine": stepper.job.engine.name})]


ROWS = {
    **{n: partial(one_of, _small_tower, n) for n in ("superclass", "superclass_vs_clip", "clip")},
    **{n: partial(one_of, _accumulated, n) for n in ("accumulated", "accumulated_own")},
    "b16_cpu": b16_cpu,
    "lit": lit,
    "engine": engine,
}
