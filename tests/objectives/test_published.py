"""The image-only `paper/` recipes build, and hold the published settings."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.utils.flop_counter import FlopCounterMode

from tests.support.one_step import build
from tests.support.running import train_words
from vlp.config import recipe_files
from vlp.data.batch import Batch
from vlp.objectives import OBJECTIVES, objective_class
from vlp.objectives.shared.image_only import ImageOnly
from vlp.train.resolve import resolve

R50, VIT_S, VIT_B = "resnet50", "vit_small_patch16_224", "vit_base_patch16_224"
DINO_HEAD = [2048, 2048, 256]

# name -> tower, its heads' linear layers, optimiser, peak rate, decay, batch, epochs, of warm-up
RECIPES = {
    "simclr": (R50, [2048, 128], "lars", 0.075 * 256**0.5, 1e-6, 256, 100, 10),
    "dcl": (R50, [2048, 128], "sgd", 0.07, 1e-4, 256, 200, 0),
    "dclw": (R50, [2048, 128], "lars", 0.075 * 256**0.5, 1e-6, 256, 100, 10),
    "moco": (R50, [2048, 128], "sgd", 0.03, 1e-4, 256, 100, 0),
    "mocov3": (VIT_B, [4096, 4096, 256, 4096, 256], "adamw", 2.4e-3, 0.1, 4096, 300, 40),
    "align_uniform": ("resnet18", [128], "sgd", 0.36, 1e-4, 768, 200, 0),
    "byol": (R50, [4096, 256, 4096, 256], "lars", 0.45, 1e-6, 256, 100, 10),
    "simsiam": (R50, [2048, 2048, 2048, 512, 2048], "sgd", 0.1, 1e-4, 512, 100, 0),
    "barlow": (R50, [8192] * 3, "lars", 0.2, 1.5e-6, 256, 100, 10),
    "ocl": (VIT_B, [], "adamw", 1.2e-3, 0.05, 2048, 800, 40),
    "mae": (VIT_B, [512, *[1536, 512, 2048, 512] * 8, 768], "adamw", 2.4e-3, 0.05, 4096, 1600, 40),
    "dino": (VIT_S, [*DINO_HEAD, 65_536], "adamw", 1e-3, 0.04, 512, 100, 10),
    "ibot": (VIT_S, [*DINO_HEAD, 8192], "adamw", 2e-3, 0.04, 1024, 800, 10),
    "slotcon": (R50, [4096, 4096, 256, 256, 4096, 4096, 256], "lars", 2, 1e-5, 512, 800, 5),
    "slotmim": (VIT_B, [*DINO_HEAD, 1024, 2048, 256], "adamw", 6e-4, 0.04, 1024, 400, 10),
    "cgssl": (VIT_B, None, "adamw", 5e-4, 0.04, 256, 800, 10),
}
# The teacher's momentum and temperatures, the epochs of their warm-up and of frozen prototypes,
# and the norm of each tensor's clip
TEACHERS = {
    "dino": (0.996, (0.04, 0.04), 0, 1, 3),
    "ibot": (0.996, (0.04, 0.07), 30, 1, 3),
    "cgssl": (0.996, (0.04, 0.07), 30, 1, 3),
    "slotmim": (0.996, (0.04, 0.07), 50, 3, 0.3),
    "slotcon": (0.99, (0.07, 0.07), 0, 0, None),
}


def pair(least):
    return [(224, (least, 1), SOFT, 1.0, 0), (224, (least, 1), SOFT, 0.1, 0.2)]


SOFT = (0.4, 0.4, 0.2, 0.1)
# Each view's size, area, jitter, and its shares of blur and solarisation
VIEWS = {
    "simclr dcl dclw": [(224, (0.08, 1), (0.8, 0.8, 0.8, 0.2), 0.5, 0)] * 2,
    "moco simsiam": [(224, (0.2, 1), (0.4, 0.4, 0.4, 0.1), 0.5, 0)] * 2,
    "align_uniform": [(64, (0.08, 1), (0.4, 0.4, 0.4, 0.4), 0, 0)] * 2,
    "byol barlow mocov3 slotcon slotmim": pair(0.08),
    "mae ocl": [(224, (0.2, 1), (0, 0, 0, 0), 0, 0)],
    "dino": pair(0.4) + [(96, (0.05, 0.4), SOFT, 0.5, 0)] * 8,
    "ibot cgssl": pair(0.25) + [(96, (0.05, 0.25), SOFT, 0.5, 0)] * 10,
}


def on_meta(name, shards, *overrides):
    with torch.device("meta"):
        return build(train_words(f"paper/{name}", shards, "unused", *overrides))


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_every_image_only_objective_has_a_paper_recipe():
    assert {n for n in OBJECTIVES if issubclass(objective_class(n), ImageOnly)} == RECIPES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_builds_the_published_network_and_views(name, shards):
    objective, (tower, layers, *_) = on_meta(name, shards), RECIPES[name]
    with torch.device("meta"):
        assert size(objective.network.image) == size(timm.create_model(tower, num_classes=0))
    spec = objective.network.image.spec
    assert (spec.mean, spec.std) == (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    trained = [(n, p) for n, p in objective.named_parameters() if p.requires_grad and p.ndim == 2]
    assert layers in (None, [len(p) for n, p in trained if ".tower." not in n])

    for name_of, head in objective.named_children():
        if name_of in ("projector", "predictor") and name not in ("slotmim", "ocl"):
            kinds = [type(layer).__name__ for layer in head]
            assert kinds.count("ReLU") == kinds.count("Linear") - 1

    views = objective.inputs.views
    found = [
        (v.size, v.area, v.colour.jitter, v.colour.blur_share, v.colour.solarise_share)
        for v in views
    ]
    assert found == next(each for names, each in VIEWS.items() if name in names.split())
    assert all(v.flip and v.colour.grey_share == 0.2 * any(v.colour.jitter) for v in views)
    assert any(v.overlaps for v in views) == (name in ("slotcon", "slotmim", "cgssl"))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_the_published_schedule(name):
    recipe = resolve(f"paper/{name}")
    optimizer, batch, epochs = recipe.optimizer, recipe.train.batch_size, recipe.train.epochs
    assert (recipe.objective.name, optimizer.name) == (name, RECIPES[name][2])
    found = (
        optimizer.peak(batch),
        optimizer.weight_decay,
        batch,
        epochs,
        optimizer.warmup * epochs,
    )
    assert found == pytest.approx(RECIPES[name][3:], rel=1e-3)
    if name in TEACHERS:
        own = recipe.objective
        lengths = [
            round(share * epochs, 6) for share in (own.temperature_warmup, own.frozen_prototypes)
        ]
        assert (own.momentum, own.teacher_temperature, *lengths, own.clip_each) == TEACHERS[name]


def test_the_cifar_recipe_has_the_usual_resnet_18(shards):
    tower = on_meta("dcl-cifar10", shards).network.image
    assert (size(tower), tower.cells) == (11_168_832, 16)


def test_dcls_stronger_views_are_byols(shards):
    assert on_meta("dcl-strong", shards).inputs.views == on_meta("byol", shards).inputs.views


@pytest.mark.parametrize("name", ["paper/cgssl", "cpu/cgssl", "tiny/cgssl"])
def test_cgssls_recipes_say_that_they_are_a_reconstruction(name):
    assert "reconstruction" in recipe_files.summary(recipe_files.built_in()[name])


@pytest.mark.slow
def test_ocls_forward_pass_costs_at_most_72_percent_of_a_whole_images(shards):
    objective = on_meta("ocl", shards, "objective.mask_ratio=0.3")
    images = torch.zeros(2, 224, 224, 3, dtype=torch.uint8, device="meta")
    objective.context = replace(objective.context, device=images.device)
    with FlopCounterMode(display=False) as whole:
        objective.network.image(images)
    with FlopCounterMode(display=False) as halves:
        objective(Batch(np.arange(2), [images]))
    assert whole.get_total_flops() / 2 == pytest.approx(2 * 17.5e9, rel=0.01)  # 2 in a multiply-add
    assert halves.get_total_flops() / 2 == pytest.approx(2 * 12.0e9, rel=0.01)
    assert halves.get_total_flops() / whole.get_total_flops() <= 0.72
