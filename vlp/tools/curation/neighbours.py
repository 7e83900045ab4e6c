"""Find the pairs of vectors with a high cosine, and the groups that such pairs form."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import coo_array, csc_array, csr_array
from scipy.sparse.csgraph import connected_components

from vlp.utils import console
from vlp.utils.extras import imported

MOST_FOR_ALL_PAIRS = 20_000  # Up to here, one product is quicker than building an index.
_NEIGHBOURS = 8
_REDUCED_WIDTH = 64
_CELL_SIZE = 512
_PROBED_CELLS = 24
_MOST_CELLS_TO_SCAN = 16_384
_SAMPLES_FOR_A_CELL = 16
_SLACK = 0.1  # A cosine in the reduced space may be this much lower than the true one.
_ROWS = 16_384
_PRODUCTS = 2**21  # So many cosines stay in the processor's cache.


def close_pairs(vectors: np.ndarray, threshold: float) -> np.ndarray:
    """Return (pairs, 2) rows of unit vectors that have this cosine or more.

    Each row is paired with its few nearest only, which is enough to connect a group of any size.
    """
    is_small, least = len(vectors) <= MOST_FOR_ALL_PAIRS, threshold - _SLACK
    pairs = [np.zeros((0, 2), np.int64)]
    for rows, cosines, others in _among_all(vectors) if is_small else _by_index(vectors, least):
        at, rank = np.nonzero((cosines >= least) & (others != rows[:, None]))
        first, second = rows[at], others[at, rank]
        exact = (vectors[first].astype(np.float32) * vectors[second]).sum(1)
        pairs.append(np.stack([first, second], 1)[exact >= threshold])
    return np.concatenate(pairs)


def groups_of(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return, for each of so many rows, the lowest row that the pairs connect it with."""
    graph = coo_array((np.ones(len(pairs), bool), pairs.T), (count, count))
    labels = connected_components(graph, directed=False)[1]
    return np.unique(labels, return_index=True)[1][labels]


_Found = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]


def _among_all(vectors: np.ndarray) -> _Found:
    every = torch.from_numpy(np.array(vectors, np.float32))
    for rows in torch.arange(len(every)).split(1024):
        cosines, others = (every[rows] @ every.T).topk(min(_NEIGHBOURS, len(every)))
        yield rows.numpy(), cosines.numpy(), others.numpy()


def _by_index(vectors: np.ndarray, least: float) -> _Found:
    """Compare the members of each cell of an inverted file with all the rows that probe it.

    faiss would scan the cells for one row at a time, at a fraction of a matrix product's speed.
    """
    reduced = torch.from_numpy(_reduced(vectors))
    homes, visits = _probes(reduced.numpy())
    with console.progress("finding near copies", visits.shape[1]) as bar:
        for cell in range(visits.shape[1]):
            visitors = visits.indices[visits.indptr[cell] : visits.indptr[cell + 1]]
            members = visitors[homes[visitors] == cell]
            own = reduced[members].T
            step = max(1, _PRODUCTS // max(1, len(members)))
            for start in range(0, len(visitors) if len(members) else 0, step):
                rows = visitors[start : start + step]
                products = reduced.index_select(0, torch.from_numpy(rows)) @ own
                near = (products.amax(1) >= least).numpy()
                cosines, others = products[near].topk(min(_NEIGHBOURS, len(members)))
                yield rows[near], cosines.numpy(), members[others.numpy()]
            bar.advance()


def _probes(reduced: np.ndarray) -> tuple[np.ndarray, csc_array]:
    """Return each row's cell, and a (rows, cells) matrix of the cells that are near it.

    The cells have about one size however many rows there are, so a row's cost hardly grows.
    """
    count, width = reduced.shape
    faiss = imported("faiss", f"Finding near copies among {count:,} images", "faiss")
    cells = max(1, count // _CELL_SIZE)
    graph = "_HNSW32" if cells > _MOST_CELLS_TO_SCAN else ""
    index = faiss.index_factory(width, f"IVF{cells}{graph},Flat", faiss.METRIC_INNER_PRODUCT)
    index.cp.niter, index.cp.min_points_per_centroid = 4, 1
    index.cp.max_points_per_centroid = _SAMPLES_FOR_A_CELL
    index.train(reduced)
    nearest = np.empty((count, min(_PROBED_CELLS, cells)), np.int32)
    for start in range(0, count, _ROWS):
        found = index.quantizer.search(reduced[start : start + _ROWS], nearest.shape[1])[1]
        # A graph may find too few cells, and the nearest then stands for the missing ones.
        nearest[start : start + _ROWS] = np.where(found < 0, found[:, :1], found)
    starts = np.arange(count + 1) * nearest.shape[1]
    visits = csr_array((np.ones(nearest.size, bool), nearest.ravel(), starts), (count, cells))
    return nearest[:, 0].copy(), visits.tocsc()


def _reduced(vectors: np.ndarray) -> np.ndarray:
    """Project the vectors on their main axes, and give them unit length again."""
    sample = np.array(vectors[:: max(1, len(vectors) // _ROWS)], np.float32)
    axes = np.linalg.eigh(sample.T @ sample)[1][:, -_REDUCED_WIDTH:]
    reduced = np.empty((len(vectors), axes.shape[1]), np.float32)
    for start in range(0, len(vectors), _ROWS):
        part = vectors[start : start + _ROWS].astype(np.float32) @ axes
        reduced[start : start + _ROWS] = part / np.linalg.norm(part, axis=1, keepdims=True).clip(
            1e-9
        )
    return reduced
