"""`embed`: write each image's features with its key, as Parquet or `.npy`."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from vlp.data.sources.catalog import Entry
from vlp.errors import InputError, option
from vlp.evaluate.runner import model_identity
from vlp.inference import ModelLike, as_model
from vlp.tools import parquet
from vlp.tools.scan import Scan, ScanOptions, ScanResult, split_options, with_scan
from vlp.utils import files, host
from vlp.utils.scratch import output

KIND = "vlp-embeddings"
VERSION = 1
_LINE_BREAK = re.compile(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # `splitlines` splits at these.
Parts = Iterable[tuple[list[Entry], np.ndarray]]


class EmbedResult(ScanResult):
    """The file that `embed` wrote, which has one row for each of the `samples`."""

    out: Path
    width: int
    features: Literal["embedding", "pooled"]
    """Whether the rows are unit vectors in the space of the texts, or the tower's own features."""

    @property
    def keys_file(self) -> Path | None:
        """The text file with the key of each row of a `.npy` file. Parquet holds its own keys."""
        return Path(self["keys"]) if "keys" in self else None


@host.library_call()
def embed(
    model: ModelLike,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    pooled: bool = False,
    **options: Unpack[ScanOptions],
) -> EmbedResult:
    """Write the features of every image of a source, each with its name in that source.

    Args:
        model: A loaded model, or anything that `vlp.load` takes.
        data: Shards, or any source that `build_shards` reads.
        out: A file whose name ends in `.parquet` or `.npy`.
        pooled: Write the features before any projection, as for a model with no text tower.
        options: The keywords of `vlp.load`, and those that say how to read `data`.
    """
    loading, reading = split_options(options)
    out_file = Path(out).expanduser()
    check_out(out_file)
    loaded = as_model(model, **loading)
    return with_scan(loaded, data, reading, lambda scan: write_features(scan, out_file, pooled))


def companions(out: Path) -> tuple[Path, Path]:
    """Return the paths of a `.npy` file's keys and of its description."""
    return out.with_suffix(".keys.txt"), out.with_suffix(".npy.json")


def check_out(out: Path) -> None:
    """Refuse an unknown suffix, and refuse to replace any file but an earlier output."""
    if out.suffix not in (".parquet", ".npy"):
        raise InputError(f"{option('out', out)} must end in .parquet or .npy.")
    if out.suffix == ".npy":
        keys, record = companions(out)
        files.check_replaceable(record, KIND)
        is_ours = record.exists() and record.stat().st_size
        taken = [] if is_ours else [path for path in (out, keys) if path.exists()]
    else:
        taken = [out] if out.exists() and not parquet.is_of_kind(out, KIND) else []
    if taken:
        raise InputError(f"{taken[0]} exists, and is no earlier output. Name another file.")


def write_features(scan: Scan, out: Path, pooled: bool) -> EmbedResult:
    """Write the features of a scan block by block, in the format that the suffix names."""
    model = scan.extractor.model
    joint = None if pooled else model.network.joint
    width = joint.spec.embed_dim if joint else model.network.image.width
    parts = (
        (entries, (model.embeddings(features) if joint else features).numpy())
        for entries, features in scan
    )
    about = {"features": "embedding" if joint else "pooled", "model": model_identity(model)}
    write = _write_npy if out.suffix == ".npy" else _write_parquet
    write(out, parts, width, about)
    keys = {"keys": str(companions(out)[0])} if out.suffix == ".npy" else {}
    return EmbedResult(
        out=str(out), **keys, width=width, features=about["features"], **scan.counts()
    )


def _line(key: str) -> str:
    return _LINE_BREAK.sub(lambda match: ascii(match[0])[1:-1], key) + "\n"


def _write_parquet(out: Path, parts: Parts, width: int, about: dict[str, Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {"key": pa.string(), "caption": pa.string(), "label": pa.string()}
    columns["embedding"] = pa.list_(pa.float32(), width)
    schema = pa.schema(columns, {KIND: json.dumps({"version": VERSION, **about})})
    with output(out) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for entries, rows in parts:
            table = {
                "key": [parquet.utf8(entry.name) for entry in entries],
                "caption": [parquet.utf8(next(iter(entry.captions), None)) for entry in entries],
                "label": [parquet.utf8(entry.label) for entry in entries],
                "embedding": pa.FixedSizeListArray.from_arrays(rows.ravel(), width),
            }
            writer.write_table(pa.table(table, schema))


def _write_npy(out: Path, parts: Parts, width: int, about: dict[str, Any]) -> None:
    keys_path, record = companions(out)
    count = 0
    with (
        output(out) as scratch,
        output(keys_path) as keys_scratch,
        scratch.open("wb") as array,
        keys_scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as keys,
    ):
        header: dict[str, Any] = {"descr": "<f4", "fortran_order": False, "shape": (0, width)}
        np.lib.format.write_array_header_1_0(array, header)  # It leaves room for any count.
        for entries, rows in parts:
            array.write(rows.astype("<f4").tobytes())
            keys.writelines(_line(entry.name) for entry in entries)
            count += len(entries)
        array.seek(0)
        np.lib.format.write_array_header_1_0(array, header | {"shape": (count, width)})
        files.write_json(record, KIND, VERSION, {"samples": count, **about})
