"""Resolve an image's path, as somebody typed it into a table, to the file that it means."""

import os
import re
import stat
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import is_image_name
from vlp.data.limits import BadSample
from vlp.data.sources.cells import flattened, plain_text, split_image_names
from vlp.errors import InputError, option

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
# COCO's names of 2014 have a prefix before their twelve digits.
_PADDED = re.compile(r"(?:0+|.*_(?=\d{12}\.)0*)(\d+)(\.\w+)")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class ImageFinder:
    """A resolver of one source's image paths.

    It looks in the folder `images`. Without that, it looks beside the source, in `images/` there,
    and in the working folder, and keeps to the first of those that holds an image.
    """

    def __init__(self, source: Path | str, images: str | None, also: tuple[Path, ...] = ()) -> None:
        source = Path(source)
        if images is not None and not Path(images).expanduser().is_dir():
            raise InputError(f"{option('images', images)} is not a folder. Check the path.")
        usual = [source.parent, source.parent / "images", source.parent / "Images", *also, Path()]
        roots = [Path(images).expanduser()] if images else usual
        self._roots = [os.path.abspath(root) for root in roots if root.is_dir()]
        self._listing = lru_cache(256)(self._list)
        # This maps a folder here to the other machine's folder.
        self._stands_for: dict[str, str] = {}

    def find(self, typed: str) -> tuple[str, FileSlice]:
        """Return the image's name below its root, and its file, or raise `BadSample`."""
        path = typed.strip().removeprefix("file://").replace("\\", "/")
        if not path:
            raise BadSample("no image named")
        if _ABSOLUTE.match(path):
            if file := _file(os.path.normpath(path)):
                root = next((r for r in self._roots if file.path.startswith(r + os.sep)), None)
                return _name(file, root), file
            # The path may be another machine's, and its tail may be below a root here.
            parts = path.split("/")[1:]
            tails = ["/".join(parts[start:]) for start in range(len(parts))]
        else:
            # The root `photos` and the path `photos/a.jpg` name the same folder twice.
            first, _, rest = path.removeprefix("./").partition("/")
            doubled = rest and any(os.path.basename(root) == first for root in self._roots)
            tails = [path, rest] if doubled else [path]
        for tail in tails:
            for root in self._roots:
                if file := _file(os.path.normpath(os.path.join(root, tail))) or self._alike(
                    root, tail
                ):
                    if len(tails) == 1:
                        self._roots = [root]
                    elif _ABSOLUTE.match(path):
                        self._keep_folders_apart(path, file)
                    return _name(file, root), file
        raise BadSample("missing image")

    def finds(self, cell: object) -> bool:
        """Return whether a cell names an image that exists."""
        with suppress(BadSample):
            for item in flattened(cell)[:1]:
                if isinstance(item, str | int | float) and not isinstance(item, bool):
                    return is_image_name(self.find(split_image_names(plain_text(item))[0])[0])
        return False

    def _keep_folders_apart(self, path: str, file: FileSlice) -> None:
        """Refuse to resolve both `/old/train/1.jpg` and `/old/val/1.jpg` to one local file."""
        theirs = _folded(path.rpartition("/")[0])
        taken = self._stands_for.setdefault(os.path.dirname(file.path), theirs)
        if taken != theirs:
            raise BadSample("missing image", f"its namesake belongs to {taken}")

    def _alike(self, folder: str, path: str) -> FileSlice | None:
        """Find the one file that differs only in case, Unicode form, extension or leading zeros."""
        for part in path.split("/"):
            names = (
                [part] if part in ("", ".", "..") else self._listing(folder).get(_folded(part), [])
            )
            if len(names) > 1 and part not in names:
                raise BadSample("ambiguous image name", f"it could be {' or '.join(sorted(names))}")
            if not names:
                return None
            folder = os.path.join(folder, part if part in names else names[0])
        return _file(os.path.normpath(folder))

    @staticmethod
    def _list(folder: str) -> dict[str, list[str]]:
        listing: dict[str, list[str]] = {}
        unpadded: dict[str, list[str]] = {}
        for name in os.listdir(folder) if os.path.isdir(folder) else []:
            listing.setdefault(_folded(name), []).append(name)
            if is_image_name(name):
                listing.setdefault(_folded(name.rpartition(".")[0]), []).append(name)
                if padded := _PADDED.fullmatch(name.lower()):
                    for key in (padded[1], padded[1] + padded[2]):
                        unpadded.setdefault(key, []).append(name)
        return unpadded | listing


def _file(path: str) -> FileSlice | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return FileSlice(path, 0, status.st_size) if stat.S_ISREG(status.st_mode) else None


def _name(file: FileSlice, root: str | None) -> str:
    inside = root is not None and file.path.startswith(root + os.sep)
    name = file.path[len(root or "") + 1 :] if inside else file.path
    return name.replace(os.sep, "/")
