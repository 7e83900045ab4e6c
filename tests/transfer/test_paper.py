"""The `paper/` transfer recipes hold the published schedules, and build the published heads."""

import pytest
import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn_v2

from tests.support.one_step import build
from tests.support.running import train_words
from vlp.train.resolve import resolve

IMAGENET = 1_281_167
TOWER = ["model.image=open_clip:ViT-B-16", "model.image.args={layers: 1}", "model.image.size=32"]


@pytest.mark.parametrize(
    ("name", "samples", "steps", "warmup", "peak"),
    [
        ("finetune", IMAGENET, 125_114, 6_256, 2e-3),
        ("finetune-l", IMAGENET, 62_557, 6_256, 4e-3),
        ("upernet", 1, 160_000, 1_500, 1e-4),
        ("maskrcnn", 1, 184_375, 250, 1e-4),
        ("llava", 558_128, 2_181, 65, 1e-3),
        ("llava-stage2", 665_298, 5_198, 156, 2e-5),
    ],
)
def test_the_schedule(name, samples, steps, warmup, peak):
    recipe = resolve(f"paper/{name}")
    assert recipe.train.total_steps(samples) == steps
    rates = [
        recipe.optimizer.learning_rate(n, steps, recipe.train.batch_size)
        for n in (warmup - 2, warmup - 1)
    ]
    assert rates == pytest.approx([peak * (warmup - 1) / warmup, peak])


def test_upernets_rate_falls_in_a_line_and_maskrcnns_in_two_steps():
    linear, stepped = (resolve(f"paper/{name}").optimizer for name in ("upernet", "maskrcnn"))
    assert linear.learning_rate(1_500 + 158_500 // 4, 160_000) == pytest.approx(0.75e-4)
    rates = [stepped.learning_rate(n, 184_375) for n in (163_888, 163_889, 177_545, 177_546)]
    assert rates == pytest.approx([1e-4, 1e-5, 1e-5, 1e-6])


def convolutions(module):
    return [tuple(p.shape) for p in module.parameters() if p.ndim > 1]


def test_maskrcnns_heads_are_those_of_torchvisions_vitdet_style_model(box_shards):
    ours = build(train_words("paper/maskrcnn", box_shards, "unused", *TOWER)).network.detector
    with torch.device("meta"):
        theirs = maskrcnn_resnet50_fpn_v2(num_classes=4)
    for part in ("rpn", "roi_heads"):
        assert convolutions(getattr(ours, part)) == convolutions(getattr(theirs, part))
    assert ours.rpn.anchor_generator.sizes == theirs.rpn.anchor_generator.sizes


def test_upernets_heads(mask_shards):
    four = ["objective.classes=null", "objective.ignore=null"]
    ours = build(
        train_words("paper/upernet", mask_shards, "unused", *TOWER, *four)
    ).network.segmenter
    assert convolutions(ours.auxiliary) == [(256, 768, 3, 3), (4, 256, 1, 1)]
    assert convolutions(ours.head)[-1] == (768, 4 * 768, 3, 3)
    assert convolutions(ours.rescaled) == [(768, 768, 2, 2)] * 3
