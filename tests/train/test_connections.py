"""Ranks that cannot meet, and the errors of those that lose each other."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.support.running import free_port, run
from vlp.errors import VlpError
from vlp.train.monitor import faults
from vlp.utils import connections

JOIN = """
import sys, torch
from vlp import distributed
from vlp.errors import VlpError
for line in sys.argv[1:]:
    import os
    os.environ |= dict(word.split("=") for word in line.split())
    try:
        distributed.join(torch.device("cpu"), 1)
    except VlpError as error:
        print(error.exit_code, error)
"""


@pytest.mark.slow
def test_a_port_in_use_and_a_missing_rank_are_named():
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, free = taken.getsockname()[1], free_port()
        ports = [f"MASTER_PORT={port}", f"MASTER_PORT={free}"]
        said = run([sys.executable, "-c", JOIN, *ports], env=os.environ | job).stdout.splitlines()
    assert said[0].startswith(f"2 Port {port} is in use")
    assert said[1].startswith(f"1 The ranks did not all meet at 127.0.0.1:{free} within 1 s")


def test_a_wrong_interface_points_to_its_variable(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-card")
    with pytest.raises(RuntimeError) as error:
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    said = str(connections.failure_to_join(error.value, 1))
    assert "no-such-card" in said
    assert "Set GLOO_SOCKET_IFNAME" in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[gloo/transport/tcp/pair.cc:534] Connection closed by peer", "Another rank died"),
        ("[gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 9ms", "was silent for 9 s"),
        ("[gloo/transport/tcp/socket.cc:26] socket: Too many open files", "ulimit -n"),
        (
            "NCCL error: invalid usage\nLast error:\nDuplicate GPU detected",
            "Duplicate GPU detected",
        ),
    ],
)
def test_only_a_lost_connection_reads_as_a_dead_rank(text, cause):
    with pytest.raises(VlpError, match=cause) as error, faults.explained(9):
        raise dist.DistBackendError(text)
    assert ("died" in str(error.value)) == ("died" in cause)


@pytest.mark.parametrize(
    ("hard", "said"), [(4000, "3072"), (1500, "1500"), (1000, "the hard limit is 1,000")]
)
def test_512_ranks_raise_the_soft_limit_on_open_files(hard, said):
    code = (
        "from resource import *; from vlp.utils import connections;"
        f"setrlimit(RLIMIT_NOFILE, (256, {hard})); connections.allow_open_files(1024, 2048);"
        "print(getrlimit(RLIMIT_NOFILE)[0])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert said in done.stdout + done.stderr


@pytest.fixture(scope="module")
def three_ranks():
    done = run([sys.executable, "-m", "tests.support.three_ranks", free_port()])
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.mark.slow
def test_uneven_rows_are_gathered_in_order_and_get_their_gradients(three_ranks):
    for rank, found in enumerate(three_ranks[0]):
        assert found["gathered"] == list(range(7))
        assert found["gradient"] == [[0, 6, 12], [18, 24], [30, 36]][rank]  # x (1 + 2 + 3)


@pytest.mark.slow
def test_a_damaged_shard_is_named_once_by_any_rank_and_with_no_pickles(three_ranks):
    found, said = three_ranks
    assert [said.count(f"of shard {name} is replaced") for name in "ab"] == [1, 1]
    assert [each["pickled_gathers"] for each in found] == [0, 0, 0]
    assert all("most in shard b" in each["stopped"] for each in found)


@pytest.mark.slow
def test_a_job_on_cpus_has_two_meshes_before_deepspeeds(three_ranks):
    assert [each["sockets"] for each in three_ranks[0][1:]] == [2 * 2 + 1] * 2  # and the store


@pytest.mark.slow
def test_a_rank_that_runs_out_of_memory_alone_and_unheard_says_so(three_ranks):
    assert three_ranks[0][0]["alone"] == "OutOfMemoryError"
