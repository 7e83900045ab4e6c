"""The CUDA path against the CPU's. None of these needs a network, and `make gpu` runs them."""

import json
import os
import warnings

import pytest
import torch

from tests.support.data import jpeg, write_tar
from tests.support.one_step import job_of
from tests.support.running import deepspeed, logged, run, train_words
from vlp.objectives.base import Step

pytestmark = pytest.mark.gpu

RECIPES = ["superclass", "clip", "lit", "dino", "finetune", "upernet", "maskrcnn", "llava"]
EAGER = "engine.compile=false"
# name -> a recipe, and what its run on the GPU changes
CASES = {name: [name, EAGER] for name in RECIPES} | {
    "compiled": ["superclass", "engine.compile=true", "train.activation_checkpointing=true"],
    "fp32": ["superclass", EAGER, "engine.precision=fp32"],
    "fp16": ["superclass", EAGER, "engine.precision=fp16"],
    "two-sizes": ["dino", "engine.compile=true", "train.activation_checkpointing=true"],
    "zero1": ["clip", EAGER, "engine.zero_stage=1", "train.micro_batch_size=4"],
    "zero2": ["clip", EAGER, "engine.zero_stage=2", "train.micro_batch_size=4"],
    "zero3": ["superclass", "engine.zero_stage=3"],
    "nvjpeg": ["superclass", EAGER, "data.decode=device"],
}


@pytest.fixture(scope="module")
def runs(shards_for, tower, tmp_path_factory):
    """A launch for each device, since DeepSpeed keeps to its first. It takes two GPUs if it can."""
    root = tmp_path_factory.mktemp("gpu")
    members = [
        m for n in range(32) for m in ((f"{n}.jpg", jpeg(n, (48, 40))), (f"{n}.txt", b"dog %d" % n))
    ]
    write_tar(photos := root / "a.tar", members)
    for device, ranks in (("cpu", 1), ("cuda", min(2, torch.cuda.device_count()))):
        every = []
        for case, (name, *own) in CASES.items():
            data, folder = photos if case == "nvjpeg" else shards_for(name), root / device / case
            more = [*own, "engine.device=cuda", "data.workers=2"] if device == "cuda" else []
            sizes = ["train.steps=6", "train.batch_size=16"]
            start = [f"init_from={tower}"] if name == "lit" else []
            every.append(train_words(f"tiny/{name}", data, folder, *start, *sizes, *more))
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        run(
            [*deepspeed(ranks, "tests.support.many_runs"), json.dumps(every)],
            env=os.environ | hidden,
        )
    return root


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_follows_the_cpus_losses(runs, case):
    ours, theirs = (
        [line["loss"] for line in logged(runs / each / case)] for each in ("cuda", "cpu")
    )
    assert len(ours) == 6
    # fp16 skips steps while its loss scale settles, and a GPU draws other regions.
    compared = 1 if case in ("fp16", "maskrcnn") else 6
    assert ours[:compared] == pytest.approx(theirs[:compared], rel=0.03)
    assert logged(runs / "cuda" / case)[-1]["mfu"] >= 0


@pytest.mark.parametrize("name", ["superclass", "clip"])
def test_a_step_waits_for_the_gpu_once(shards, name):
    job = job_of(f"tiny/{name}", shards, "engine.device=cuda", EAGER)
    batch = job.stream.batch(job.stream.order.batch(0, 8)).to(job.engine.device)
    for mode in ("default", "warn"):  # the first step warms up
        torch.cuda.set_sync_debug_mode(mode)
        with warnings.catch_warnings(record=True, action="always") as caught:
            job.updater.step([batch], Step(1, 2, 8), job.state.loss_scale, {"none": 0})
    torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(each.message) for each in caught) == 1
