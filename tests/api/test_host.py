"""A program that calls vlp finds its process as it left it."""

import os
import random
import sys

import pytest
import torch

from tests.support import host
from tests.support.running import assert_close_losses, run, torchrun
from vlp import InputError
from vlp.train import train
from vlp.utils.host import library_call

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(shards, tmp_path_factory):
    """The folder of a process that has called every function, each with no change left behind."""
    folder = tmp_path_factory.mktemp("host")
    done = run([sys.executable, "-m", "tests.support.host", shards, folder, "all"])
    assert done.stdout == ""
    return folder


def test_every_function_runs_in_one_process(alone):
    assert (alone / "report.html").exists()


@pytest.mark.parametrize("group", ["train", "own-group"])
def test_two_ranks_train_twice_with_or_without_a_group_of_their_own(group, shards, alone, tmp_path):
    run([*torchrun(2, "tests.support.host"), shards, tmp_path, group])
    for name in ("tower", "lit"):
        assert_close_losses(tmp_path / name, alone / name)


def test_a_call_that_fails_restores_it_too(shards, tmp_path):
    def fails():
        overrides = {"data.train": shards, "run_dir": tmp_path, "init_from": tmp_path / "nothing"}
        with pytest.raises(InputError, match="nothing"):
            train("tiny/lit", overrides)

    host.unchanged(fails)


def test_the_comparison_sees_changes_that_the_library_call_undoes(monkeypatch):
    monkeypatch.setenv("CHANGED", "no")

    def change():
        torch.rand(1)
        random.random()
        os.environ["CHANGED"] = "yes"

    host.unchanged(library_call()(change))
    with pytest.raises(AssertionError, match=r"Python's generator.*torch's generator.*\$CHANGED"):
        host.unchanged(change)
