"""`vlp embed`: each image's features with its key, as Parquet or `.npy`."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from vlp.data.sources.catalog import Entry
from vlp.errors import InputError
from vlp.evaluate.runner import model_identity
from vlp.tools.scan import Scan
from vlp.utils import files

KIND, VERSION = "vlp-embeddings", 1
_LINE_BREAK = re.compile(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # all that splitlines knows
Parts = Iterable[tuple[list[Entry], np.ndarray]]


def companions(out: Path) -> tuple[Path, Path]:
    """A `.npy` file's keys, and its description."""
    return out.with_suffix(".keys.txt"), out.with_suffix(".npy.json")


def check_out(out: Path) -> None:
    """An earlier output is replaced, but no other file."""
    if out.suffix not in (".parquet", ".npy"):
        raise InputError(f"--out {out} must end in .parquet or .npy.")
    if out.suffix == ".npy":
        keys, record = companions(out)
        files.check_replaceable(record, KIND)
        is_ours = record.exists() and record.stat().st_size
        taken = [] if is_ours else [path for path in (out, keys) if path.exists()]
    else:
        taken = [out] if out.exists() and not _is_ours(out) else []
    if taken:
        raise InputError(f"{taken[0]} exists, and is no earlier output. Name another --out.")


def _is_ours(path: Path) -> bool:
    import pyarrow.parquet as pq

    try:
        return KIND.encode() in (pq.read_schema(path).metadata or {})
    except (OSError, ValueError):
        return False


def embed(scan: Scan, out: Path, pooled: bool) -> dict[str, Any]:
    model = scan.extractor.model
    joint = None if pooled else model.network.joint
    width = joint.spec.embed_dim if joint else model.network.image.width
    parts = ((e, (model.image_vectors(f) if joint else f).numpy()) for e, f in scan)
    about = {"features": "embedding" if joint else "pooled", "model": model_identity(model)}
    (_write_npy if out.suffix == ".npy" else _write_parquet)(out, parts, width, about)
    keys = {"keys": str(companions(out)[0])} if out.suffix == ".npy" else {}
    return {"out": str(out), **keys, "width": width, "features": about["features"], **scan.counts()}


def _utf8(text: str | None) -> str | None:
    """The name of a file or of a class's folder may hold other bytes."""
    return text and text.encode(errors="backslashreplace").decode()


def _line(key: str) -> str:
    return _LINE_BREAK.sub(lambda found: ascii(found[0])[1:-1], key) + "\n"


def _write_parquet(out: Path, parts: Parts, width: int, about: dict[str, Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {"key": pa.string(), "caption": pa.string(), "label": pa.string()}
    columns["embedding"] = pa.list_(pa.float32(), width)
    schema = pa.schema(columns, {KIND: json.dumps({"version": VERSION, **about})})
    with files.atomic(out) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for entries, rows in parts:
            table = {
                "key": [_utf8(entry.name) for entry in entries],
                "caption": [_utf8(next(iter(entry.captions), None)) for entry in entries],
                "label": [_utf8(entry.label) for entry in entries],
                "embedding": pa.FixedSizeListArray.from_arrays(rows.ravel(), width),
            }
            writer.write_table(pa.table(table, schema))


def _write_npy(out: Path, parts: Parts, width: int, about: dict[str, Any]) -> None:
    (keys_path, record), count = companions(out), 0
    with (
        files.atomic(out) as scratch,
        files.atomic(keys_path) as keys_scratch,
        scratch.open("wb") as array,
        keys_scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as keys,
    ):
        header: dict[str, Any] = {"descr": "<f4", "fortran_order": False, "shape": (0, width)}
        np.lib.format.write_array_header_1_0(array, header)  # it leaves room for any count
        for entries, rows in parts:
            array.write(rows.astype("<f4").tobytes())
            keys.writelines(_line(entry.name) for entry in entries)
            count += len(entries)
        array.seek(0)
        np.lib.format.write_array_header_1_0(array, header | {"shape": (count, width)})
        files.write_json(record, KIND, VERSION, {"samples": count, **about})
