"""Saves are written beside the steps. Each test holds the writer by an event."""

import errno
import json
import os
import shutil
import signal
import weakref

import pytest
import torch

from tests.support.data import tree
from tests.support.held_writer import HeldWriter, writers
from tests.support.running import SHORT, assert_identical, logged, train, vlp
from vlp.errors import Interrupted, VlpError
from vlp.models.io.model_folder import training_record
from vlp.train.engine.plain import Engine
from vlp.train.monitor.metrics import Metrics
from vlp.train.storage import checkpoints, lease

PLAIN = "engine.name=torch"
FULL_DISK = OSError(errno.ENOSPC, "No space left on device", "a checkpoint")


@pytest.fixture
def go(short):
    return lambda *overrides, name="run": vlp("train", *short(name, PLAIN, *overrides))


@pytest.fixture(scope="module")
def unbroken(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    train("tiny/superclass", shards, folder, *SHORT, PLAIN, "train.keep_checkpoints=9")
    return folder


def saved(folder):
    return [checkpoints.step_of(path.name) for path in checkpoints.listed(folder)][::-1]


def raising(error):
    def act(*_):
        raise error

    return act


def test_steps_go_on_and_the_checkpoint_is_that_of_its_own_step(
    go, unbroken, tmp_path, monkeypatch
):
    held = HeldWriter(monkeypatch, 4)
    go("train.checkpoint_every=4", f"train.mirror={tmp_path / 'mirror'}")
    assert held.waited_at == 8
    name = "step-00000004"
    ours, theirs = (
        checkpoints.read(run / "checkpoints" / name) for run in (tmp_path / "run", unbroken)
    )
    assert ours.state == theirs.state
    torch.testing.assert_close(ours.tensors(), theirs.tensors(), rtol=0, atol=0)
    assert [line["step"] for line in logged(tmp_path / "mirror" / name)] == [1, 2, 3, 4]
    # The last step returns only when all is safe.
    assert saved(tmp_path / "run/checkpoints") == saved(tmp_path / "mirror") == [4, 8]
    assert_identical(tmp_path / "run", unbroken)
    assert not writers()


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_older_checkpoint_and_each_step_once(
    go, unbroken, tmp_path, monkeypatch
):
    def copy_as_a_kill_leaves_them(_):
        shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=lambda *_: [lease.FILE])
        shutil.copytree(tmp_path / "mirror", tmp_path / "killed-mirror")

    HeldWriter(monkeypatch, 4).before_step[6] = copy_as_a_kill_leaves_them
    go("train.keep_checkpoints=1", f"train.mirror={tmp_path / 'mirror'}")
    assert len(logged(tmp_path / "killed")) == 5
    assert saved(tmp_path / "killed/checkpoints") == saved(tmp_path / "killed-mirror") == [2]
    go(name="killed")
    go(f"train.mirror={tmp_path / 'killed-mirror'}", name="fresh")
    assert_identical(tmp_path / "killed", unbroken)
    assert_identical(tmp_path / "fresh", unbroken)


def test_one_copy_of_the_weights_is_held_at_most(go, shards, monkeypatch):
    copies, alive, weights = [], [], Engine.weights

    def counting(*arguments):
        alive.append(sum(copy() is not None for copy in copies))
        taken = weights(*arguments)
        copies.append(weakref.ref(next(iter(taken.values()))))
        return taken

    monkeypatch.setattr(Engine, "weights", counting)
    held = HeldWriter(monkeypatch, 2)
    go(f"eval.data={shards}", "eval.limit=8", "eval.every=3", "eval.keep_best=mean_recall")
    assert held.waited_at == 3
    assert alive == [0] * 5  # after steps 2, 3, 4, 6 and 8


def test_a_stop_returns_only_when_all_is_safe(go, tmp_path, monkeypatch):
    held = HeldWriter(monkeypatch, 4)
    held.before_step[5] = lambda _: os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(Interrupted, match="at step 6"):
        go("train.checkpoint_every=4", f"train.mirror={tmp_path / 'mirror'}")
    assert saved(tmp_path / "run/checkpoints") == saved(tmp_path / "mirror") == [4, 6]
    assert training_record(tmp_path / "run/model")["step"] == 6


def test_a_stop_whose_save_fails_does_not_say_saved(go, monkeypatch):
    monkeypatch.setattr(checkpoints, "save", raising(FULL_DISK))
    HeldWriter(monkeypatch, 0).before_step[1] = lambda _: os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(OSError, match="No space"):
        go()


def test_a_failed_write_ends_the_run_at_the_next_step(go, tmp_path, monkeypatch):
    held = HeldWriter(monkeypatch, 10, FULL_DISK)
    held.before_step[12] = held.release
    with pytest.raises(OSError, match="No space"):
        go("train.steps=99", "train.checkpoint_every=5", "train.keep_checkpoints=1")
    assert len(logged(tmp_path / "run")) == 11
    assert saved(tmp_path / "run/checkpoints") == [5]


def test_no_checkpoint_follows_a_line_that_the_log_lacks(go, tmp_path, monkeypatch):
    write = Metrics.write
    monkeypatch.setattr(
        Metrics,
        "write",
        lambda m, line: (raising(FULL_DISK) if line["step"] == 4 else write)(m, line),
    )
    held = HeldWriter(monkeypatch, 2)
    with pytest.raises(OSError, match="No space"):
        go()
    assert (held.waited_at, saved(tmp_path / "run/checkpoints")) == (4, [2])


def test_a_lease_that_is_lost_during_a_write_stops_it_before_anything_is_replaced(
    go, tmp_path, monkeypatch
):
    run_dir, models = tmp_path / "run", []

    def take_over(_):
        (run_dir / "theirs").write_text(json.dumps({"token": "another job"}))
        (run_dir / "theirs").replace(run_dir / lease.FILE)
        (run_dir / ".model.theirs.partial").mkdir()
        models.append(tree(run_dir / "model"))

    HeldWriter(monkeypatch, 4).before_step[5] = take_over
    with pytest.raises(VlpError, match="taken over"):
        go("train.keep_checkpoints=1")
    assert 2 in saved(run_dir / "checkpoints")
    assert [tree(run_dir / "model")] == models
    assert (run_dir / ".model.theirs.partial").exists()


@pytest.mark.parametrize("failure", [None, FULL_DISK])
def test_another_error_waits_for_the_save_in_flight(go, tmp_path, monkeypatch, capsys, failure):
    held = HeldWriter(monkeypatch, 2, failure)
    held.before_step[4] = raising(ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        go()
    assert (held.waited_at, writers()) == (3, [])
    assert saved(tmp_path / "run/checkpoints") == ([] if failure else [2])
    assert ("last write failed too" in capsys.readouterr().err) == bool(failure)


def test_a_second_ctrl_c_does_not_wait_and_the_writer_replaces_nothing(go, tmp_path, monkeypatch):
    held = HeldWriter(monkeypatch, 4)
    held.before_step[6] = raising(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        go("train.keep_checkpoints=1")
    assert [thread.daemon for thread in writers()] == [True]
    held.release()
    assert 2 in saved(tmp_path / "run/checkpoints")
    assert training_record(tmp_path / "run/model")["step"] == 2


def test_the_best_model_is_safe_before_the_checkpoint_of_its_step(
    go, shards, tmp_path, monkeypatch
):
    """Or a kill between the two would lose it, since a resumed run does not score that step."""
    held, records = HeldWriter(monkeypatch, 2), []
    held.before_step[3] = lambda _: records.append(training_record(tmp_path / "run/model"))
    go(f"eval.data={shards}", "eval.limit=8", "eval.every=2", "eval.keep_best=mean_recall")
    assert records[0]["best"]["step"] == 2
    assert held.waited_at == 4  # The next best does not overtake the save of step 2.
