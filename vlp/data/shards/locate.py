"""Find the shard files that a folder, a tar, a glob, a brace pattern or a URL names."""

import glob
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vlp.data.shards import addresses, benchmark, index_files, side_files, storage
from vlp.data.shards.storage import File
from vlp.errors import InputError, abbreviated

SUFFIXES = (".tar", ".tar.gz", ".tgz")


def is_shard_name(name: str) -> bool:
    """Return whether a file name is that of a tar which is not hidden."""
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def looks_like_shards(pattern: str) -> bool:
    """Return whether a source names shards, as opposed to a table or a folder of images."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        return (path / index_files.UNFINISHED_BUILD).exists() or any(
            is_shard_name(name) or name == index_files.MANIFEST for name in os.listdir(path)
        )
    is_pattern = not path.exists() and any(mark in pattern for mark in "*?[{")
    return storage.is_remote(pattern) or is_pattern or is_shard_name(path.name)


def find_shards(
    pattern: str,
    missing: list[str] | None = None,
    leave_out: Callable[[str], bool] | None = None,
) -> list[File]:
    """Return the files that `pattern` names.

    A shard that is named but absent is an error, unless the caller gives the list `missing` to
    collect it. One for whose address `leave_out` is true counts as absent, and is not looked at.
    """
    by_url: dict[str, File | None] = {}
    for part in _expand(pattern):
        by_url |= _remote(part) if storage.is_remote(part) else _local(part)
    for folder in {storage.split(url)[0] for url in by_url if not storage.is_remote(url)}:
        _refuse_unfinished(folder)
    left_out = {url for url in by_url if leave_out and leave_out(storage.shown(url))}
    unknown = [url for url, file in by_url.items() if file is None and url not in left_out]
    by_url |= dict.fromkeys(left_out)
    with ThreadPoolExecutor(16 if any(map(storage.is_remote, unknown)) else 1) as pool:
        stats = pool.map if any(map(storage.is_remote, unknown)) else map
        by_url |= zip(unknown, stats(_stat, unknown), strict=True)
    absent = [storage.shown(url) for url, file in by_url.items() if file is None]
    if missing is not None:
        missing += absent
    else:
        refuse_missing(absent)
    return [file for file in by_url.values() if file is not None]


def refuse_missing(urls: list[str]) -> None:
    """Raise an error that names these shards, if there are any."""
    if urls:
        raise InputError(
            f"Missing shards: {abbreviated(urls)}. Restore them or mend the pattern; if they "
            "were removed on purpose from an indexed folder, run `vlp shards index` on it. "
            "A run that has begun goes on without them by data.leave_out."
        )


def _refuse_unfinished(folder: str) -> None:
    out = Path(folder).parent if Path(folder).name in side_files.SPLIT_FOLDERS else Path(folder)
    if any((each / index_files.UNFINISHED_BUILD).exists() for each in (out, Path(folder))):
        raise InputError(
            f"The build of {folder} is unfinished. Run the same `vlp shards build` again."
        )


def _stat(url: str) -> File | None:
    try:
        return storage.stat(url)
    except FileNotFoundError:
        return None


def _expand(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    # `::` joins patterns in webdataset and open_clip.
    parts = [pattern] if "[::" in pattern else pattern.split("::")
    urls = [url for part in parts for url in addresses.expand_braces(part)]
    # Whoever opens a stored pattern can then tell from its start whether it would run anything.
    if not addresses.is_command(pattern) and any(map(addresses.is_command, urls)):
        raise InputError(f"'{pattern}' holds a command. Start the whole pattern with pipe:.")
    return urls


def _in_folder(folder: str, names: Iterable[str]) -> dict[str, File | None]:
    """List the shards that are there, and those that the folder's index says should be."""
    every = {*names, *index_files.read_manifest(folder)}
    separator = "/" if storage.is_remote(folder) else os.sep
    return {
        folder + separator + name: None
        for name in sorted(every)
        if is_shard_name(name) and os.path.basename(name) == name
    }


def _local(part: str) -> dict[str, File | None]:
    path = os.path.abspath(os.path.expanduser(part))
    if os.path.isdir(path):
        _refuse_unfinished(path)
        if in_folder := _in_folder(path, os.listdir(path)):
            return in_folder
        inner = [str(Path(part, f.name)) for f in Path(path).iterdir() if any(f.glob("*.tar"))]
        hint = f"Name one of {abbreviated(sorted(inner))}." if inner else _BUILD_THEM
        raise InputError(f"{part} holds no .tar shards. {hint}")
    if os.path.isfile(path) and not is_shard_name(os.path.basename(path)):
        raise InputError(f"{part} is not a .tar shard. {_BUILD_THEM}")
    if not os.path.exists(path) and glob.has_magic(part):
        matches = sorted(glob.glob(path, recursive=True))
        if shards := [match for match in matches if is_shard_name(os.path.basename(match))]:
            return dict.fromkeys(shards)
        raise InputError(f"No .tar shard matches {part}. Check the pattern.")
    if not is_shard_name(os.path.basename(path)):
        raise InputError(f"{part} does not exist. Check the path.")
    return {path: None}


_BUILD_THEM = "Make shards with `vlp shards build SOURCE --out DIR`."


def _remote(url: str) -> dict[str, File | None]:
    http = storage.is_http(url)
    query = addresses.query(url)
    has_wildcard = "*" in url.removesuffix(query) if http else glob.has_magic(url)
    if addresses.is_command(url) or (is_shard_name(storage.split(url)[1]) and not has_wildcard):
        return {url: None}
    if query:
        storage.sign_like(url)
        return dict.fromkeys(shard + query for shard in _remote(url.removesuffix(query)))
    folder = url.rstrip("/")
    by_url = {} if has_wildcard else _in_folder(folder, [])
    if http and not (by_url or has_wildcard):
        # A web server may give no listing, and CLIP_benchmark's count then stands for one.
        by_url = {f"{folder}/{n}.tar": None for n in range(benchmark.shard_count(folder) or 0)}
    if not (http and by_url):
        for full, details in storage.matching(url if has_wildcard else f"{folder}/*").items():
            if is_shard_name(full.rpartition("/")[2]):
                by_url[full] = None if http else storage.describe(full, details)
    splits = (benchmark.split_folder(url, split) for split in benchmark.SPLITS)
    if not by_url and (inner := abbreviated(storage.shown(each) for each in splits if each)):
        raise InputError(f"{storage.shown(url)} holds no .tar shards. Name one of {inner}.")
    if not by_url:
        raise InputError(
            f"Found no shards at {storage.shown(url)}. Check the address, or name the shards "
            "with a pattern such as URL/{00000..00099}.tar."
        )
    return dict(sorted(by_url.items()))
