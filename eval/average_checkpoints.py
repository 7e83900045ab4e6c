"""Average the weights of a run's kept checkpoints into a model folder."""

import argparse
import sys
from pathlib import Path

import torch

from vlp.cli.scripts import run_script, script_parser
from vlp.errors import InputError
from vlp.models.io.model_folder import read_folder, save_folder
from vlp.train.storage import checkpoints


def average(options: argparse.Namespace) -> None:
    """Write the mean of the run's checkpoints as a model folder."""
    if len(kept := checkpoints.listed(options.run / "checkpoints")) < 2:
        raise InputError(f"{options.run} has under two checkpoints. Raise train.keep_checkpoints.")
    if options.out.exists():
        raise InputError(f"--out {options.out} exists. Name a new folder.")
    spec, weights = read_folder(kept[0])
    for count, folder in enumerate(kept[1:], 2):
        for name, tensor in read_folder(folder)[1].items():
            if tensor.is_floating_point():  # Counters keep the newest checkpoint's values.
                weights[name] = torch.lerp(weights[name], tensor, 1 / count)
    save_folder(options.out, spec, weights, {})


def main(arguments: list[str] | None = None) -> int:
    """Run the script, and return its exit code."""
    parser = script_parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, help="a new model folder")
    return run_script(parser, average, arguments)


if __name__ == "__main__":
    sys.exit(main())
