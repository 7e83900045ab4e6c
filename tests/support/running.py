"""Run vlp in this process, as a command, or under a real launcher."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from vlp import InputError, cli

BIN = Path(sys.executable).parent
VLP = [str(BIN / "vlp")]
SHORT = [
    "train.steps=8",
    "train.batch_size=8",
    "train.checkpoint_every=2",
    "objective.vocabulary=seen",
]
PATIENCE = 300  # seconds after which a process counts as hung


def vlp(*words):
    """A command's JSON result."""
    return cli.run([str(word) for word in words]).data


def refused(*words):
    """The message with which a command refuses its input."""
    with pytest.raises(InputError) as error:
        vlp(*words)
    return str(error.value)


def train_words(recipe, shards, run_dir, *overrides):
    return [recipe, f"data.train={shards}", f"run_dir={run_dir}", "engine.device=cpu", *overrides]


def train(*arguments):
    return vlp("train", *train_words(*arguments))


def quick_words(recipe, shards, run_dir, *overrides):
    """Two small steps on the plain engine, for tests that are not about engines."""
    small = ["engine.name=torch", "train.steps=2", "train.batch_size=8"]
    return train_words(recipe, shards, run_dir, *small, *overrides)


def quick(*arguments):
    return vlp("train", *quick_words(*arguments))


def standing_still(recipe, shards, run_dir, samples, *overrides):
    """One step over so many uncropped pictures that moves no weight. Returns its log line."""
    still = ["train.steps=1", "optimizer.lr=1e-30", "data.crop_area=[1,1]"]
    quick(recipe, shards, run_dir, *still, f"train.batch_size={samples}", *overrides)
    return logged(run_dir)[0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def deepspeed(ranks, module="vlp.train"):
    flags = ["--num_accelerators", str(ranks), "--master_port", str(free_port())]
    return [str(BIN / "deepspeed"), *flags, "--module", module]


def torchrun(ranks, module="vlp.train"):
    flags = ["--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1"]
    return [str(BIN / "torchrun"), *flags, "--master-port", str(free_port()), "-m", module]


def kill_tree(process):
    """SIGKILL a process that a test started, and all below it."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for each in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@contextmanager
def started(command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([str(word) for word in command], **(pipes | options)) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process)


def finish(process, patience=PATIENCE):
    out, err = process.communicate(timeout=patience)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(command, code=0, patience=PATIENCE, **options):
    with started(command, **options) as process:
        done = finish(process, patience)
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, finish(process).stderr[-3000:]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def logged(run_dir):
    path = Path(run_dir, "metrics.jsonl")
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole_lines]


def losses(run_dir):
    return [(line["step"], line["loss"]) for line in logged(run_dir)]


def weights(run_dir):
    return load_file(Path(run_dir, "model", "model.safetensors"))


def assert_identical(run_dir, other):
    assert losses(run_dir) == losses(other)
    torch.testing.assert_close(weights(run_dir), weights(other), rtol=0, atol=0)


def assert_close_losses(run_dir, other):
    ours, theirs = losses(run_dir), losses(other)
    assert [step for step, _ in ours] == [step for step, _ in theirs] != []
    for (step, loss), (_, expected) in zip(ours, theirs, strict=True):
        assert loss == expected or abs(loss - expected) <= 1e-4 * max(1, abs(expected)), step
