"""A program that calls vlp's functions, and fails if one of them leaves the process changed.

python -m tests.support.host SHARDS FOLDER {all | train | own-group}
"""

import csv
import gc
import logging
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from PIL import Image, ImageFile


def state():
    """Return what a host may rely on, by name."""
    signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD, signal.SIGPIPE]
    return {
        "process group": dist.group.WORLD if dist.is_initialized() else None,
        "Python's generator": hash(random.getstate()),
        "numpy's generator": hash(np.random.get_state()[1].tobytes()),
        "torch's generator": hash(torch.get_rng_state().numpy().tobytes()),
        **{each.name: signal.getsignal(each) for each in signals},
        **{f"${name}": value for name, value in os.environ.items()},
        "folder": os.getcwd(),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
        "garbage collection": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "warnings": list(warnings.filters),
        "root logger": (logging.root.level, list(logging.root.handlers)),
        "children": multiprocessing.active_children(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "threads that block an exit": [each for each in threading.enumerate() if not each.daemon],
        "torch's threads": torch.get_num_threads(),
        "gradients": torch.is_grad_enabled(),
        "default type": (torch.get_default_dtype(), torch.get_default_device()),
        "matmul": (torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled),
        "cuDNN": (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32),
        "sharing": torch.multiprocessing.get_sharing_strategy(),
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "csv": csv.field_size_limit(),
        "transformers": transformers.logging.get_verbosity(),
        "progress bars": transformers.logging.is_progress_bar_enabled(),
    }


def unchanged(function, *arguments, **options):
    before = state()
    result = function(*arguments, **options)
    after = state()
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    assert not changed, (function.__name__, {n: (before.get(n), after.get(n)) for n in changed})
    return result


def train_twice(shards, folder):
    from vlp.train import train

    common = {"data.train": shards, "engine.device": "cpu", "data.workers": 1}
    common |= {"train.steps": 8, "train.batch_size": 8, "objective.vocabulary": "seen"}
    tower = unchanged(train, "tiny/superclass", common | {"run_dir": folder / "tower"})
    return unchanged(
        train, "tiny/lit", common | {"run_dir": folder / "lit", "init_from": tower.model}
    )


def use_everything(shards, folder):
    import vlp
    from vlp.data import build_shards
    from vlp.evaluate import evaluate
    from vlp.export import export
    from vlp.report import write_report
    from vlp.tools import embed, filter_shards, search, tag

    built = folder / "shards"
    unchanged(build_shards, shards.parent / "train.csv", built)
    run = train_twice(shards, folder)
    model = unchanged(vlp.load, run.model)
    unchanged(model.encode_texts, ["a red star"])
    unchanged(evaluate, "retrieval", model, built)
    unchanged(export, run.model, "open_clip", folder / "open_clip")
    unchanged(export, run.model, "transformers", folder / "transformers")
    unchanged(embed, model, built, folder / "features.parquet")
    unchanged(search, model, built, text="a red star")
    unchanged(tag, folder / "tower", shards.parent / "images/0000.jpg")
    unchanged(filter_shards, built, folder / "filtered", model=model, keep=0.5)
    unchanged(write_report, [run.run_dir], out=folder / "report.html")


def main(shards, folder, what):
    if what == "own-group":
        dist.init_process_group("gloo")
    (use_everything if what == "all" else train_twice)(Path(shards), Path(folder))
    if what == "own-group":
        dist.all_reduce(one := torch.ones(()))
        assert one == dist.get_world_size()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
