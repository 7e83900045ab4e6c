"""`deepspeed --module vlp.train ...` and `torchrun -m vlp.train ...` are `vlp train ...`."""

import sys

from vlp.cli import main, take_process

if __name__ == "__main__":
    take_process()
    sys.exit(main(["train", *sys.argv[1:]]))
