"""Find keys in a growing list of arrays, at a cost that does not grow with their total length."""

from collections.abc import Sequence

import numpy as np

# A place is an array's number and a row in it, packed into one integer.
_ROW_BITS = 32
_ROW_MASK = 2**_ROW_BITS - 1
# Keys are hashes, so one in 64 has none of these bits, and is a landmark.
_LANDMARK_BITS = 63


class _SortedRuns:
    """Keys and their places in sorted runs. Each is over twice as long as the next."""

    def __init__(self) -> None:
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, keys: list[np.ndarray], places: list[np.ndarray]) -> None:
        if not (count := sum(map(len, keys))):
            return
        while self._runs and len(self._runs[-1][0]) <= 2 * count:
            run_keys, run_places = self._runs.pop()
            keys, places = [*keys, run_keys], [*places, run_places]
            count += len(run_keys)
        joined = np.concatenate(keys)
        order = np.argsort(joined)
        self._runs.append((joined[order], np.concatenate(places)[order]))

    def search(self, keys: np.ndarray) -> np.ndarray:
        order = np.argsort(keys)  # A search for ascending keys stays in the processor's cache.
        ascending = keys[order]
        found = np.full(len(keys), -1)
        for stored, places in self._runs:
            at = stored.searchsorted(ascending).clip(max=len(stored) - 1)
            hits = stored[at] == ascending
            found[order[hits]] = places[at[hits]]
        return found


class KeyIndex:
    """An index that expects keys in the order in which they were stored, as a second pass has them.

    It searches for the landmarks, and looks for the other keys beside those. All keys are sorted
    only when one is not there.
    """

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._landmarks = _SortedRuns()
        self._all = _SortedRuns()
        self._sorted_arrays = 0

    def extend(self, arrays: Sequence[np.ndarray]) -> None:
        """Add arrays of keys, which are numbered in the order in which they come."""
        for array in arrays:
            rows = _landmarks(array)
            self._landmarks.add([array[rows]], [(len(self._arrays) << _ROW_BITS) + rows])
            self._arrays.append(array)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of the array that holds each key, or -1, and its row there."""
        found = self._beside_landmarks(keys)
        if len(rest := np.flatnonzero(found < 0)):
            new = self._arrays[self._sorted_arrays :]
            numbered = enumerate(new, self._sorted_arrays)
            self._all.add(new, [(n << _ROW_BITS) + np.arange(len(array)) for n, array in numbered])
            self._sorted_arrays = len(self._arrays)
            found[rest] = self._all.search(keys[rest])
        return found >> _ROW_BITS, found & _ROW_MASK

    def _beside_landmarks(self, keys: np.ndarray) -> np.ndarray:
        """Return the places that the landmarks predict rightly, and -1 for the other keys."""
        found = np.full(len(keys), -1)
        marks = _landmarks(keys)
        places = self._landmarks.search(keys[marks])
        marks, places = marks[places >= 0], places[places >= 0]
        # Landmarks that lie as far apart in an array as here belong to one stretch.
        firsts = np.flatnonzero(np.diff(places - marks, prepend=-(2**62)))
        if len(firsts) > len(marks) / 2:
            return found  # These keys come in another order.
        starts = np.append(0, marks[firsts[1:] - 1])
        ends = np.append(marks[firsts[1:]], len(keys))
        for first, start, end in zip(firsts, starts, ends, strict=False):
            array = self._arrays[places[first] >> _ROW_BITS]
            shift = (places[first] & _ROW_MASK) - marks[first]
            start, end = max(start, -shift), min(end, len(array) - shift)
            same = start + np.flatnonzero(array[start + shift : end + shift] == keys[start:end])
            found[same] = places[first] - marks[first] + same
        return found


def _landmarks(keys: np.ndarray) -> np.ndarray:
    return np.flatnonzero((keys & _LANDMARK_BITS) == 0)
