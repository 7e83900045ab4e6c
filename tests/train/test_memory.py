"""The peak tracker, the micro-batch that `auto` chooses, and running out of memory all the same."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.support.objectives import Hungry
from tests.support.one_step import allocator_peak, job_of
from tests.support.running import (
    SHORT,
    assert_close_losses,
    deepspeed,
    refused,
    run,
    train_words,
    vlp,
)
from vlp.errors import VlpError
from vlp.train.monitor import memory
from vlp.train.monitor.peak_tracker import PeakTracker
from vlp.train.step import trial

AUTO = "train.micro_batch_size=auto"
HUNGRY = ["objective.name=tests.support.objectives:Hungry", "objective.vocabulary=seen", AUTO]


@pytest.fixture(autouse=True)
def no_earlier_attempts():
    Hungry.alive.clear()


@pytest.mark.parametrize("tensors", [nullcontext, FakeTensorMode])
def test_the_tracker_on_a_worked_example(tensors):
    with tensors():
        before = torch.zeros(1000)
        with PeakTracker() as tracker:
            before[:500].add_(1)  # Neither a view nor a change in place is new memory.
            first = before + 1
            second = torch.cat([first, first]).view(2, -1)
            del first
            third = second[0].half()
            assert (tracker.live, tracker.peak) == (8000 + 2000, 4000 + 8000)
            del second, third
            assert tracker.live == 0
        with pytest.raises(torch.OutOfMemoryError), PeakTracker(limit=3999):
            before + 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip", "lit"])
def test_the_estimate_of_a_pass_is_the_allocators(name, shards, tower):
    # A full vocabulary's gradient would be most of LiT's pass, and lies outside torch's allocator.
    lit = [f"init_from={tower}", "objective.fresh_crops=true", "objective.vocabulary=seen"]
    more = lit if name == "lit" else []
    job = job_of(f"tiny/{name}", shards, *more, "train.batch_size=64", AUTO)
    layers, batch = job.updater.gradient.layers, job.stream.batch(job.stream.order.batch(0, 64))
    real = allocator_peak(lambda: trial.trial_pass(job.objective, layers, batch))
    assert job.estimate.per_sample * 64 == pytest.approx(real, rel=0.25)


@pytest.mark.parametrize(
    ("gflop", "on_gpu", "size"),
    [(105, True, 256), (486, True, 256), (25, True, 1024), (0.1, True, 4096), (105, False, 16)],
)
def test_speed_stops_growing_sooner_for_a_larger_model(gflop, on_gpu, size):
    assert memory.saturating_size(gflop * 1e9, on_gpu) == size


@pytest.mark.slow
@pytest.mark.parametrize(("name", "passes"), [("superclass", 4), ("clip", 1)])
def test_auto_stops_there_unless_accumulating_costs_a_second_pass(
    name, passes, shards, monkeypatch
):
    monkeypatch.setattr(memory, "saturating_size", lambda *_: 4)
    assert job_of(f"tiny/{name}", shards, "train.batch_size=16", AUTO).layout.passes == passes


@pytest.mark.slow
def test_auto_counts_the_decoded_batches_of_two_steps(shards, monkeypatch):
    monkeypatch.setattr(memory, "saturating_size", lambda *_: 4)
    small, large = (
        job_of("tiny/superclass", shards, f"train.batch_size={size}", AUTO).estimate
        for size in (8, 1008)
    )
    assert large.fixed - small.fixed == pytest.approx(2 * 1000 * 32 * 32 * 3, rel=0.05)


@pytest.mark.slow
def test_auto_halves_until_a_real_pass_fits(short, shards, tmp_path, monkeypatch):
    large = ["train.batch_size=64", "model.image.size=64", "train.steps=2"]
    # The allocator, and not the estimate, says what passes of 16 and of 32 samples take.
    job = job_of("tiny/superclass", shards, *SHORT, *large)
    layers, order = job.updater.gradient.layers, job.stream.order
    peaks = [
        allocator_peak(partial(trial.trial_pass, job.objective, layers, job.stream.batch(rows)))
        for rows in (order.batch(0, 16), order.batch(0, 32))
    ]
    state = 12 * sum(parameter.numel() for parameter in job.objective.parameters())
    monkeypatch.setattr(memory, "_free_bytes", lambda _: (state + sum(peaks) / 2) / 0.85)
    assert vlp("train", *short("run", *large, AUTO), "--dry-run")["micro_batch_size"] == 16
    vlp("train", *short("run", *large, AUTO))
    vlp("train", *short("whole", *large))
    assert_close_losses(tmp_path / "run", tmp_path / "whole")
    monkeypatch.setattr(memory, "_free_bytes", lambda _: 0)
    assert "One sample needs" in refused("train", *short("other", AUTO))


@pytest.mark.slow
def test_auto_believes_a_trial_pass_that_runs_out(shards, monkeypatch):
    def refusing(objective, layers, batch):
        if len(batch) > 4:
            raise torch.OutOfMemoryError
        return trial.trial_pass(objective, layers, batch)

    monkeypatch.setattr(memory, "trial_pass", refusing)
    assert job_of("tiny/superclass", shards, "train.batch_size=32", AUTO).layout.passes == 8


@pytest.mark.slow
def test_running_out_in_a_first_step_halves_the_micro_batch(short, reference, tmp_path, capsys):
    # The third step fails after a checkpoint, so the second attempt resumes.
    where = ["objective.step=3", "objective.where=backward", "engine.zero_stage=1"]
    vlp("train", *short("run", *HUNGRY, "objective.largest=2", *where))
    said = capsys.readouterr().err
    assert "A micro-batch of 8 ran out of memory" in said
    assert "starts again with 2 at most" in said
    assert_close_losses(tmp_path / "run", reference)


@pytest.mark.parametrize("change", ["objective.step=4", "train.micro_batch_size=8"])
def test_later_or_at_a_chosen_size_it_is_an_error(short, change):
    with pytest.raises(VlpError, match="Out of memory"):
        vlp("train", *short("run", *HUNGRY, "objective.largest=2", change))


@pytest.mark.slow
def test_one_rank_that_runs_out_takes_the_others_along(shards, reference, tmp_path):
    words = train_words("tiny/superclass", shards, tmp_path, *SHORT, *HUNGRY)
    done = run([*deepspeed(2), *words, "objective.rank=1", "objective.largest=2"])
    assert "A micro-batch of 4 ran out of memory" in done.stderr
    assert_close_losses(tmp_path, reference)
