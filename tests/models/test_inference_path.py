"""The fast way to a tower's pooled features gives what its library's own forward pass gives."""

import copy

import open_clip
import pytest
import torch
from transformers import AutoConfig

from vlp.models.image import encoder as encoders
from vlp.models.image import kernels
from vlp.models.image.encoder import ImageEncoder, ImageSettings, from_library
from vlp.models.image.towers.base import ImageSpec
from vlp.models.text.encoder import TextEncoder, TextSettings
from vlp.models.text.pretrained import LibraryText, LibraryTextSpec
from vlp.text.tokens import TextForm
from vlp.train.monitor import flops
from vlp.utils import devices

OPEN_CLIP = {"layers": 2, "width": 32, "head_width": 16, "patch_size": 8}
TIMM = {"depth": 2, "embed_dim": 32, "num_heads": 2, "patch_size": 8}
HF = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "patch_size": 8}
# Each tower, its arguments, its pooling, and whether its last block may skip the patches.
TOWERS = [
    ("open_clip:ViT-B-16", OPEN_CLIP, "own", True),
    ("open_clip:ViT-B-16", OPEN_CLIP, "mean", False),
    ("timm:vit_tiny_patch16_224", TIMM, "own", True),
    ("timm:vit_small_patch14_reg4_dinov2", TIMM, "class", True),
    ("timm:vit_tiny_patch16_224", TIMM, "class+mean", False),
    ("timm:vit_base_patch16_siglip_224", TIMM, "own", False),
    ("timm:resnet10t", {"channels": [8, 8, 8, 8]}, "own", False),
    ("dinov2", HF, "own", True),
    ("dinov2", HF | {"use_swiglu_ffn": True}, "own", True),
    ("dinov2", HF, "class+mean", False),
    ("vit", HF, "own", True),
    ("deit", HF, "own", True),
    ("clip_vision_model", HF, "own", True),
    ("siglip_vision_model", HF, "own", False),
]


def tower(name, args, pooling):
    if ":" in name:
        return from_library(name, ImageSettings(args=args, size=32, pooling=pooling), False)
    config = AutoConfig.for_model(name, **args, image_size=32).to_dict()
    colours = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    return ImageEncoder(
        ImageSpec(library="hf", name=name, args=config, size=32, pooling=pooling, **colours)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "args", "pooling", "skips"), TOWERS)
@torch.no_grad()
def test_pooled_features_against_float64(name, args, pooling, skips, monkeypatch):
    monkeypatch.setattr(encoders, "_TOKENS_FOR_A_THREAD", 40)  # The batch is then split unevenly.
    torch.manual_seed(0)
    encoder = tower(name, args, pooling).eval().requires_grad_(False)
    for parameter in encoder.parameters():  # A layer scale near 0 would hide its block.
        parameter.add_(0.1 * torch.randn_like(parameter))
    images = torch.randint(256, (11, 32, 32, 3), dtype=torch.uint8)
    expected = copy.deepcopy(encoder).double()
    with flops.counter() as plain:
        encoder(images)
    with flops.counter() as fast:
        features = encoder.infer(images)
    torch.testing.assert_close(features, expected(images).float(), rtol=1e-4, atol=1e-4)
    assert (fast.get_total_flops() < 0.9 * plain.get_total_flops()) == skips


@pytest.mark.parametrize(
    ("args", "skips"),
    [
        ({}, True),
        ({"no_causal_mask": True}, False),
        ({"pool_type": "last"}, False),
        ({"embed_cls": True}, False),
    ],
)
def test_open_clips_text_tower_skips_padding_only_where_that_changes_nothing(args, skips):
    args = args | {"width": 32, "heads": 2, "layers": 2, "quick_gelu": False}
    spec = LibraryTextSpec(library="open_clip", args=args, reads_padding=True)
    tower, texts = LibraryText(spec, 8, 77, 0).eval(), ["a dog", "two dogs on a red beach!", ""]
    with flops.counter() as plain:
        expected = tower.net(open_clip.tokenize(texts))
    with flops.counter() as fast:
        torch.testing.assert_close(tower(TextForm("sequence")(texts)), expected)
    assert (fast.get_total_flops() < 0.2 * plain.get_total_flops()) == skips


def test_a_tuned_text_tower_has_the_gradients_of_float64():
    torch.manual_seed(0)
    encoder = TextEncoder(TextSettings(width=32, heads=2, layers=2), embed_dim=8)
    expected = copy.deepcopy(encoder).double()
    encoder.tune_kernels(kernels.Tuner(torch.device("cpu")))
    # The second step gets the first one's memory, which must hold nothing of it.
    for texts in (["a red star", "a star, a star"], ["two blue rings", "two"]):
        for model in (encoder, expected):
            model.zero_grad()
            model(TextForm("sequence")(texts)).square().sum().backward()
        for ours, theirs in zip(encoder.parameters(), expected.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad.float(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("flags", "capability", "fastest"),
    [
        ("avx2 avx512f avx512_bf16", "AVX512", "bf16"),
        ("avx2 avx512f", "AVX512", "fp32"),
        ("avx2 avx512f avx512_bf16", "AVX2", "fp32"),
        ("asimd bf16", "DEFAULT", "bf16"),
    ],
)
def test_fastest_is_bf16_only_where_the_processor_has_it(flags, capability, fastest, monkeypatch):
    monkeypatch.setattr(devices, "cpu_description", flags.split)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    cpu = torch.device("cpu")
    assert [devices.pick_precision(name, cpu) for name in ("fastest", "auto")] == [fastest, "fp32"]
