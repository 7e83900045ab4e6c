"""Approximate search among millions of vectors, by faiss's inverted file."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlp.utils import checksums, console, files
from vlp.utils.extras import imported

KIND = "search"
_VERSION = 1
_PROBED_SHARE = 0.1
_SAMPLES_FOR_A_CLUSTER = 40
_CANDIDATES_FOR_A_HIT = 20


class Clusters:
    """Vectors at a byte for each number, in clusters of which a query visits the nearest tenth."""

    def __init__(self, vectors: Tensor, source: Path) -> None:
        """Cluster the vectors of the file `source`, or read their clusters from the cache."""
        faiss = imported("faiss", "An approximate search", "faiss")
        status = source.stat()
        identity = [str(source.resolve()), status.st_size, status.st_mtime_ns, vectors.shape]
        path = files.cache_dir(KIND) / f"{files.digest(_VERSION, identity)}.faiss"
        if checksums.keep_if_intact(path):
            self._index = faiss.deserialize_index(np.fromfile(path, np.uint8))
        else:
            console.note(f"Clustering {len(vectors):,} vectors, once for this file")
            count = max(1, min(math.isqrt(len(vectors)), len(vectors) // _SAMPLES_FOR_A_CLUSTER))
            index = faiss.index_factory(
                vectors.shape[1], f"IVF{count},SQ8", faiss.METRIC_INNER_PRODUCT
            )
            index.cp.min_points_per_centroid = 1
            index.cp.max_points_per_centroid = _SAMPLES_FOR_A_CLUSTER
            index.train(vectors.numpy())
            index.add(vectors.numpy())
            checksums.write(path, faiss.serialize_index(index).tobytes())
            self._index = index
        self._index.nprobe = max(8, math.ceil(_PROBED_SHARE * self._index.nlist))

    def candidates(self, query: Tensor, hits: int) -> Tensor:
        """Return rows whose product with the query is high, enough to choose so many hits from."""
        count = min(self._index.ntotal, _CANDIDATES_FOR_A_HIT * max(10, hits))
        (rows,) = self._index.search(query[None].contiguous().numpy(), count)[1]
        return torch.from_numpy(rows[rows >= 0])
