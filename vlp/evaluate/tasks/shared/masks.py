"""Find a data set's segmentation masks and their classes, and score predictions against them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vlp.data.labels.legend import VOID, Legend, names_near, names_of_masks, values_in
from vlp.data.labels.segmentation_maps import CLASS_MEMBER, MaskFolder
from vlp.data.limits import BadSample
from vlp.data.shards.side_files import CLASS_NAMES_FILE, LEGEND_FILE
from vlp.data.sources.catalog import Entry
from vlp.data.sources.entry_masks import read_mask
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import InputError, abbreviated, option
from vlp.evaluate.features.extractor import Selection
from vlp.evaluate.metrics import intervals
from vlp.evaluate.metrics.iou import ious, miou
from vlp.evaluate.settings import EvalSettings
from vlp.utils import console


def with_masks(entries: list[Entry], folder: str | None, flag: str, member: str) -> list[Entry]:
    """Attach each entry's mask from `folder` as its `member`. `flag` names the folder in errors."""
    if folder is None:
        return entries
    masks = MaskFolder(folder, flag).find([entry.name for entry in entries])
    joined = []
    for entry, mask in zip(entries, masks, strict=True):
        members = {name: each for name, each in entry.members.items() if name != member}
        joined.append(replace(entry, members=members | ({member: mask} if mask else {})))
    return joined


class Masked:
    """The images of a data set that have a readable mask, and the values that the masks hold."""

    def __init__(self, examples: EvalDataset, folder: str | None, flag: str) -> None:
        self.folder = examples.folder
        self.beside = examples.beside
        self.stored_legend = examples.legend
        self._examples = examples
        self._masks = (folder, flag)
        self.entries = with_masks(examples.entries, folder, flag, CLASS_MEMBER)
        need_masks(self.entries, examples.source, folder, flag)
        self.first_with: dict[int, str] = {}
        """For each mask value, the first image whose mask holds it."""
        problems = {}
        with console.progress("reading masks", len(self.entries)) as bar:
            for index, entry in enumerate(self.entries):
                try:
                    for value in values_in(read_mask(entry)):
                        self.first_with.setdefault(value, entry.name)
                except BadSample as problem:
                    problems[index] = problem
                bar.advance()
        self.selection = Selection(examples).without(problems)

    def of(self, selection: Selection) -> list[Entry]:
        """Return a selection's entries, with their masks attached."""
        return [self.entries[index] for index in selection.indices]

    def unlimited(self) -> "Masked":
        """Return the masks of the whole data set, even if a `limit` chose a subset."""
        whole = self._examples.unlimited()
        return self if whole is self._examples else Masked(whole, *self._masks)


def need_masks(entries: list[Entry], source: str, folder: str | None, flag: str) -> None:
    """Refuse a data set in which no image has a mask."""
    if not any(CLASS_MEMBER in entry.members for entry in entries):
        stem = Path(entries[0].name).stem
        hint = f"{folder} has no {stem}.png" if folder else f"Give their folder as {flag}"
        raise InputError(f"The images of {source} have no masks. {hint}.")


def given_ignore(settings: EvalSettings) -> list[int] | None:
    """Return the `ignore` setting as a list, or None if it was not given."""
    return [settings.ignore] if isinstance(settings.ignore, int) else settings.ignore


def ignored_values(settings: EvalSettings) -> set[int]:
    """Return the mask values that are left out of the scores, including void."""
    return {VOID, *(given_ignore(settings) or ())}


def legend_of(settings: EvalSettings, sets: Sequence[Masked]) -> Legend:
    """Return the masks' classes: from the settings, the shards' build, or a nearby file."""
    first_with = {value: name for each in sets for value, name in each.first_with.items()}
    ignore = given_ignore(settings)
    if not settings.masks and (stored := sets[0].stored_legend()):
        if not settings.classnames:
            return refuse_strays(stored.ignoring(ignore or ()), first_with, LEGEND_FILE)
        # Other names do not change which values the build found to be void.
        ignore = [*(ignore or ()), *(set(stored.ignored) - {VOID})] or None
    file = settings.classnames or (
        names_of_masks(settings.masks) if settings.masks else _names_beside(sets[0])
    )

    def values_of_all() -> dict[int, str]:
        first_with.update(sets[0].unlimited().first_with)
        return first_with

    legend = Legend.of(first_with, file, ignore, values_of_all, settings.encoding)
    return refuse_strays(legend, first_with, file)


def _names_beside(images: Masked) -> Path | None:
    file = images.beside(CLASS_NAMES_FILE, above=False)
    return names_near(file.parent) if file else None


def refuse_strays(legend: Legend, met: dict[int, str], source: object) -> Legend:
    """Return the legend, unless a mask holds a value that is none of its classes.

    `met` gives an image for each value, and `source` is where the legend comes from.
    """
    for value in legend.strays(met):
        raise InputError(
            f"The mask of {met[value]} holds the value {value}, and {source} names "
            f"{len(legend):,} classes. Add names, or {option('ignore', value)}."
        )
    return legend


def _pixel_accuracy(counts: np.ndarray) -> float:
    return float(counts[0].sum() / counts[2].sum()) if counts[2].any() else np.nan


def report(by_image: np.ndarray, legend: Legend) -> dict[str, Any]:
    """Return mIoU, pixel accuracy and each class's IoU, from each image's `overlaps`."""
    total = by_image.sum(0)
    names = legend.labels
    if not total[2].any():
        raise InputError(
            f"The test masks hold nothing but the ignored {abbreviated(legend.ignored)}."
        )
    scores = {"miou": miou, "pixel_accuracy": _pixel_accuracy}
    defined = np.flatnonzero(np.isfinite(each_class := ious(total)))
    return {
        "metrics": {name: score(total) for name, score in scores.items()},
        "intervals": {name: intervals.bootstrap(by_image, score) for name, score in scores.items()},
        "classes": len(legend),
        "ignored_values": list(legend.ignored),
        "per_class": {names[index]: float(each_class[index]) for index in defined},
        "per_class_samples": {names[i]: int((by_image[:, 2, i] > 0).sum()) for i in defined},
    }
