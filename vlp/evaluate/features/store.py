"""Features on disk, by image. One folder holds one kind of them, of one model, view and precision.

Each file holds some images' keys and their features, and appears whole. So any data set that
shares images with another shares their features, and a pass that was cut short carries on.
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

from vlp.errors import VlpError
from vlp.models.io.weights import save_weights
from vlp.utils import console, files

VERSION = 1
_FILE_BYTES, _FILE_SECONDS = 2**28, 60


class Rows:
    """Chosen images' features, which stay in their mapped files until they are asked for."""

    def __init__(self, parts: list[Tensor], part: np.ndarray, row: np.ndarray) -> None:
        self._parts, self._part, self._row = parts, part, row
        self.shape = (len(row), *parts[0].shape[1:])

    def __len__(self) -> int:
        return len(self._row)

    def __getitem__(self, index: slice | np.ndarray) -> Tensor:
        """In float32."""
        part, row = self._part[index], self._row[index]
        found, order = torch.empty(len(row), *self.shape[1:]), np.argsort(part, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(part[order])) + 1) if len(row) else []:
            found[places] = self._parts[part[places[0]]][row[places]].float()
        return found

    def subset(self, index: np.ndarray) -> "Rows":
        return Rows(self._parts, self._part[index], self._row[index])


class FeatureStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parts: dict[Path, dict[str, Tensor]] = {}
        self._waiting: list[tuple[np.ndarray, Tensor]] = []
        self._opened_at = self._written_at = time.monotonic()

    def holds(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self._keys())

    def rows(self, keys: np.ndarray) -> Rows:
        stored = self._keys()
        order = np.argsort(stored, kind="stable")
        places = order[np.searchsorted(stored, keys, sorter=order)]
        parts = [part["values"] for part in self._parts.values()]
        starts = np.cumsum([0, *map(len, parts)])
        part = np.searchsorted(starts, places, "right") - 1
        return Rows(parts, part, places - starts[part])

    def add(self, keys: np.ndarray, values: Tensor) -> None:
        self._waiting.append((keys, values))
        is_large = sum(each.nbytes for _, each in self._waiting) >= _FILE_BYTES
        # A kill loses a tenth of the work at most, and a long pass makes few files.
        now = time.monotonic()
        if is_large or now - self._written_at > min(_FILE_SECONDS, (now - self._opened_at) / 10):
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._written_at = self._waiting, [], time.monotonic()
        if waiting:
            keys, values = zip(*waiting, strict=True)
            tensors = {"keys": torch.from_numpy(np.concatenate(keys)), "values": torch.cat(values)}
            with files.atomic(self.folder / f"{uuid.uuid4().hex}.safetensors") as scratch:
                save_weights(tensors, scratch)

    def check_room(self, needed: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise VlpError(
                f"The features need {console.size_text(needed)}, and {self.folder} has "
                f"{console.size_text(free)} free. Set VLP_CACHE to a larger disk, or use "
                "--train-limit."
            )

    def _keys(self) -> np.ndarray:
        for path in sorted({*self.folder.glob("[!.]*.safetensors")} - self._parts.keys()):
            try:
                self._parts[path] = load_file(path)  # mapped, not read
            except (SafetensorError, OSError):
                console.warn(f"The cached features in {path} are damaged, and are made again.")
                path.unlink(missing_ok=True)
        keys = [part["keys"].numpy() for part in self._parts.values()]
        return np.concatenate([np.zeros(0, np.int64), *keys])
