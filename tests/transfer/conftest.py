from functools import cache

import pytest

from tests.support.running import train

STEPS = {"finetune": 40, "upernet": 60, "maskrcnn": 150, "llava": 90}


@pytest.fixture(scope="session")
def transferred(tower, shards_for, tmp_path_factory):
    """The run of a `tiny/` transfer recipe, by its name, on the tower of tiny/superclass."""

    @cache
    def run(name):
        folder = tmp_path_factory.mktemp(name) / "run"
        words = [f"init_from={tower}", f"train.steps={STEPS[name]}", "optimizer.lr=8e-3"]
        if name == "maskrcnn":  # sharp enough to learn rectangles in seconds
            words += ["objective={width: 16, box_width: 128, proposals: 64, regions: 32}"]
            words += ["objective={scales: [1, 1], drop_path: 0, layer_decay: 1}", "data.flip=false"]
            words += ["optimizer.lr=2e-3", "optimizer.clip_norm=2", "train.batch_size=4"]
        words += ["data.jitter_share=0"]  # the classes are colours
        train(f"tiny/{name}", shards_for(name), folder, *words, "engine.name=torch")
        return folder

    return run
