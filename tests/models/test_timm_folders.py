"""timm's folders, on the hub or on disk, give timm's features. vlp's own exports are among them."""

import json
import shutil

import huggingface_hub
import pytest
import timm
import torch
import torch.nn.functional as F
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file

import vlp
from tests.support import pretrained
from tests.support.data import noise
from tests.support.running import quick
from vlp.export import export

PICTURES = [noise(0, (70, 50)), noise(1, (41, 97)), noise(2, (32, 35))]
MODELS = {
    "test_vit": {"img_size": 32, "depth": 2, "global_pool": "avg"},
    "test_resnet": {},
    "test_convnext": {},
    "test_efficientnet": {},
}


def timm_folder(folder, architecture="test_vit", **changes):
    """Save a fine-tuned classifier, and return its features from before the last layer."""
    torch.manual_seed(0)
    args = MODELS.get(architecture, {}) | changes.pop("args", {})
    net = timm.create_model(architecture, num_classes=5, **args).eval()
    timm.models.save_for_hf(net, folder, model_args=args, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    prepared = {"input_size": [3, 32, 32], "mean": [0.2, 0.3, 0.4], "crop_pct": 0.8} | changes
    config["pretrained_cfg"] |= prepared
    (folder / "config.json").write_text(json.dumps(config))
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config(config["pretrained_cfg"])
    )
    features = net.forward_features(torch.stack([transform(picture) for picture in PICTURES]))
    return net.forward_head(features, pre_logits=True).detach()


def assert_features(model, expected):
    found = vlp.load(model, "cpu").image_features(PICTURES)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folders under `tmp_path` stand in for the hub's repositories."""

    def download(repo_id, filename, **_):
        if not (tmp_path / repo_id / filename).exists():
            raise EntryNotFoundError(filename)
        return str(tmp_path / repo_id / filename)

    for module in (huggingface_hub, timm.models._hub):
        monkeypatch.setattr(module, "hf_hub_download", download)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MODELS)
def test_a_folder_gives_timms_features_by_each_name(architecture, tmp_path, hub):
    expected = timm_folder(folder := tmp_path / "me/net", architecture)
    for name in (f"timm:local-dir:{folder}", "timm:hf-hub:me/net", f"hf:{folder}"):
        assert_features(name, expected)


def test_a_run_and_its_export_need_the_folder_no_more(shards, tmp_path):
    expected = timm_folder(tmp_path / "net")
    quick("tiny/lit", shards, tmp_path / "run", f"init_from=timm:local-dir:{tmp_path / 'net'}")
    shutil.rmtree(tmp_path / "net")
    assert_features(tmp_path / "run", expected)
    export(tmp_path / "run", "timm", tmp_path / "out", image_only=True)
    assert_features(f"timm:local-dir:{tmp_path / 'out'}", expected)
    assert vlp.load(tmp_path / "run", image_size=64).network.image.cells == 16


@pytest.mark.parametrize("kind", ["open_clip_clip", "clip"])
def test_the_export_of_a_pair_keeps_its_projection(kind, tmp_path, hub):
    pair = vlp.load(getattr(pretrained, kind)(tmp_path / "pair"), "cpu")
    export(pair, "timm", first := tmp_path / "me/net")
    export(f"timm:local-dir:{first}", "timm", second := tmp_path / "again")
    for name in (f"timm:local-dir:{first}", "timm:hf-hub:me/net", f"timm:local-dir:{second}"):
        # The other pictures have odd margins, which transformers and timm crop differently.
        found = F.normalize(vlp.load(name, "cpu").encode_images(PICTURES[:1]))
        torch.testing.assert_close(found, pair.encode_images(PICTURES[:1]), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_transformers_exports_around_a_timm_tower_open_again(shards, tmp_path):
    expected = timm_folder(tmp_path / "net")
    quick("tiny/lit", shards, tmp_path / "run", f"init_from=timm:local-dir:{tmp_path / 'net'}")
    export(tmp_path / "run", "transformers", tmp_path / "tower", image_only=True)
    assert_features(f"hf:{tmp_path / 'tower'}", expected)
    export(tmp_path / "run", "transformers", tmp_path / "pair")
    scores = [
        vlp.load(name, "cpu").score(PICTURES, ["a red ring", "Two stars"])
        for name in (f"hf:{tmp_path / 'pair'}", tmp_path / "run")
    ]
    torch.testing.assert_close(*scores, atol=1e-5, rtol=0)


def test_a_missing_tensor_is_named_and_not_left_random(tmp_path):
    timm_folder(tmp_path)
    state = load_file(path := tmp_path / "model.safetensors")
    save_file({k: v.clone() for k, v in state.items() if k != "blocks.1.norm2.bias"}, path)
    with pytest.raises(vlp.InputError, match=r"blocks\.1\.norm2\.bias"):
        vlp.load(f"timm:local-dir:{tmp_path}")


def test_each_wrong_name_for_a_folder_gets_the_right_one(tmp_path):
    timm_folder(tmp_path)
    for name in (tmp_path, f"timm:{tmp_path}", tmp_path / "model.safetensors"):
        with pytest.raises(vlp.InputError, match=f"rite timm:local-dir:{tmp_path}\\.$"):
            vlp.load(name)
    with pytest.raises(vlp.InputError, match="Write timm:hf-hub:me/net"):
        vlp.load("timm:me/net")
    with pytest.raises(vlp.InputError, match="holds the model itself"):
        export(f"timm:local-dir:{tmp_path}", "timm", tmp_path)


@pytest.mark.parametrize(
    ("architecture", "changes", "said"),
    [
        ("test_resnet", {"crop_mode": "border"}, "with padding"),
        ("test_resnet", {"input_size": [3, 32, 64]}, "a size of 64 x 32"),
        ("naflexvit_base_patch16_gap", {"args": {"depth": 1, "embed_dim": 48}}, "NaFlex"),
    ],
)
def test_preprocessing_that_vlp_cannot_repeat_is_said(
    architecture, changes, said, tmp_path, capsys
):
    timm_folder(tmp_path, architecture, **changes)
    vlp.load(f"timm:local-dir:{tmp_path}")
    assert said in capsys.readouterr().err
