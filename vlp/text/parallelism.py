"""Keep the `tokenizers` library from starting its thread pool."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "TOKENIZERS_PARALLELISM"


@contextmanager
def single_threaded() -> Iterator[None]:
    """Tokenise on the calling thread inside the block, unless the user has set the variable.

    The loader's workers are the parallelism, and a thread pool does not survive their fork.
    """
    if _VARIABLE in os.environ:
        yield
        return
    os.environ[_VARIABLE] = "false"
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
