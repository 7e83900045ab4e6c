"""Results as files, and two of them compared class by class."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from vlp.errors import InputError, abbreviated
from vlp.models.network import Network
from vlp.utils import console, files

KIND, VERSION = "vlp-result", 1
RUN_FOLDER = "evals"
Result = dict[str, Any]

_GAPS, _TIE = 10, 1e-9
_PLACES = ("data", "train", "images", "train_images", "masks", "train_masks", "instance_masks")


def write(path: Path, result: Result) -> None:
    files.write_json(path, KIND, VERSION, result)


def read(path: Path) -> Result:
    found = files.read_json(path, KIND, VERSION)
    if not all(isinstance(found.get(key), dict) for key in ("metrics", "intervals", "provenance")):
        raise InputError(f"{path} is damaged: it lacks its scores. Evaluate the model again.")
    return found


def setting_of(result: Result) -> str:
    """The same for one task with the same flags on the same data."""
    told = result["provenance"]
    flags = {k: v for k, v in told["settings"].items() if k not in _PLACES and k != "image_size"}
    if flags.get("precision") == "fp32":  # It is the same evaluation, whether asked for or not.
        del flags["precision"]
    return files.digest(flags, [told.get(role, {}).get("digest") for role in ("data", "train")])[
        :12
    ]


def data_of(result: Result) -> str:
    """The same for one task on the same test images, whatever its other flags."""
    told = result["provenance"]
    return files.digest(result["task"], told["data"]["digest"], told["settings"].get("limit"))


def keep_with_run(run: Path, result: Result) -> None:
    """So that the run's report can show it. A run that cannot be written to is left alone."""
    if (run / "config.yaml").is_file() and files.is_writable(run):
        name = f"{result['task']}-{setting_of(result)}-{result['image_size']}.json"
        with suppress(PermissionError):
            write(run / RUN_FOLDER / name, result)


def of_run(run: Path) -> list[Result]:
    found = []
    for path in sorted((run / RUN_FOLDER).glob("*.json")):
        try:
            found.append(read(path))
        except InputError as error:
            console.warn(f"A result is left out: {error}")
    return found


def of_model(run: Path, network: Network) -> list[Result]:
    """Those of the run's results that these very weights got."""
    found = of_run(run)
    digest = found and network.digest()
    return [result for result in found if result["provenance"]["model"]["digest"] == digest]


def compare(first: Result, second: Result) -> dict[str, Any]:
    """The classes that the first wins, loses and ties, and the ten largest gaps either way."""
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
            for name in largest[:_GAPS]
        ],
    }
