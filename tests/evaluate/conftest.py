import pytest

from tests.support.data import class_folders
from tests.support.scenes import colour_model

PAIRS = [("red", "star"), ("blue", "circle"), ("green", "cross")]


@pytest.fixture
def classes(tmp_path):
    return class_folders(tmp_path / "test", PAIRS, 7)


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    """The same classes to learn from, and two more."""
    pairs = [("white", "ring"), *PAIRS, ("purple", "ring")]
    return class_folders(tmp_path_factory.mktemp("pool"), pairs, 25, 1)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return colour_model(tmp_path_factory.mktemp("colours") / "model")
