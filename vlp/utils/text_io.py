"""Open a text file in whatever encoding it was saved."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from vlp.errors import InputError, option
from vlp.utils import console

MAX_LINE_CHARACTERS = 16 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_WESTERN = ("cp1252", "mac_roman", "cp850")
_OTHER_SCRIPTS = [
    "cp1251",
    "cp1253",
    "cp1255",
    "cp1256",
    "koi8_r",
    "cp932",
    "gb18030",
    "cp949",
    "big5",
]
_USUAL = set("àáâãäåæçèéêëìíîïñòóôõöøùúûüßœ")
_PUNCTUATION = set("‘’“”–—…€£°«»¿¡©®™×½µ§\xa0")
_SAMPLE_BYTES = 2**16


def read_lines(path: Path, encoding: str | None = None, quiet: bool = False) -> Iterator[str]:
    """Yield a file's lines with their ends.

    A byte that does not decode becomes a lone surrogate.
    """
    if encoding is None:
        encoding, certain = detect_encoding(path)
        if not (certain or quiet):
            console.warn(
                f"{path} is not UTF-8 and is read as {encoding}; "
                f"{option('encoding')} overrides that."
            )
    try:
        with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS and not line.lstrip("\ufeff \t").startswith(
                    ("[", "{")
                ):
                    raise InputError(
                        f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters. "
                        "Check that it is a text file."
                    )
                if len(line) > MAX_LINE_CHARACTERS and not line.endswith(("\n", "\r")):
                    line += file.readline()  # A whole JSON document may stand on one line.
                # Joined files have a byte-order mark in the middle too.
                yield line.removeprefix("\ufeff")
    except LookupError as error:
        raise InputError(
            f"{option('encoding', encoding)} is not an encoding that Python knows."
        ) from error
    except UnicodeError as error:
        raise InputError(f"{path} is not whole {encoding} text. Save it as UTF-8.") from error


def detect_encoding(path: Path) -> tuple[str, bool]:
    """Return a file's encoding, and whether that is more than a guess."""
    with path.open("rb") as file:
        chunk = file.read(_SAMPLE_BYTES)
        for mark, encoding in _MARKS:
            if chunk.startswith(mark):
                return encoding, True
        even, odd = chunk[0::2].count(0), chunk[1::2].count(0)
        if max(even, odd) > max(4 * min(even, odd), len(chunk) // 10):
            return ("utf-16-be" if even > odd else "utf-16-le"), True
        sample = b""
        while chunk and len(sample) < _SAMPLE_BYTES:
            if not chunk.isascii():
                lines = (chunk + file.readline(_SAMPLE_BYTES)).splitlines(keepends=True)
                sample += b"".join(line for line in lines if not line.isascii())
            chunk = file.read(_SAMPLE_BYTES)
    decoded = sample.decode(errors="replace")
    bad = decoded.count("\ufffd")
    # Legacy text is almost never valid UTF-8, so a few bad bytes are damage, and reject their rows.
    if bad <= sum(not c.isascii() for c in decoded) - bad:
        return "utf-8", True
    return _legacy_encoding(sample), False


def _legacy_encoding(sample: bytes) -> str:
    runs = re.findall(rb"[\x80-\xff]+", sample)
    # Western text has an accent here and there; other scripts have long runs of high bytes.
    if sum(len(run) for run in runs if len(run) > 2) > sum(map(len, runs)) / 2:
        from charset_normalizer import from_bytes

        if best := from_bytes(sample, cp_isolation=_OTHER_SCRIPTS).best():
            return best.encoding
    return max(_WESTERN, key=lambda name: _plausibility(sample.decode(name, "replace")))


def _plausibility(text: str) -> float:
    score = 0.0
    for before, char, after in zip(f" {text}", text, f"{text[1:]} ", strict=False):
        if char in _USUAL:
            score += 1
        elif char in _PUNCTUATION:
            score += 1 if char == "’" or not (before.isalpha() and after.isalpha()) else -1
        elif char.lower() in _USUAL:
            score += -1 if before.islower() else 0.5
        elif not char.isascii():
            score -= 1
    return score
