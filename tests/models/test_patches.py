"""Hiding patches and leaving them out, in each library's ViT."""

import math

import pytest
import torch

from vlp.models import patches
from vlp.models.image.encoder import ImageEncoder
from vlp.models.image.towers.base import ImageSpec

TIMM = {"depth": 1, "embed_dim": 16, "num_heads": 2, "patch_size": 8}
OPEN_CLIP = {"layers": 1, "width": 16, "head_width": 8, "patch_size": 8, "embed_dim": 8}
HF = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "patch_size": 8}
TOWERS = {
    "timm": ("timm", TIMM),
    "timm-registers": ("timm", TIMM | {"reg_tokens": 2, "no_embed_class": True}),
    "open_clip": ("open_clip", OPEN_CLIP | {"quick_gelu": False}),
    "hf": ("hf", HF | {"model_type": "vit", "intermediate_size": 16, "image_size": 32}),
    "hf-resized": ("hf", HF | {"model_type": "dinov2", "image_size": 16}),
}


@pytest.fixture(params=TOWERS)
def encoder(request):
    library, args = TOWERS[request.param]
    colours = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    torch.manual_seed(0)
    return ImageEncoder(
        ImageSpec(library=library, name="vit_tiny_patch16_224", args=args, size=32, **colours)
    )


def cells_that_matter(encode):
    """Which of the 16 patches the result has to do with."""
    images = torch.randint(128, (1, 32, 32, 3), dtype=torch.uint8)
    found, before = set(), encode(images)
    for cell in range(16):
        changed, (y, x) = images.clone(), divmod(cell, 4)
        changed[0, 8 * y : 8 * y + 8, 8 * x : 8 * x + 8] += 100
        found |= set() if encode(changed).equal(before) else {cell}
    return found


def test_a_hidden_patch_is_not_seen(encoder):
    token, hidden = patches.MaskToken(encoder, "this"), torch.arange(16)[None] % 3 == 0
    seen = cells_that_matter(lambda images: token(encoder, images, hidden).patches)
    assert seen == {cell for cell in range(16) if cell % 3}
    assert len(cells_that_matter(encoder)) == 16


def test_each_set_sees_its_own_patches_only(encoder):
    kept = torch.tensor([[[9, 2, 7]], [[0, 15, 4]]])
    for index, cells in enumerate(kept[:, 0].tolist()):
        seen = cells_that_matter(lambda x, i=index: patches.encode_sets(encoder, x, kept).pooled[i])
        assert seen == set(cells)


def test_a_patch_keeps_its_position_in_a_set(encoder):
    images, order = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8), torch.randperm(16)
    found = patches.encode_sets(encoder, images, order[None, None]).patches
    torch.testing.assert_close(found, encoder.encode(images).patches[:, order], rtol=0, atol=1e-4)


def test_maes_start_has_sin_cos_positions(encoder):
    vit = patches.plain_vit(encoder, "this")
    patches.start_like_mae(encoder, vit)
    table = vit.positions.detach().view(-1, 16)
    side, rates = math.isqrt(len(table)), [10_000 ** (-i / 4) for i in range(4)]
    expected = [[0.0] * 16] * (len(table) - side**2) + [
        [wave(place * rate) for place in (x, y) for wave in (math.sin, math.cos) for rate in rates]
        for y in range(side)
        for x in range(side)
    ]
    torch.testing.assert_close(table, torch.tensor(expected))
    limit = math.sqrt(6 / (3 * 8 * 8 + 16))
    assert 0.95 * limit < vit.patch_embedding.weight.abs().max() <= limit
