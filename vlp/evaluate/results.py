"""An evaluation's result, its file, and the comparison of two results class by class."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlp.errors import InputError, abbreviated
from vlp.models.io.model_folder import RECIPE_FILE
from vlp.models.network import Network
from vlp.utils import console, files
from vlp.utils.typed_result import TypedResult

KIND = "vlp-result"
VERSION = 1
RUN_FOLDER = "evals"

_GAPS_SHOWN = 10
_TIE = 1e-9
_PATHS = ("data", "train", "images", "train_images", "masks", "train_masks", "instance_masks")


class EvalResult(TypedResult):
    """The scores of one model on one data set. A task may add keys of its own, such as `shots`."""

    task: str
    protocol: str
    """The task and its variant, as in `zeroshot/text-encoder`."""
    metrics: dict[str, float]
    """The scores by name, as fractions of 1."""
    intervals: dict[str, Sequence[float]]
    """The low and high ends of the 95% confidence interval, for each score that has one."""
    samples: int
    """How many images, or questions, were scored."""
    rejected: int
    """How many samples could not be used."""
    rejected_by_reason: dict[str, int]
    image_size: int
    model: str
    data: str
    encoded_images: int
    """How many images were encoded, and not read from the feature cache."""
    provenance: dict[str, Any]
    """The settings, versions and digests that are needed to repeat the evaluation."""
    per_class: dict[str, float] | None = None
    """Each class's recall, IoU or average precision, if the task has classes."""
    confusions: list[dict[str, Any]] | None = None
    """A classifier's commonest mistakes, each with its `true` and `predicted` class and `count`."""
    probe: dict[str, Any] | None = None
    """The hyperparameters of a trained probe, including those that were tuned."""


def write(path: Path, result: Mapping[str, Any]) -> None:
    """Write a result as JSON, atomically."""
    files.write_json(path, KIND, VERSION, dict(result))


def read(path: Path) -> EvalResult:
    """Read a result that `write` wrote."""
    result = files.read_json(path, KIND, VERSION)
    if not all(isinstance(result.get(key), dict) for key in ("metrics", "intervals", "provenance")):
        raise InputError(f"{path} is damaged: it lacks its scores. Evaluate the model again.")
    return EvalResult(result)


def setting_of(result: Mapping[str, Any]) -> str:
    """Return a key that is equal for results of one task with the same options and data."""
    provenance = result["provenance"]
    flags = {k: v for k, v in provenance["settings"].items() if k not in (*_PATHS, "image_size")}
    if flags.get("precision") == "fp32":  # It is the same evaluation, whether asked for or not.
        del flags["precision"]
    data_digests = [provenance.get(role, {}).get("digest") for role in ("data", "train")]
    return files.digest(flags, data_digests)[:12]


def data_of(result: Mapping[str, Any]) -> str:
    """Return a key that is equal for results of one task on the same test images."""
    provenance = result["provenance"]
    limit = provenance["settings"].get("limit")
    return files.digest(result["task"], provenance["data"]["digest"], limit)


def keep_with_run(run: Path, result: Mapping[str, Any]) -> None:
    """Store a result in a run's folder, for its report. A read-only run is left alone."""
    if (run / RECIPE_FILE).is_file() and files.is_writable(run):
        name = f"{result['task']}-{setting_of(result)}-{result['image_size']}.json"
        with suppress(PermissionError):
            write(run / RUN_FOLDER / name, result)


def of_run(run: Path) -> list[EvalResult]:
    """Read the results that a run keeps. A damaged one is left out with a warning."""
    kept = []
    for path in sorted((run / RUN_FOLDER).glob("*.json")):
        try:
            kept.append(read(path))
        except InputError as error:
            console.warn(f"A result is left out: {error}")
    return kept


def of_model(run: Path, network: Network) -> list[EvalResult]:
    """Read those of a run's results that were scored with exactly this network's weights."""
    kept = of_run(run)
    digest = kept and network.digest()
    return [result for result in kept if result["provenance"]["model"]["digest"] == digest]


def compare(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Count the classes that the first result wins, loses and ties, and list the largest gaps."""
    ours, theirs = (result.get("per_class") for result in (first, second))
    if not (ours and theirs):
        task = (second if ours else first)["task"]
        raise InputError(f"A result of {task} has no per-class scores to compare.")
    if not (shared := [name for name in ours if name in theirs]):
        raise InputError(
            f"The results share no class: {abbreviated(ours)} against {abbreviated(theirs)}."
        )
    if unshared := sorted(ours.keys() ^ theirs.keys()):
        console.warn(
            f"Only one of the results has, and the comparison leaves out: {abbreviated(unshared)}."
        )
    if first["provenance"]["data"]["digest"] != second["provenance"]["data"]["digest"]:
        console.warn(f"The results are on different data: {first['data']} and {second['data']}.")
    gaps = {name: ours[name] - theirs[name] for name in shared}
    largest = sorted((n for n in shared if abs(gaps[n]) > _TIE), key=lambda n: -abs(gaps[n]))
    return {
        "first": first["model"],
        "second": second["model"],
        "wins": sum(gap > _TIE for gap in gaps.values()),
        "losses": sum(gap < -_TIE for gap in gaps.values()),
        "ties": len(shared) - len(largest),
        "unshared": len(unshared),
        "largest_gaps": [
            {"class": name, "first": ours[name], "second": theirs[name], "gap": gaps[name]}
            for name in largest[:_GAPS_SHOWN]
        ],
    }
