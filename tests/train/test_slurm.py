"""The SLURM script, against stand-ins: `srun` runs its command, and `scontrol` notes its words."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.data import write
from tests.support.running import BIN, finish, logged, run, started, wait_for

SCRIPT = Path(__file__).parents[2] / "docs/slurm.sbatch"
SITE_SETTINGS = ("VLP_CACHE", "TRITON_CACHE_DIR", "SLURM_TMPDIR", "TMPDIR", "MASTER_PORT")


def stand_in(path, body):
    write(path, f"#!/bin/sh\n{body}\n").chmod(0o755)


@pytest.fixture
def job(tmp_path):
    """The environment of job 42, with one task."""
    stand_in(tmp_path / "bin/srun", 'while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"')
    stand_in(tmp_path / "bin/scontrol", f'echo 127.0.0.1; echo "$@" >> {tmp_path}/asked')
    slurm = {"JOB_ID": 42, "JOB_NODELIST": "a", "PROCID": 0, "LOCALID": 0, "NTASKS": 1, "NNODES": 1}
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    return environment | {"PATH": f"{tmp_path}/bin:{BIN}:{environment['PATH']}"}


@pytest.fixture
def seen_by_a_rank(job, tmp_path):
    stand_in(tmp_path / "bin/vlp", 'printenv "$2"')
    unset = {name: value for name, value in job.items() if name not in SITE_SETTINGS}
    return lambda name, **given: run(["bash", SCRIPT, name], env=unset | given).stdout.strip()


@pytest.mark.slow
def test_the_warning_is_forwarded_and_the_job_requeued(short, job, tmp_path):
    with started(["bash", SCRIPT, *short("run", "train.steps=100000")], env=job) as process:
        wait_for(lambda: len(logged(tmp_path / "run")) >= 2, process)
        process.send_signal(signal.SIGUSR1)
        assert "Stopped on request" in finish(process).stderr
    assert (tmp_path / "asked").read_text().splitlines()[-1] == "requeue 42"


def test_caches_are_on_the_node_unless_the_user_names_a_place(seen_by_a_rank):
    own = f"vlp-{os.getuid()}"
    assert seen_by_a_rank("VLP_CACHE") == f"/tmp/{own}"
    assert seen_by_a_rank("VLP_CACHE", TMPDIR="/ssd") == f"/ssd/{own}"
    assert seen_by_a_rank("VLP_CACHE", TMPDIR="/ssd", SLURM_TMPDIR="/job") == f"/job/{own}"
    assert seen_by_a_rank("VLP_CACHE", TMPDIR="/ssd", VLP_CACHE="/my disk") == "/my disk"
    assert seen_by_a_rank("TRITON_CACHE_DIR") == f"/tmp/{own}/triton"


def test_jobs_get_their_own_ports_below_the_ephemeral_ones(seen_by_a_rank):
    jobs = ("1", "2", "59999", "67043328")
    ports = {int(seen_by_a_rank("MASTER_PORT", SLURM_JOB_ID=each)) for each in jobs}
    assert len(ports) == len(jobs)
    assert all(1024 <= port < 32768 for port in ports)
    assert seen_by_a_rank("MASTER_PORT", MASTER_PORT="29500") == "29500"


def test_memory_is_asked_for_before_the_first_command():
    """sbatch reads no option after that."""
    assert "\n#SBATCH --mem=0\n" in SCRIPT.read_text().partition("MASTER_ADDR=")[0]
