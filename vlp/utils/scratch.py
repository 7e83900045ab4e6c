"""Large unfinished files, which the next command clears if a kill has left them behind.

Their owner holds a lock beside each, and the system releases that lock when the owner dies.
"""

import glob
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock

from vlp.utils import files

_PREFIX = "vlp-scratch-"


@contextmanager
def output(path: Path) -> Iterator[Path]:
    """Write as `files.atomic` does, after clearing what killed writers of `path` have left."""
    _clear(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}{files.PARTIAL}"))
    with ExitStack() as until_renamed, files.atomic(path) as partial:
        until_renamed.enter_context(_owning(partial))
        yield partial


class Folder:
    """A temporary folder that lasts until it is closed or collected."""

    def __init__(self) -> None:
        root = Path(tempfile.gettempdir())
        _clear(root.glob(_PREFIX + "[0-9a-f]" * 32))
        self.path = root / f"{_PREFIX}{uuid.uuid4().hex}"
        stack = ExitStack()
        self.close = weakref.finalize(self, stack.close)
        stack.enter_context(_owning(self.path))
        self.path.mkdir(0o700)

    @property
    def name(self) -> str:
        """The folder's path as text."""
        return str(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _owning(path: Path) -> Iterator[None]:
    """Lock a path, and delete it at the end. It raises an `OSError` if another process owns it."""
    lock = Path(f"{path}.lock")
    with FileLock(lock, blocking=False, thread_local=False):
        try:
            yield
        finally:
            files.remove(path)
            with suppress(OSError):  # Windows cannot delete an open file.
                lock.unlink()


def _clear(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with suppress(OSError), _owning(path):
            pass
