"""`embed`: write each image's features with its key, as Parquet or `.npy`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import redacted
from vlp.evaluate.runner import model_identity
from vlp.inference import ModelLike, as_model
from vlp.tools import embedding_files, parquet
from vlp.tools.embedding_files import EMBEDDING, HEAD, OWN_COLUMNS, check_out, companions
from vlp.tools.queries import scanned
from vlp.tools.scan import Scan, ScanOptions, ScanResult, split_options, with_scan
from vlp.utils import host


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
    """Write the features of every image of a source, each with its name and its other columns.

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


def write_features(scan: Scan, out: Path, pooled: bool) -> EmbedResult:
    """Write the features of a scan block by block, in the format that the suffix names."""
    model = scan.extractor.model
    joint, head = None if pooled else model.network.joint, model.network.head
    widths = {EMBEDDING: joint.spec.embed_dim if joint else model.network.image.width}
    widths |= {HEAD: head.weight.shape[1] + 2} if head else {}

    def parts() -> Iterator[tuple[list[Entry], dict[str, np.ndarray]]]:
        for entries, features, vectors in scanned(scan):
            columns = {EMBEDDING: vectors.unit if joint else features, HEAD: vectors.head}
            yield (
                entries,
                {name: rows.numpy() for name, rows in columns.items() if rows is not None},
            )

    about = {
        "features": "embedding" if joint else "pooled",
        "model": model_identity(model) | {"name": redacted(model.name)},
        "source": _source_of(scan.blocks),
    }
    extras = parquet.TypedColumns(
        (each.extras for each in scan.blocks.catalog.entries()), OWN_COLUMNS
    )
    embedding_files.write(out, parts(), widths, extras, about)
    keys = {"keys": str(companions(out)[0])} if out.suffix == ".npy" else {}
    return EmbedResult(
        out=str(out), **keys, width=widths[EMBEDDING], features=about["features"], **scan.counts()
    )


def _source_of(blocks: Blocks) -> dict[str, Any]:
    """Record how the data was read, so that a page of hits can show its images."""

    def from_anywhere(path: str) -> str:
        return str(Path(path).resolve()) if os.path.exists(path) else path

    reading = {name: value for name, value in vars(blocks.options).items() if value}
    reading |= {"images": from_anywhere(reading["images"])} if "images" in reading else {}
    return redacted({"data": from_anywhere(blocks.source), "reading": reading})
