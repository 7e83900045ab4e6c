"""vlp's errors, each with its exit code, and the helpers that word their messages."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

FLAGS = "--"
_LONGEST_ITEM = 240
_SECRETS = (
    (re.compile(r"(https?://)[^/\s]*@|(://)[^/\s:]*+:[^/\s]*@"), r"\1\2"),
    (re.compile(r"(://[^\s?]*+)\?[^\s=]*+=[^\s'\"]*?(?=::|[.,:;)]*(?:[\s'\"]|$))"), r"\1"),
    (re.compile(r"(?i)(authorization: ?(?:\w+ )?|(?<=\s)(?:-u|--user) \S+?:)[^\s'\"]+"), r"\1..."),
)
_option_prefix = ""
_option_names: dict[str, str] = {}


class VlpError(Exception):
    """The base of vlp's errors. By itself, it means that work which had begun cannot go on."""

    exit_code = 1

    def __str__(self) -> str:
        return redacted(super().__str__())


class InputError(VlpError, ValueError):
    """Something the user gave is wrong. The message names the cause and what to do."""

    exit_code = 2


class Interrupted(VlpError):
    """A run saved and stopped because it was asked to."""

    exit_code = 75  # EX_TEMPFAIL: run the same command again


def redacted(value: Any) -> Any:
    """Copy a text, or a tree of them, without the passwords and the signed queries of its URLs."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if isinstance(value, str) and ("://" in value or "pipe:" in value):
        for pattern, kept in _SECRETS:
            value = pattern.sub(kept, value)
    return value


@contextmanager
def options_spelled(prefix: str) -> Iterator[None]:
    """Choose how `option` spells names in the block: as `FLAGS`, or as keys of a section."""
    global _option_prefix
    earlier, _option_prefix = _option_prefix, prefix
    try:
        yield
    finally:
        _option_prefix = earlier


@contextmanager
def options_renamed(**names: str) -> Iterator[None]:
    """Make `option` give other names in the block, as where `split` is set by `train_split`."""
    global _option_names
    earlier, _option_names = _option_names, names
    try:
        yield
    finally:
        _option_names = earlier


def option(name: str, value: object = None, flag: str | None = None) -> str:
    """Spell an option for a message, in the way in which the caller would give it.

    `option("image_column", "NAME")` is `--image-column NAME` in a command, `image_column=NAME` in
    Python, and `eval.image_column=NAME` in a recipe. `flag` is the command's spelling where that
    is not the name with dashes.
    """
    name = _option_names.get(name, name)
    if _option_prefix == FLAGS:
        flag = flag or f"--{name.replace('_', '-')}"
        return flag if value is None or isinstance(value, bool) else f"{flag} {value}"
    return _option_prefix + (name if value is None else f"{name}={value}")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Write a sentence that suggests the closest known name, or lists them if none is close."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {abbreviated(names, 20)}."


def refuse_unknown_options(given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword argument that a function's `**options` do not include."""
    if unknown := sorted({*given} - {*known}):
        raise InputError(f"There is no option '{unknown[0]}'. {did_you_mean(unknown[0], known)}")


def clipped(text: str, most: int = 80) -> str:
    """Fit a user's text on part of one line, by leaving out its middle."""
    text = text.replace("\n", "\\n")
    return text if len(text) <= most else f"{text[: most - most // 3 - 3]}...{text[-(most // 3) :]}"


def abbreviated(items: Iterable[object], most: int = 3) -> str:
    """List the first few items, and say how many are left out."""
    texts = [str(item) for item in items]
    texts[:most] = [clipped(redacted(text), _LONGEST_ITEM) for text in texts[:most]]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def first_line(error: BaseException) -> str:
    """Return the start of another library's error, short enough to quote in one of ours."""
    lines = redacted(str(error)).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
