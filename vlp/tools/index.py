"""`open_index`: hold what `embed` wrote in memory, and answer any number of queries on it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

import torch
import torch.nn.functional as F

from vlp.errors import InputError, option
from vlp.inference import ImageLike, LoadOptions, Model, ModelLike, as_model
from vlp.tools import embedding_files
from vlp.tools.clusters import Clusters
from vlp.tools.embedding_files import EMBEDDING, HEAD
from vlp.tools.hits import SearchHit, SearchResult, hit_of
from vlp.tools.queries import THRESHOLD, ImageVectors, Query, WordRules, asked_for, name_of
from vlp.tools.scan import predicting
from vlp.utils import host
from vlp.utils.arguments import check_count


@host.library_call()
def open_index(
    model: ModelLike,
    index: str | os.PathLike[str],
    *,
    approximate: bool = False,
    **load_options: Unpack[LoadOptions],
) -> "Index":
    """Open the `.parquet` or `.npy` file that `embed` wrote with this very model.

    The search is exact. With `approximate`, faiss first narrows millions of images down.
    """
    path = Path(index).expanduser()
    embedding_files.about_of(path)  # A wrong file is refused before the model is loaded.
    loaded = as_model(model, **load_options)
    with predicting(loaded):
        return Index(loaded, path, approximate)


class Index:
    """The vectors and the columns of some images, with the model that encodes the queries."""

    def __init__(self, model: Model, path: Path, approximate: bool = False) -> None:
        self.model, self.path = model, path
        _check_model(model, path, embedding_files.about_of(path)["model"])
        self.about, self._table, stored = embedding_files.read(path)
        rows = torch.from_numpy(stored[EMBEDDING])
        head = torch.from_numpy(stored[HEAD]) if HEAD in stored else None
        is_pooled = self.about["features"] == "pooled"
        if is_pooled and head is None:
            self._vectors = ImageVectors.of(model, rows)
        else:
            to_unit = model.embeddings if model.network.joint else F.normalize
            self._vectors = ImageVectors(to_unit(rows) if is_pooled else rows, head)
        if self._vectors.head is None and model.head_weight is not None:
            raise InputError(f"{path} holds nothing of the model's head. Run `vlp embed` again.")
        # A model with no text tower scores texts by its head alone.
        self._clustered = "unit" if model.network.joint or self._vectors.head is None else "head"
        clustered = getattr(self._vectors, self._clustered)
        self._clusters = Clusters(clustered, path) if approximate and len(rows) else None
        if not self._clusters:
            # Stored column by column, a matrix takes half the time to multiply with one vector.
            unit, head = self._vectors
            self._vectors = ImageVectors(
                unit.T.contiguous().T, None if head is None else head.T.contiguous().T
            )

    def __len__(self) -> int:
        return len(self._table)

    @torch.no_grad()
    def search(
        self,
        text: str | None = None,
        *,
        image: ImageLike | None = None,
        top: int = 10,
        require: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        threshold: float = THRESHOLD,
    ) -> SearchResult:
        """Find the best images for a text or an image. The arguments are those of `search`."""
        check_count("top", top)
        rules = WordRules(self.model, require, exclude, threshold)
        query = Query.of(self.model, asked_for(text, image))
        return SearchResult(
            query=name_of(query.asked), hits=self.hits(query, top, rules), **self.counts()
        )

    def hits(self, query: Query, top: int, rules: WordRules) -> list[SearchHit]:
        """Return the best images for a query that is encoded already."""
        among = None
        own = getattr(query, self._clustered)
        if self._clusters and own is not None and not rules.words:
            among = self._clusters.candidates(own, top)
        matches = query.best(self._vectors, top, rules, among)
        rows = self._table.take([match.row for match in matches]).to_pylist() if matches else []
        hits = []
        for match, row in zip(matches, rows, strict=True):
            key, caption, label = row.pop("key"), row.pop("caption", None), row.pop("label", None)
            columns = {name: value for name, value in row.items() if value is not None}
            hits.append(hit_of(match, key, caption or label, columns))
        return hits

    def counts(self) -> dict[str, Any]:
        """Return the fields of a `ScanResult`."""
        return {"samples": len(self), "rejected": 0, "rejected_by_reason": {}, "encoded_images": 0}


def _check_model(model: Model, path: Path, maker: dict[str, Any]) -> None:
    if maker["digest"] == model.network.digest():
        return
    its_name = maker.get("name", maker["tower"])
    size = maker["preprocessing"]["size"]
    resize = f"add {option('image_size', size)}, " if size != model.view.size else ""
    raise InputError(
        f"{path} was embedded by another model than {model.name}, namely {its_name} "
        f"at {size} px. Name that model as it was then, {resize}or run `vlp embed` again."
    )
