import pytest

pytest.register_assert_rewrite("tests.objectives.contract.runs")

from tests.objectives.contract.runs import Runs  # noqa: E402


@pytest.fixture(scope="session")
def runs(shards_for, tower, tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("contract"), shards_for, tower)
