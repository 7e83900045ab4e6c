"""`deepspeed --module vlp.train ...` and `torchrun -m vlp.train ...` are `vlp train ...`."""

import sys

from vlp.cli import collect_garbage_seldom, main

if __name__ == "__main__":
    collect_garbage_seldom()
    sys.exit(main(["train", *sys.argv[1:]]))
