"""What a GPU job would run, rehearsed without one: on fake tensors, and on a fake process group."""

import json
import sys

import numpy as np
import pytest
import torch

from tests.support.fake_cuda import on_fake_cuda
from tests.support.fake_job import STEPS
from tests.support.one_step import build, job_of
from tests.support.running import run, train_words
from vlp.objectives import OBJECTIVES
from vlp.objectives.base import Step
from vlp.plan.tracing import cuda_autocast_rules
from vlp.train.engine.deepspeed_config import zero_stage
from vlp.train.resolve import resolve


def objective_of(name, shards_for, start_for):
    words = train_words(f"tiny/{name}", shards_for(name), "unused", *start_for(name))
    return build([*words, "engine.precision=bf16"])


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_whole_step_in_bf16_under_cudas_rules_gives_about_the_fp32_loss(
    name, shards_for, start_for
):
    losses = []
    for precision in ("bf16", "fp32"):
        more = [*start_for(name), f"engine.precision={precision}", "train.micro_batch_size=4"]
        job = job_of(f"tiny/{name}", shards_for(name), *more, "train.steps=1")
        positions = job.stream.order.batch(0, 8).reshape(2, 4)
        batches = [job.stream.batch(each).to(job.engine.device) for each in positions]
        with cuda_autocast_rules():
            outcome = job.updater.step(batches, Step(9, 9, 8, True), job.state.loss_scale, {"": 0})
        assert outcome.applied
        losses.append(outcome.loss)
    assert losses[1] != losses[0] == pytest.approx(losses[1], rel=0.05, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_forward_pass_on_a_fake_gpu_mixes_no_devices_and_reads_no_value(
    name, shards_for, start_for
):
    objective = objective_of(name, shards_for, start_for)
    with on_fake_cuda(objective, np.arange(4)) as batch:
        if name == "maskrcnn":  # torchvision picks its regions by value, so the tower is all.
            results = objective.network.detector._pyramid(objective.network.image, batch.views[0])
            results = list(results.values())
        else:
            output = objective(batch)
            results = [*(term.sum for term in output.terms.values()), *output.features.values()]
    assert {each.device.type for each in results} == {"cuda"}


@pytest.mark.parametrize(
    ("fault", "error"),
    [(lambda x: x + torch.ones(3), "device"), (lambda x: x.sum().item(), "local_scalar")],
)
def test_the_fake_gpu_catches_both_faults(fault, error, shards_for, start_for):
    objective = objective_of("superclass", shards_for, start_for)
    with pytest.raises(RuntimeError, match=error), on_fake_cuda(objective, np.arange(2)) as batch:
        fault(batch.views[0].float())


@pytest.fixture(scope="module")
def jobs(shards):
    """By recipe and ranks. Each rank has four micro-batches of two samples."""
    names = [("superclass", 1), *((r, n) for r in ("superclass", "clip") for n in (8, 512))]
    sizes = ["train.micro_batch_size=2", "objective.vocabulary=seen"]
    every = [
        (n, train_words(f"tiny/{recipe}", shards, "unused", *sizes, f"train.batch_size={8 * n}"))
        for recipe, n in names
    ]
    done = run([sys.executable, "-m", "tests.support.fake_job", json.dumps(every)])
    return dict(zip(names, json.loads(done.stdout.splitlines()[-1]), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["superclass", "clip"])
def test_a_step_on_512_ranks_has_about_as_many_operations_as_on_8(jobs, recipe):
    few, many = jobs[recipe, 8], jobs[recipe, 512]
    assert (few["applied"], many["applied"]) == (True, True)
    counts = [sum(each["operations"].values()) for each in (few, many)]
    assert counts[1] == pytest.approx(counts[0], rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["superclass", "clip"])
def test_buckets_are_reduced_while_the_backward_pass_goes_on(jobs, recipe):
    assert jobs[recipe, 8]["stage"] == 1
    assert jobs[recipe, 8]["reduced_during_backward"] >= 6


@pytest.mark.slow
def test_deepspeed_waits_for_the_device_once_in_a_step_and_never_on_one_rank(jobs):
    found = {name: job["synchronisations"] for name, job in jobs.items()}
    assert found == {(recipe, ranks): STEPS * (ranks > 1) for recipe, ranks in jobs}
    # One rank reads only what the loop has brought to the host, so more reads are DeepSpeed's.
    reads = {job["operations"]["aten._local_scalar_dense.default"] for job in jobs.values()}
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("world", "overrides", "zero", "stage"),
    [
        (1, [], None, 0),
        (2, [], None, 1),
        (2, ["optimizer.name=muon"], None, 0),
        (2, ["engine.zero_stage=0"], None, 0),
        (2, [], {"stage": 0}, 0),
        (1, [], {"stage": 2}, 2),
        (1, [], {"reduce_bucket_size": 9}, 1),
    ],
)
def test_the_stage_that_auto_stands_for(world, overrides, zero, stage, tmp_path):
    if zero:
        (path := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
        overrides = [f"engine.deepspeed={path}"]
    assert zero_stage(resolve("tiny/clip", overrides), world) == stage
