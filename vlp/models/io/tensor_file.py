"""Read a safetensors file or a file of `torch.save`, without running any code."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, serialization

from vlp.errors import InputError, first_line

_NUMPY_CORE = (
    "multiarray.scalar",
    "multiarray._reconstruct",
    "_internal._convert_to_stringdtype_kwargs",
    "records.recarray",
)
# Trainers store such values beside the weights: learning rates, scores, flags and random states.
_PLAIN_VALUES = {
    "numpy": (
        *("ndarray", "dtype", "matrix", "record", "recarray", "rec.recarray", "bool_"),
        *("ma.MaskedArray", "ma.core.MaskedArray", "ma.core._mareconstruct"),
        *sorted({kind.__name__ for kind in np.sctypeDict.values()}),
    ),
    "numpy.core": _NUMPY_CORE,  # This is NumPy 1's name.
    "numpy._core": _NUMPY_CORE,
    "numpy.random": (
        *("_pickle.__randomstate_ctor", "_pickle.__generator_ctor", "_pickle.__bit_generator_ctor"),
        *("_mt19937.MT19937", "_pcg64.PCG64"),
        *("bit_generator.SeedSequence", "bit_generator.__pyx_unpickle_SeedSequence"),
    ),
    "argparse": ("Namespace",),
    "types": ("SimpleNamespace",),
    "pathlib": ("PosixPath", "WindowsPath", "_local.PosixPath", "_local.WindowsPath"),
    "datetime": ("datetime", "date", "timedelta", "timezone"),
    "builtins": ("bytes", "int", "float", "list", "dict", "frozenset", "range", "slice"),
    "torch.torch_version": ("TorchVersion",),
}


class _Unread:
    """The stand-in for a value that is no tensor. Its own class never sees the file's bytes."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_STAND_INS: dict[str, Any] = {
    **{f"{module}.{name}": _Unread for module, names in _PLAIN_VALUES.items() for name in names},
    # torch's reader adds items to plain dicts and lists alone.
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda *_: [],
}


def read(path: Path) -> object:
    """Return a file's content. Tensors and containers are real, and other objects are stand-ins."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        with warnings.catch_warnings(action="ignore"):
            return load_file(path) if is_safetensors else _unpickled(path)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"holds code ({named[1]})"
        elif zipfile.is_zipfile(path) and "Unsupported operand" in str(error):
            cause = "has a pickle protocol that torch cannot read safely"
        else:
            raise InputError(
                f"{path} is no checkpoint file, or is damaged. Check the path."
            ) from error
        raise InputError(
            f"{path} {cause}, and is refused. If you trust it, load it and save its state_dict "
            "alone."
        ) from error
    except InputError:
        raise
    except Exception as error:  # Both readers raise many kinds of error on damaged bytes.
        raise InputError(
            f"{path} is no checkpoint file, or is damaged: {first_line(error)}."
        ) from error


def state_dicts(content: object) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield the tensors of each dict at any depth, with its keys as a prefix such as `a.b.`."""
    waiting = [("", content)]
    seen = set()  # A pickle may hold a container twice, or inside itself.
    for place, value in waiting:
        if not isinstance(value, dict | list | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        items = value.items() if isinstance(value, dict) else list(enumerate(value))
        waiting += [(f"{place}{key}.", each) for key, each in items]
        if tensors := {k: v for k, v in items if isinstance(k, str) and isinstance(v, Tensor)}:
            yield place, tensors


def _unpickled(path: Path) -> object:
    is_archive = zipfile.is_zipfile(path)
    if is_archive:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise InputError(
                    f"{path} is TorchScript, which is code, and is refused. OpenAI's weights load "
                    "by name, as in open_clip:ViT-B-32/openai."
                )
    with _stand_ins():
        return torch.load(path, "cpu", weights_only=True, mmap=is_archive)


@contextmanager
def _stand_ins() -> Iterator[None]:
    """Let torch's safe reader take the stand-ins, also for names that the host has allowed."""
    allowed = serialization.get_safe_globals()
    others = [each for each in allowed if _pickled_name(each) not in _STAND_INS]
    serialization.clear_safe_globals()
    serialization.add_safe_globals([*others, *((v, name) for name, v in _STAND_INS.items())])
    try:
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(allowed)


def _pickled_name(allowed: Any) -> str:
    is_named = isinstance(allowed, tuple)
    return allowed[1] if is_named else f"{allowed.__module__}.{allowed.__qualname__}"
