"""Parquet and Arrow files as one table, with the class names that Hugging Face stores in them."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from vlp.data.labels.class_names import distinct_classes
from vlp.data.sources.cells import Row
from vlp.data.sources.formats import Replay, Table
from vlp.errors import InputError, first_line
from vlp.utils.text_io import open_bytes

PARQUET_MARK = b"PAR1"
ARROW_MARKS = (b"ARRO", b"\xff\xff\xff\xff")

_BATCH_ROWS = 256


def from_parquet(
    paths: Sequence[Path | str], opener: Callable[[Any], IO[bytes]] = open_bytes
) -> Table:
    """Open Parquet or Arrow files as one table. `opener` opens each one's bytes."""
    names: dict[str, None] = {}
    class_names: dict[str, list[str]] = {}
    kinds = []
    for path in paths:
        with _opened(path, opener) as (kind, schema, _):
            kinds.append(kind)
            names |= dict.fromkeys(schema.names)
            for column, classes in _class_labels(_features(schema), ""):
                if class_names.setdefault(column, classes) != classes:
                    raise InputError(
                        f"{path} has other classes in '{column}' than {paths[0]}. Read them apart."
                    )

    def rows(is_light: bool) -> Iterator[Row]:
        for path in paths:
            with _opened(path, opener) as (_, schema, batches):
                light = [each.name for each in schema if "binary" not in str(each.type)]
                every = (row for batch in batches(None) for row in batch.to_pylist())
                if not is_light or len(light) == len(schema):
                    yield from every
                    continue
                # Some rows must show which columns hold images.
                yield from islice(every, _BATCH_ROWS)
                rest = (row for batch in batches(light) for row in batch.to_pylist())
                yield from islice(rest, _BATCH_ROWS, None)

    return Table(
        kinds[0],
        Replay(lambda: enumerate(rows(False), 1)),
        list(names),
        class_names,
        light_rows=Replay(lambda: enumerate(rows(True), 1)),
        img2dataset_format="parquet" if kinds[0] == "Parquet" else None,
    )


@contextmanager
def _opened(
    path: Path | str, opener: Callable[[Any], IO[bytes]]
) -> Iterator[tuple[str, Any, Callable[[list[str] | None], Iterator[Any]]]]:
    """Give a file's kind, its schema, and a function that reads some or all of its columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def arrow_batches(columns: list[str] | None) -> Iterator[Any]:
        file.seek(0)
        if mark == ARROW_MARKS[0]:
            whole = pa.ipc.open_file(file)
            stored = map(whole.get_batch, range(whole.num_record_batches))
        else:
            stored = pa.ipc.open_stream(file)
        for batch in stored:
            for start in range(0, len(batch), _BATCH_ROWS):
                yield (batch if columns is None else batch.select(columns)).slice(
                    start, _BATCH_ROWS
                )

    with opener(path) as file:
        mark = file.read(4)
        file.seek(0)
        if mark == b"vers":
            raise InputError(f"{path} is only a Git LFS pointer. Run `git lfs pull`.")
        kind = "Arrow" if mark in ARROW_MARKS else "Parquet"
        try:
            if kind == "Parquet":
                parquet = pq.ParquetFile(file)
                schema = parquet.schema_arrow
                yield kind, schema, lambda names: parquet.iter_batches(_BATCH_ROWS, columns=names)
            else:
                reader = pa.ipc.open_file if mark == ARROW_MARKS[0] else pa.ipc.open_stream
                yield kind, reader(file).schema, arrow_batches
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{path} is not a whole {kind} file: {first_line(error)}. Fetch it again."
            ) from error


def _features(schema: Any) -> object:
    try:
        return json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}


def _class_labels(feature: object, path: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the path and the names of each `ClassLabel`, which may stand in lists and objects."""
    if isinstance(feature, list):
        feature = {"_type": "List", "feature": next(iter(feature), None)}
    if not isinstance(feature, dict):
        return
    if path and isinstance(feature.get("names"), list):
        yield path, distinct_classes(map(str, feature["names"]))
    elif path and "feature" in feature:
        yield from _class_labels(feature["feature"], path)
    else:
        for name, inner in feature.items():
            yield from _class_labels(inner, f"{path}.{name}" if path else name)
