"""Folders of images: beside same-named text files, sorted into classes, or bare."""

import os
from collections.abc import Iterator
from pathlib import Path

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import UNSUPPORTED, is_image_name
from vlp.data.limits import MAX_CAPTION_CHARACTERS, BadSample
from vlp.data.sources.records import Record, Rejected, Rows, Source, tidy_captions
from vlp.errors import InputError, abbreviated
from vlp.utils import console
from vlp.utils.text_io import read_lines

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_SPLITS = {"train", "val", "valid", "validation", "test", "dev"}
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".parquet")


def _walk(
    folder: str, prefix: str = "", above: frozenset[str] = frozenset()
) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder's path below the root, and its files, by name. Links are followed."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = sorted(
            (entry.name, entry.is_dir())
            for entry in scan
            if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILES
        )
    yield prefix, [name for name, is_folder in entries if not is_folder]
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(os.path.join(folder, name), f"{prefix}{name}/", above | {real})


def _caption_files(names: list[str]) -> dict[str, str]:
    """Map each image's name to its `NAME.txt` or `NAME.jpg.txt`."""
    texts = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
    pairs = (
        (name, texts.get(name) or texts.get(name.rpartition(".")[0]))
        for name in (names if texts else [])
        if is_image_name(name)
    )
    return {image: text for image, text in pairs if text}


def read_folder(root: Path, encoding: str | None) -> Source:
    """Read a folder of images, with captions or class labels where its layout gives them."""
    count = 0
    captioned = 0
    loose = 0
    tops = set[str]()
    ignored = list[str]()
    for prefix, names in _walk(str(root)):
        pictures = sum(map(is_image_name, names))
        texts = _caption_files(names)
        count = count + pictures
        captioned = captioned + len(texts)
        loose += 0 if prefix else pictures
        if prefix and pictures:
            tops.add(prefix.partition("/")[0])
        used = set(texts.values())
        ignored += [
            prefix + name
            for name in names
            if not (is_image_name(name) or name in used or name.lower().endswith(UNSUPPORTED))
        ]
    if not count:
        raise InputError(f"{root} holds no images, shards or metadata file. Check the path.")
    if ignored:
        console.note(
            f"Not images, and left out of {root}: {abbreviated(ignored)} ({len(ignored):,} in all)."
        )
    labelled = not captioned and len(tops) > 1 and loose < count / 2
    if len(splits := sorted(root / top for top in tops if top.lower() in _SPLITS)) > 1:
        raise InputError(f"{root} holds splits, not classes. Name one of {abbreviated(splits)}.")
    table = next((name for name in ignored if name.lower().endswith(_TABLES)), None)
    if table and not captioned:
        console.warn(
            f"The images get no captions. If {root / table} has them, give it as the source."
        )
    kind = "images beside .txt captions" if captioned else "class folders" if labelled else "images"
    return Source(kind, _rows(root, bool(captioned), labelled, encoding))


def _rows(root: Path, captioned: bool, labelled: bool, encoding: str | None) -> Rows:
    base = os.path.abspath(root)
    for prefix, names in _walk(base):
        texts = _caption_files(names)
        for name in names:
            if name.lower().endswith(UNSUPPORTED):
                yield Rejected(None, prefix + name, "unsupported format", "convert it to JPEG")
            if not is_image_name(name):
                continue
            path = os.path.join(base, prefix + name)
            try:
                record = Record(prefix + name, FileSlice(path, 0, os.path.getsize(path)))
                if captioned:
                    record.captions = (
                        _captions(Path(base, prefix, texts[name]), encoding)
                        if name in texts
                        else []
                    )
                    if not record.captions:
                        raise BadSample("no caption")
                if labelled and not prefix:
                    raise BadSample("no label", "it is outside the class folders")
                record.label = prefix.partition("/")[0] if labelled else None
                yield record
            except OSError as error:
                yield Rejected(None, prefix + name, "unreadable file", error.strerror or "")
            except BadSample as problem:
                yield Rejected(None, prefix + name, problem.reason, problem.detail)


def _captions(path: Path, encoding: str | None) -> list[str]:
    """Read one caption from each line."""
    if path.stat().st_size > 16 * MAX_CAPTION_CHARACTERS:
        raise BadSample("caption too long", f"the limit is {MAX_CAPTION_CHARACTERS:,} characters")
    return tidy_captions(read_lines(path, encoding, quiet=True))
