"""An evaluation during training leaves the process as it found it."""

import gc
import weakref

import pytest
import torch

from vlp.evaluate.runner import Evaluation
from vlp.models.io.model_folder import read_folder
from vlp.models.network import Network
from vlp.train.monitor.scoring import Scorer
from vlp.train.recipe import PeriodicEval


@pytest.fixture
def score(tower, shards, tmp_path):
    spec, weights = read_folder(tower)
    settings = PeriodicEval(data=str(shards), limit=8)
    scorer = Scorer(settings, {"": Evaluation(settings)}, torch.device("cpu"), tmp_path)
    return lambda: scorer.score(spec, {f"network.{k}": v for k, v in weights.items()}, step=1)


def test_it_draws_from_no_generator_of_the_run(score):
    before = torch.get_rng_state()
    assert "mean_recall" in score().metrics
    assert torch.equal(torch.get_rng_state(), before)


def test_a_copy_that_does_not_fit_is_freed_before_the_next_step(score, monkeypatch):
    copies = []

    def too_large(network, _):
        copies.append(weakref.ref(network))
        raise torch.OutOfMemoryError("No room")

    monkeypatch.setattr(Network, "to", too_large)
    gc.disable()
    try:
        assert "No room" in score().failure
        assert [copy() for copy in copies] == [None]
    finally:
        gc.enable()
