"""Class tokens, last blocks and MaskCLIP's features, against each library's own parts."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import vlp
from tests.support.data import noise
from tests.support.running import refused, train
from vlp.models.image.encoder import ImageSettings, from_library
from vlp.models.image.readout import Readout, last_keys, maskclip_features

IMAGES = torch.randint(
    256, (2, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
SMALL |= {"patch_size": 8, "image_size": 32}
SQUARE = {"height": 32, "width": 32}


def tower(name, pooling=None, **args):
    torch.manual_seed(0)
    settings = ImageSettings(args=args, size=32, pooling=pooling)
    return from_library(name, settings, pretrained=False).eval().requires_grad_(False)


def test_the_last_blocks_are_timms_intermediate_layers():
    encoder = tower("timm:vit_tiny_patch16_224", depth=3, embed_dim=24, patch_size=8, reg_tokens=2)
    pixels = encoder.normalised(IMAGES)
    layers = encoder.tower.net.get_intermediate_layers(
        pixels, 2, return_prefix_tokens=True, norm=True
    )
    patches, firsts = [each[0] for each in layers], [each[1][:, 0] for each in layers]
    expected = {
        "class": firsts,
        "mean": [each.mean(1) for each in patches],
        "class+mean": [*firsts, patches[1].mean(1)],
        "patches": patches,
    }
    for kind, parts in expected.items():
        torch.testing.assert_close(Readout(kind, 2)(encoder, IMAGES)[0], torch.cat(parts, -1))


def test_maskclip_skips_the_last_token_mixing_alone():
    encoder = tower("open_clip:ViT-B-16", layers=2, width=64, patch_size=8)
    net, (first, last) = encoder.tower.net, encoder.tower.net.transformer.resblocks
    x = first(net._embeds(encoder.normalised(IMAGES)))
    _, keys, values = F.linear(
        last.ln_1(x), last.attn.in_proj_weight, last.attn.in_proj_bias
    ).chunk(3, -1)
    x = x + last.attn.out_proj(values)
    with last_keys(encoder.tower.trunk()) as found:
        features = maskclip_features(encoder, IMAGES)
    torch.testing.assert_close(
        features, net.ln_post(x + last.mlp(last.ln_2(x)))[:, 1:], atol=1e-4, rtol=0
    )
    torch.testing.assert_close(found[0].reshape(2, 16, 64), keys[:, 1:], atol=1e-4, rtol=0)


def test_a_convnets_cells_average_to_its_pooled_features():
    encoder, images = tower("timm:resnet10t", channels=[8] * 4), IMAGES.repeat(1, 2, 2, 1)
    torch.testing.assert_close(maskclip_features(encoder, images).mean(1), encoder(images))


@pytest.mark.parametrize("kind", ["vit", "mae", "beit", "ijepa", "registers", "clip", "siglip"])
def test_the_baselines_of_transformers_give_their_tokens_in_order(kind, tmp_path):
    torch.manual_seed(0)
    net = {
        "vit": lambda: hf.ViTModel(hf.ViTConfig(**SMALL), add_pooling_layer=False),
        "mae": lambda: hf.ViTMAEForPreTraining(
            hf.ViTMAEConfig(**SMALL, decoder_num_hidden_layers=1)
        ),
        "beit": lambda: hf.BeitForMaskedImageModeling(hf.BeitConfig(**SMALL, use_mask_token=True)),
        "ijepa": lambda: hf.IJepaModel(hf.IJepaConfig(**SMALL)),
        "registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**SMALL)),
        "clip": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**SMALL)),
        "siglip": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**SMALL)),
    }[kind]()
    net.save_pretrained(tmp_path)
    (processor := hf.ViTImageProcessorPil(size=SQUARE)).save_pretrained(tmp_path)
    model, inputs = (
        vlp.load(f"hf:{tmp_path}", "cpu"),
        processor([noise(0, (32, 32))], return_tensors="pt"),
    )
    peer = net.base_model.eval().requires_grad_(False)
    if kind == "mae":
        peer.config.mask_ratio = 0.0
        output = peer(**inputs)
        expected = output.last_hidden_state[:, 1:][:, output.ids_restore[0]]
    else:
        expected = peer(**inputs).last_hidden_state[:, -16:]
    expected = peer.post_layernorm(expected) if kind == "clip" else expected
    encoder, images = model.network.image, next(model.decoded([noise(0, (32, 32))]))
    torch.testing.assert_close(Readout("patches")(encoder, images)[0], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        Readout("patches", 2)(encoder, images)[0][..., 32:], expected, atol=1e-4, rtol=0
    )
    with last_keys(encoder.tower.trunk()) as keys:
        assert (
            maskclip_features(encoder, images).shape
            == keys[0].reshape(1, 16, -1).shape
            == (1, 16, 32)
        )
    assert encoder.grid(32, 48) == (4, 6)


@pytest.mark.slow
def test_features_that_a_tower_lacks_are_refused_before_the_data_is_read(shards, tmp_path):
    def message(model, *flags):
        return refused("eval", "knn", model, "nowhere", "--train", "nowhere", *flags)

    resnet = "model.image=timm:resnet10t", "model.image.pooling=own"
    train(
        "tiny/superclass",
        shards,
        tmp_path,
        *resnet,
        "train.steps=1",
        "engine.name=torch",
        "objective.vocabulary=seen",
    )
    assert "no class token" in message(tmp_path, "--features", "class")
    assert "no plain transformer" in message(tmp_path, "--features", "mean", "--last-blocks", 2)
    assert "no projector" in message(tmp_path, "--features", "projector")
    assert "needs --features" in message(tmp_path, "--last-blocks", 2)
