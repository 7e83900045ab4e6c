"""`deepspeed --module vlp.train ...` and `torchrun -m vlp.train ...` are `vlp train ...`."""

import sys

from vlp.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
