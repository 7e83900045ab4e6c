"""Random numbers that are a pure function of a key and an index.

No generator holds state, so any rank or worker can draw for any position, in any order. The
mixing function is SplitMix64's, which keeps the draws the same in every NumPy release.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlp.utils.arithmetic import ceil_div

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def key(*parts: int | str) -> int:
    """Hash a seed and what it is used for into a 63-bit number, which names a random stream."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _bits(stream: int, indices: ArrayLike) -> NDArray[np.uint64]:
    return _mix(np.asarray(indices).astype(np.uint64) * _GOLDEN + np.uint64(stream))


def _words(stream: int, positions: ArrayLike, count: int) -> NDArray[np.uint64]:
    steps = np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN
    return _mix(_bits(stream, positions)[:, None] + steps)


def uniform(stream: int, positions: ArrayLike, count: int = 1) -> NDArray[np.float64]:
    """Return (positions, count) numbers in [0, 1)."""
    return (_words(stream, positions, count) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def octets(stream: int, positions: ArrayLike, count: int) -> NDArray[np.uint8]:
    """Return (positions, count) bytes, at an eighth of the cost of as many `uniform` numbers."""
    return _words(stream, positions, ceil_div(count, 8)).view(np.uint8)[:, :count]


def permutation(stream: int, length: int) -> NDArray[np.int64]:
    """Return a random order of the numbers below `length`."""
    # The mix is a bijection, so there are no ties for the sort to break.
    return np.argsort(_bits(stream, np.arange(length))).astype(np.int64)
