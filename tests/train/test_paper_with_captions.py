"""The published recipes that train on captions."""

import math
from functools import cache

import open_clip
import pytest
import timm
import torch

from tests.support.data import shard_of
from tests.support.running import vlp
from vlp.config import recipe_files
from vlp.objectives import objective_class
from vlp.train import setup
from vlp.train.resolve import resolve

RECIPES = [
    name
    for name in recipe_files.built_in()
    if name.startswith("paper/")
    and objective_class((objective := resolve(name).objective).name).reads_captions(objective)
]
TOKENS, NOUNS, T5_TOKENS = 49_408, 3, 32_100


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@cache
def peer(name):
    """The library's own tower without its projection, the tower's width, and the whole CLIP."""
    library, _, architecture = name.partition(":")
    with torch.device("meta"):
        if library == "timm":
            net = timm.create_model(architecture, num_classes=0)
            return count(net), net.num_features, None
        config = open_clip.get_model_config(architecture)
        net = open_clip.CLIP(config["embed_dim"], config["vision_cfg"], config["text_cfg"])
    return count(net.visual) - net.visual.proj.numel(), len(net.visual.proj), count(net)


def published_count(recipe):
    tower, width, whole_clip = peer(recipe.init_from or recipe.model.image.name)
    if recipe.objective.name == "superclass":
        classes = NOUNS if recipe.objective.tokenizer == "wordnet" else TOKENS
        return tower + 2 * width + (width + 1) * classes
    if recipe.objective.name == "cappa":
        block = torch.nn.TransformerDecoderLayer(width, 12, 4 * width, bias=False, device="meta")
        tables = (T5_TOKENS + 2) + 64 + T5_TOKENS
        return tower + 6 * count(block) + width * (tables + 1)
    return whole_clip


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return shard_of(tmp_path_factory.mktemp("nouns") / "a.tar", ["dog goose", "zebra"])


@pytest.mark.slow
@pytest.mark.usefixtures("real_wordnet")
@pytest.mark.parametrize("name", RECIPES)
def test_it_builds_the_librarys_tower_and_the_head(name, shard):
    recipe = resolve(name, [f"data.train={shard}", "data.caption_weights=null"])
    if recipe.objective.name == "lit":
        recipe.init_from = resolve(name.replace("lit", "superclass")).model.image.name
    corpus = setup.open_corpus(recipe)
    with torch.device("meta"):
        objective = setup.build_objective(recipe, corpus, torch.device("cpu"))
    assert count(objective) == published_count(recipe)
    locked = sum(p.numel() for p in objective.parameters() if not p.requires_grad)
    assert locked == (peer(recipe.init_from)[0] if recipe.init_from else 0)

    comment = recipe_files.built_in()[name].read_text()
    assert f"vlp.train {name} " in comment.splitlines()[1]
    assert "not been reproduced here" in comment


@pytest.mark.parametrize(
    ("run", "steps", "warmup"),
    [
        ("b16-128m", 7_813, 500),
        ("b16-512m", 31_250, 500),
        ("l16-512m", 31_250, 500),
        ("b16-1b", 78_125, 500),
        ("l14-1b", 78_125, 500),
        ("l14-13b", 142_046, 10_000),
        ("l16-13b", 142_046, 10_000),
        ("b16-13b", 142_046, 10_000),
    ],
)
def test_both_stages_have_the_published_schedule(run, steps, warmup):
    for stage in ("superclass", "lit"):
        recipe = resolve(f"paper/{stage}-{run}")
        assert f"paper/{stage}-{run}" in RECIPES
        assert recipe.train.total_steps(1) == steps
        assert recipe.optimizer.warmup * steps == pytest.approx(warmup, abs=0.5)


@pytest.mark.slow
def test_a_b16_takes_real_steps(shard):
    """A dry run takes three, and spares the disk a checkpoint of 1.5 GB."""
    small = ["train.batch_size=2", "train.micro_batch_size=null", "engine.name=torch"]
    words = ["paper/superclass-b16-512m", f"data.train={shard}", "engine.device=cpu", *small]
    found = vlp("train", *words, "--dry-run")
    assert found["parameters"] == published_count(resolve(words[0]))
    assert found["loss"] == pytest.approx(math.log(TOKENS), abs=2.5)
    assert found["flops_per_sample"] > 3 * 2 * 16e9  # forward and backward, of 17.5 G products
