"""Estimate what paper/superclass-l14-13b needs on 8 to 512 GPUs, as a Markdown table.

    python eval/speed/scale.py docs/speed.json

FLOPs, parameters and activations are counted on the real model. Bytes for a sample and the loader's
rate come from the result's `loader_256`. The GPU's utilisation is an assumption.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import workloads
from measure import Settings

from vlp import tables
from vlp.train import setup
from vlp.train.resolve import resolve

GPUS = (8, 32, 128, 512)
PEAK, UTILISATION, MEMORY, USABLE = 989e12, 0.45, 80e9, 0.85  # an H100's


def estimate(result: Path) -> str:
    (loader,) = (
        row for row in json.loads(result.read_text())["rows"] if row["name"] == "loader_256"
    )
    with tempfile.TemporaryDirectory() as scratch:
        shards = workloads.drawn(Settings(None, True, Path(scratch)))
        changes = [f"data.train={shards}", "engine.name=torch", "train.micro_batch_size=1"]
        changes += ["train.activation_checkpointing=false", "engine.device=cpu"]
        recipe, cpu = setup.check_and_join(resolve("paper/superclass-l14-13b", changes))
        objective = setup.build_objective(recipe, setup.open_corpus(recipe), cpu)
        job = setup.start(recipe, objective, dry_run=True)
    assert job.estimate is not None
    flops, batch = job.utilisation.flops_at(0), recipe.train.batch_size
    weights = sum(each.numel() for each in objective.parameters()) * torch.float32.itemsize
    fits = int((USABLE * MEMORY - job.estimate.fixed) / job.estimate.per_sample)
    rows = [
        [
            "GPUs",
            "samples/s",
            "days",
            "read, MB/s",
            "decode cores",
            "micro-batches",
            "GB on a GPU",
            "sent by a GPU, GB/s",
        ]
    ]
    for gpus in GPUS:
        rate, passes = gpus * PEAK * UTILISATION / flops, -(-batch // (gpus * fits))
        micro, step_seconds = -(-batch // (gpus * passes)), batch / rate
        figures = [
            f"{rate:,.0f}",
            f"{job.steps * step_seconds / 86_400:.1f}",
            f"{rate * loader['details']['bytes_per_sample'] / 1e6:,.0f}",
            f"{rate / loader['ours']:,.0f}",
            f"{passes} x {micro}",
            f"{job.estimate.needed(micro) / 1e9:.0f}",
            f"{2 * weights * (gpus - 1) / gpus / step_seconds / 1e9:.2f}",  # a ring's all-reduce
        ]
        rows.append([str(gpus), *figures])
    facts = (
        f"{flops / 1e9:.0f} GFLOP and {job.estimate.per_sample / 1e6:.0f} MB of activations for a "
        f"sample; {weights / 1e9:.2f} GB of gradients; {job.estimate.fixed / 1e9:.1f} GB fixed"
    )
    return f"{facts}\n\n{tables.markdown(rows)}"


if __name__ == "__main__":
    print(estimate(Path(sys.argv[1])))
