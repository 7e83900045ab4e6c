"""Find keys in a growing list of arrays, without sorting all of them again for each new one."""

from collections.abc import Sequence

import numpy as np

_ROW_BITS = 32


class KeyIndex:
    """An index of sorted runs. Each is over twice as long as the next, so there are few."""

    def __init__(self) -> None:
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []
        self._arrays = 0

    def extend(self, arrays: Sequence[np.ndarray]) -> None:
        """Add arrays of keys, which are numbered in the order in which they come."""
        keys = list(arrays)
        places = [(n << _ROW_BITS) + np.arange(len(a)) for n, a in enumerate(keys, self._arrays)]
        self._arrays += len(keys)
        if not (count := sum(map(len, keys))):
            return
        while self._runs and len(self._runs[-1][0]) <= 2 * count:
            run_keys, run_places = self._runs.pop()
            keys.append(run_keys)
            places.append(run_places)
            count += len(run_keys)
        joined = np.concatenate(keys)
        order = np.argsort(joined)
        self._runs.append((joined[order], np.concatenate(places)[order]))

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of the array that holds each key, or -1, and its row there."""
        order = np.argsort(keys)  # A search for ascending keys stays in the processor's cache.
        ascending = keys[order]
        found = np.full(len(keys), -1)
        for stored, places in self._runs:
            at = stored.searchsorted(ascending).clip(max=len(stored) - 1)
            hits = stored[at] == ascending
            found[order[hits]] = places[at[hits]]
        return found >> _ROW_BITS, found & (2**_ROW_BITS - 1)
