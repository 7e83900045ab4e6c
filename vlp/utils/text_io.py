"""Turn people's files into text, whatever their encoding, also from a pipe or from gzip."""

import codecs
import gzip
import io
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from vlp.errors import InputError, first_line, option
from vlp.utils import console

MAX_LINE_CHARACTERS = 16 * 2**20

_SAMPLE_BYTES = 2**16
_WESTERN = ("cp1252", "mac-roman", "cp850")
_NOT_WESTERN = re.compile(
    r"[^\0-\x7fÀ-ÏÑ-Üß-ïñ-üŒœ‘’“”–—…•€£°«»¿¡©®™½µ§²±×„\xa0]|[a-z][À-ÖØ-Ü]|[a-z][‘“”„–…•€£«»¿¡©µ§²±][a-z]"
)
# Exotic code pages would often win on a short text.
_CANDIDATES = (
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{number}" for number in (*range(1250, 1259), 850, 852, 866, 874, 932, 949)),
    *("mac-roman", "koi8-r", "koi8-u", "iso8859-2", "iso8859-5", "iso8859-7"),
    *("gb18030", "big5hkscs", "euc-jp"),
)


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file so that it can be read many times. A pipe is copied, and gzip is unpacked."""
    file: IO[bytes] = path.open("rb")
    if not file.seekable():
        with file:
            file = _temporary_copy(file)
    if file.read(2) == b"\x1f\x8b":
        file.seek(0)
        try:
            with file, gzip.open(file) as unpacked:
                file = _temporary_copy(unpacked)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(
                f"{path} is not a whole gzip file: {first_line(error)}. Fetch it again."
            ) from error
    file.seek(0)
    return file


def _temporary_copy(file: IO[bytes] | gzip.GzipFile) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def read_text(source: Path | bytes, encoding: str | None = None, name: object = None) -> str:
    """Return the whole text of a file, or of bytes that messages call `name`."""
    with io.BytesIO(source) if isinstance(source, bytes) else open_bytes(source) as file:
        return "".join(TextFile(file, name or source, encoding))


def read_lines(path: Path, encoding: str | None = None, quiet: bool = False) -> Iterator[str]:
    """Yield a file's lines with their ends. `quiet` leaves out the warning about a guess."""
    with open_bytes(path) as file:
        yield from TextFile(file, path, encoding, quiet)


def detect_encoding(path: Path) -> tuple[str, bool]:
    """Return a file's encoding, and whether that is more than a guess."""
    with open_bytes(path) as file:
        text = TextFile(file, path, quiet=True)
    return text.encoding, not text.is_guess


class TextFile:
    """The lines of an open binary file, from its start each time that they are iterated.

    Without an `encoding`, a file that is not Unicode gets a guess and a warning. A byte that does
    not decode becomes a lone surrogate, so that only its row is rejected.
    """

    def __init__(
        self, file: IO[bytes], name: object, encoding: str | None = None, quiet: bool = False
    ) -> None:
        self._file = file
        self._name = name
        self.encoding = encoding or _encoding_of(file)
        self.is_guess = not (encoding or self.encoding.startswith("utf"))
        if self.is_guess and not quiet:
            console.warn(
                f"{name} is not UTF-8 and is read as {self.encoding}; "
                f"{option('encoding')} overrides that."
            )

    def __iter__(self) -> Iterator[str]:
        self._file.seek(0)
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise InputError(
                f"{option('encoding', self.encoding)} is not an encoding that Python knows."
            ) from error
        text = io.TextIOWrapper(self._file, self.encoding, "surrogateescape", newline="")
        try:
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    line += self._rest_of_json(line, text)
                # Joined files have a byte-order mark in the middle too.
                yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(
                f"{self._name} is not whole {self.encoding} text. Save it as UTF-8."
            ) from error
        finally:
            with suppress(ValueError):  # The owner may have closed the file.
                text.detach()

    def _rest_of_json(self, line: str, text: IO[str]) -> str:
        """Read on past the limit only in JSON, where a whole document may stand on one line."""
        is_lines = str(self._name).lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
        if is_lines or not line.lstrip("\ufeff \t").startswith(("[", "{")):
            raise line_too_long(self._name)
        return "" if line.endswith(("\n", "\r")) else text.readline()


def line_too_long(name: object) -> InputError:
    """Return the error for a file that has a line past the limit."""
    return InputError(
        f"{name} has a line of over {MAX_LINE_CHARACTERS:,} characters. Check that it is a text "
        "file with a row on each line."
    )


def _encoding_of(file: IO[bytes]) -> str:
    file.seek(0)
    chunk = file.read(_SAMPLE_BYTES)
    if chunk.startswith(codecs.BOM_UTF8):
        return "utf-8"
    may_be_wide = b"\0" in chunk or chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if may_be_wide and (wide := _guess(chunk)).startswith("utf"):
        return wide
    # Only the lines beyond ASCII tell encodings apart, and they may come late.
    sample = b""
    while chunk and len(sample) < _SAMPLE_BYTES:
        if not chunk.isascii():
            lines = (chunk + file.readline(_SAMPLE_BYTES)).splitlines(keepends=True)
            sample += b"".join(line for line in lines if not line.isascii())
        chunk = file.read(_SAMPLE_BYTES)
    # Legacy text is almost never valid UTF-8, so a few bad bytes are damage.
    good = sample.decode(errors="ignore")
    bad_bytes = len(sample) - len(good.encode())
    return "utf-8" if bad_bytes <= sum(not c.isascii() for c in good) else _guess(sample)


def _guess(sample: bytes) -> str:
    import chardet

    ranked = chardet.detect_all(
        sample, ignore_threshold=True, compat_names=False, include_encodings=_CANDIDATES
    )
    # English with a stray accent says too little, so a near tie goes to a Western code page.
    close = [
        each["encoding"] for each in ranked if 3 * each["confidence"] >= ranked[0]["confidence"]
    ]
    for name in _WESTERN:
        if name in close and not _NOT_WESTERN.search(sample.decode(name, "replace")):
            return name
    return close[0] or _WESTERN[0]
