"""Train the contract suite's runs, and compare them."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests.objectives.contract.cases import (
    ADAM_EPS,
    BATCH,
    CASES,
    EARLY_STOP,
    EQUAL_AT_FIRST,
    EVERY_HOOK,
    FIRST_STEP,
    GRADIENT_LAYOUTS,
    LAYOUTS,
    SHORT_LAYOUTS,
    SMALL_HEAD,
    STEPS,
    TRANSFER,
    gradient_cases,
)
from tests.support.many_runs import train_until
from tests.support.one_step import OneStep
from tests.support.running import PATIENCE, deepspeed, logged, run, train_words


class Runs:
    """The suite's runs, each trained on first use. A layout is one real launch of all its cases."""

    def __init__(self, root, shards_for, start_for, named):
        self.root = root
        self.shards_for = shards_for
        self.start_for = start_for
        self.named = named

    def folder(self, case, layout):
        return self.root / layout / case

    def words(self, case, layout, *overrides):
        recipe, *keys = CASES[case]
        name = recipe.removeprefix("tiny/")
        folder = self.folder(case, layout)
        keys = [*self.start_for("lit" if name in TRANSFER else name), *keys]
        for mark, path in self.named.items():
            keys = [key.replace(mark, str(path)) for key in keys]
        if name == "superclass" and EVERY_HOOK not in keys:
            keys = [SMALL_HEAD, *keys]
        common = [f"train.steps={STEPS}", f"train.batch_size={BATCH}", ADAM_EPS]
        return train_words(recipe, self.shards_for(name), folder, *common, *keys, *overrides)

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


def assert_one_rank_result(runs, layout, case):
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


def assert_full_batch_gradient(runs, layout, case):
    runs.train_layout(layout)
    expected = full_batch_gradient(runs.words(case, "unused", *FIRST_STEP))
    checkpoint = runs.folder(case, f"{layout}-first") / "checkpoints" / "step-00000001"
    state = load_file(checkpoint / "optimizer.safetensors")
    gradients = {name.removesuffix("/momentum_buffer"): value for name, value in state.items()}
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    assert largest > 1e-3
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-4 * largest)


def assert_state_moved_once(runs, layout, case):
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
