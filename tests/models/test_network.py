"""What a run saves can be loaded again, whichever heads its network has."""

import shutil
from pathlib import Path

import pytest
import torch

import vlp
from tests.models import own_classes
from tests.support.running import quick, quick_words, refused, weights
from vlp.models.io.model_folder import training_of

RELEASED = Path(__file__).parents[1] / "released/stored"
MODULE = own_classes.__name__
SUM = "objective={name: sum, parts: {barlow: {projector: [16, 16]}}}"


@pytest.mark.parametrize("overrides", [[], [SUM]])
def test_a_barlow_model_loads_with_every_tensor(overrides, shards, tmp_path):
    quick("tiny/barlow", shards, tmp_path, *overrides)
    network = vlp.load(tmp_path, "cpu").network
    assert network.projector[-1].bias is None
    torch.testing.assert_close(dict(network.state_dict()), weights(tmp_path), rtol=0, atol=0)


@pytest.mark.parametrize("inside", ["", "model", "checkpoints/step-00000002"])
def test_a_barlow_model_of_the_last_release_loads(inside):
    network = vlp.load(RELEASED / "barlow" / inside, "cpu").network
    assert network.projector[-1].bias is None
    if "checkpoints" not in inside:
        torch.testing.assert_close(dict(network.state_dict()), weights(RELEASED / "barlow"))


def test_another_model_that_lost_its_last_bias_is_refused(tmp_path):
    folder = shutil.copytree(RELEASED / "barlow/model", tmp_path / "model")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"barlow"', '"simclr"'))
    with pytest.raises(vlp.InputError, match=r"missing: projector\.6\.bias"):
        vlp.load(folder, "cpu")


PARTS = {"barlow": {"projector": [8]}, "mine": {"name": f"{MODULE}:Regression"}}
IN_A_SUM = f"objective={ {'name': 'sum', 'parts': PARTS} }"


@pytest.mark.parametrize("objective", [f"objective={MODULE}:Regression", IN_A_SUM])
def test_an_outside_objective_keeps_its_head(objective, shards, tmp_path):
    quick("tiny/dcl", shards, tmp_path, objective)
    stored, features = weights(tmp_path), torch.randn(3, 32)
    hidden = features @ stored["brightness.z_first.weight"].T + stored["brightness.z_first.bias"]
    expected = hidden.tanh() @ stored["brightness.a_second.0.weight"][0]
    network = vlp.load(tmp_path, "cpu", allow_import=MODULE).network
    expected += stored["brightness.a_second.0.bias"]
    torch.testing.assert_close(network.brightness(features), expected)

    unimported = vlp.load(tmp_path, "cpu").network
    assert unimported.digest() == network.digest()
    with pytest.raises(vlp.InputError, match=f"allow_import='{MODULE}'"):
        unimported.brightness(features)


def test_a_head_that_would_not_load_is_named_before_training(shards, tmp_path, capsys):
    words = quick_words("tiny/dcl", shards, tmp_path, f"objective={MODULE}:AssignedHead")
    assert "network.extra cannot be saved" in refused("train", *words)
    quick("tiny/dcl", shards, tmp_path, f"objective={MODULE}:ChangedHead")
    assert "left over: brightness.added_later" in capsys.readouterr().err


def test_add_head_refuses_what_cannot_be_stored():
    class Local(torch.nn.Identity):
        pass

    network = vlp.load(RELEASED / "barlow", "cpu").network
    for name, kind, args, cause in [
        ("head", torch.nn.Identity, {}, "cannot be named"),
        ("spec", torch.nn.Identity, {}, "cannot be named"),
        ("mine", torch.nn.Identity(), {}, "takes a subclass"),
        ("mine", Local, {}, "top level"),
        ("mine", torch.nn.Identity, {"scale": torch.ones(1)}, "JSON"),
        ("mine", torch.nn.Linear, {"width": 3}, "Cannot build the head torch.nn:Linear"),
    ]:
        with pytest.raises(vlp.InputError, match=cause):
            network.add_head(name, kind, **args)
    network.add_head("mine", torch.nn.Linear, in_features=16, out_features=3)
    assert type(network.from_spec(network.spec).mine) is torch.nn.Linear  # It needs no permission.


def test_a_run_with_no_model_loads_its_newest_whole_checkpoint(shards, tmp_path):
    quick("tiny/dcl", shards, tmp_path, "train.checkpoint_every=1")
    shutil.rmtree(tmp_path / "model")
    first, second = sorted((tmp_path / "checkpoints").iterdir())
    (second / "weights.safetensors").write_bytes(b"cut")
    (first / "optimizer.safetensors").unlink()  # Loading does not need it.
    assert training_of(tmp_path)["step"] == 1
    assert vlp.load(tmp_path).network.digest() == vlp.load(first).network.digest()
    with pytest.raises(vlp.InputError, match=r"damaged: weights\.safetensors"):
        vlp.load(second)
