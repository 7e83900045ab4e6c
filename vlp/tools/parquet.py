"""What the tools' Parquet files share."""

from pathlib import Path


def is_of_kind(path: Path, kind: str) -> bool:
    """Whether a file is Parquet, and its metadata marks it as this kind of output."""
    import pyarrow.parquet as pq

    try:
        return kind.encode() in (pq.read_schema(path).metadata or {})
    except (OSError, ValueError):
        return False


def utf8(text: str | None) -> str | None:
    """Escape the bytes that are not UTF-8, which a file's or a folder's name may hold."""
    return text and text.encode(errors="backslashreplace").decode()
