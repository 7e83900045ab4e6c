"""Each ZeRO stage gives the one-rank result, and a run can move between stages and ranks."""

import pytest
import torch

from tests.objectives.contract.cases import (
    ZERO_CASES,
    ZERO_LAYOUTS,
    gradient_pairs,
    layout_cases,
    teacher_pairs,
)
from tests.objectives.contract.runs import (
    assert_full_batch_gradient,
    assert_one_rank_result,
    assert_same_run,
    assert_state_moved_once,
)
from tests.support.running import deepspeed, torchrun, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("layout", "case"), layout_cases(ZERO_LAYOUTS))
def test_any_layout_gives_the_one_rank_result(runs, layout, case):
    assert_one_rank_result(runs, layout, case)


@pytest.mark.parametrize(("layout", "case"), gradient_pairs(ZERO_LAYOUTS))
def test_first_gradient_is_that_of_full_batch_autograd(runs, layout, case):
    assert_full_batch_gradient(runs, layout, case)


@pytest.mark.parametrize(("layout", "case"), teacher_pairs(ZERO_LAYOUTS))
def test_a_step_moves_teacher_centres_and_queue_once(runs, layout, case):
    assert_state_moved_once(runs, layout, case)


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
