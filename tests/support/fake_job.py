"""Take DeepSpeed steps as one rank of a large job whose other ranks do not exist.

The argument is a JSON list of pairs: a number of ranks, and `vlp train` arguments. It prints what
each job's steps did. DeepSpeed is told that the device is asynchronous, so it takes a GPU's path.
"""

import json
import multiprocessing
import os
import sys
from collections import Counter
from contextlib import ExitStack
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from vlp.data.loader import load_steps
from vlp.objectives.base import Step
from vlp.train import setup
from vlp.train.engine.deepspeed import _import_deepspeed
from vlp.train.resolve import resolve

STEPS = 5


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(name := str(function))
        result = function(*args, **(kwargs or {}))
        if "allgather_base" in name:  # The fake group need not fill in the other ranks' parts.
            args[0].view(-1, args[1].numel()).copy_(args[1].flatten().clone())
        elif "reduce_scatter_base" in name:
            args[0].copy_(args[1][: len(args[0])])
        return result


def take_steps(world, words):
    os.environ |= {"RANK": "0", "WORLD_SIZE": str(world)}
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    recipe, device = setup.check_and_join(resolve(words[0], words[1:]))
    accelerator = _import_deepspeed(device).accelerator.get_accelerator()
    with ExitStack() as stack:
        for name in ("Stream", "Event", "current_stream", "default_stream"):
            stack.enter_context(patch.object(type(accelerator), name, MagicMock()))
        stack.enter_context(patch.object(torch.Tensor, "record_stream"))
        stack.enter_context(patch.object(accelerator, "is_synchronized_device", lambda: False))
        waits = stack.enter_context(patch.object(accelerator, "synchronize"))
        job = setup.start(recipe, setup.build_objective(recipe, setup.open_corpus(recipe), device))
        waits.reset_mock()
        with load_steps(job.stream, job.layout, range(STEPS), device, 0, 60) as data:
            for number, batches in enumerate(data, 1):
                step = Step(number, STEPS, recipe.train.batch_size)
                with Operations() as last:
                    outcome = job.updater.step(batches, step, job.state.loss_scale, {"none": 0})
        stream_waits = accelerator.current_stream.return_value.synchronize.call_count
    backward = [index for index, name in enumerate(last.names) if "_backward" in name]
    return {
        "stage": recipe.engine.zero_stage,
        "applied": outcome.applied,
        "synchronisations": waits.call_count + stream_waits,
        "operations": Counter(last.names),
        "reduced_during_backward": sum(
            "allreduce" in n for n in last.names[backward[0] : backward[-1]]
        ),
    }


if __name__ == "__main__":
    _import_deepspeed(torch.device("cpu"))
    # DeepSpeed keeps its first process group, so each job gets a process of its own.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(pool.starmap(take_steps, json.loads(sys.argv[1]), chunksize=1)))
