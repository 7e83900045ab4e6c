"""On one rank, every objective resumes exactly, and no engine or micro-batch changes its run."""

import pytest
import torch

from tests.objectives.contract.cases import (
    CASES,
    ONE_RANK_LAYOUTS,
    ZERO3_ONLY,
    layout_cases,
)
from tests.objectives.contract.runs import (
    all_weights,
    assert_one_rank_result,
)
from tests.support.many_runs import train_until
from tests.support.running import assert_identical, logged

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("layout", "case"), layout_cases(ONE_RANK_LAYOUTS))
def test_any_layout_gives_the_one_rank_result(runs, layout, case):
    assert_one_rank_result(runs, layout, case)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ZERO3_ONLY])
def test_resume_is_exact(runs, case):
    folder = runs.folder(case, "resumed")
    stops = (2, 6, 10) if case == "cgssl" else (4, 9)
    for stop in stops:
        train_until([*runs.words(case, "resumed"), f"stop_at={stop}"])
        assert logged(folder)[-1]["step"] == stop
    train_until(runs.words(case, "resumed"))
    assert_identical(folder, runs.reference(case))
    expected = all_weights(runs.reference(case))
    torch.testing.assert_close(all_weights(folder), expected, rtol=0, atol=0)
    if case == "cgssl":
        phases = [line["phase"] for line in logged(folder)]
        assert [phases[stop - 1 : stop + 1] for stop in stops] == [[1, 1], [2, 2], [3, 3]]
