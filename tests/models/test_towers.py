"""Each library's tower gives that library's own features, from a file onwards."""

import json

import open_clip
import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import save_file

import vlp
from tests.support.data import noise, write
from tests.support.running import refused, train, train_words
from vlp.models.image.encoder import ImageSettings, from_library

PICTURES = [noise(0, (70, 50)), noise(1, (41, 97))]
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


def assert_same_features(name, expected, shards, run_dir):
    """Also after LiT has locked it, from a model folder that needs the source no more."""
    train("tiny/lit", shards, run_dir, f"init_from={name}", "train.steps=1")
    for model in (name, run_dir):
        found = vlp.load(model, "cpu").image_features(PICTURES)
        torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "siglip", "resnet"])
def test_transformers(kind, shards, tmp_path):
    torch.manual_seed(0)
    if kind == "dinov2":
        net = hf.Dinov2Model(hf.Dinov2Config(image_size=64, **SMALL))
        processor = hf.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=SQUARE)
    elif kind == "siglip":
        text = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        net = hf.SiglipModel(
            hf.SiglipConfig(text_config=text, vision_config=SMALL | {"image_size": 32})
        )
        processor = hf.SiglipImageProcessorPil(size=SQUARE)
    else:
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        net = hf.ResNetForImageClassification(config)
        processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 28})
    net.save_pretrained(tmp_path / "hf")
    processor.save_pretrained(tmp_path / "hf")
    vision = getattr(net, "vision_model", net.base_model).eval()
    expected = vision(**processor(PICTURES, return_tensors="pt")).pooler_output.flatten(1)
    assert_same_features(f"hf:{tmp_path / 'hf'}", expected, shards, tmp_path / "run")


def test_open_clip(shards, tmp_path):
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {"width": 16, "heads": 1, "layers": 1},
    }
    described = {"model_cfg": config, "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    write(tmp_path / "clip/open_clip_config.json", json.dumps(described))
    save_file(open_clip.CLIP(**config).state_dict(), tmp_path / "clip/open_clip_model.safetensors")
    name = f"local-dir:{tmp_path / 'clip'}"
    peer, _, preprocess = open_clip.create_model_and_transforms(name)
    peer.visual.proj = None
    expected = peer.eval().visual(torch.stack([preprocess(picture) for picture in PICTURES]))
    assert_same_features(f"open_clip:{name}", expected, shards, tmp_path / "run")


def test_timm(shards, tmp_path):
    """timm reads a model's weights from the file that its registered config names."""
    peer = timm.create_model("test_vit", num_classes=1000).eval()
    save_file(peer.state_dict(), tmp_path / "weights.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        registry = timm.models._registry._model_pretrained_cfgs
        for name in [name for name in registry if name.partition(".")[0] == "test_vit"]:
            patch.setattr(registry[name], "file", str(tmp_path / "weights.safetensors"))
        preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
        peer.reset_classifier(0)
        expected = peer(torch.stack([preprocess(picture) for picture in PICTURES]))
        assert_same_features("timm:test_vit", expected, shards, tmp_path / "run")
        assert vlp.load("timm:test_vit", image_size=64).encode_images(PICTURES).shape == (2, 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args", "width"),
    [
        ("open_clip:RN50", {"layers": [1, 1, 1, 1], "width": 8}, 1024),
        ("timm:convnext_atto", {}, 320),
        ("timm:test_efficientnet", {}, 256),
    ],
)
def test_other_families_train(name, args, width, shards, tmp_path):
    overrides = [f"model.image={name}", f"model.image.args={json.dumps(args)}", "train.steps=2"]
    train("tiny/superclass", shards, tmp_path, *overrides, "objective.vocabulary=seen")
    assert vlp.load(tmp_path).encode_images(PICTURES).shape == (2, width)


def test_mean_pooling_normalises_every_token_and_leaves_out_the_class_token():
    settings = ImageSettings(
        args={"layers": 1, "width": 64, "patch_size": 8}, size=16, pooling="mean"
    )
    encoder, tokens = from_library("open_clip:ViT-B-16", settings, pretrained=False), []
    encoder.tower.net.ln_post.register_forward_hook(lambda _, __, output: tokens.append(output))
    pooled = encoder(torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8))
    assert tokens[0].shape == (2, 5, 64)
    torch.testing.assert_close(pooled, tokens[0][:, 1:].mean(1))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.image=timm:resnet1o"], "Did you mean"),
        (["model.image=open_clip:ViT-B/16"], "open_clip has no image model"),
        (["model.image=resnet18"], "timm:NAME"),
        (["model.image.args.layres=2"], "layres"),
        (["model.image=timm:resnet18", "model.image.pooling=class"], "no class token"),
        (["init_from=nowhere"], "nowhere does not exist"),
    ],
)
def test_a_tower_that_cannot_be_built_is_refused(overrides, cause, shards, tmp_path):
    assert cause in refused(
        "train", *train_words("tiny/superclass", shards, tmp_path / "r", *overrides)
    )
    assert not (tmp_path / "r").exists()
