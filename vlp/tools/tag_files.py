"""Tags as a CSV or Parquet table, with a row for each tag of each image."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vlp.errors import InputError, option
from vlp.tools import parquet
from vlp.utils import files, tables
from vlp.utils.scratch import output

KIND = "vlp-tags"
VERSION = 1
_COLUMNS = ("key", "word", "probability", "score")

Row = tuple[str | None, str | None, float | None, float | None]


def check_out(out: Path) -> None:
    """Refuse an unknown suffix, and refuse to replace any file but an earlier output."""
    if out.suffix not in (".csv", ".parquet"):
        raise InputError(f"{option('out', out)} must end in .csv or .parquet.")
    if out.suffix == ".csv":
        files.check_replaceable(out, ",".join(_COLUMNS))
    elif out.exists() and not parquet.is_of_kind(out, KIND):
        raise InputError(f"{out} exists, and is no earlier output. Name another file.")


def write(out: Path, parts: Iterable[Sequence[Row]], about: dict[str, Any]) -> None:
    """Write the rows part by part. Parquet also keeps what is `about` them."""
    if out.suffix == ".csv":
        # With the mark at its start, a spreadsheet reads the file as UTF-8.
        with (
            output(out) as scratch,
            scratch.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
        ):
            file.write(tables.csv_text([_COLUMNS]))
            file.writelines(map(tables.csv_text, parts))
        return
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = zip(_COLUMNS, (pa.string(), pa.string(), pa.float32(), pa.float32()), strict=True)
    schema = pa.schema(columns, {KIND: json.dumps({"version": VERSION, **about})})
    with output(out) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for rows in parts:
            keys, *others = zip(*rows, strict=True)
            writer.write_table(pa.table([[*map(parquet.utf8, keys)], *others], schema=schema))
