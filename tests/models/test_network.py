"""What a run saves can be loaded again, whichever heads its network has."""

import shutil
from pathlib import Path

import pytest
import torch

import vlp
from tests.support.running import quick, weights

RELEASED = Path(__file__).parents[1] / "released/stored"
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
