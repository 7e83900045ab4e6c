"""Real processes, really signalled, killed, frozen and run out of disk."""

import json
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.support.data import tree, write
from tests.support.many_runs import train_until
from tests.support.running import (
    BIN,
    PATIENCE,
    VLP,
    assert_close_losses,
    assert_identical,
    deepspeed,
    finish,
    free_port,
    kill_tree,
    logged,
    refused,
    run,
    started,
    train_words,
    vlp,
    wait_for,
)
from tests.support.small_disk import run_on_small_disk
from vlp.errors import VlpError
from vlp.train.storage import lease

ROOT = Path(__file__).parents[2]
SMALL = ["train.steps=60", "train.batch_size=8", "objective.vocabulary=seen"]
ENDLESS = "train.steps=100000"


@pytest.fixture
def words(shards, tmp_path):
    return lambda *more: train_words("tiny/superclass", shards, tmp_path / "run", *SMALL, *more)


@pytest.fixture(scope="module")
def unbroken(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    vlp("train", *train_words("tiny/superclass", shards, folder, *SMALL))
    return folder


def wait_for_step(step, run_dir, process):
    wait_for(lambda: len(logged(run_dir)) >= step, process)


@pytest.mark.slow
def test_sigkill_at_random_moments_changes_no_bit(shards, tmp_path):
    script = [sys.executable, ROOT / "eval/kill_and_resume.py", shards, "--out", tmp_path]
    found = json.loads(run([*script, "--kills", 3, "--steps", 40]).stdout)
    assert found["kills"] == 3
    assert found["kills_during_a_save"] >= 1
    assert_identical(tmp_path / "killed", tmp_path / "unbroken")


@pytest.mark.slow
def test_a_signal_to_the_whole_job_saves_and_exits_75(words, tmp_path):
    # Endless, so that it cannot finish before a signal, however late that is sent.
    endless = [*VLP, "train", *words(ENDLESS, "data.workers=1")]
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        step = len(logged(tmp_path / "run")) + 2
        with started(endless, start_new_session=True) as process:
            wait_for_step(step, tmp_path / "run", process)
            os.killpg(process.pid, number)
            done = finish(process)
        assert (done.returncode, "Traceback" in done.stderr) == (75, False), done.stderr
        assert (tmp_path / f"run/checkpoints/step-{len(logged(tmp_path / 'run')):08d}").is_dir()
    end = f"stop_at={len(logged(tmp_path / 'run')) + 3}"
    train_until(words(ENDLESS, end))
    train_until(words(ENDLESS, f"run_dir={tmp_path / 'unbroken'}", end))
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_a_dead_loader_worker_ends_the_job_and_a_live_job_keeps_its_folder(words, tmp_path):
    with started([*VLP, "train", *words(ENDLESS, "data.workers=1")]) as process:
        wait_for_step(2, tmp_path / "run", process)
        assert f"process {process.pid}" in refused("train", *words(ENDLESS))
        for child in psutil.Process(process.pid).children():
            child.kill()
        done = finish(process)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "A loader worker died" in done.stderr


def test_the_lease_of_another_host_blocks_only_while_it_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "STALE_SECONDS", PATIENCE)  # the first beat ends the wait
    with monkeypatch.context() as patch:
        patch.setattr(lease, "_host", lambda: "elsewhere")
        theirs = lease.Lease(tmp_path).__enter__()
    with pytest.raises(VlpError, match="on elsewhere"), lease.Lease(tmp_path):
        pass
    theirs._released.set()  # the host vanishes, and leaves its file
    theirs._heart.join()
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.3)
    with lease.Lease(tmp_path) as ours:
        ours.check()
        with pytest.raises(VlpError, match="taken over"):
            theirs.check()


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_good_checkpoint(shards, unbroken, tmp_path):
    words = train_words(
        "tiny/superclass", shards, tmp_path / "disk/run", *SMALL, "train.checkpoint_every=20"
    )
    train_until([*words, "stop_at=5"])
    before = tree(tmp_path / "disk/run/checkpoints")
    room = int(1.3 * sum(map(len, tree(tmp_path / "disk").values())))
    done = run_on_small_disk(tmp_path / "disk", room, [*VLP, "train", *words], code=1)
    assert "The disk is full" in done.stderr
    assert "Traceback" not in done.stderr
    assert tree(tmp_path / "disk/run/checkpoints") == before
    vlp("train", *words)
    assert_identical(tmp_path / "disk/run", unbroken)


@pytest.mark.slow
def test_bad_input_under_the_launcher_exits_2(words, tmp_path):
    done = run([*deepspeed(2), *words("train.batch_size=1")], code=2)
    assert "smaller than the 2 ranks" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
class TestTwoNodes:
    @pytest.fixture
    def nodes(self, tmp_path):
        """Two runs of DeepSpeed's launcher, as on two machines that each have their own cache."""
        hosts = write(tmp_path / "hostfile", "127.0.0.1 slots=1\nlocalhost slots=1\n")
        with ExitStack() as stack:

            def start(words):
                flags = [
                    "--hostfile",
                    hosts,
                    "--no_ssh",
                    "--master_addr",
                    "127.0.0.1",
                    "--master_port",
                    free_port(),
                ]
                return [
                    stack.enter_context(
                        started(
                            [
                                BIN / "deepspeed",
                                *flags,
                                "--node_rank",
                                node,
                                "--module",
                                "vlp.train",
                                *words,
                            ],
                            env=os.environ | {"VLP_CACHE": str(tmp_path / f"cache{node}")},
                        )
                    )
                    for node in range(2)
                ]

            yield start

    def test_they_match_one_process(self, nodes, shards, tower, lit, tmp_path):
        for process in nodes(
            train_words("tiny/lit", shards, tmp_path / "run", f"init_from={tower}")
        ):
            done = finish(process)
            assert done.returncode == 0, done.stderr
        assert_close_losses(tmp_path / "run", lit)

    def test_killing_one_ends_the_other_with_a_message(self, nodes, words, tmp_path):
        first, second = nodes(words(ENDLESS))
        wait_for_step(3, tmp_path / "run", first)
        kill_tree(second)
        done = finish(first)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
        assert "Another rank died" in done.stderr

    def test_a_frozen_one_ends_the_other_after_the_timeout(self, nodes, words, tmp_path):
        first, second = nodes(words(ENDLESS, "engine.timeout=20"))
        wait_for_step(3, tmp_path / "run", first)
        for process in psutil.Process(second.pid).children(recursive=True):
            process.suspend()
        done = finish(first)
        assert done.returncode == 1
        assert "Another rank was silent for 20 s" in done.stderr
