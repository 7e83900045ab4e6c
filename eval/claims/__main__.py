"""Run the small experiments on the papers' claims, and write the table of claims.

    python -m eval.claims DATA --out DIR [--only NAME ...] [--jobs N] [--set key=value]

DATA holds flickr8k/, cifar10/ and camvid/. Each experiment's scores go to DIR/NAME.md, and the
claims to DIR/claims.md. Finished runs are not repeated, and a claim whose experiment has not run
in DIR is listed as not run.
"""

import argparse
import sys
from pathlib import Path

from eval.claims import table
from eval.claims.discovery import discovery
from eval.claims.image_only import dcl, ocl
from eval.claims.lab import Lab
from eval.claims.superclass import superclass
from eval.claims.transfer import cappa, llava, maskrcnn
from vlp.cli.parsing import positive
from vlp.cli.scripts import run_script, script_parser
from vlp.errors import InputError

EXPERIMENTS = {
    each.__name__: each for each in (superclass, dcl, ocl, discovery, cappa, maskrcnn, llava)
}


def measure(options: argparse.Namespace) -> None:
    if options.seeds < 2:
        raise InputError("--seeds must be 2 or more, since an interval needs their spread.")
    data, out = options.data.resolve(), options.out.resolve()
    lab = Lab(data, out, range(options.seeds), options.set, options.jobs)
    for name in EXPERIMENTS if options.only is None else options.only:
        scores = table.keep(out, name, EXPERIMENTS[name](lab), options.set)
        print(f"{name}\n\n{scores}", flush=True)
    print(table.write(out), end="")


def main(words: list[str] | None = None) -> int:
    parser = script_parser(__doc__)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA")
    add("--out", type=Path, required=True, metavar="DIR", help="a folder for the runs and tables")
    add("--only", nargs="*", choices=EXPERIMENTS, help="the experiments to run (default: all)")
    add("--seeds", type=positive, default=3, metavar="N", help="for the first three (default: 3)")
    add("--jobs", type=positive, default=1, metavar="N", help="sides that train at a time")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a key for every run")
    return run_script(parser, measure, words)


if __name__ == "__main__":
    sys.exit(main())
