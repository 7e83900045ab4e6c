"""Files on disk, anywhere that fsspec reaches, or printed by a command."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from vlp.data.shards import commands
from vlp.data.shards.addresses import is_command, is_http, is_remote, origin, query, shown, split
from vlp.data.shards.retries import Refused, expect_answers, retrying
from vlp.errors import InputError, first_line

T = TypeVar("T")

DOWNLOADS_AT_ONCE = 16
_SILENCE_SECONDS = 60
_REQUEST_BYTES = 32 * 2**20  # Each download from a bucket holds this much in memory.
# The hub gives no time, but a digest of the content as `blob_id`.
_STAMPS = ("ETag", "etag", "blob_id", "LastModified", "Last-Modified", "mtime", "updated", "modify")

_signatures: dict[str, str] = {}  # This holds the query of each host's latest signed shard.


class File(NamedTuple):
    """A local or remote file, with the details that show when it has changed."""

    url: str
    size: int
    stamp: str  # This is its modification time or its ETag.

    @property
    def name(self) -> str:
        """The file's name, without its folder."""
        return split(self.url)[1]

    @property
    def is_remote(self) -> bool:
        """Whether the file must be fetched."""
        return is_remote(self.url)

    @property
    def is_compressed(self) -> bool:
        """Whether the name ends as a gzip file's does."""
        return self.name.lower().endswith((".gz", ".tgz"))


def filesystem(url: str) -> Any:
    """Return the fsspec file system for a URL."""
    return _located(url)[0]


def _located(url: str) -> tuple[Any, str]:
    """Return a URL's file system, with its host and credentials, and the path within it."""
    import fsspec

    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        hint = "Run: pip install s3fs" if protocol == "s3" else f"{first_line(error)}."
        raise InputError(f"{protocol}:// needs a package that is not installed. {hint}") from error
    except ValueError as error:
        raise InputError(f"'{protocol}://' is not a protocol that fsspec knows.") from error
    # fsspec would take the colons of an IPv6 host for a chain of file systems.
    if is_http(url):
        return fsspec.filesystem(protocol, use_listings_cache=False, **_options(url)), url
    return fsspec.core.url_to_fs(url, use_listings_cache=False, **_options(url))


def _request(url: str, action: Callable[[Any, str], T]) -> T:
    """Call `action` with a URL's file system and path, until it works."""
    return retrying(url, lambda: action(*_located(url)))


def _options(url: str) -> dict[str, Any]:
    from fsspec.config import conf

    if url.startswith("s3://") and "config_kwargs" not in conf.get("s3", {}):
        # botocore's pool of 10 connections would hold back the other downloads.
        return {"config_kwargs": {"max_pool_connections": DOWNLOADS_AT_ONCE}}
    if url.startswith(("ftp://", "ftps://", "sftp://", "ssh://")):
        return {"skip_instance_cache": True}  # A kept connection would stay dead after an outage.
    if not is_http(url):
        return {}
    import aiohttp

    # aiohttp's default limits a whole request, which a large shard on a slow link would pass.
    limit = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    return {"client_kwargs": {"timeout": limit, "trust_env": True}}


def describe(url: str, details: dict[str, Any]) -> File:
    """Make a `File` from the details that fsspec gives."""
    stamp = next((str(details[name]) for name in _STAMPS if details.get(name)), "")
    if details.get("size") is None:
        raise InputError(f"The server does not give the size of {shown(url)}. Download it first.")
    return File(url, int(details["size"]), stamp)


def sign_like(url: str) -> None:
    """Remember a URL's query, for the side files that its host refuses without one."""
    if query(url):
        _signatures[origin(url)] = query(url)


def stat(url: str) -> File:
    """Return a file's size and stamp. Raises `FileNotFoundError` if it is absent."""
    if is_command(url):  # Its size is known only once it has run to its end.
        return File(url, 0, retrying(url, lambda: commands.stamp(url), patient=False))
    sign_like(url)
    if is_remote(url):
        return describe(url, _request(url, lambda remote, path: remote.info(path)))
    status = os.stat(url)
    return File(url, status.st_size, str(status.st_mtime_ns))


def matching(pattern: str) -> dict[str, dict[str, Any]]:
    """Return the URL and the details of each remote file that a wildcard names."""

    def listed(remote: Any, path: str) -> dict[str, dict[str, Any]]:
        # A listing leaves out the protocol, and for some the host too.
        root = pattern.removesuffix(path) if pattern.endswith(path) else None
        return {
            remote.unstrip_protocol(name) if root is None else root + name: details
            for name, details in remote.glob(path, detail=True).items()
        }

    try:
        return _request(pattern, listed)
    except FileNotFoundError:
        return {}


def read_small(url: str) -> bytes | None:
    """Return the whole of a small file, or None if it is absent."""
    if is_command(url):
        return None
    try:
        if is_remote(url):
            return _request(url, lambda remote, path: remote.cat_file(path))
        return Path(url).read_bytes()
    # A bucket may answer 403 for a file that is absent.
    except (FileNotFoundError, NotADirectoryError, Refused):
        # The shards' signature may be that of their whole folder.
        signature = None if query(url) else _signatures.get(origin(url))
        return read_small(url + signature) if signature else None


def write_small(url: str, content: bytes) -> None:
    """Write a remote file, with no retry."""
    remote, path = _located(url)
    remote.pipe_file(path, content)


def read_beside(folder: str, name: str) -> tuple[str, bytes] | None:
    """Return the address and the bytes of a small file in `folder`, or else one folder up."""
    for place in (folder, split(folder)[0]):
        exists = is_remote(place) or not is_remote(folder)  # A host has no folder above it.
        if exists and (data := read_small(f"{place}/{name}")):
            return f"{place}/{name}", data
    return None


def read_range(file: File, start: int, stop: int) -> bytes:
    """Return the bytes of a file from `start` up to `stop`."""
    start, stop = max(0, start), min(stop, file.size)
    if not file.is_remote:
        with open(file.url, "rb") as handle:
            handle.seek(start)
            return handle.read(stop - start)
    return retrying(file.url, lambda: b"".join(_chunks(file, start, stop)))


def download(file: File, target: BinaryIO) -> None:
    """Copy a remote file. After a dropped connection, ask only for what is missing."""
    expect_answers([file.url])
    done = 0
    failed_write: OSError | None = None

    def advance() -> bool:
        """Return whether the copy is whole. New bytes make a failure a first one again."""
        nonlocal done, failed_write
        if is_command(file.url):  # A command cannot go on from the middle.
            target.truncate(done := target.seek(0))
        before = done
        try:
            pieces = commands.output(file.url) if is_command(file.url) else _chunks(file, done)
            for piece in pieces:
                try:
                    done += target.write(piece)
                except OSError as error:  # A full disk is not the network's fault.
                    failed_write = error
                    break
        except Exception:
            if done == before or is_command(file.url):
                raise
            return False
        return True

    while not retrying(file.url, advance):
        pass
    if failed_write:
        raise failed_write


def _chunks(file: File, start: int, stop: int | None = None) -> Iterator[bytes]:
    stop = file.size if stop is None else stop
    if start >= stop:
        return
    remote, path = _located(file.url)
    if not is_http(file.url):
        for at in range(start, stop, _REQUEST_BYTES):
            end = min(stop, at + _REQUEST_BYTES)
            is_whole = end - at == file.size  # Some protocols have no cheap ranges.
            chunk = remote.cat_file(path) if is_whole else remote.cat_file(path, start=at, end=end)
            if len(chunk) != end - at:
                raise ConnectionError("the file has changed its size")
            yield chunk
        return
    headers = remote.kwargs.get("headers", {}) | {"Range": f"bytes={start}-{stop - 1}"}
    with remote.open(file.url, block_size=0, size=file.size, headers=headers) as response:
        at = start if response.r.status == 206 else 0  # A server may ignore the range.
        # A proxy's error page can come with any status, and must not start the copy.
        if _stated_size(response.r) not in (None, file.size):
            raise ConnectionError("the answer has another size than the file")
        while at < stop:
            chunk = _read(response)
            if not chunk:
                raise ConnectionError("the connection closed early")
            if wanted := chunk[max(0, start - at) : stop - at]:
                yield wanted
            at += len(chunk)


def _stated_size(answer: Any) -> int | None:
    """Return the size of the whole file, if an HTTP answer gives it."""
    if answer.status != 206:
        return None if "Content-Encoding" in answer.headers else answer.content_length
    total = answer.headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdecimal() else None


def _read(response: Any) -> bytes:
    try:
        return response.read(2**20)
    except Exception:
        # When a connection drops, aiohttp raises at once and withholds what had arrived.
        if arrived := getattr(response.r.content, "_read_nowait", lambda _: b"")(-1):
            return arrived
        raise
