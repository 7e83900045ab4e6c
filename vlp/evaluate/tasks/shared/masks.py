"""A data set's masks: where they are, which values are classes, and the scores against them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vlp.data.labels.legend import VOID, Legend, names_near, names_of_masks, values_in
from vlp.data.labels.segmentation_maps import CLASS_MEMBER, MaskFolder
from vlp.data.limits import BadSample
from vlp.data.sources.catalog import Entry
from vlp.data.sources.entry_masks import read_mask
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.data.sources.from_shards import LEGEND_FILE
from vlp.errors import InputError, abbreviated
from vlp.evaluate.features.extractor import Selection
from vlp.evaluate.metrics import intervals
from vlp.evaluate.metrics.iou import ious, miou
from vlp.evaluate.settings import EvalSettings
from vlp.utils import console


def with_masks(entries: list[Entry], folder: str | None, flag: str, member: str) -> list[Entry]:
    """Each entry with its file of `folder` as that member, where it has one."""
    if folder is None:
        return entries
    masks, joined = MaskFolder(folder, flag).find([entry.name for entry in entries]), []
    for entry, mask in zip(entries, masks, strict=True):
        members = {name: each for name, each in entry.members.items() if name != member}
        joined.append(replace(entry, members=members | ({member: mask} if mask else {})))
    return joined


class Masked:
    """The images of a data set that have a readable mask, and the values that those hold."""

    def __init__(self, examples: EvalDataset, folder: str | None, flag: str) -> None:
        self.folder = examples.folder
        self._examples, self._masks = examples, (folder, flag)
        self.entries = with_masks(examples.entries, folder, flag, CLASS_MEMBER)
        need_masks(self.entries, examples.source, folder, flag)
        self.first_with: dict[int, str] = {}  # a value, and the first image whose mask has it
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
        return [self.entries[index] for index in selection.indices]

    def unlimited(self) -> "Masked":
        whole = self._examples.unlimited()
        return self if whole is self._examples else Masked(whole, *self._masks)


def need_masks(entries: list[Entry], source: str, folder: str | None, flag: str) -> None:
    if not any(CLASS_MEMBER in entry.members for entry in entries):
        stem = Path(entries[0].name).stem
        mend = f"{folder} has no {stem}.png" if folder else f"Add {flag} DIR"
        raise InputError(f"The images of {source} have no masks. {mend}.")


def given_ignore(settings: EvalSettings) -> list[int] | None:
    return [settings.ignore] if isinstance(settings.ignore, int) else settings.ignore


def ignored_values(settings: EvalSettings) -> set[int]:
    return {VOID, *(given_ignore(settings) or ())}


def legend_of(settings: EvalSettings, sets: Sequence[Masked]) -> Legend:
    """By the flags; else as a build stored it with its shards; else by the names nearby."""
    met = {value: name for each in sets for value, name in each.first_with.items()}
    ignore, stored = given_ignore(settings), sets[0].folder / LEGEND_FILE
    if stored.is_file() and not (settings.classnames or settings.masks):
        found = Legend.parse(stored.read_bytes(), stored).ignoring(ignore or ())
        return refuse_strays(found, met, stored)
    file = settings.classnames or (
        names_of_masks(settings.masks) if settings.masks else names_near(sets[0].folder)
    )

    def met_in_all() -> dict[int, str]:
        met.update(sets[0].unlimited().first_with)
        return met

    return refuse_strays(Legend.of(met, file, ignore, met_in_all), met, file)


def refuse_strays(legend: Legend, met: dict[int, str], source: object) -> Legend:
    """`met` gives an image for each value, and `source` is where the legend comes from."""
    for value in legend.strays(met):
        raise InputError(
            f"The mask of {met[value]} holds the value {value}, and {source} names "
            f"{len(legend):,} classes. Add names, or --ignore {value}."
        )
    return legend


def _pixel_accuracy(counts: np.ndarray) -> float:
    return float(counts[0].sum() / counts[2].sum()) if counts[2].any() else np.nan


def report(by_image: np.ndarray, legend: Legend) -> dict[str, Any]:
    """From each image's `overlaps`."""
    total, names = by_image.sum(0), legend.labels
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
