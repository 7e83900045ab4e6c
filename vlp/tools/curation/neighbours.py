"""Find the pairs of vectors with a high cosine, and the groups that such pairs form."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vlp.utils import console
from vlp.utils.extras import imported

MOST_FOR_ALL_PAIRS = 20_000  # Up to here, one product is quicker than building an index.
_NEIGHBOURS = 8
_REDUCED_WIDTH = 64
_CELL_SIZE = 256
_PROBED_CELLS = 12
_MOST_CELLS_TO_SCAN = 16_384
_SAMPLES_FOR_A_CELL = 16
_SLACK = 0.1  # A cosine in the reduced space may be this much lower than the true one.
_ROWS = 16_384


def close_pairs(vectors: np.ndarray, threshold: float) -> np.ndarray:
    """Return (pairs, 2) rows of unit vectors that have this cosine or more.

    Each row is paired with its few nearest only, which is enough to connect a group of any size.
    """
    is_small = len(vectors) <= MOST_FOR_ALL_PAIRS
    pairs = [np.zeros((0, 2), np.int64)]
    for rows, cosines, others in (_among_all if is_small else _by_index)(vectors):
        at, rank = np.nonzero((cosines >= threshold - _SLACK) & (others != rows[:, None]))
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
    import torch

    every = torch.from_numpy(np.array(vectors, np.float32))
    for rows in torch.arange(len(every)).split(1024):
        cosines, others = (every[rows] @ every.T).topk(min(_NEIGHBOURS, len(every)))
        yield rows.numpy(), cosines.numpy(), others.numpy()


def _by_index(vectors: np.ndarray) -> _Found:
    """Search an inverted file whose cells have one size, so that a row's cost hardly grows."""
    faiss = imported("faiss", f"Finding near copies among {len(vectors):,} images", "faiss")
    reduced = _reduced(vectors)
    cells = len(reduced) // _CELL_SIZE
    graph = "_HNSW32" if cells > _MOST_CELLS_TO_SCAN else ""
    index = faiss.index_factory(
        reduced.shape[1], f"IVF{cells}{graph},Flat", faiss.METRIC_INNER_PRODUCT
    )
    index.cp.niter, index.cp.min_points_per_centroid = 4, 1
    index.cp.max_points_per_centroid = _SAMPLES_FOR_A_CELL
    index.nprobe = _PROBED_CELLS
    index.train(reduced)
    index.add(reduced)
    # Rows of one cell probe the same cells, which then stay in the processor's cache.
    lists = index.invlists
    filled = (cell for cell in range(cells) if lists.list_size(cell))
    order = np.concatenate(
        [faiss.rev_swig_ptr(lists.get_ids(c), lists.list_size(c)) for c in filled]
    )
    with console.progress("finding near copies", len(order)) as bar:
        for start in range(0, len(order), _ROWS):
            rows = order[start : start + _ROWS]
            yield rows, *index.search(reduced[rows], _NEIGHBOURS)
            bar.advance(len(rows))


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
