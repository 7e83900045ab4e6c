from functools import cache

import pytest

from tests.support.running import train

STEPS = {"finetune": 40, "upernet": 60, "maskrcnn": 120, "llava": 90}


@pytest.fixture(scope="session")
def transferred(tower, shards_for, tmp_path_factory):
    """The run of a `tiny/` transfer recipe, by its name, on the tower of tiny/superclass."""

    @cache
    def run(name):
        folder = tmp_path_factory.mktemp(name) / "run"
        words = [f"init_from={tower}", f"train.steps={STEPS[name]}", "optimizer.lr=8e-3"]
        words += ["data.jitter_share=0"]  # the classes are colours
        train(f"tiny/{name}", shards_for(name), folder, *words, "engine.name=torch")
        return folder

    return run
