"""Swap the captions of a fifth of the images, and measure how well `vlp shards filter` tells which.

    python eval/swapped_captions.py DATA MODEL ... [--images DIR]

The AUROC is given for an image's mean score, by which the filter keeps, and for single captions.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

from vlp.cli.scripts import run_script, script_parser
from vlp.data.build.build import build_shards
from vlp.data.sources import Record, Source, SourceOptions
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.tools import filter_shards
from vlp.utils import tables

SWAPPED_SHARE = 0.2


def auroc(rows: list[dict[str, str]], column: str, swapped: set[str]) -> str:
    """Return the AUROC with which a column of scores tells true captions from swapped ones."""
    true, false = (
        [float(r[column]) for r in rows if (r["source"] in swapped) == s] for s in (False, True)
    )
    return f"{mannwhitneyu(true, false).statistic / (len(true) * len(false)):.3f}"


def measure(options: argparse.Namespace) -> None:
    """Swap the captions, filter them with each model, and print the table."""
    examples = EvalDataset(options.data, SourceOptions(images=options.images))
    entries = [entry for entry in examples.entries if entry.captions]
    order = np.random.default_rng(0).permutation(len(entries))
    chosen = order[: round(SWAPPED_SHARE * len(entries))]
    donor = dict(zip(chosen, np.roll(chosen, 1), strict=True))
    records = [
        Record(e.name, e.image, entries[donor.get(i, i)].captions) for i, e in enumerate(entries)
    ]
    swapped = {entries[index].name for index in chosen}
    table = [["model", "by image", "by caption"]]
    with tempfile.TemporaryDirectory() as folder:
        build_shards(Source("swapped captions", iter(records)), shards := Path(folder, "shards"))
        for number, model in enumerate(options.models):
            out = Path(folder, str(number))
            scores = filter_shards(shards, out, model=model, keep=1 - SWAPPED_SHARE).scores
            with scores.open(encoding="utf-8", newline="") as file:
                rows = [row for row in csv.DictReader(file) if row["score"]]
            by_image = list({row["source"]: row for row in rows}.values())
            table.append(
                [model, auroc(by_image, "score", swapped), auroc(rows, "caption_score", swapped)]
            )
    print(tables.markdown(table), end="")


if __name__ == "__main__":
    parser = script_parser(__doc__)
    parser.add_argument("data", metavar="DATA", help="captioned images")
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--images", metavar="DIR", help="the folder that image names refer to")
    sys.exit(run_script(parser, measure))
