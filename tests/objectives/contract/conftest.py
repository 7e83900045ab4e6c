import pytest

pytest.register_assert_rewrite("tests.objectives.contract.runs")

from tests.objectives.contract.runs import Runs  # noqa: E402
from vlp.tools import filter_shards  # noqa: E402


@pytest.fixture(scope="session")
def runs(shards_for, start_for, head, lit, siglip, catalogue, tmp_path_factory):
    named = {"{head}": head, "{lit}": lit, "{siglip}": siglip, "{related}": catalogue}
    root = tmp_path_factory.mktemp("contract")
    named["{selection}"] = root / "kept.parquet"
    filter_shards(shards_for("lit"), selection=named["{selection}"], drop_text="red")
    return Runs(root, shards_for, start_for, named)
