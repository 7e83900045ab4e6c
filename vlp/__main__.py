"""`python -m vlp` is the `vlp` command."""

import sys

from vlp.cli import main

if __name__ == "__main__":
    sys.exit(main())
