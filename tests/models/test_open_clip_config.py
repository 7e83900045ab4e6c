"""The config or the trainer's log that describes a weight file of open_clip."""

import json

import pytest

import vlp
from tests.support.data import write
from vlp.models.io import open_clip_config

VIT = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8}


def described(folder, name, content):
    write(folder / name, content)
    return open_clip_config.describe(folder / "epoch_1.pt", None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_values_written_as_text_mean_what_they_say(encoding, tmp_path):
    vision = {"image_size": ["32", 32.0], "final_ln_after_pool": "false"}
    config = {"embed_dim": "16", "quick_gelu": "false", "vision_cfg": vision}
    document = json.dumps({"model_cfg": config, "preprocess_cfg": {"mean": 0.5}})
    found = described(tmp_path / "a", "epoch_1.json", document.encode(encoding))
    assert found.config == {
        "embed_dim": 16,
        "quick_gelu": False,
        "vision_cfg": {"image_size": 32, "final_ln_after_pool": False},
    }
    assert found.preprocess == {"mean": (0.5, 0.5, 0.5)}

    log = "batch_size: 8\nforce_context_length: 32\nforce_quick_gelu: false\nmodel: ViT-B-16\n"
    found = described(tmp_path / "b", "params.txt", f"{log}world_size: 3\n".encode(encoding))
    told = found.config["quick_gelu"], found.config["text_cfg"]["context_length"], found.batch_size
    assert told == (False, 32, 24)


@pytest.mark.parametrize(
    ("model", "preprocessing", "cause"),
    [
        ({}, {"resize_mode": "Squash"}, "bad resize_mode"),
        ({}, {"interpolation": "nearest"}, "bad interpolation"),
        ({}, {"std": [0.5, 0, 0.5]}, "bad std"),
        ({}, {"mean": [0.5, 0.5]}, "bad mean"),
        ({}, {"resize-mode": "squash"}, "Did you mean 'resize_mode'"),
        ({"quickgelu": True}, {}, "Did you mean 'quick_gelu'"),
        ({"text_cfg": "clip"}, {}, "bad text_cfg"),
        ({"vision_cfg": {"pool_type": "mean"}}, {}, "bad pool_type"),
        ({"vision_cfg": {"image_size": [128, 512]}}, {}, "square"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(model, preprocessing, cause, tmp_path):
    config = {"embed_dim": 16, "vision_cfg": VIT} | model
    document = json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing})
    with pytest.raises(vlp.InputError, match=cause):
        described(tmp_path, "open_clip_config.json", document)


def test_a_trainer_that_began_from_a_release_keeps_its_own_activation(tmp_path):
    found = described(tmp_path, "params.txt", "model: ViT-B-32\npretrained: laion400m_e32\n")
    assert found.config["quick_gelu"] is False
    found = described(tmp_path, "params.txt", "model: ViT-L-14\npretrained: laion2b_s32b_b82k\n")
    assert found.preprocess["mean"] == (0.5, 0.5, 0.5)
    with pytest.raises(vlp.InputError, match="arch=ViT-B-32/openai"):
        described(tmp_path, "params.txt", "model: ViT-B-32\npretrained: openai\n")
    with pytest.raises(vlp.InputError, match=r"params\.txt names no model .* Add arch"):
        described(tmp_path, "params.txt", "model: ViT-B-16-max\n")
