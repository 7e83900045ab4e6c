"""Weight files of open_clip and of the SuperClass authors' code."""

import argparse
import collections
import datetime
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import vlp
from tests.support.data import noise, write
from tests.support.running import train, weights

PICTURES, TEXTS = [noise(0, (70, 50)), noise(1, (41, 97))], ["a dog", "two cats " * 60]
TEXT = {"width": 32, "heads": 2, "layers": 1}
VIT = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8}
RESNET = {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None}
TIMM = {
    "image_size": 32,
    "timm_model_name": "test_convnext",
    "timm_pool": "",
    "timm_proj": "linear",
}


def clip(vision=VIT, kind=open_clip.CLIP, **more):
    torch.manual_seed(0)
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": TEXT, **more}
    return kind(**config).eval().requires_grad_(False), config


def as_trained(model, path, **changes):
    state = {f"module.{k}": v for k, v in (model.state_dict() | changes).items() if v is not None}
    path.parent.mkdir(exist_ok=True)
    optimizer = torch.optim.AdamW(model.parameters()).state_dict()
    torch.save({"epoch": 3, "name": "run", "state_dict": state, "optimizer": optimizer}, path)
    return path


def pixels(size, **preprocessing):
    transform = open_clip.image_transform(size, is_train=False, **preprocessing)
    return torch.stack([transform(picture) for picture in PICTURES])


def assert_same_outputs(model, peer, images):
    torch.testing.assert_close(
        model.encode_images(PICTURES), peer.encode_image(images, True), atol=1e-5, rtol=0
    )
    expected = peer.encode_text(open_clip.tokenize(TEXTS), True)
    torch.testing.assert_close(model.encode_texts(TEXTS), expected, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vision", "more"),
    [
        (VIT, {"quick_gelu": True}),
        (VIT | {"pool_type": "avg"}, {}),  # SuperClass after LiT
        (RESNET, {}),
        (TIMM, {"kind": open_clip.CustomTextCLIP, "init_logit_bias": -10}),
    ],
)
def test_a_checkpoint_gives_its_sources_outputs(vision, more, tmp_path):
    peer, config = clip(vision, **more)
    preprocessing = {"mean": [0.5] * 3, "std": [0.3] * 3, "resize_mode": "squash"}
    document = json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing})
    path, images = (
        as_trained(peer, tmp_path / "epoch_3.pt"),
        pixels(vision["image_size"], **preprocessing),
    )
    with pytest.raises(vlp.InputError, match="Add arch with"):
        vlp.load(path)
    assert_same_outputs(
        vlp.load(path, arch=str(write(tmp_path / "a.json", document))), peer, images
    )
    write(tmp_path / "open_clip_config.json", document)
    save_file(peer.state_dict(), tmp_path / "weights.bin")
    assert_same_outputs(vlp.load(tmp_path / "weights.bin"), peer, images)


def test_a_name_or_the_trainers_log_describes_a_checkpoint(tmp_path, monkeypatch):
    peer, config = clip(quick_gelu=True)
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Small-quickgelu", config)
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Small", config | {"quick_gelu": False})
    path = as_trained(peer, tmp_path / "checkpoints/epoch_3.pt")
    assert_same_outputs(vlp.load(path, arch="Small-quickgelu"), peer, pixels(32))
    write(
        tmp_path / "params.txt",
        "force_quick_gelu: True\nimage_mean: [0.1, 0.2, 0.3]\nmodel: Small\n",
    )
    assert_same_outputs(vlp.load(path), peer, pixels(32, mean=(0.1, 0.2, 0.3)))
    with pytest.raises(vlp.InputError, match="Did you mean 'Small'"):
        vlp.load(path, arch="Smal")


def test_another_image_size_interpolates_the_positions_as_open_clip_does(tmp_path):
    (peer, config), (larger, _) = clip(), clip(VIT | {"image_size": 48})
    open_clip.load_checkpoint(larger, str(path := as_trained(peer, tmp_path / "a.pt")))
    write(tmp_path / "a.json", json.dumps(config))
    assert_same_outputs(vlp.load(path, image_size=48), larger, pixels(48))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"visual.ln_post.bias": None}, "missing: visual.ln_post.bias"),
        ({"visual.proj": None}, "missing: visual.proj"),
        ({"ln_final.weight": None}, "missing: ln_final.weight"),
        ({"logit_scale": None}, "missing: logit_scale"),
        ({"logit_scale": torch.ones(2)}, "another shape: logit_scale"),
        ({"visual.positional_embedding": torch.ones(9, 64)}, "8 patches, which make no square"),
        ({"visual.extra": torch.ones(1)}, "left over: visual.extra"),
        ({"head.weight": torch.ones(1)}, "left over: head.weight"),
        ({"visual.conv1.weight": torch.ones(1)}, "another shape: visual.conv1.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(changes, cause, tmp_path):
    peer, config = clip()
    write(tmp_path / "a.json", json.dumps(config))
    with pytest.raises(vlp.InputError, match=cause):
        vlp.load(as_trained(peer, tmp_path / "a.pt", **changes))


class Code:
    """Unpickling this makes a folder."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_with_code_is_refused_and_not_run(zipped, tmp_path):
    code = Code(tmp_path / "ran")
    torch.save({"state_dict": code}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(vlp.InputError, match="holds code"):
        vlp.load(tmp_path / "a.pt", arch="ViT-B-16")
    assert not (tmp_path / "ran").exists()
    for content in (b"", b"not weights", (tmp_path / "a.pt").read_bytes()[:60]):
        with pytest.raises(vlp.InputError, match=r"damaged|holds code"):
            vlp.load(write(tmp_path / "b.pt", content), arch="ViT-B-16")


@pytest.fixture
def saved(tmp_path):
    """Saves what a function makes of a model's state, and returns the model and the file."""
    peer, config = clip()
    write(tmp_path / "a.json", json.dumps(config))

    def save(content, **options):
        torch.save(content(peer.state_dict()), tmp_path / "a.pt", **options)
        return peer, tmp_path / "a.pt"

    return save


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def doubled(state):
    return {name: 2 * tensor for name, tensor in state.items()}


def trainers_values():
    kinds = ["?", "i1", "u8", "f2", "f8", "g", "c16", "U3", "S3", "M8[s]", "m8[s]", ">i4"]
    arrays = [np.ones((2, 3), kind) for kind in kinds]
    return {
        "arrays": [*arrays, np.empty(0), arrays[4].T, np.array([{"a": 1}, None])],
        "scalars": {array[0, 0]: array[0, 1] for array in arrays},
        "others": [np.zeros(2, "i4,f4").view(np.recarray), np.ma.masked_equal([1, 2], 2)],
        "text": np.array(["a"], np.dtypes.StringDType()),
        "types": [np.float32, np.dtype("f4"), np.bool_],
        "random": [np.random.RandomState(0), np.random.default_rng(0)],
        "args": argparse.Namespace(lr=np.float64(0.1), logs=Path("logs"), torch=torch.__version__),
        "scores": collections.defaultdict(list, top1=[np.float32(0.5)], top5=[]),
        "recent": collections.deque([0.5, 0.25], 5),
        "at": datetime.datetime.now(datetime.UTC),
    }


@pytest.mark.parametrize("zipped", [True, False])
def test_a_trainers_other_values_do_not_matter(zipped, saved):
    peer, path = saved(
        lambda state: {"state_dict": state, **trainers_values()},
        _use_new_zipfile_serialization=zipped,
    )
    assert_same_outputs(vlp.load(path), peer, pixels(32))


def test_numpy_1_named_its_functions_otherwise(saved):
    peer, path = saved(lambda state: {"state_dict": state, "lr": np.cos(1), "at": np.ones(2)})
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert b"numpy._core." in members["a/data.pkl"]
    members["a/data.pkl"] = members["a/data.pkl"].replace(b"numpy._core.", b"numpy.core.")
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert_same_outputs(vlp.load(path), peer, pixels(32))


def test_what_the_host_allowed_torch_to_load_is_left_as_it_was(saved):
    peer, path = saved(lambda state: {"state_dict": state, **trainers_values()})
    with torch.serialization.safe_globals([np.dtype, np.ndarray, np.cos(1).__reduce__()[0]]):
        before = set(torch.serialization.get_safe_globals())
        assert_same_outputs(vlp.load(path), peer, pixels(32))
        assert set(torch.serialization.get_safe_globals()) == before


def test_code_inside_a_numpy_array_is_refused_and_not_run(saved, tmp_path):
    _, path = saved(lambda state: {"state_dict": state, "log": np.array([Code(tmp_path / "ran")])})
    with pytest.raises(vlp.InputError, match="holds code"):
        vlp.load(path)
    assert not (tmp_path / "ran").exists()


def test_a_later_pickle_protocol_is_not_called_damage(saved):
    with pytest.raises(vlp.InputError, match="pickle protocol"):
        vlp.load(saved(dict, pickle_protocol=4)[1])


def holding_itself(state):
    content = {"weights": state}
    return content | {"again": content.setdefault("again", content)}


def moments(state):
    return {name: {"exp_avg": tensor} for name, tensor in doubled(state).items()}


@pytest.mark.parametrize(
    "content",
    [
        lambda state: {"epoch": 1, "net": state},
        lambda state: {"state": {"model": prefixed("module.clip._orig_mod.", state)}},
        lambda state: prefixed("_forward_module.backbone.", state),
        lambda state: ({"lr": 0.1}, state),
        lambda state: {"optimizer": {"state": moments(state)}, "weights": state},
        lambda state: prefixed("module.", state) | {"n_averaged": torch.tensor(3)},
        holding_itself,
    ],
)
def test_any_key_or_prefix_may_wrap_the_model(content, saved, capsys):
    peer, path = saved(content)
    assert_same_outputs(vlp.load(path), peer, pixels(32))
    assert str(path) not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (lambda s: {"state_dict_ema": doubled(s), "state_dict": s}, "not 'state_dict_ema'"),
        (lambda s: {"ema": doubled(s), "model": s}, "not 'ema'"),
        (lambda s: prefixed("teacher.", doubled(s)) | s, "not 'teacher'"),
        (lambda s: prefixed("model_ema.", doubled(s)) | prefixed("model.", s), "not 'model_ema'"),
        (lambda s: prefixed("clip.", s) | {"fc.weight": torch.ones(2)}, "not used: fc.weight"),
        (lambda s: s | {"vocab_size": torch.tensor(49_408)}, "need QuickGELU"),
    ],
)
def test_what_lies_beside_the_model_is_named(content, said, saved, capsys):
    peer, path = saved(content)
    assert_same_outputs(vlp.load(path), peer, pixels(32))
    assert said in capsys.readouterr().err


def test_two_models_of_equal_rank_are_refused(saved):
    _, path = saved(lambda state: {"student": state, "teacher": doubled(state)})
    with pytest.raises(vlp.InputError, match="under 'student', 'teacher'"):
        vlp.load(path)


def test_openais_half_precision_weights_load_with_their_three_sizes(tmp_path, capsys):
    peer, config = clip(quick_gelu=True)
    sizes = {"input_resolution": 32, "context_length": 77, "vocab_size": 49_408}
    state = peer.half().state_dict() | {name: torch.tensor(n) for name, n in sizes.items()}
    torch.save(state, tmp_path / "a.pt")
    write(tmp_path / "a.json", json.dumps(config))
    assert_same_outputs(vlp.load(tmp_path / "a.pt"), peer.float(), pixels(32))
    assert "QuickGELU" not in capsys.readouterr().err


def test_the_superclass_authors_name_for_a_pair_pools_by_the_mean(tmp_path, monkeypatch):
    peer, config = clip(VIT | {"pool_type": "avg"})
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-X-8", config | {"vision_cfg": VIT})
    path = as_trained(peer, tmp_path / "checkpoints/epoch_1.pt")
    assert_same_outputs(vlp.load(path, arch="ViT-X-8-avg"), peer, pixels(32))
    write(tmp_path / "params.txt", "force_image_size: 32\nmodel: ViT-X-8-avg\npretrained: \n")
    assert_same_outputs(vlp.load(path), peer, pixels(32))
    assert vlp.load("open_clip:ViT-X-8-avg").network.image.tower.net.pool_type == "avg"


@pytest.mark.parametrize("pooler", [True, "cascade", "parallel"])
def test_coca_gives_the_vectors_of_its_pair(pooler, tmp_path):
    vision = VIT | {"attentional_pool": pooler, "attn_pooler_heads": 2, "output_tokens": True}
    text = TEXT | {"width": 16, "output_tokens": True}
    more = {"text_cfg": text, "multimodal_cfg": TEXT | {"width": 16}}
    peer, config = clip(vision, open_clip.CoCa, **more)
    write(tmp_path / "a.json", json.dumps(config))
    assert_same_outputs(vlp.load(as_trained(peer, tmp_path / "a.pt")), peer, pixels(32))


@pytest.mark.parametrize("name", ["naflexgenlip_b16", "CLAP-HTSAT-tiny"])
def test_a_model_without_an_image_tower_is_not_supported(name, saved):
    with pytest.raises(vlp.InputError, match="does not support"):
        vlp.load(f"open_clip:{name}")
    with pytest.raises(vlp.InputError, match="does not support"):
        vlp.load(saved(dict)[1], arch=name)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [0, 1])
def test_the_superclass_layout_gives_its_formulas_scores(depth, shards, tmp_path):
    peer, config = clip(VIT | {"pool_type": "avg"})
    peer.visual.proj, batch, steps = None, 48, 50
    shapes = {"ln_mlp": (64,), "text_projection": (49_408, 64)}
    shapes |= (
        {"mlps.0.c_norm": (64,), "mlps.0.c_fc": (256, 64), "mlps.0.c_proj": (64, 256)}
        if depth
        else {}
    )
    head = {
        name: (0.2 * torch.randn(shape), torch.randn(shape[0])) for name, shape in shapes.items()
    }
    counts = torch.randint(1, 400, (49_408,))
    state = {f"visual.{name}": value for name, value in peer.visual.state_dict().items()}
    state |= {
        f"text_decoder.{n}.{k}": v
        for n, pair in head.items()
        for k, v in zip(("weight", "bias"), pair, strict=True)
    }
    state |= {
        "cap_fq": (counts / batch).double()[None],
        "num_samples": torch.tensor([[steps]]).double(),
    }
    torch.save({"epoch": 1, "state_dict": state}, path := tmp_path / "epoch_1.pt")
    arch = write(tmp_path / "CLS-Small.json", json.dumps(config | {"vision_cfg": VIT}))

    x = peer.visual(pixels(32))
    if depth:
        hidden = F.gelu(
            F.linear(F.layer_norm(x, [64], *head["mlps.0.c_norm"]), *head["mlps.0.c_fc"])
        )
        x = x + F.linear(hidden, *head["mlps.0.c_proj"])
    log_p = F.linear(F.layer_norm(x, [64], *head["ln_mlp"]), *head["text_projection"]).log_softmax(
        1
    )
    idf = ((steps + 1 / batch) / (state["cap_fq"][0] + 1 / batch)).log()
    ids = open_clip.tokenize("red dog")[0, 1:3]
    expected = (log_p - (counts * idf / (counts * idf).sum()).log())[:, ids] @ (
        idf[ids] / idf[ids].sum()
    )
    found = vlp.load(path, arch=str(arch)).score(PICTURES, "red dog")[:, 0]
    torch.testing.assert_close(found.double(), expected, atol=1e-3, rtol=0)

    start = f"init_from={path}", f"model.image.arch={arch}", f"objective.head_depth={depth}"
    train("tiny/superclass", shards, tmp_path / "run", *start, "train.steps=1", "engine.name=torch")
    after = weights(tmp_path / "run")
    assert after["head.idf.captions"] == batch * steps + 32
    torch.testing.assert_close(after["head.weight"], head["text_projection"][0], atol=0.01, rtol=0)
