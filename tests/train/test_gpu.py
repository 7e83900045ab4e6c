"""The CUDA path against the CPU's. None of these needs a network, and the GPU kit runs them."""

import warnings
from contextlib import closing
from functools import partial

import pytest
import torch

from tests.support.data import jpeg, write_tar
from tests.support.gpu_runs import RANKS, Launch
from tests.support.one_step import job_of
from tests.support.running import logged, quick, train_words, vlp
from vlp.objectives.base import Step

pytestmark = pytest.mark.gpu

RECIPES = ["superclass", "clip", "lit", "dino", "finetune", "upernet", "maskrcnn", "llava"]
EAGER = "engine.compile=false"
# Each case is a recipe, and what its run on the GPU changes. The slow ones come last.
CASES = {name: [name, EAGER] for name in RECIPES} | {
    "fp32": ["superclass", EAGER, "engine.precision=fp32"],
    "fp16": ["superclass", EAGER, "engine.precision=fp16"],
    "zero1": ["clip", EAGER, "engine.zero_stage=1", "train.micro_batch_size=4"],
    "zero2": ["clip", EAGER, "engine.zero_stage=2", "train.micro_batch_size=4"],
    "zero3": ["superclass", "engine.zero_stage=3"],
    "nvjpeg": ["superclass", EAGER, "data.decode=device"],
    "compiled": ["superclass", "engine.compile=true", "train.activation_checkpointing=true"],
    "two-sizes": ["dino", "engine.compile=true", "train.activation_checkpointing=true"],
}
if not torch.cuda.is_available():
    del CASES["fp16"]  # A CPU refuses it.
# With so low a peak, the log's mfu keeps its digits.
SIZES = ["train.steps=6", "train.batch_size=16", "engine.peak_tflops=1e-3"]


def flops_per_sample(log):
    fastest = max(log, key=lambda line: line["samples_per_s"])
    return fastest["mfu"] * 1e9 / fastest["samples_per_s"]


@pytest.fixture(scope="module")
def words(shards_for, tmp_path_factory):
    """The arguments of a case's run on the CPU, which goes into the folder given."""
    root = tmp_path_factory.mktemp("inputs")
    members = [
        m for n in range(32) for m in ((f"{n}.jpg", jpeg(n, (48, 40))), (f"{n}.txt", b"dog %d" % n))
    ]
    write_tar(photos := root / "a.tar", members)
    quick("tiny/superclass", shards_for("superclass"), root / "tower")

    def of_case(case, folder):
        name = CASES[case][0]
        start = [f"init_from={root / 'tower'}"] if name == "lit" else []
        data = photos if case == "nvjpeg" else shards_for(name)
        return train_words(f"tiny/{name}", data, folder, *start, *SIZES)

    return of_case


@pytest.fixture(scope="module")
def launch(request, words, gpu_device, tmp_path_factory):
    """The runs of the cases that are selected, and the folder that holds them."""
    root = tmp_path_factory.mktemp("gpu")
    items = [item for item in request.session.items if "launch" in item.fixturenames]
    cases = [item.callspec.params["case"] for item in items if item.module is request.module]
    device = [f"engine.device={gpu_device}", "data.workers=2"]
    if gpu_device == "cpu":
        device.append("engine.precision=bf16")  # A GPU chooses that by itself.
    runs = {root / c: [*words(c, root / c), *device, *CASES[c][1:]] for c in cases}
    with closing(Launch(runs, root / "output.txt")) as launch:
        yield launch, root


@pytest.mark.parametrize("name", ["superclass", "clip"])
def test_a_step_waits_for_the_gpu_once(shards, name, gpu_device):
    job = job_of(f"tiny/{name}", shards, f"engine.device={gpu_device}", EAGER)
    batch = job.stream.batch(job.stream.order.batch(0, 8)).to(job.engine.device)
    step = partial(job.updater.step, [batch], Step(1, 2, 8), job.state.loss_scale, {"none": 0})
    step()  # The first step warms up.
    if gpu_device == "cpu":
        pytest.skip("the step ran, but only a GPU reports waits")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]
    assert len(waits) == 1, waits


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_follows_the_cpus_losses(launch, words, case, tmp_path):
    runs, root = launch
    runs.wait_for(root / case)
    vlp("train", *words(case, tmp_path), "engine.name=torch")
    ours, theirs = logged(root / case), logged(tmp_path)
    assert len(ours) == 6
    # fp16 skips steps while its loss scale settles, and a GPU draws other regions.
    compared = 1 if case in ("fp16", "maskrcnn") else 6
    losses = [[line["loss"] for line in log[:compared]] for log in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
    # A kernel that the counter does not know would lower every mfu that a GPU reports.
    if case != "maskrcnn":
        assert RANKS * flops_per_sample(ours) == pytest.approx(flops_per_sample(theirs), rel=0.02)
