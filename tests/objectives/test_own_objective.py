"""The example of docs/new-objective.md, run as that page says."""

import os
import re
from pathlib import Path

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or its import may ask a server

import pytest
from lightly.loss import VICRegLoss

from tests.support.data import write
from tests.support.one_step import OneStep
from tests.support.running import (
    assert_close_losses,
    logged,
    refused,
    train,
    train_words,
    vlp,
    weights,
)

DOCS = Path(__file__).parents[2] / "docs"
FENCES = re.findall(r"```(\w+)\n(.*?)```", (DOCS / "new-objective.md").read_text(), re.S)
# This keeps each language's first block on VICReg.
BLOCKS = {language: text for language, text in reversed(FENCES) if "vicreg" in text}
SHORT = ["train.steps=6", "train.batch_size=12"]


def test_the_page_shows_the_file():
    assert BLOCKS["python"] == "# vicreg.py\n" + (DOCS / "vicreg.py").read_text()


@pytest.mark.slow
def test_the_pages_command_trains_vicreg_on_any_split(shards, tmp_path, monkeypatch):
    _, _, recipe, *overrides, _, _ = BLOCKS["sh"].splitlines()[-1].split()
    monkeypatch.syspath_prepend(DOCS)
    train(recipe, shards, tmp_path / "whole", *overrides, *SHORT)
    train(recipe, shards, tmp_path / "split", *overrides, *SHORT, "train.micro_batch_size=5")
    assert_close_losses(tmp_path / "split", tmp_path / "whole")

    first = OneStep(train_words(recipe, shards, "unused", *overrides, *SHORT))
    expected = VICRegLoss()(*map(first.objective.expander, first.output.features.values()))
    line = logged(tmp_path / "whole")[0]
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert {"loss/invariance", "loss/variance", "loss/covariance", "effective_rank"} <= line.keys()


def test_the_pages_sum_trains(shards, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(DOCS)
    train(write(tmp_path / "sum.yaml", BLOCKS["yaml"]), shards, tmp_path / "run", *SHORT)
    assert weights(tmp_path / "run")["expander.3.weight"].shape == (64, 64)
    first = OneStep(train_words(str(tmp_path / "sum.yaml"), shards, "unused", *SHORT))
    network = first.objective.network
    expected = 0.1 * VICRegLoss()(
        *(network.expander(network.image(v)) for v in first.batch.views[1:])
    )
    line = logged(tmp_path / "run")[0]
    mine = sum(value for name, value in line.items() if name.startswith("loss/mine/"))
    assert mine == pytest.approx(expected.item(), rel=1e-4)
    assert (
        vlp("recipes", tmp_path / "run" / "config.yaml")["objective"]["parts"]["mine"]["width"]
        == 64
    )


@pytest.mark.parametrize(
    ("name", "message"), [("nowhere:VicReg", "PYTHONPATH"), ("pathlib:Path", "not a subclass")]
)
def test_a_wrong_import_path_is_refused(name, message):
    assert message in refused("recipes", "tiny/dcl", f"objective.name={name}")
