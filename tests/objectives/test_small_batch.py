"""A batch of one sample is refused wherever it would leave a loss with nothing to learn from."""

import pytest

from tests.support.running import logged, quick, quick_words, refused
from vlp.objectives import OBJECTIVES

# These have negatives from a queue or from the image itself, or need none.
LEARN_FROM_ONE = [
    "superclass",
    "head",
    "distil",
    "cappa",
    "moco",
    "mae",
    "dino",
    "ibot",
    "slotcon",
    "slotmim",
    "cgssl",
    "finetune",
    "upernet",
    "maskrcnn",
    "llava",
]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, []) for name in OBJECTIVES if name not in LEARN_FROM_ONE),
        ("lit", ["objective.loss=siglip"]),
        ("superclass", ["objective.loss=two_way"]),
        ("upernet", ["objective.batch_norm=true"]),
    ],
)
def test_a_method_that_compares_samples_refuses_one(
    name, overrides, shards_for, start_for, tmp_path
):
    start = start_for(name)
    words = quick_words(f"tiny/{name}", shards_for(name), tmp_path / "run", *start, *overrides)
    assert "Give 2 or more" in refused("train", *words, "train.batch_size=1")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARN_FROM_ONE)
def test_every_other_method_learns_from_one(name, shards_for, start_for, tmp_path):
    quick(f"tiny/{name}", shards_for(name), tmp_path, *start_for(name), "train.batch_size=1")
    last = logged(tmp_path)[-1]
    assert last["loss"] > 0.01 and last["grad_norm"] > 0.01
