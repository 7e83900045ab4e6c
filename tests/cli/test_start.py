"""What a command says first, what it imports, and how many cores it takes."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support.running import quick, quick_words, run
from vlp import distributed
from vlp.utils import console, parallel

TIMED = [sys.executable, "-X", "importtime", "-m", "vlp"]
SMALL_RESNET = ["model.image=timm:resnet10t", "model.image.args={channels: [8, 8, 8, 8]}"]


def lines_of(*words):
    """Return stderr's lines, where an import is the name of its module."""
    return [line.split("|")[-1].strip() for line in run([*TIMED, *words]).stderr.splitlines()]


@pytest.mark.slow
def test_embed_speaks_before_torch_loads_and_imports_only_its_models_library(shards, tmp_path):
    quick("tiny/superclass", shards, tmp_path / "run", *SMALL_RESNET)
    lines = lines_of("embed", tmp_path / "run", shards, "--out", tmp_path / "features.npy")
    assert lines.index("Loading the model ...") < lines.index("numpy") < lines.index("timm")
    unneeded = {"open_clip", "transformers", "deepspeed", "scipy", "matplotlib", "nltk"}
    assert not unneeded & set(lines)
    assert lines.index("timm") < lines.index("pyarrow")  # It writes the table beside the array.


@pytest.mark.slow
def test_train_does_likewise(shards, tmp_path):
    lines = lines_of("train", *quick_words("tiny/superclass", shards, tmp_path, *SMALL_RESNET))
    assert lines.index("Checking the recipe and the data ...") < lines.index("numpy")
    assert not {"open_clip", "transformers", "deepspeed", "scipy", "matplotlib"} & set(lines)


@pytest.mark.parametrize(("rate", "text"), [(0.043, "0.043"), (1.26, "1.3"), (2855.4, "2,855")])
def test_a_slow_rate_is_not_shown_as_zero(rate, text):
    assert console.rate_text(rate) == text


@pytest.mark.parametrize(
    ("variables", "cores", "threads"),
    [
        ({}, 16, 8),
        ({}, 3, 3),
        ({"LOCAL_WORLD_SIZE": "4"}, 8, 2),
        ({"LOCAL_WORLD_SIZE": "4"}, 2, 1),
        ({"LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": "8"}, 8, 8),
    ],
)
def test_threads_fit_the_ranks_share_unless_the_user_chose(variables, cores, threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    counts = [8]
    monkeypatch.setattr(parallel, "cores", lambda: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    distributed.limit_threads()
    assert counts[-1] == threads


@pytest.mark.slow
def test_a_containers_quota_limits_torchs_threads():
    # A private mount namespace shows the files of a container with one core, and limits nothing.
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs none /sys/fs/cgroup"
    if not shutil.which("unshare") or subprocess.run([*isolated, mount]).returncode:
        pytest.skip("needs a private mount namespace")
    if parallel.cores() < 2:
        pytest.skip("needs two cores")
    code = "import torch, vlp.distributed as d; d.limit_threads(); print(torch.get_num_threads())"
    script = f'{mount} && echo 100000 100000 > /sys/fs/cgroup/cpu.max && "$0" -c "$1"'
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    assert run([*isolated, script, sys.executable, code], env=environment).stdout == "1\n"
