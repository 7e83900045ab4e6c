"""Errors that the command line reports in a line or two, each with its own exit code."""

import difflib
from collections.abc import Iterable


class VlpError(Exception):
    """Work that had begun cannot go on."""

    exit_code = 1


class InputError(VlpError, ValueError):
    """Something the user gave is wrong. The message names the cause and the mend."""

    exit_code = 2


class Interrupted(VlpError):
    """A run saved and stopped because it was asked to."""

    exit_code = 75  # EX_TEMPFAIL: run the same command again


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or lists them when none is close."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {abbreviated(names, 20)}."


def abbreviated(items: Iterable[object], most: int = 3) -> str:
    """The first few items, and how many are left out."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
