import pytest

from tests.support.running import SHORT, train, train_words


@pytest.fixture
def short(shards, tmp_path):
    def words(name, *overrides):
        return train_words("tiny/superclass", shards, tmp_path / name, *SHORT, *overrides)

    return words


@pytest.fixture(scope="module")
def reference(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference") / "run"
    train("tiny/superclass", shards, folder, *SHORT)
    return folder
