"""A tower of one's own trains, resumes, loads and evaluates, and is imported only on request."""

import json
import shutil

import numpy as np
import pytest
import torch

import vlp
from tests.models import own_classes
from tests.support import pretrained
from tests.support.data import edited, noise, write
from tests.support.running import assert_identical, quick, quick_words, refused, weights
from tests.support.running import vlp as command
from vlp.models.heads.own import OwnHeadSpec
from vlp.models.image.encoder import ImageSettings, from_library
from vlp.models.io.checkpoint import KIND, VERSION
from vlp.models.io.model_folder import read_folder
from vlp.models.network import Network
from vlp.train.storage.stored_recipe import stored_recipe
from vlp.utils import files

MODULE = own_classes.__name__
SEEN = "objective.vocabulary=seen"
OWN = [f"model.image={MODULE}:Map", "model.image.args.width=12", "model.image.size=16", SEEN]


@pytest.fixture(scope="module")
def run(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "run"
    evaluation = ["eval.task=retrieval", f"eval.data={shards}"]
    summary = quick(
        "tiny/superclass", shards, folder, *OWN, "train.checkpoint_every=1", *evaluation
    )
    assert "mean_recall" in summary["metrics"]
    return folder


@pytest.fixture
def unwanted(tmp_path, monkeypatch):
    """The name of a class in a module that must not be imported, and that fails if it is."""
    write(tmp_path / "code/unwanted.py", "raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(tmp_path / "code")
    return "unwanted:Thing"


def edit_state(checkpoint, change):
    path = checkpoint / "state.json"
    content = files.read_json(path, KIND, VERSION)
    change(content["run"])
    files.write_json(path, KIND, VERSION, content)


def test_the_loaded_model_gives_the_features_of_the_class_itself(run):
    net, prefix = own_classes.Map(12), "image.tower.net."
    net.load_state_dict({k.removeprefix(prefix): v for k, v in weights(run).items() if prefix in k})
    picture = noise(0, (16, 16))
    pixels = (np.asarray(picture) / 255 - net.image_mean) / net.image_std
    expected = net(torch.tensor(pixels).float().permute(2, 0, 1)[None]).mean((2, 3)).detach()
    for name in (run, run / "checkpoints/step-00000002"):
        model = vlp.load(name, "cpu", allow_import=MODULE)
        torch.testing.assert_close(model.encode_images(picture), expected, atol=1e-5, rtol=0)
    larger = vlp.load(run, "cpu", image_size=32, allow_import=[MODULE])
    assert larger.network.image.cells == 64


@pytest.mark.parametrize(
    ("name", "pooling", "width", "cells"),
    [("Vector", None, 128, 1), ("Tokens", None, 8, 15), ("Tokens", "class+mean", 16, 15)],
)
def test_vectors_and_tokens_are_outputs_too(name, pooling, width, cells):
    encoder = from_library(f"{MODULE}:{name}", ImageSettings(pooling=pooling), pretrained=False)
    pooled, patches = encoder.encode(torch.randint(256, (3, 16, 16, 3), dtype=torch.uint8))
    assert (pooled.shape, patches.shape[:2]) == ((3, width), (3, cells))


def test_it_resumes_exactly(run, shards, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(copy / "checkpoints/step-00000002")
    shutil.rmtree(copy / "model")
    quick("tiny/superclass", shards, copy, *OWN)
    assert_identical(copy, run)


def test_commands_need_the_flag(run, shards, tmp_path):
    embed = ["embed", run, shards, "--out", tmp_path / "a.npy"]
    for words in (embed, ["eval", "retrieval", run, shards]):
        assert f"--allow-import '{MODULE}'" in refused(*words)
        command(*words, "--allow-import", MODULE)
    assert np.load(tmp_path / "a.npy").shape == (90, 12)


@pytest.mark.parametrize("kind", ["timm", "open_clip", "transformers"])
def test_an_export_says_why_it_cannot_hold_the_tower(run, kind, tmp_path):
    words = ["export", run, "--format", kind, "--out", tmp_path / "out", "--allow-import", MODULE]
    assert "your own class" in refused(*words)
    assert not (tmp_path / "out").exists()


def test_a_second_stage_needs_the_recipe_key(run, shards, tmp_path):
    words = ["tiny/lit", shards, tmp_path, f"init_from={run}", SEEN]
    assert f"model.image.allow_import='{MODULE}'" in refused("train", *quick_words(*words))
    for _ in ("trains", "resumes"):
        quick(*words, f"model.image.allow_import={MODULE}")
    # The permission in the run's own recipe gives none to whoever loads it.
    with pytest.raises(vlp.InputError, match="allow_import"):
        vlp.load(tmp_path)
    assert vlp.load(tmp_path, allow_import=MODULE).encode_texts(["a ring"]).shape == (1, 32)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.image=nowhere:Net"], "PYTHONPATH"),
        (["model.image=pathlib:Path"], "not a subclass of torch.nn.Module"),
        ([f"model.image={MODULE}:Linear"], "Name it as torch.nn:Linear"),
        ([f"model.image={MODULE}:Pair"], "gives tuple, and must give one tensor"),
        ([*OWN, "model.image.args.widht=3"], "widht"),
        ([*OWN, "model.image.pooling=class"], "no class token"),
        ([*OWN, "train.activation_checkpointing=true"], "no method checkpoint_activations"),
    ],
)
def test_what_cannot_work_is_refused(overrides, cause, shards, tmp_path):
    assert cause in refused("train", *quick_words("tiny/superclass", shards, tmp_path, *overrides))


def test_only_the_exact_module_is_allowed(run, unwanted, tmp_path):
    folder = shutil.copytree(run / "model", tmp_path / "model")
    with pytest.raises(vlp.InputError, match="would run its code"):
        vlp.load(folder, allow_import="tests.models")
    config = folder / "config.json"
    config.write_text(json.dumps(edited(config)).replace(f"{MODULE}:Map", unwanted))
    with pytest.raises(vlp.InputError, match="allow_import='unwanted'"):
        vlp.load(folder, allow_import=MODULE)


@pytest.mark.parametrize("place", ["config.yaml", "recipe", "part", "network"])
def test_resuming_imports_nothing_that_only_the_folder_names(
    place, run, shards, unwanted, tmp_path
):
    copy = shutil.copytree(run, tmp_path / "run")
    summed = {"name": "sum", "parts": {unwanted: None}}
    changes = {
        "recipe": lambda stored: stored["recipe"]["objective"].update(name=unwanted),
        "part": lambda stored: stored["recipe"].update(objective=summed),
        "network": lambda stored: stored["network"]["image"].update(name=unwanted),
    }
    if place in changes:
        edit_state(copy / "checkpoints/step-00000002", changes[place])
    else:
        text = (copy / place).read_text()
        write(copy / place, text.replace("name: superclass", f"name: {unwanted}"))
    assert unwanted in refused("train", *quick_words("tiny/superclass", shards, copy, *OWN))


def test_a_stored_recipe_cannot_give_itself_permission(unwanted):
    tree = {"objective": "superclass", "train": {"steps": 1}}
    image = {"allow_import": ["unwanted"]}
    assert stored_recipe(tree | {"model": {"image": image}}).model.image.allowed_modules == []
    with pytest.raises(vlp.InputError, match="The run's tower"):
        stored_recipe(tree | {"model": {"image": image | {"name": unwanted}}})


@pytest.mark.slow
def test_a_report_imports_no_objective_that_only_the_run_names(run, unwanted, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    text = (copy / "config.yaml").read_text()
    write(copy / "config.yaml", text.replace("name: superclass", f"name: {unwanted}"))
    words = ["--out", tmp_path / "report.html", "--allow-import", MODULE]
    assert command("report", run, *words)["notes"] == []
    changed, note = command("report", copy, *words)["notes"]
    assert "config.yaml" in changed
    assert "--allow-import 'unwanted'" in note


def test_a_head_that_was_not_allowed_stays_unimported(run, unwanted):
    spec, stored = read_folder(run)
    spec.own_heads = {"extra": OwnHeadSpec(name=unwanted, args={})}
    network = Network.from_weights(spec, stored | {"extra.a.b": torch.ones(2)}, None, MODULE)
    assert network.loading_problem() is None
    assert network.state_dict()["extra.a.b"].tolist() == [1, 1]


def test_a_stored_timm_tower_reads_no_other_weight_file(shards, tmp_path):
    quick("tiny/dcl", shards, tmp_path)
    config = edited(path := tmp_path / "model/config.json")
    expected = vlp.load(tmp_path, "cpu").network.digest()
    config["image"]["args"]["checkpoint_path"] = str(tmp_path / "absent.pt")
    path.write_text(json.dumps(config))
    assert vlp.load(tmp_path, "cpu").network.digest() == expected


def test_a_transformers_config_cannot_name_code(shards, tmp_path, monkeypatch):
    """The hub is switched off, so that a fault in the guard cannot lead to a request."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pair = pretrained.clip(tmp_path / "pair")
    quick("tiny/clip", shards, tmp_path / "run", f"init_from={pair}", "model.image.pooling=own")
    kernel = {"attn_implementation": "someone/kernel"}
    stored, published = tmp_path / "run/model/config.json", tmp_path / "pair/config.json"
    for model, path, change, cause in [
        (stored.parent, stored, lambda c: c["image"]["args"].update(kernel), "code from the hub"),
        (stored.parent, stored, lambda c: c["joint"]["library"]["args"].update(kernel), "the hub"),
        (
            stored.parent,
            stored,
            lambda c: c["joint"]["library"].update(half_of_pair="a"),
            "damaged",
        ),
        (pair, published, lambda c: c["vision_config"].update(kernel), "code from the hub"),
    ]:
        original = path.read_text()
        change(config := edited(path))
        path.write_text(json.dumps(config))
        with pytest.raises(vlp.InputError, match=cause):
            vlp.load(model, "cpu")
        path.write_text(original)
