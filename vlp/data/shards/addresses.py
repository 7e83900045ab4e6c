"""The addresses of shards: local paths, URLs and `pipe:` commands, and their brace patterns."""

import os
import re

from braceexpand import braceexpand

from vlp.errors import InputError, clipped, redacted
from vlp.utils import files

MAX_EXPANDED = 1_000_000
PIPE = "pipe:"
_TAR_NAME = re.compile(r"[^\s/'\"=]+\.(?:tar\.gz|tar|tgz)\b", re.IGNORECASE)
_BRACE_TOKEN = re.compile(r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{},]")


def is_command(url: str) -> bool:
    """Return whether an address is a shell command that prints a shard."""
    return url.startswith(PIPE)


def is_remote(url: str) -> bool:
    """Return whether an address is a URL or a command, and so is not a local path."""
    return "://" in url or is_command(url)


def is_http(url: str) -> bool:
    """Return whether an address is an HTTP or HTTPS URL."""
    return url.startswith(("http://", "https://"))


def split(url: str) -> tuple[str, str]:
    """Return the folder and the name of an address, without any query.

    A command has no folder, and its name is that of the tar which it mentions.
    """
    if is_command(url):
        named = _TAR_NAME.search(url.removeprefix(PIPE))
        return PIPE, named[0] if named else f"{files.digest(shown(url))}.tar"
    path = url.partition("?")[0] if is_http(url) else url
    folder, _, name = path.rpartition("/" if is_remote(url) else os.sep)
    return folder, name


def query(url: str) -> str:
    """Return an HTTP address's query with its question mark, or nothing."""
    return "".join(url.partition("?")[1:]) if is_http(url) else ""


def origin(url: str) -> str:
    """Return the protocol with the host or the bucket."""
    return PIPE if is_command(url) else "/".join(url.partition("?")[0].split("/")[:3])


def shown(url: str) -> str:
    """Return a URL as a log may show it, without a signed query or a password."""
    return redacted(url.removesuffix(query(url)))


def expand_braces(pattern: str) -> list[str]:
    """Return the addresses that a brace pattern stands for."""
    try:
        count = _expanded_count(pattern)
        addresses = list(braceexpand(pattern, escape=False)) if count <= MAX_EXPANDED else []
    except ValueError as error:
        raise InputError(f"'{pattern}' has an unclosed brace. Write {{000..099}}.") from error
    if not addresses:
        raise InputError(
            f"'{clipped(shown(pattern))}' names {count:,} files, and the limit is "
            f"{MAX_EXPANDED:,}. Check its range."
        )
    return [address.removeprefix("file://") for address in addresses]


def _expanded_count(pattern: str) -> int:
    """Count a pattern's addresses without making them."""
    # For each open brace, these count the finished alternatives and the one that is being read.
    finished, current = [0], [1]
    for token in _BRACE_TOKEN.finditer(pattern):
        if token[1]:
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.groups()[:2])
            current[-1] *= abs(last - first) // (int(token[3] or 1) or 1) + 1
        elif token[0] == "{":
            finished.append(0)
            current.append(1)
        elif len(current) > 1 and token[0] == ",":
            finished[-1] += current[-1]
            current[-1] = 1
        elif len(current) > 1:
            alternatives = finished.pop() + current.pop()
            current[-1] *= alternatives
    return current[0]
