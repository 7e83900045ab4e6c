import pytest

pytest.register_assert_rewrite("tests.objectives.contract.runs")

from tests.objectives.contract.runs import Runs  # noqa: E402


@pytest.fixture(scope="session")
def runs(shards_for, start_for, head, lit, tmp_path_factory):
    teachers = {"{head}": head, "{lit}": lit}
    return Runs(tmp_path_factory.mktemp("contract"), shards_for, start_for, teachers)
