"""The feature cache. One folder holds one kind of feature, of one model, view and precision.

Each file holds the keys and features of some images, and is written atomically. So data sets that
share images share their features, and an interrupted pass carries on where it stopped.
"""

import shutil
import time
import uuid
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vlp.errors import VlpError, option
from vlp.models.io.weights import save_weights
from vlp.utils import console, files

VERSION = 1
_FILE_BYTES = 2**28
_FILE_SECONDS = 60


class Rows:
    """The features of chosen images, which stay in memory-mapped files until they are indexed."""

    def __init__(self, parts: list[Tensor], part: np.ndarray, row: np.ndarray) -> None:
        self._parts = parts
        self._part = part
        self._row = row
        self.shape = (len(row), *parts[0].shape[1:])

    def __len__(self) -> int:
        return len(self._row)

    def __getitem__(self, index: slice | np.ndarray) -> Tensor:
        """Read these rows as float32."""
        part = self._part[index]
        row = self._row[index]
        features = torch.empty(len(row), *self.shape[1:])
        order = np.argsort(part, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(part[order])) + 1) if len(row) else []:
            features[places] = self._parts[part[places[0]]][row[places]].float()
        return features

    def subset(self, index: np.ndarray) -> "Rows":
        """Return some of the rows, without reading them."""
        return Rows(self._parts, self._part[index], self._row[index])


class FeatureStore:
    """A folder of cached features, which are looked up by each image's key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parts: dict[Path, dict[str, Tensor]] = {}
        self._waiting: list[tuple[np.ndarray, Tensor]] = []
        self._opened_at = self._written_at = time.monotonic()

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Return, for each key, whether its features are stored."""
        return np.isin(keys, self._keys())

    def rows(self, keys: np.ndarray) -> Rows:
        """Return the features of these keys, which must all be stored."""
        stored = self._keys()
        order = np.argsort(stored, kind="stable")
        places = order[np.searchsorted(stored, keys, sorter=order)]
        parts = [part["values"] for part in self._parts.values()]
        starts = np.cumsum([0, *map(len, parts)])
        part = np.searchsorted(starts, places, "right") - 1
        return Rows(parts, part, places - starts[part])

    def add(self, keys: np.ndarray, values: Tensor) -> None:
        """Queue features for writing, and write them if enough bytes or time have gathered."""
        self._waiting.append((keys, values))
        is_large = sum(each.nbytes for _, each in self._waiting) >= _FILE_BYTES
        # A kill loses a tenth of the work at most, and a long pass makes few files.
        now = time.monotonic()
        if is_large or now - self._written_at > min(_FILE_SECONDS, (now - self._opened_at) / 10):
            self.flush()

    def flush(self) -> None:
        """Write the queued features to a new file."""
        waiting = self._waiting
        self._waiting = []
        self._written_at = time.monotonic()
        if waiting:
            keys, values = zip(*waiting, strict=True)
            tensors = {"keys": torch.from_numpy(np.concatenate(keys)), "values": torch.cat(values)}
            with files.atomic(self.folder / f"{uuid.uuid4().hex}.safetensors") as scratch:
                save_weights(tensors, scratch)

    def check_room(self, needed: int) -> None:
        """Raise an error if the disk has no room for so many more bytes."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise VlpError(
                f"The features need {console.size_text(needed)}, and {self.folder} has "
                f"{console.size_text(free)} free. Set VLP_CACHE to a larger disk, or use "
                f"{option('train_limit')}."
            )

    def _keys(self) -> np.ndarray:
        for path in sorted({*self.folder.glob("[!.]*.safetensors")} - self._parts.keys()):
            try:
                self._parts[path] = load_file(path)  # This maps the file and reads nothing.
            except (SafetensorError, OSError):
                console.warn(f"The cached features in {path} are damaged, and are made again.")
                path.unlink(missing_ok=True)
        keys = [part["keys"].numpy() for part in self._parts.values()]
        return np.concatenate([np.zeros(0, np.int64), *keys])
