import pytest

pytest.register_assert_rewrite("tests.objectives.contract.runs")

from tests.objectives.contract.runs import Runs  # noqa: E402


@pytest.fixture(scope="session")
def runs(shards_for, start_for, head, lit, siglip, catalogue, tmp_path_factory):
    named = {"{head}": head, "{lit}": lit, "{siglip}": siglip, "{related}": catalogue}
    return Runs(tmp_path_factory.mktemp("contract"), shards_for, start_for, named)
