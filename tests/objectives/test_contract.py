"""What every registered objective must do: give one result on any layout, by the true gradient.

Each layout is one real launch that trains every case in turn.
"""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests.support.many_runs import train_until
from tests.support.running import (
    assert_close_losses,
    assert_identical,
    deepspeed,
    logged,
    run,
    torchrun,
    train_words,
    weights,
)
from vlp.data.stream import Stream
from vlp.objectives import OBJECTIVES
from vlp.objectives.base import Step
from vlp.train import setup
from vlp.train.layers import Layers
from vlp.train.resolve import resolve

BATCH = 13  # odd, so that ranks take uneven shares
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
CASES = {name: [f"tiny/{name}"] for name in OBJECTIVES} | {
    "every-hook": ["tiny/superclass", EVERY_HOOK, "optimizer.clip_norm=0.7"],
    "skips": ["tiny/superclass", EVERY_HOOK, "objective.poisoned_steps=[1,5]"],
    "drop-path": ["tiny/superclass", *DROP_PATH],
    "lars": ["tiny/superclass", "optimizer.name=lars", "optimizer.lr=2", PATCH_DROPOUT],
    "batch-norm": ["tiny/superclass", *BATCH_NORM],
    "fresh-crops": ["tiny/lit", "objective.fresh_crops=true", "optimizer.clip_norm=0.1"],
}
ZERO_CASES = ["superclass", "lit", "every-hook", "skips"]
ANY_SPLIT = [case for case in CASES if case != "batch-norm"]
RECOMPUTE = "train.activation_checkpointing=true"

# name -> ranks, overrides, cases
LAYOUTS = {
    "plain-torch": (1, ["engine.name=torch", "train.micro_batch_size=5"], ANY_SPLIT),
    "workers": (1, ["data.workers=2", "train.micro_batch_size=auto"], ["superclass", "lit"]),
    "one-rank-zero3": (1, ["engine.zero_stage=3", "train.micro_batch_size=7"], ZERO_CASES),
    "two-ranks": (2, [RECOMPUTE], ["batch-norm", "lit", "drop-path"]),
    "accumulation": (2, ["train.micro_batch_size=3", "data.workers=1"], ANY_SPLIT),
    "zero1": (2, ["engine.zero_stage=1", "train.micro_batch_size=4"], ZERO_CASES),
    "zero2": (2, ["engine.zero_stage=2", "train.micro_batch_size=3", RECOMPUTE], ZERO_CASES),
    "zero3": (2, ["engine.zero_stage=3", "train.micro_batch_size=3"], ZERO_CASES),
    "zero3-recompute": (2, ["engine.zero_stage=3", RECOMPUTE], [*ZERO_CASES, "batch-norm"]),
    "one-at-a-time": (
        2,
        ["engine.zero_stage=2", "train.micro_batch_size=1"],
        ["lit", "every-hook"],
    ),
}
# With SGD and no decay, the momentum after one step is the gradient itself.
FIRST_STEP = ["train.steps=1", "optimizer.name=sgd", "optimizer.weight_decay=0"]
GRADIENT_LAYOUTS = ("accumulation", "zero1", "zero2", "zero3")


def gradient_cases(layout):
    return [case for case in LAYOUTS[layout][2] if case in OBJECTIVES]


@pytest.fixture(scope="module")
def runs(shards, tower, tmp_path_factory):
    root = tmp_path_factory.mktemp("contract")

    class Runs:
        def folder(self, case, layout):
            return root / layout / case

        def words(self, case, layout, *overrides):
            recipe, *own = CASES[case]
            locked = [f"init_from={tower}"] if recipe == "tiny/lit" else []
            sizes = ["train.steps=12", f"train.batch_size={BATCH}"]
            folder = self.folder(case, layout)
            return train_words(recipe, shards, folder, *locked, *sizes, *own, *overrides)

        def launch(self, ranks, all_words, launcher=deepspeed):
            if ranks == 1:
                for words in all_words:
                    train_until(words)
            else:
                run([*launcher(ranks, "tests.support.many_runs"), json.dumps(all_words)])

        @cache  # noqa: B019
        def reference(self, case):
            train_until(self.words(case, "reference"))
            return self.folder(case, "reference")

        @cache  # noqa: B019
        def train_layout(self, layout):
            ranks, overrides, cases = LAYOUTS[layout]
            all_words = [self.words(case, layout, *overrides) for case in cases]
            for case in gradient_cases(layout) if layout in GRADIENT_LAYOUTS else []:
                all_words.append(self.words(case, f"{layout}-first", *overrides, *FIRST_STEP))
            self.launch(ranks, all_words)

    return Runs()


def all_weights(run_dir):
    return load_file(max((run_dir / "checkpoints").iterdir()) / "weights.safetensors")


def assert_same_run(folder, reference):
    assert_close_losses(folder, reference)
    norms = [[line["grad_norm"] or 0 for line in logged(each)] for each in (folder, reference)]
    assert norms[0] == pytest.approx(norms[1], rel=2e-3)
    torch.testing.assert_close(all_weights(folder), all_weights(reference), rtol=1e-3, atol=5e-4)


@pytest.mark.parametrize(
    ("layout", "case"), [(name, case) for name, (*_, cases) in LAYOUTS.items() for case in cases]
)
def test_any_layout_gives_the_one_rank_result(runs, layout, case):
    runs.train_layout(layout)
    assert len(logged(runs.folder(case, layout))) == 12
    assert_same_run(runs.folder(case, layout), runs.reference(case))


def full_batch_gradient(words):
    """Plain autograd on the whole first batch, with no engine and no loop."""
    recipe, device = setup.check_and_join(resolve(words[0], words[1:]))
    corpus = setup.open_corpus(recipe)
    objective = setup.build_objective(recipe, corpus, device)
    stream = Stream(corpus, objective.inputs, recipe.train.seed)
    batch = stream.batch(stream.order.batch(0, BATCH))
    objective.before_step([batch], Step(1, 1, BATCH))
    with Layers(objective, recipe.train.seed).forward_pass(batch.positions, final=True):
        output = objective(batch)
        terms = output.terms | objective.batch_loss(output.features, slice(0, BATCH))
    sum(term.sum / term.over for term in terms.values()).backward()
    return {name: p.grad for name, p in objective.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("layout", "case"), [(name, case) for name in GRADIENT_LAYOUTS for case in gradient_cases(name)]
)
def test_first_gradient_is_that_of_full_batch_autograd(runs, layout, case):
    runs.train_layout(layout)
    expected = full_batch_gradient(runs.words(case, "unused", *FIRST_STEP))
    checkpoint = runs.folder(case, f"{layout}-first") / "checkpoints" / "step-00000001"
    state = load_file(checkpoint / "optimizer.safetensors")
    found = {name.removesuffix("/momentum_buffer"): value for name, value in state.items()}
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-2
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
def test_resume_is_exact(runs, case):
    for stop in ("stop_at=4", "stop_at=9"):
        train_until([*runs.words(case, "resumed"), stop])
        assert logged(runs.folder(case, "resumed"))[-1]["step"] == int(stop[-1])
    train_until(runs.words(case, "resumed"))
    assert_identical(runs.folder(case, "resumed"), runs.reference(case))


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
