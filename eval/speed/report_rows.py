"""The report of a long run: a real model's pictures, and a noisy line for each step."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import Row, Settings, seconds

from vlp.data import synthetic

STEPS = 100_000


def _vlp(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "vlp", *map(str, words)], check=True, capture_output=True)


def report(_: Settings) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        pictures, shards, run, page = (
            Path(folder, n) for n in ("pictures", "shards", "run", "a.html")
        )
        synthetic.write_demo_data(pictures)
        _vlp("shards", "build", pictures / "train.csv", "--out", shards)
        _vlp("train", "tiny/superclass", f"data.train={shards}", f"run_dir={run}", "train.steps=2")
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        noise = np.random.default_rng(0).uniform(0.5, 1.5, (STEPS, len(last))) * list(last.values())
        with (run / "metrics.jsonl").open("w") as log:
            for step, values in enumerate(noise.tolist(), 1):
                print(json.dumps(dict(zip(last, values, strict=True)) | {"step": step}), file=log)
        taken = seconds(lambda: _vlp("report", run, "--out", page))
        size = page.stat().st_size / 1e6
    return [
        Row("report_time", "the budget", "s", taken, 30),
        Row("report_size", "the budget", "MB", size, 10),
    ]


ROWS = {"report": report}
