"""Learn what each shard holds: from an index, from other tools' counts, or by a scan."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from vlp.data.shards import benchmark, completeness, index_files, listed_counts, storage, tar
from vlp.data.shards.local_copies import drop, local_tar, with_second_try
from vlp.data.shards.locate import find_shards, refuse_missing
from vlp.data.shards.scan import Contents, NeedsRebuild, Spans, changed_rows, is_damage, probe, scan
from vlp.data.shards.storage import File
from vlp.errors import InputError, abbreviated, first_line
from vlp.utils import checksums, console, files, parallel
from vlp.utils.arithmetic import ceil_div

_PROBED_AT_START = 1024  # In a larger set, each shard is probed when it is first opened.
# These fields hold text that nobody wants as a caption.
_NO_CAPTIONS = re.compile(r"source|status|split|(.*[._])?(u?u?id|key|url|sha\d+|md5)", re.I)


class Shard(NamedTuple):
    """One tar file, with what the index says that it holds."""

    file: File
    contents: Contents
    caption_lines: bool = False  # Each line of a `.txt` is a caption, as in CLIP_benchmark.
    # Under a selection, `contents` counts only the `rows` of the `whole` shard, which are uint32.
    whole: "Shard | None" = None
    rows: bytes = b""

    def only(self, rows: bytes) -> "Shard":
        """Return this shard with only some of its rows, which are then numbered from 0."""
        whole, count = self.contents, len(rows) // 4

        def scaled(number: int) -> int:
            return ceil_div(number * count, max(1, whole.samples))

        contents = whole._replace(
            samples=count,
            captioned=scaled(whole.captioned),
            labelled=scaled(whole.labelled),
            text_fields={name: scaled(number) for name, number in whole.text_fields.items()},
            checksum=files.digest(whole.checksum or whole.size, checksums.checksum([rows])),
        )
        return self._replace(contents=contents, whole=self, rows=rows)

    def __str__(self) -> str:
        return storage.shown(self.file.url)

    @property
    def identity(self) -> str:
        """The shard's key in caches: its checksum or, if it was never read, its file's details."""
        contents = self.contents
        file = self.file
        if self.whole:
            return files.digest(self.whole.identity, contents.checksum)
        return contents.checksum or files.digest(file.url, file.size, file.stamp)


def open_shards(pattern: str, leave_out: Callable[[str], bool] | None = None) -> list[Shard]:
    """Return the shards that `pattern` names, and index those that no fresh index covers.

    A shard for whose address `leave_out` is true is not opened, and may be missing.
    """
    missing: list[str] = []
    shard_files = find_shards(pattern, missing, leave_out)
    refuse_missing([url for url in missing if not (leave_out and leave_out(url))])
    completeness.warn_about(pattern, shard_files, missing)
    folders = _by_folder(shard_files)
    manifests = {folder: index_files.read_manifest(folder) for folder in folders}
    with_lines = {
        file
        for folder in folders
        if benchmark.has_caption_lines(folder)
        for file in folders[folder]
    }
    known = {}
    stale = list[File]()
    new = list[File]()
    for file in shard_files:
        entry = manifests[storage.split(file.url)[0]].get(file.name)
        if entry and _is_fresh(file, entry, look=len(shard_files) <= _PROBED_AT_START):
            known[file] = entry
        else:
            (stale if entry else new).append(file)
    # A stale entry is left as it is: `verify` needs it to tell which samples changed.
    known |= _index_all(stale, beside=False) | _index_all(new, beside=True)
    if stale:
        console.warn(
            f"The index is stale for {abbreviated(file.name for file in stale)}, read afresh. "
            "`vlp shards verify` shows what changed, and `vlp shards index` accepts it."
        )
    for folder, added in _by_folder(new).items():
        if _can_write(folder):
            entries = manifests[folder] | {file.name: known[file] for file in added}
            files.write_text(Path(folder, index_files.MANIFEST), index_files.manifest_text(entries))
    shards = [Shard(file, known[file], file in with_lines) for file in shard_files]
    if imageless := sum(shard.contents.imageless for shard in shards):
        console.warn(f"{imageless:,} entries of {pattern} have no image and are not samples.")
    if not any(shard.contents.samples for shard in shards):
        raise InputError(f"The shards at {pattern} hold no images. Check how they were built.")
    return shards


def require_captions(
    shards: list[Shard], pattern: str, field: str | None, key: str = "data.caption_field"
) -> None:
    """Refuse a shard that has no caption at all.

    A few samples without one count as damaged. `key` is the caller's name for `field`.
    """
    for shard in shards:
        contents = shard.contents
        if not (contents.checksum or contents.captioned_in(field)):
            # These counts are an estimate from the first sample, which may just lack a caption.
            contents = _index_one((shard.file, None), beside=False, side_files=False, strict=True)
        if contents.samples and not contents.captioned_in(field):
            wanted = "captions" if field is None else f"text in the JSON field '{field}'"
            fields = [name for name in contents.text_fields if not _NO_CAPTIONS.fullmatch(name)]
            hint = (
                f"Set {key} to one of its text fields: {abbreviated(fields, 8)}."
                if fields
                else f"Build {pattern} from a source with captions (see --caption-column)."
            )
            raise InputError(f"{shard} has no {wanted}, and this job needs them. {hint}")


def write_index(pattern: str, full_scan: bool = False) -> dict[str, Any]:
    """Bring the index beside the shards up to date. Without `full_scan`, earlier work is kept."""
    missing: list[str] = []
    shard_files = find_shards(pattern, missing)
    completeness.warn_about(pattern, shard_files, missing)
    if missing:
        console.warn(f"Left out of the index, because they are missing: {abbreviated(missing)}.")
    for file in shard_files if full_scan else ():
        drop(file)
        index_files.cached(file).unlink(missing_ok=True)
    known = _index_all(shard_files, True, side_files=not full_scan, strict=True, anew=full_scan)
    written = []
    for folder, group in _by_folder(shard_files).items():
        earlier = index_files.read_manifest(folder)
        entries = earlier | {file.name: known[file] for file in group}
        if changed := [name for name in earlier if _differ(earlier[name], entries[name])]:
            console.warn(f"Changed since the last index, and now accepted: {abbreviated(changed)}.")
        gone = {storage.split(url)[1] for url in missing if storage.split(url)[0] == folder}
        text = index_files.manifest_text({n: e for n, e in entries.items() if n not in gone})
        written.append(_publish(folder, text, group))
    return {
        "samples": sum(contents.samples for contents in known.values()),
        "shards": len(known),
        "from_side_files": sum(not contents.checksum for contents in known.values()),
        "index": written,
    }


def _differ(first: Contents, second: Contents) -> bool:
    have_checksums = bool(first.checksum and second.checksum)
    return first.samples != second.samples or (have_checksums and first.checksum != second.checksum)


def load_spans(shard: Shard, path: Path) -> Spans:
    """Return the spans of a shard whose plain tar is at `path`, checked against its index."""
    if shard.whole:
        return load_spans(shard.whole, path)[np.frombuffer(shard.rows, "<u4")]
    with naming(shard.file):
        try:
            return _find_spans(shard, path)
        except tar.DamagedTar:
            if str(path) == shard.file.url:
                raise
        drop(shard.file)  # The copy may be at fault, and not the shard.
        index_files.cached(shard.file).unlink(missing_ok=True)
        return _find_spans(shard, local_tar(shard.file))


def _find_spans(shard: Shard, path: Path) -> Spans:
    """Return spans that fit the shard: from beside it, from the cache, or from a scan."""
    file = shard.file
    plain = storage.stat(str(path))

    def fit(stored: tuple[Contents, Spans] | None) -> bool:
        return stored is not None and not _differ(shard.contents, stored[0]) and _fit(plain, stored)

    cached = index_files.cached(file)
    for place in [cached] if file.is_remote else [index_files.beside(file), cached]:
        if (stored := index_files.read_spans(place)) and fit(stored):
            return stored[1]
    # Every worker of a machine wants a new shard at once. One does the work while the others wait.
    with FileLock(cached.with_suffix(".lock")):
        stored = next(filter(fit, index_files.stored_spans(file)), None) or _scanned(file, path)
        if not (shard.contents.checksum and _differ(shard.contents, stored[0])):
            index_files.write_spans(cached, *stored)
    if _differ(shard.contents, stored[0]):
        raise NotAsIndexed(
            f"does not match its index, which counts {shard.contents.samples:,} samples (it has "
            f"{stored[0].samples:,})"
        )
    return stored[1]


def _fit(plain: File, stored: tuple[Contents, Spans]) -> bool:
    """Return whether spans are those of this plain tar, in which some samples may be damaged."""
    # A mapped file would hold the GIL while a network file system answers, so this reads.
    if stored[0].probe == probe(partial(storage.read_range, plain), plain.size):
        return True
    with tar.mapped(Path(plain.url)) as buffer:
        return is_damage(changed_rows(buffer, stored[1]), stored[1])


def _scanned(file: File, path: Path) -> tuple[Contents, Spans]:
    with tar.mapped(path) as buffer:
        return scan(buffer, file.size)


class NotAsIndexed(tar.DamagedTar):
    """A tar that reads well, and is not the one that its index describes."""


@contextmanager
def naming(file: File) -> Iterator[None]:
    """A context that turns a tar's damage into an `InputError` that names the shard."""
    try:
        yield
    except NeedsRebuild as problem:
        hint = "`vlp shards build` on these shards repairs that"
        raise InputError(f"{storage.shown(file.url)} {problem}. {hint}.") from problem
    except tar.DamagedTar as problem:
        hint = "Copy or download it again, or leave it out (in a run, with data.leave_out)"
        if isinstance(problem, NotAsIndexed):
            hint += ". `vlp shards index --scan` accepts it as it is"
        raise InputError(f"{storage.shown(file.url)} {problem}. {hint}.") from problem


def plain_tar(file: File) -> Path:
    """Return the path of the shard as a local, uncompressed tar, and fetch it if need be."""
    with naming(file):
        return local_tar(file)


def _by_folder(shard_files: list[File]) -> dict[str, list[File]]:
    folders = defaultdict(list)
    for file in shard_files:
        folders[storage.split(file.url)[0]].append(file)
    return folders


def _can_write(folder: str) -> bool:
    return not storage.is_remote(folder) and files.is_writable(Path(folder))


def _is_fresh(file: File, entry: Contents, look: bool = True) -> bool:
    if file.size != entry.size:
        return False
    if not look or not entry.probe or file.is_remote:
        return True
    if file.is_compressed:
        # Its probe is of the unpacked tar, so the times must do.
        spans = index_files.beside(file)
        return not spans.exists() or int(file.stamp) <= spans.stat().st_mtime_ns
    if entry.probe == probe(partial(storage.read_range, file), file.size):
        return True
    # A damaged shard keeps its index, since a new one would give the damage a checksum.
    stored = index_files.stored_spans(file)
    return any(_fit(file, each) for each in stored if not _differ(entry, each[0]))


def _index_all(
    shard_files: list[File],
    beside: bool,
    side_files: bool = False,
    strict: bool = False,
    anew: bool = False,
) -> dict[File, Contents]:
    work = partial(_index_one, beside=beside, side_files=side_files, strict=strict, anew=anew)
    listed = {
        folder: listed_counts.of_folder(folder) if side_files or storage.is_remote(folder) else {}
        for folder in _by_folder(shard_files)
    }
    jobs = [(file, listed[storage.split(file.url)[0]].get(file.name)) for file in shard_files]
    known = {}
    small = sum(file.size for file in shard_files) < 64 * 2**20
    with console.progress("indexing", len(shard_files)) as bar:
        results = parallel.ordered_map(work, jobs, workers=1 if small else None)
        for file, contents in zip(shard_files, results, strict=True):
            known[file] = contents
            bar.advance()
    return known


def _index_one(
    job: tuple[File, Any], beside: bool, side_files: bool, strict: bool, anew: bool = False
) -> Contents:
    """Return one shard's contents, from stored spans, from its listed count or from a scan.

    With `strict`, spans that are older than their shard are not trusted, even if the probe agrees.
    With `anew`, none are.
    """
    file, listed_count = job
    place = index_files.cached(file)
    stored = index_files.read_spans(place)
    if beside and _can_write(storage.split(file.url)[0]):
        place = index_files.beside(file)
        local = None if anew else index_files.read_spans(place)
        trusted = local and (not strict or int(file.stamp) <= os.stat(place).st_mtime_ns)
        if local and trusted and _is_fresh(file, local[0]):
            return local[0]
    elif stored:
        return stored[0]
    with naming(file):
        # Without side files, a remote shard would have to be downloaded to be counted.
        wanted = side_files or (file.is_remote and not strict)
        if not stored and wanted and (contents := listed_counts.estimate(file, listed_count)):
            return contents
        stored = stored or with_second_try(file, partial(_scanned, file))
    index_files.write_spans(place, *stored)
    return stored[0]


def _publish(folder: str, text: str, group: list[File]) -> str:
    """Write a manifest beside its shards, or in the cache, from where it can be copied there."""
    url = f"{folder}/{index_files.MANIFEST}"
    if _can_write(folder):
        files.write_text(Path(url), text)
        return url
    if storage.is_remote(folder) and not (storage.is_http(folder) or storage.is_command(folder)):
        try:
            storage.write_small(url, text.encode())
        except OSError:
            pass
        else:
            _upload_spans(folder, group)
            return url
    path = files.cache_dir("index", files.digest(folder)) / index_files.MANIFEST
    files.write_text(path, text)
    console.note(f"{storage.shown(folder)} is read-only. To share its index, copy {path} there.")
    return str(path)


def _upload_spans(folder: str, group: list[File]) -> None:
    """Put the spans of scanned shards beside them, which spares every machine its own scan."""
    if scanned := [file for file in group if index_files.cached(file).exists()]:
        sources = [str(index_files.cached(file)) for file in scanned]
        targets = [index_files.beside_remote(file) for file in scanned]
        try:
            storage.filesystem(folder).put(sources, targets)
        except OSError as error:
            console.warn(
                f"Cannot write {folder}/{index_files.SPANS_FOLDER}: {first_line(error)}. "
                "Each machine will scan the shards that it reads."
            )
