"""A run's cached features, which any worker looks up one sample at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file


class FeatureTable:
    """Some checked files of a store, with their keys sorted. It takes 16 bytes for each key."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = sorted(paths)
        parts = [load_file(path) for path in self._paths]  # This maps them, and reads nothing.
        self._values = [part["values"].numpy() for part in parts]
        self._starts = np.cumsum([0, *map(len, self._values)])
        keys = np.concatenate([np.zeros(0, np.int64), *(part["keys"].numpy() for part in parts)])
        # Of two rows with one key, every rank must take the same.
        self._places = np.argsort(keys, kind="stable")
        self._keys = keys[self._places]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._paths,)

    def get(self, key: int) -> np.ndarray | None:
        """Return a key's features, or None if it has none."""
        at = self._keys.searchsorted(key)
        if at == len(self._keys) or self._keys[at] != key:
            return None
        place = self._places[at]
        part = self._starts.searchsorted(place, "right") - 1
        return self._values[part][place - self._starts[part]]
