"""Folders of images: with caption files beside them or in another tree, in classes, or bare."""

import io
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import UNSUPPORTED, is_image_name
from vlp.data.limits import MAX_CAPTION_CHARACTERS, UNREADABLE_FILE, BadSample, caption_too_long
from vlp.data.sources.cells import at_path, cell_texts
from vlp.data.sources.formats.json_files import json_lines
from vlp.data.sources.records import Record, Rejected, Rows, Source, SourceOptions, tidy_captions
from vlp.errors import InputError, abbreviated, option
from vlp.utils import console
from vlp.utils.text_io import TextFile

SPLIT_FOLDERS = frozenset({"train", "val", "valid", "validation", "test", "dev"})

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".parquet", ".gz")
_CAPTION_ENDINGS = (".txt", ".caption", ".captions", ".cap", ".text")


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


def _files(root: Path) -> Iterator[str]:
    return (prefix + name for prefix, names in _walk(str(root)) for name in names)


def holds_images(root: Path) -> bool:
    """Return whether there is an image anywhere below a folder."""
    return any(map(is_image_name, _files(root)))


def _by_stem(names: Iterable[str], endings: tuple[str, ...]) -> dict[str, str]:
    """Map stems to the files that have one of these endings. An earlier ending wins."""
    names = list(names)
    return {
        name[: -len(ending)]: name
        for ending in reversed(endings)
        for name in names
        if name.lower().endswith(ending)
    }


def _beside(names: list[str], endings: tuple[str, ...]) -> dict[str, str]:
    """Map each image's name to its `NAME.txt` or `NAME.jpg.txt`."""
    texts = _by_stem(names, endings)
    pairs = (
        (name, texts.get(name) or texts.get(name.rpartition(".")[0]))
        for name in (names if texts else [])
        if is_image_name(name)
    )
    return {image: text for image, text in pairs if text}


def _in_tree(images: list[str], texts: dict[str, str]) -> dict[str, str]:
    """Pair images with another tree's caption files, which `texts` holds by their stems.

    The paths may agree from the image's top folder on, or below it. Failing that, the bare names
    must agree, and be the only ones on both sides.
    """
    by_name: dict[str, list[str]] = defaultdict(list)
    for stem, text in texts.items():
        by_name[stem.rpartition("/")[2]].append(text)
    stems = {image: image.rpartition(".")[0] for image in images}
    below = Counter(stem.partition("/")[2] for stem in stems.values())
    bare = Counter(stem.rpartition("/")[2] for stem in stems.values())
    pairs: dict[str, str] = {}
    for image, stem in stems.items():
        for path in (image, stem):
            name = path.rpartition("/")[2]
            paired = texts.get(path)
            if not paired and below[stem.partition("/")[2]] == 1:
                paired = texts.get(path.partition("/")[2])
            if not paired and bare[stem.rpartition("/")[2]] == len(by_name.get(name, ())) == 1:
                paired = by_name[name][0]
            if paired:
                pairs.setdefault(image, paired)
    return pairs


class _CaptionFiles:
    """A reader of caption files, which warns once of all the encodings that it had to guess."""

    def __init__(self, options: SourceOptions) -> None:
        self.endings: tuple[str, ...] = _CAPTION_ENDINGS
        if options.caption_ending:
            self.endings = (f".{options.caption_ending.lower().lstrip('*.')}",)
        if options.caption_column == "none":
            self.endings = ()
        self._options = options
        self._guessed: list[str] = []

    def read(self, path: Path) -> list[str]:
        """Read one caption from each line, or the captions of a JSON file."""
        if path.stat().st_size > 16 * MAX_CAPTION_CHARACTERS:
            raise caption_too_long()
        lines = TextFile(io.BytesIO(path.read_bytes()), path, self._options.encoding, quiet=True)
        if lines.is_guess:
            self._guessed.append(f"{path.name} as {lines.encoding}")
        if path.suffix.lower() != ".json":
            return tidy_captions(lines)
        values = [value for _, value in json_lines(["".join(lines)])]
        if values and isinstance(values[0], BadSample):
            raise values[0]
        if column := self._options.caption_column:
            values = [at_path(value, column) for value in values if isinstance(value, dict)]
        return tidy_captions(cell_texts(values))

    def holds_words(self, path: Path) -> bool:
        """Return whether a file has more words than numbers, unlike one of boxes or classes."""
        try:
            words = " ".join(_CaptionFiles(self._options).read(path)).split()
        except (BadSample, OSError, InputError):
            return False
        return 2 * sum(any(map(str.isalpha, word)) for word in words) > len(words)

    def warn_of_guesses(self) -> None:
        if self._guessed:
            console.warn(
                f"Caption files that are not UTF-8: {len(self._guessed):,}. Read are "
                f"{abbreviated(self._guessed)}; {option('encoding')} overrides that."
            )


def read_folder(root: Path, encoding: str | None, options: SourceOptions | None = None) -> Source:
    """Read a folder of images, with captions or class labels where its layout gives them."""
    options = options or SourceOptions(encoding=encoding)
    reader = _CaptionFiles(options)
    if options.images and not holds_images(root):
        return _read_caption_tree(root, Path(options.images).expanduser(), reader, options)
    count = 0
    captioned = 0
    loose = 0
    tops = set[str]()
    ignored = list[str]()
    sidecars = list[str]()
    for prefix, names in _walk(str(root)):
        pictures = [name for name in names if is_image_name(name)]
        texts = _beside(names, reader.endings)
        count += len(pictures)
        captioned += len(texts)
        loose += 0 if prefix else len(pictures)
        if prefix and pictures:
            tops.add(prefix.partition("/")[0])
        used = {*texts.values(), *pictures}
        others = [n for n in names if n not in used and not n.lower().endswith(UNSUPPORTED)]
        ignored += [prefix + name for name in others]
        stems = {*pictures, *(name.rpartition(".")[0] for name in pictures)} if others else ()
        sidecars += [prefix + name for name in others if name.rpartition(".")[0] in stems]
    unpaired = sorted({*ignored} - {*sidecars})
    table = next((name for name in unpaired if name.lower().endswith(_TABLES)), None)
    if not count:
        hint = f"If it holds caption files, add {option('images', 'DIR')}."
        hint = f"If {root / table} is your table, give it as the source." if table else hint
        raise InputError(
            f"{root} holds no images, shards or metadata file. "
            f"{hint if ignored else 'Check the path.'}"
        )
    if len(splits := sorted(root / top for top in tops if top.lower() in SPLIT_FOLDERS)) > 1:
        raise InputError(
            f"{root} holds splits, not classes. Name one of {abbreviated(splits)}, or choose with "
            f"{option('split')}."
        )
    pairs = {} if captioned else _parallel_captions(root, ignored, tops, reader)
    if options.caption_ending and reader.endings and not (captioned or pairs):
        raise InputError(
            f"No image in {root} has a {reader.endings[0]} file. Check {option('caption_ending')}."
        )
    paired = set(pairs.values())
    if ignored := [name for name in ignored if name not in paired]:
        console.note(
            f"Not images, and left out of {root}: {abbreviated(ignored)} ({len(ignored):,} in all)."
        )
    if captioned or pairs:
        kind = "images beside caption files" if captioned else "images and a tree of caption files"
        return Source(kind, _rows(root, reader, {k: root / v for k, v in pairs.items()} or None))
    labelled = len(tops) > 1 and loose < count / 2
    source = Source("class folders" if labelled else "images", _rows(root, None, None, labelled))
    source.caption_hint = _sidecar_hint(root, sidecars, reader) if reader.endings else ""
    if table and reader.endings and not source.caption_hint:
        console.warn(
            f"The images get no captions. If {root / table} has them, give it as the source."
        )
    return source


def _sidecar_hint(root: Path, sidecars: list[str], reader: _CaptionFiles) -> str:
    for ending, name in {Path(name).suffix.lower(): name for name in sidecars}.items():
        if ending not in (".xml", ".xmp", ".npy", ".npz") and reader.holds_words(root / name):
            flag = option("caption_ending", ending)
            return f"There is text in {name} and its like. To use it, add {flag}."
    return ""


def _parallel_captions(
    root: Path, ignored: list[str], image_tops: set[str], reader: _CaptionFiles
) -> dict[str, str]:
    """Pair the images with the caption files of a subfolder that has no images, if one fits."""
    trees: dict[str, dict[str, str]] = defaultdict(dict)
    for stem, name in _by_stem(ignored, reader.endings).items():
        top, _, rest = stem.partition("/")
        if rest and top not in image_tops:
            trees[top][rest] = name
    images = [name for name in _files(root) if is_image_name(name)] if trees else []
    fitting = {
        top: pairs
        for top, texts in trees.items()
        if (pairs := _in_tree(images, texts))
        and any(reader.holds_words(root / name) for name in [*pairs.values()][:5])
    }
    if len(fitting) > 1:
        folder = root / next(iter(image_tops)) if len(image_tops) == 1 else root
        raise InputError(
            f"The captions could be in any of {abbreviated(root / top for top in fitting)}. Give "
            f"one of those as the source, with {option('images', shlex.quote(str(folder)))}."
        )
    return next(iter(fitting.values()), {})


def _read_caption_tree(
    root: Path, images: Path, reader: _CaptionFiles, options: SourceOptions
) -> Source:
    """Read a folder of caption files, whose images are in another."""
    if not images.is_dir():
        raise InputError(f"{option('images', options.images)} is not a folder. Check the path.")
    texts = _by_stem(_files(root), reader.endings)
    pairs = _in_tree([name for name in _files(images) if is_image_name(name)], texts)
    if not pairs:
        raise InputError(
            f"{root} holds no caption file with the name of an image in {images}. Check both "
            f"paths, and {option('caption_ending')}."
        )

    def rows() -> Rows:
        yield from _rows(images, reader, {image: root / text for image, text in pairs.items()})
        for name in sorted({*texts.values()} - {*pairs.values()}):
            yield Rejected(None, name, "missing image")

    return Source("images and a tree of caption files", rows())


def _rows(
    root: Path, reader: _CaptionFiles | None, pairs: dict[str, Path] | None, labelled: bool = False
) -> Rows:
    """Yield a folder's images. Their caption files are in `pairs`, or else beside them."""
    base = os.path.abspath(root)
    for prefix, names in _walk(base):
        texts = pairs
        if reader and pairs is None:
            beside = _beside(names, reader.endings)
            texts = {prefix + image: Path(base, prefix, text) for image, text in beside.items()}
        for name in (prefix + name for name in names):
            if name.lower().endswith(UNSUPPORTED):
                yield Rejected(None, name, "unsupported format", "convert it to JPEG")
            if not is_image_name(name):
                continue
            path = os.path.join(base, name)
            try:
                record = Record(name, FileSlice(path, 0, os.path.getsize(path)))
                if reader:
                    record.captions = reader.read(texts[name]) if texts and name in texts else []
                    if not record.captions:
                        raise BadSample("no caption")
                if labelled and not prefix:
                    raise BadSample("no label", "it is outside the class folders")
                record.label = prefix.partition("/")[0] if labelled else None
                yield record
            except OSError as error:
                yield Rejected(None, name, UNREADABLE_FILE, error.strerror or "")
            except BadSample as problem:
                yield Rejected(None, name, problem.reason, problem.detail)
    if reader:
        reader.warn_of_guesses()
