"""The feature cache. One folder holds one kind of feature, of one model, view and precision.

Each file holds the keys and features of some images or captions, and is named by their checksum. So
data sets that share images share their features, and an interrupted pass carries on.
"""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from vlp.data.features.key_index import KeyIndex
from vlp.errors import VlpError, option
from vlp.utils import checksums, console, files

VERSION = 2
_FILE_BYTES = 2**28
_FILE_SECONDS = 60
KIND = "features"


def folder_of(weights_digest: str, preprocessing: str, readout: str, precision: str) -> Path:
    """Return the folder of one kind of feature, which is the same in training and evaluation."""
    name = files.digest(VERSION, weights_digest, preprocessing, readout, precision)
    return files.cache_dir(KIND) / name


def bytes_free() -> int:
    """Return the free space on the cache's disk."""
    return shutil.disk_usage(files.cache_dir(KIND)).free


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
        self._waiting: list[tuple[np.ndarray, Tensor]] = []
        self._opened_at = self._written_at = time.monotonic()
        self._forget_files()
        with suppress(OSError):
            os.utime(folder)  # `vlp cache` takes this for the time of its last use.

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Return, for each key, whether its features are stored and intact."""
        return self._find(keys)[0] >= 0

    def held(self, keys: np.ndarray) -> np.ndarray:
        """Do what `holds` does, but look for files only once. A large folder is slow to list."""
        return self._find(keys, looks_again=False)[0] >= 0

    def paths(self, keys: np.ndarray | None = None) -> list[Path]:
        """Return the intact files that hold any of these keys, or by default all of them."""
        if keys is None:
            self._open_new_files()
            keys = np.concatenate([np.zeros(0, np.int64), *(p["keys"] for p in self._parts)])
        part, _ = self._find(keys)
        return [self._paths[number] for number in np.unique(part[part >= 0])]

    def rows(self, keys: np.ndarray) -> Rows:
        """Return the features of these keys, which must all be stored."""
        part, row = self._find(keys)
        if (part < 0).any():
            raise VlpError(f"Features have vanished from {self.folder}. Run the command again.")
        return Rows([each["values"] for each in self._parts], part, row)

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
            with files.atomic(self.folder / f"{_checksum(tensors)}.safetensors") as scratch:
                scratch.write_bytes(save(tensors))

    def check_room(self, needed: int) -> None:
        """Raise an error if the disk has no room for so many more bytes."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise VlpError(
                f"The features need {console.size_text(needed)}, and {self.folder} has "
                f"{console.size_text(free)} free. Set VLP_CACHE to a larger disk, or use "
                f"{option('train_limit')}."
            )

    def _find(self, keys: np.ndarray, looks_again: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return each key's file and row, or -1. A file is checked when it is first needed."""
        part, row = self._index.find(keys)
        may_be_new = (part < 0).any() and (looks_again or not self._has_looked)
        if may_be_new and self._open_new_files():
            part, row = self._index.find(keys)
        needed = np.flatnonzero(np.bincount(part[part >= 0])).tolist()
        unchecked = [number for number in needed if number not in self._checked]
        damaged = [n for n in unchecked if _checksum(self._parts[n]) != self._paths[n].stem]
        self._checked.update(unchecked)
        if not damaged:
            return part, row
        for number in damaged:
            checksums.discard(self._paths[number])
        self._forget_files()
        return self._find(keys, looks_again)

    def _forget_files(self) -> None:
        self._paths: list[Path] = []
        self._parts: list[dict[str, Tensor]] = []
        self._checked: set[int] = set()
        self._index = KeyIndex()
        self._has_looked = False

    def _open_new_files(self) -> bool:
        """Add the files that have appeared, and return whether there were any."""
        known = len(self._parts)
        self._has_looked = True
        for path in sorted({*self.folder.glob("[!.]*.safetensors")} - {*self._paths}):
            try:
                tensors = load_file(path)  # This maps the file and reads nothing.
            except (SafetensorError, OSError):
                tensors = {}
            if tensors.keys() == {"keys", "values"} and tensors["keys"].dtype == torch.int64:
                self._paths.append(path)
                self._parts.append(tensors)
            else:
                checksums.discard(path)
        self._index.extend([part["keys"].numpy() for part in self._parts[known:]])
        return len(self._parts) > known


def _checksum(tensors: dict[str, Tensor]) -> str:
    keys, values = tensors["keys"], tensors["values"]
    layout = f"{values.dtype} {tuple(values.shape)}".encode()
    contents = (each.flatten().view(torch.uint8).numpy() for each in (keys, values))
    return checksums.checksum([layout, *contents])
