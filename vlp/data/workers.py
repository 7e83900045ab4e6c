"""Read from a DataLoader's worker processes, and say so when one of them dies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils.data import DataLoader

from vlp.errors import VlpError, first_line


@contextmanager
def reading(loader: DataLoader) -> Iterator[Iterator[Any]]:
    """The loader's items. A worker returns its errors, since torch would bury their messages."""
    items = iter(loader)
    processes = getattr(items, "_workers", [])

    def each() -> Iterator[Any]:
        while True:
            try:
                item = next(items)
            except StopIteration:
                return
            except (OSError, EOFError) as error:
                if not processes:
                    raise
                # Tensors come over a socket to their worker, which can break before SIGCHLD comes.
                raise VlpError(
                    f"A loader worker died: {first_line(error)}. Run the same command to go on."
                ) from None
            if isinstance(item, Exception):
                raise item
            yield item

    try:
        yield each()
    finally:
        if processes:
            with suppress(RuntimeError):
                items._shutdown_workers()  # type: ignore[attr-defined]
        for process in processes:
            process.kill()  # torch ends a stuck worker with SIGTERM, which ours ignore
