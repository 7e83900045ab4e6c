"""The function `compare`, which `vlp compare` calls."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlp.errors import InputError
from vlp.evaluate import results
from vlp.studies.results import Comparison
from vlp.utils import host

ResultLike = Mapping[str, Any] | str | os.PathLike[str]


@host.library_call()
def compare(first: ResultLike, second: ResultLike) -> Comparison:
    """Compare two evaluation results class by class.

    Each of `first` and `second` is what `evaluate` returned, or a file that holds such a result.
    A suite keeps one for each of its cells, in `results/`.
    """
    return Comparison(results.compare(_as_result(first), _as_result(second)))


def _as_result(result: ResultLike) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        if not {"task", "model", "data", "provenance"} <= result.keys():
            raise InputError("Give the whole result that `evaluate` returned, or its file.")
        return result
    if not (path := Path(result).expanduser()).is_file():
        raise InputError(f"{path} is not a file. Give a result that `vlp eval` wrote.")
    return results.read(path)
