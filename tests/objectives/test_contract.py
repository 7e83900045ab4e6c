"""What every registered objective must do: give one result on any layout, by the true gradient.

Each layout is one real launch that trains every case in turn.
"""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.many_runs import train_until
from tests.support.one_step import OneStep
from tests.support.running import (
    PATIENCE,
    assert_identical,
    deepspeed,
    logged,
    run,
    torchrun,
    train_words,
    weights,
)
from vlp.objectives import OBJECTIVES

BATCH = 13  # odd, so that ranks take uneven shares
STEPS = 12
EVERY_HOOK = "objective.name=tests.support.objectives:EveryHook"
PATCH_DROPOUT = "model.image.args.patch_dropout=0.5"
DROP_PATH = [
    "model.image=timm:vit_tiny_patch16_224",
    "model.image.args={depth: 3, embed_dim: 24, patch_size: 8, drop_path_rate: 0.5}",
    "model.image.args.patch_drop_rate=0.25",
]
BATCH_NORM = [
    "model.image=timm:resnet10t",
    "model.image.args={channels: [8, 8, 8, 8], stem_width: 8}",
    "optimizer.name=sgd",
]
# Their class token and positions belong to the whole tower, whose output a dense head ignores.
TIMM_VIT = [
    "init_from=null",
    *DROP_PATH[:1],
    "model.image.args={depth: 2, embed_dim: 24, patch_size: 8}",
]
TIMM_EVA = [
    "init_from=null",
    "model.image=timm:eva02_tiny_patch14_224",
    "model.image.args={depth: 2, embed_dim: 24, patch_size: 16}",
]
MUON = ["optimizer.name=muon", "objective.prior_bias=true"]
# A head over every token is ten times the rest of a tiny model, and `superclip` has one.
SMALL_HEAD = "objective.vocabulary=seen"
# Other forms of a registered objective's loss, and one whose ranks reach different parameters.
VARIANTS = {
    "two-way": ["tiny/superclass", "objective.loss=two_way", "objective.vocabulary=seen"],
    "moco-dcl": ["tiny/moco", "objective.decoupled=true", "objective.queue=50"],
    "ocl-groups": [
        "tiny/ocl",
        "objective={group: 5, head_layers: 2, activation: gelu, learn_temperature: true, kappa: 4}",
    ],
    "routed": ["tiny/dcl", "objective.name=tests.support.objectives:Routed"],
    "sinkhorn": ["tiny/slotmim", "objective.balance=sinkhorn", "objective.frozen_prototypes=0"],
    "all-phases": [
        "tiny/cgssl",
        "objective={phases: [0, 0], frozen_prototypes: 0, slot_attention: true}",
        "model.image.args.drop_path_rate=0.5",
    ],
}
CASES = (
    {name: [f"tiny/{name}"] for name in OBJECTIVES}
    | VARIANTS
    | {
        "every-hook": ["tiny/superclass", EVERY_HOOK, "optimizer.clip_norm=0.7"],
        "skips": ["tiny/superclass", EVERY_HOOK, "objective.poisoned_steps=[1,5]"],
        "drop-path": ["tiny/superclass", *DROP_PATH],
        "lars": ["tiny/superclass", "optimizer.name=lars", "optimizer.lr=2", PATCH_DROPOUT],
        "batch-norm": ["tiny/superclass", *BATCH_NORM],
        "slotcon-batch-norm": ["tiny/slotcon", "objective.batch_norm=true", "optimizer.name=sgd"],
        "fast": ["tiny/superclass", *MUON, "train.first_sizes=[[0.3,16],[0.6,24]]"],
        "upernet-batch-norm": [
            "tiny/upernet",
            "objective={batch_norm: true, balance: 1}",
            "optimizer.name=sgd",
        ],
        "upernet-timm": ["tiny/upernet", *TIMM_VIT],
        "maskrcnn-eva": ["tiny/maskrcnn", *TIMM_EVA],
        "fresh-crops": ["tiny/lit", "objective.fresh_crops=true", "optimizer.clip_norm=0.1"],
    }
)
# dino has a teacher and clips each tensor, and simclr's recipe has LARS.
ZERO_CASES = ["superclass", "lit", "every-hook", "skips", "dino", "simclr"]
TRANSFER = ["finetune", "upernet", "maskrcnn", "llava"]
# BatchNorm sees each micro-batch by itself.
WHOLE_BATCH = ["batch-norm", "slotcon-batch-norm", "upernet-batch-norm"]
# Rounding can reorder two proposals, and the run then trains on other regions.
EQUAL_AT_FIRST = ["maskrcnn", "maskrcnn-eva"]
ZERO3_ONLY = ["upernet-timm", "maskrcnn-eva"]
ANY_SPLIT = [case for case in CASES if case not in WHOLE_BATCH + ZERO3_ONLY]
RECOMPUTE = "train.activation_checkpointing=true"
# By default ZeRO-3 keeps small parameters whole, and a tiny model has no others.
SPLIT_ALL = f"engine.deepspeed={Path(__file__).with_name('split_every_parameter.json')}"
# Several ranks overlap by default, on a CPU as on a GPU. This file also makes the buckets many.
MANY_BUCKETS = f"engine.deepspeed={Path(__file__).with_name('many_buckets.json')}"
OVERLAP_CASES = [*ZERO_CASES, "routed"]

# name -> ranks, overrides, cases
LAYOUTS = {
    "plain-torch": (1, ["engine.name=torch", "train.micro_batch_size=5"], ANY_SPLIT),
    "workers": (
        1,
        ["data.workers=2", "train.micro_batch_size=auto"],
        ["superclass", "lit", "cgssl"],
    ),
    "one-rank-zero3": (1, ["engine.zero_stage=3", "train.micro_batch_size=7"], ZERO_CASES),
    "two-ranks": (2, [RECOMPUTE], [*WHOLE_BATCH, "lit", "drop-path", "all-phases"]),
    "accumulation": (2, ["train.micro_batch_size=3", "data.workers=1"], ANY_SPLIT),
    "zero0": (2, ["engine.zero_stage=0", "train.micro_batch_size=4"], ["lit", "routed"]),
    "zero1": (2, ["engine.zero_stage=1", "train.micro_batch_size=4", MANY_BUCKETS], OVERLAP_CASES),
    "zero2": (
        2,
        ["engine.zero_stage=2", "train.micro_batch_size=3", RECOMPUTE, MANY_BUCKETS],
        [*OVERLAP_CASES, "cgssl", "maskrcnn", "llava"],
    ),
    "zero3": (2, ["engine.zero_stage=3", "train.micro_batch_size=4"], ZERO_CASES),
    "zero3-split-recompute": (
        2,
        ["engine.zero_stage=3", SPLIT_ALL, RECOMPUTE],
        [
            *ZERO_CASES,
            *WHOLE_BATCH,
            "all-phases",
            "mae",
            "ocl-groups",
            "linear_probe",
            *TRANSFER,
            *ZERO3_ONLY,
        ],
    ),
    "one-at-a-time": (
        2,
        ["engine.zero_stage=2", "train.micro_batch_size=1"],
        ["lit", "every-hook", "sinkhorn", "linear_probe"],
    ),
}
# Nearly all their time goes to collectives, so they stop early.
SHORT_LAYOUTS, EARLY_STOP = ("zero3-split-recompute", "one-at-a-time", "two-ranks"), 4
# With SGD and no decay, the momentum after one step is the gradient itself.
FIRST_STEP = ["train.steps=1", "optimizer={name: sgd, lr: 0.1, weight_decay: 0}"]
GRADIENT_LAYOUTS = ("accumulation", "zero0", "zero1", "zero2", "zero3")
WITH_TEACHER = [
    "moco",
    "mocov3",
    "byol",
    "dino",
    "ibot",
    "slotcon",
    "slotmim",
    "cgssl",
    "all-phases",
]


def gradient_cases(layout):
    return [case for case in LAYOUTS[layout][2] if case in OBJECTIVES or case in VARIANTS]


@pytest.fixture(scope="module")
def runs(shards_for, tower, tmp_path_factory):
    root = tmp_path_factory.mktemp("contract")

    class Runs:
        def folder(self, case, layout):
            return root / layout / case

        def words(self, case, layout, *overrides):
            recipe, *own = CASES[case]
            name, folder = recipe.removeprefix("tiny/"), self.folder(case, layout)
            if name in ("lit", "linear_probe", *TRANSFER):
                own = [f"init_from={tower}", *own]
            if name == "superclass" and EVERY_HOOK not in own:
                own = [SMALL_HEAD, *own]
            sizes = [f"train.steps={STEPS}", f"train.batch_size={BATCH}"]
            return train_words(recipe, shards_for(name), folder, *sizes, *own, *overrides)

        def launch(self, ranks, all_words, launcher=deepspeed):
            if ranks == 1:
                for words in all_words:
                    train_until(words)
            else:
                command = [*launcher(ranks, "tests.support.many_runs"), json.dumps(all_words)]
                run(command, patience=PATIENCE + 20 * len(all_words))

        @cache  # noqa: B019
        def reference(self, case):
            kept = [f"train.checkpoint_every={EARLY_STOP}", "train.keep_checkpoints=3"]
            train_until(self.words(case, "reference", *kept))
            return self.folder(case, "reference")

        @cache  # noqa: B019
        def train_layout(self, layout):
            ranks, overrides, cases = LAYOUTS[layout]
            stop = [f"stop_at={EARLY_STOP}"] if layout in SHORT_LAYOUTS else []
            all_words = [self.words(case, layout, *overrides, *stop) for case in cases]
            for case in gradient_cases(layout) if layout in GRADIENT_LAYOUTS else []:
                all_words.append(self.words(case, f"{layout}-first", *overrides, *FIRST_STEP))
            self.launch(ranks, all_words)

    return Runs()


def all_weights(run_dir, step=None):
    """With the heads, teachers, queues and centres that `model/` leaves out."""
    folders = (run_dir / "checkpoints").glob(f"step-{step:08d}" if step else "*")
    return load_file(max(folders) / "weights.safetensors")


def assert_same_run(folder, reference, steps=STEPS):
    ours, theirs = logged(folder), logged(reference)[:steps]
    assert [line["step"] for line in ours] == list(range(1, steps + 1))
    losses, norms = (
        [[line[key] or 0 for line in each] for each in (ours, theirs)]
        for key in ("loss", "grad_norm")
    )
    assert losses[0] == pytest.approx(losses[1], rel=1e-4, abs=1e-4)
    assert norms[0] == pytest.approx(norms[1], rel=2e-3)
    torch.testing.assert_close(
        all_weights(folder), all_weights(reference, steps), rtol=1e-3, atol=5e-4
    )


@pytest.mark.parametrize(
    ("layout", "case"), [(name, case) for name, (*_, cases) in LAYOUTS.items() for case in cases]
)
def test_any_layout_gives_the_one_rank_result(runs, layout, case):
    runs.train_layout(layout)
    lines = logged(runs.folder(case, layout))
    assert len(lines) == (EARLY_STOP if layout in SHORT_LAYOUTS else STEPS)
    if case in EQUAL_AT_FIRST:
        for key in ("loss", "grad_norm"):
            assert lines[0][key] == pytest.approx(logged(runs.reference(case))[0][key], rel=1e-4)
    else:
        assert_same_run(runs.folder(case, layout), runs.reference(case), len(lines))


def full_batch_gradient(words):
    """Plain autograd on the whole first batch, then the objective's own clips and freezes."""
    first = OneStep(words)
    sum(first.losses.values()).backward()
    gradients = {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in first.objective.named_parameters()
        if p.requires_grad
    }
    norms = {name: gradient.norm().item() for name, gradient in gradients.items()}
    factors = first.objective.before_update(norms, first.step)
    return {name: factors.get(name, 1) * gradient for name, gradient in gradients.items()}


@pytest.mark.parametrize(
    ("layout", "case"), [(name, case) for name in GRADIENT_LAYOUTS for case in gradient_cases(name)]
)
def test_first_gradient_is_that_of_full_batch_autograd(runs, layout, case):
    runs.train_layout(layout)
    expected = full_batch_gradient(runs.words(case, "unused", *FIRST_STEP))
    checkpoint = runs.folder(case, f"{layout}-first") / "checkpoints" / "step-00000001"
    state = load_file(checkpoint / "optimizer.safetensors")
    found = {name.removesuffix("/momentum_buffer"): value for name, value in state.items()}
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    assert largest > 1e-3
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * largest)


@pytest.mark.parametrize(
    ("layout", "case"),
    [(name, c) for name in GRADIENT_LAYOUTS for c in gradient_cases(name) if c in WITH_TEACHER],
)
def test_a_step_moves_teacher_centres_and_queue_once(runs, layout, case):
    runs.train_layout(layout)
    first = OneStep(runs.words(case, "unused", *FIRST_STEP))
    objective, state = first.objective, first.objective.state_dict()
    before = {name: p.clone() for name, p in objective.teacher.named_parameters()}
    expected = {
        f"{name.removeprefix('centre/')}_centre.value": 0.1 * mean.sum / mean.over
        for name, mean in first.output.statistics.items()
        if name.startswith("centre/")
    }
    if case == "moco":
        with torch.no_grad():
            keys = objective.teacher.projector(objective.teacher.image(first.batch.views[1]))
        in_order = torch.nn.functional.normalize(keys)[first.batch.positions.argsort()]
        expected["queue.keys"] = torch.cat([in_order, state["queue.keys"][BATCH:]])
        expected["queue.oldest"] = torch.tensor(BATCH)
    assert expected or case in ("mocov3", "byol")

    after = all_weights(runs.folder(case, f"{layout}-first"))
    torch.testing.assert_close({name: after[name] for name in expected}, expected)
    objective.load_state_dict(after, strict=False)
    tower = "student" if hasattr(objective, "student") else "network.image"
    moved = 0
    for name, teacher in objective.teacher.named_parameters():
        student = objective.get_parameter(tower + name[5:] if name.startswith("image.") else name)
        moved = max(moved, (teacher - before[name]).abs().max())
        torch.testing.assert_close(teacher, 0.9 * before[name] + 0.1 * student, rtol=0, atol=2e-6)
    assert moved > 1e-4


@pytest.mark.parametrize("case", [case for case in CASES if case not in ZERO3_ONLY])
def test_resume_is_exact(runs, case):
    folder, stops = runs.folder(case, "resumed"), (2, 6, 10) if case == "cgssl" else (4, 9)
    for stop in stops:
        train_until([*runs.words(case, "resumed"), f"stop_at={stop}"])
        assert logged(folder)[-1]["step"] == stop
    train_until(runs.words(case, "resumed"))
    assert_identical(folder, runs.reference(case))
    found, expected = all_weights(folder), all_weights(runs.reference(case))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if case == "cgssl":
        phases = [line["phase"] for line in logged(folder)]
        assert [phases[stop - 1 : stop + 1] for stop in stops] == [[1, 1], [2, 2], [3, 3]]


def test_a_run_moves_between_ranks_and_zero_stages(runs):
    legs = [
        (2, deepspeed, ["engine.zero_stage=2", "stop_at=3"]),
        (1, None, ["engine.zero_stage=0", "stop_at=6"]),
        (3, torchrun, ["engine.zero_stage=3", "train.micro_batch_size=3", "stop_at=9"]),
        (1, None, ["engine.zero_stage=1"]),
    ]
    for ranks, launcher, overrides in legs:
        runs.launch(ranks, [runs.words(case, "moved", *overrides) for case in ZERO_CASES], launcher)
    for case in ZERO_CASES:
        assert_same_run(runs.folder(case, "moved"), runs.reference(case))


def test_a_locked_tower_never_moves(runs, tower):
    runs.train_layout("zero3")
    locked = {name: value for name, value in weights(tower).items() if name.startswith("image.")}
    after = weights(runs.folder("lit", "zero3"))
    assert locked
    assert all(torch.equal(after[name], value) for name, value in locked.items())
