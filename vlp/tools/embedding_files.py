"""The files that `embed` writes, and that a search reads as its index."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlp.data.sources.catalog import Entry
from vlp.errors import InputError, first_line, option
from vlp.tools import parquet
from vlp.utils import files
from vlp.utils.scratch import output

KIND = "vlp-embeddings"
VERSION = 1
EMBEDDING, HEAD = "embedding", "head_vector"
OWN_COLUMNS = ("key", "caption", "label", EMBEDDING, HEAD)
_LINE_BREAK = re.compile(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # `splitlines` splits at these.

Parts = Iterable[tuple[list[Entry], dict[str, np.ndarray]]]
"""Blocks of entries, each with its vectors by their columns' names."""


class Embeddings(NamedTuple):
    """The content of an embeddings file."""

    about: dict[str, Any]
    table: Any  # This is an Arrow table of every column but the vectors.
    vectors: dict[str, np.ndarray]


def companions(out: Path) -> tuple[Path, Path]:
    """Return the paths of a `.npy` file's keys and of its description."""
    return out.with_suffix(".keys.txt"), out.with_suffix(".npy.json")


def table_beside(out: Path) -> Path:
    """Return the path of a `.npy` file's other columns."""
    return out.with_suffix(".columns.parquet")


def check_out(out: Path) -> None:
    """Refuse an unknown suffix, and refuse to replace any file but an earlier output."""
    if out.suffix not in (".parquet", ".npy"):
        raise InputError(f"{option('out', out)} must end in .parquet or .npy.")
    table = table_beside(out) if out.suffix == ".npy" else out
    taken = [table] if table.exists() and not parquet.is_of_kind(table, KIND) else []
    if out.suffix == ".npy":
        keys, record = companions(out)
        files.check_replaceable(record, KIND)
        is_ours = record.exists() and record.stat().st_size
        taken += [] if is_ours else [path for path in (out, keys) if path.exists()]
    if taken:
        raise InputError(f"{taken[0]} exists, and is no earlier output. Name another file.")


def write(
    out: Path,
    parts: Parts,
    widths: dict[str, int],
    extras: parquet.TypedColumns,
    about: dict[str, Any],
) -> None:
    """Write the parts block by block, in the format that the suffix names."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    is_npy = out.suffix == ".npy"
    in_table = {name: width for name, width in widths.items() if not (is_npy and name == EMBEDDING)}
    columns = dict.fromkeys(OWN_COLUMNS[:3], pa.string())
    columns |= {name: pa.list_(pa.float32(), width) for name, width in in_table.items()}
    schema = pa.schema(columns | extras.types, {KIND: json.dumps({"version": VERSION, **about})})
    with ExitStack() as stack:
        scratch = stack.enter_context(output(table_beside(out) if is_npy else out))
        writer = stack.enter_context(pq.ParquetWriter(scratch, schema))
        add = stack.enter_context(_array(out, widths[EMBEDDING], about)) if is_npy else None
        for entries, vectors in parts:
            table = {
                "key": [parquet.utf8(entry.name) for entry in entries],
                "caption": [parquet.utf8(next(iter(entry.captions), None)) for entry in entries],
                "label": [parquet.utf8(entry.label) for entry in entries],
                **extras.of([entry.extras for entry in entries]),
            }
            for name, width in in_table.items():
                table[name] = pa.FixedSizeListArray.from_arrays(vectors[name].ravel(), width)
            writer.write_table(pa.table(table, schema))
            if add:
                add(entries, vectors[EMBEDDING])


def _line(key: str) -> str:
    return _LINE_BREAK.sub(lambda match: ascii(match[0])[1:-1], key) + "\n"


@contextmanager
def _array(out: Path, width: int, about: dict[str, Any]) -> Iterator[Any]:
    """Yield a function that appends entries' rows to a `.npy` file, and their keys beside it."""
    keys_path, record = companions(out)
    counts = []
    with (
        output(out) as scratch,
        output(keys_path) as keys_scratch,
        scratch.open("wb") as array,
        keys_scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as keys,
    ):

        def add(entries: list[Entry], rows: np.ndarray) -> None:
            array.write(rows.astype("<f4").tobytes())
            keys.writelines(_line(entry.name) for entry in entries)
            counts.append(len(entries))

        header: dict[str, Any] = {"descr": "<f4", "fortran_order": False, "shape": (0, width)}
        np.lib.format.write_array_header_1_0(array, header)  # It leaves room for any count.
        yield add
        array.seek(0)
        np.lib.format.write_array_header_1_0(array, header | {"shape": (sum(counts), width)})
        files.write_json(record, KIND, VERSION, {"samples": sum(counts), **about})


def is_one(path: Path) -> bool:
    """Whether a path stands for embeddings, and not for a source of images."""
    return path.suffix == ".npy" or (path.is_file() and parquet.is_of_kind(path, KIND))


def about_of(path: Path) -> dict[str, Any]:
    """Return what embeddings record of their making, or refuse a file that holds none."""
    import pyarrow.parquet as pq

    if not path.is_file():
        raise InputError(f"{path} does not exist. `vlp embed` writes an index.")
    if path.suffix == ".npy" and (record := companions(path)[1]).is_file():
        return files.read_json(record, KIND, VERSION)
    if not parquet.is_of_kind(path, KIND):
        raise InputError(f"{path} does not say which model made it. Write it with `vlp embed`.")
    about = json.loads(pq.read_schema(path).metadata[KIND.encode()])
    return files.parse_json(json.dumps(about | {"format": KIND}), path, KIND, VERSION)


def read(path: Path) -> Embeddings:
    """Read embeddings of either form, with their other columns."""
    import pyarrow as pa

    about = about_of(path)
    try:
        if path.suffix != ".npy":
            table, vectors = _read_table(path)
        elif table_beside(path).exists():
            table, vectors = _read_table(table_beside(path))
        else:  # The first release wrote only the keys.
            keys = companions(path)[0].read_text("utf-8").splitlines()
            table, vectors = pa.table({"key": keys}), {}
        if path.suffix == ".npy":
            vectors[EMBEDDING] = np.load(path)
        if EMBEDDING not in vectors or len(vectors[EMBEDDING]) != len(table):
            raise ValueError("its keys and its vectors do not go together")
    except (ValueError, OSError, EOFError) as error:
        raise InputError(
            f"{path} is damaged: {first_line(error)}. Embed the data again."
        ) from error
    return Embeddings(about, table, vectors)


def _read_table(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """Read the vectors a batch at a time, so that they are in memory only once."""
    import pyarrow.parquet as pq

    file = pq.ParquetFile(path)
    schema, vectors = file.schema_arrow, {}
    for name in {EMBEDDING, HEAD}.intersection(schema.names):
        width, at = schema.field(name).type.list_size, 0
        vectors[name] = rows = np.empty((file.metadata.num_rows, width), np.float32)
        for batch in file.iter_batches(8192, columns=[name]):
            rows[at : at + len(batch)] = batch[name].flatten().to_numpy().reshape(-1, width)
            at += len(batch)
    return file.read(
        [name for name in schema.names if name not in vectors]
    ).combine_chunks(), vectors
