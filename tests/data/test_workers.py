"""Real loader workers, which die at awkward moments."""

import os
import signal
import struct
import threading
import time
from multiprocessing import connection, reduction

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.running import PATIENCE
from vlp.data.workers import reading
from vlp.errors import InputError, VlpError


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def while_it_works():
    die()


def without_a_signal():
    os._exit(0)


def while_it_hands_over_a_tensor():
    def reset(link, *_):
        link.close()
        time.sleep(0.3)
        die()

    reduction.send_handle = reset


def in_the_middle_of_a_message():
    def half(link, content):
        link._send(struct.pack("!i", len(content)) + bytes(content[:9]))
        die()

    connection.Connection._send_bytes = half


class Numbers:
    """Its worker calls `fault` before it makes item 2."""

    def __init__(self, fault=lambda: None):
        self.fault = fault

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return (index == 2 and self.fault()) or torch.tensor([index, os.getpid()])


def loader(fault=lambda: None, workers=2, timeout=PATIENCE):
    options = {"timeout": timeout, "multiprocessing_context": "fork"} if workers else {}
    return DataLoader(Numbers(fault), None, num_workers=workers, **options)


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(psutil.Process().children())
    yield
    _, alive = psutil.wait_procs(set(psutil.Process().children()) - before, timeout=PATIENCE)
    assert not alive


@pytest.mark.parametrize("workers", [0, 2])
def test_items_come_in_order_and_an_error_comes_as_it_is(workers):
    with reading(loader(workers=workers)) as items:
        assert [int(item[0]) for item in items] == list(range(20))
    failing = loader(lambda: InputError("As it was written."), workers)
    with pytest.raises(InputError, match=r"^As it was written\.$"), reading(failing) as items:
        list(items)


@pytest.mark.slow
@pytest.mark.parametrize(
    "death",
    [while_it_works, without_a_signal, while_it_hands_over_a_tensor, in_the_middle_of_a_message],
)
def test_a_death_is_reported(death):
    with pytest.raises(VlpError, match="A loader worker died"), reading(loader(death)) as items:
        list(items)


def test_a_death_does_not_break_into_the_step_or_the_save_under_way():
    with reading(loader()) as items:
        worker = psutil.Process(int(next(items)[1]))
        worker.kill()
        while worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        with pytest.raises(VlpError, match="died of SIGKILL, most often for lack of memory"):
            list(items)


@pytest.mark.slow
def test_a_stuck_worker_times_out_and_is_ended():
    def stick():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Event().wait()

    with pytest.raises(RuntimeError, match="timed out"), reading(loader(stick, 1, 0.5)) as items:
        list(items)
