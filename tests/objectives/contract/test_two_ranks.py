"""On two ranks, every objective gives the one-rank result, by the true gradient."""

import pytest

from tests.objectives.contract.cases import (
    TWO_RANK_LAYOUTS,
    gradient_pairs,
    layout_cases,
    teacher_pairs,
)
from tests.objectives.contract.runs import (
    assert_full_batch_gradient,
    assert_one_rank_result,
    assert_state_moved_once,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("layout", "case"), layout_cases(TWO_RANK_LAYOUTS))
def test_any_layout_gives_the_one_rank_result(runs, layout, case):
    assert_one_rank_result(runs, layout, case)


@pytest.mark.parametrize(("layout", "case"), gradient_pairs(TWO_RANK_LAYOUTS))
def test_first_gradient_is_that_of_full_batch_autograd(runs, layout, case):
    assert_full_batch_gradient(runs, layout, case)


@pytest.mark.parametrize(("layout", "case"), teacher_pairs(TWO_RANK_LAYOUTS))
def test_a_step_moves_teacher_centres_and_queue_once(runs, layout, case):
    assert_state_moved_once(runs, layout, case)
