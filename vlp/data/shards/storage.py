"""Files on disk, or anywhere that fsspec reaches, with bounded retries."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from vlp.errors import InputError, first_line

T = TypeVar("T")

RETRIES = 5  # This many failures in a row, with no new byte, end a download.
DOWNLOADS_AT_ONCE = 16
_FIRST_WAIT = 0.25
_SILENCE_SECONDS = 60
_REQUEST_BYTES = 32 * 2**20  # Each download from a bucket holds this much in memory.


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
        """Whether fsspec must fetch the file."""
        return is_remote(self.url)

    @property
    def is_compressed(self) -> bool:
        """Whether the name ends as a gzip file's does."""
        return self.name.lower().endswith((".gz", ".tgz"))


def is_remote(url: str) -> bool:
    """Return whether an address has a protocol, and so is not a local path."""
    return "://" in url


def is_http(url: str) -> bool:
    """Return whether an address is an HTTP or HTTPS URL."""
    return url.startswith(("http://", "https://"))


def split(url: str) -> tuple[str, str]:
    """Return the folder and the name of an address, without any query."""
    path = url.partition("?")[0] if is_http(url) else url
    folder, _, name = path.rpartition("/" if is_remote(url) else os.sep)
    return folder, name


def shown(url: str) -> str:
    """Return a URL as a log may show it, without a signed query or a password."""
    if not is_http(url):
        return url
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def filesystem(url: str) -> Any:
    """Return the fsspec file system for a URL's protocol."""
    import fsspec

    protocol = url.partition("://")[0]
    try:
        return fsspec.filesystem(protocol, use_listings_cache=False, **_options(url))
    except ImportError as error:
        hint = "Run: pip install s3fs" if protocol == "s3" else f"{first_line(error)}."
        raise InputError(f"{protocol}:// needs a package that is not installed. {hint}") from error
    except ValueError as error:
        raise InputError(f"'{protocol}://' is not a protocol that fsspec knows.") from error


def _options(url: str) -> dict[str, Any]:
    from fsspec.config import conf

    if url.startswith("s3://") and "config_kwargs" not in conf.get("s3", {}):
        # botocore's pool of 10 connections would hold back the other downloads.
        return {"config_kwargs": {"max_pool_connections": DOWNLOADS_AT_ONCE}}
    if not is_http(url):
        return {}
    import aiohttp

    # aiohttp's default limits a whole request, which a large shard on a slow link would pass.
    limit = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    return {"client_kwargs": {"timeout": limit, "trust_env": True}}


def _is_final(error: BaseException) -> bool:
    """Return whether the server refused, so that a retry is pointless.

    fsspec reports any HTTP failure as "not found", so this looks at the cause.
    """
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    if status := getattr(cause, "status", None):
        return 400 <= status < 500 and status not in (408, 429)
    if type(cause).__module__.startswith("botocore") and cause is not error:
        return True
    return isinstance(cause, FileNotFoundError | PermissionError) or "Credentials" in repr(cause)


def _failed(url: str, error: Exception, failures: int) -> None:
    """Wait before the next try, or raise when there will be none."""
    cause = error.__cause__ or error
    status = getattr(cause, "status", None)
    # The cause is not chained, because its text would put a signed query into a traceback.
    if _is_final(error) and isinstance(error, FileNotFoundError) and status in (None, 404):
        raise FileNotFoundError(url) from None
    if _is_final(error) or failures > RETRIES:
        reason = f"HTTP {status}" if status else first_line(cause)
        kind = Refused if _is_final(error) else InputError
        raise kind(
            f"Cannot read {shown(url)} (tries: {failures}): {reason}. "
            "Check the address, the credentials and the network."
        ) from None
    time.sleep(_FIRST_WAIT * 2 ** (failures - 1))


class Refused(InputError):
    """The error for a request that the server answered and refused."""


def retrying(url: str, action: Callable[[], T]) -> T:
    """Call `action`, and retry with growing waits while the network fails."""
    failures = 0
    while True:
        try:
            return action()
        except InputError:
            raise
        except Exception as error:  # Each protocol has errors of its own.
            failures += 1
            _failed(url, error, failures)


def describe(url: str, details: dict[str, Any]) -> File:
    """Make a `File` from the details that fsspec gives."""
    names = ("ETag", "etag", "LastModified", "Last-Modified", "mtime", "updated")
    stamp = next((str(details[name]) for name in names if details.get(name)), "")
    if details.get("size") is None:
        raise InputError(f"The server does not give the size of {shown(url)}. Download it first.")
    return File(url, details["size"], stamp)


def stat(url: str) -> File:
    """Return a file's size and stamp. Raises `FileNotFoundError` if it is absent."""
    if is_remote(url):
        return describe(url, retrying(url, lambda: filesystem(url).info(url)))
    status = os.stat(url)
    return File(url, status.st_size, str(status.st_mtime_ns))


def read_small(url: str) -> bytes | None:
    """Return the whole of a small file, or None if it is absent."""
    try:
        if is_remote(url):
            return retrying(url, lambda: filesystem(url).cat_file(url))
        return Path(url).read_bytes()
    # A bucket may answer 403 for a file that is absent.
    except (FileNotFoundError, NotADirectoryError, Refused):
        return None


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
    done = failures = 0
    while done < file.size:
        chunks = _chunks(file, done, file.size)
        while True:
            try:
                chunk = next(chunks, None)
            except InputError:
                raise
            except Exception as error:
                failures += 1
                _failed(file.url, error, failures)
                break
            if chunk is None:
                break
            # This is outside the `try`, since a full disk is not the network's fault.
            target.write(chunk)
            done = done + len(chunk)
            failures = 0


def _chunks(file: File, start: int, stop: int) -> Iterator[bytes]:
    remote = filesystem(file.url)
    if not is_http(file.url):
        for at in range(start, stop, _REQUEST_BYTES):
            end = min(stop, at + _REQUEST_BYTES)
            chunk = remote.cat_file(file.url, start=at, end=end)
            if len(chunk) != end - at:
                raise ConnectionError("the file is shorter than it was")
            yield chunk
        return
    headers = remote.kwargs.get("headers", {}) | {"Range": f"bytes={start}-{stop - 1}"}
    with remote.open(file.url, block_size=0, size=file.size, headers=headers) as response:
        at = start if response.r.status == 206 else 0  # A server may ignore the range.
        while at < stop:
            chunk = _read(response)
            if not chunk:
                raise ConnectionError("the connection closed early")
            if wanted := chunk[max(0, start - at) : stop - at]:
                yield wanted
            at += len(chunk)


def _read(response: Any) -> bytes:
    try:
        return response.read(2**20)
    except Exception:
        # When a connection drops, aiohttp raises at once and withholds what had arrived.
        if arrived := getattr(response.r.content, "_read_nowait", lambda _: b"")(-1):
            return arrived
        raise
