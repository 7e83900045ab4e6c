"""Fork three ranks that meet at the port given, and print what each saw of vlp's collectives."""

import json
import multiprocessing
import os
import sys
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist

from vlp import InputError, distributed
from vlp.data.batch import Damage
from vlp.train.monitor import memory_guard
from vlp.train.monitor.faults import DamageWatch

CPU = torch.device("cpu")
EVERY_RANK_IS_DONE = multiprocessing.get_context("fork").Barrier(3)


def rank_of_three(rank):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "3"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": sys.argv[1]}
    distributed.join(CPU, 120)
    connections = psutil.Process().net_connections("tcp")
    seen = {"sockets": sum(each.status == psutil.CONN_ESTABLISHED for each in connections)}

    rows = torch.arange(7.0)[distributed.share(7, 3, rank)].requires_grad_()
    gathered = distributed.gather_rows(rows, 7)
    (gathered @ torch.arange(7.0) * (rank + 1)).backward()
    seen |= {"gathered": gathered.tolist(), "gradient": rows.grad.tolist()}

    watch = DamageWatch(["shard a", "shard b"], 0.01)
    own = [[], [Damage(0, 1, "torn"), Damage(1, 1, "torn")], [Damage(1, 2, "torn")]][rank]
    with patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather:
        watch.report(own, 3, 1000)
        with distributed.together():
            pass
    seen["pickled_gathers"] = gather.call_count
    try:
        watch.report(own, 11, 1000)
    except InputError as error:
        seen["stopped"] = str(error)

    if rank == 0:  # The others never answer, as if they were inside a collective.
        memory_guard._SECONDS_TO_AGREE = 0.5
        try:
            with memory_guard.MemoryGuard(CPU, 8, steps=1).watching():
                raise torch.OutOfMemoryError
        except Exception as error:
            seen["alone"] = type(error).__name__
    EVERY_RANK_IS_DONE.wait(120)
    return seen


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(3) as pool:
        print(json.dumps(pool.map(rank_of_three, range(3), chunksize=1)))
