"""A data set's masks: where they are, which values are classes, and the IoU against them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from vlp import console
from vlp.data import label_maps
from vlp.data.catalog import Entry
from vlp.data.examples import Examples
from vlp.data.label_maps import CLASS_MEMBER, MaskFolder
from vlp.data.limits import Unusable
from vlp.data.sources.records import distinct_classes
from vlp.errors import InputError, some
from vlp.evaluate import intervals
from vlp.evaluate.class_names import read_names
from vlp.evaluate.features import Selection
from vlp.evaluate.settings import EvalSettings

VOID, _VOID_16_BITS = 255, 2**16 - 1
_ADE20K_CLASSES = 150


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

    def __init__(self, examples: Examples, folder: str | None, flag: str) -> None:
        self.folder = examples.folder
        self._examples, self._masks = examples, (folder, flag)
        self.entries = with_masks(examples.entries, folder, flag, CLASS_MEMBER)
        need_masks(self.entries, examples.source, folder, flag)
        self.first_with: dict[int, str] = {}  # a value, and the first image whose mask has it
        problems = {}
        with console.progress("reading masks", len(self.entries)) as bar:
            for index, entry in enumerate(self.entries):
                try:
                    for value in np.flatnonzero(np.bincount(label_maps.read(entry).ravel())):
                        self.first_with.setdefault(int(value), entry.name)
                except Unusable as problem:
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


def ignored_values(settings: EvalSettings, void: int = VOID) -> set[int]:
    given = [settings.ignore] if isinstance(settings.ignore, int) else settings.ignore or []
    return {void, *given}


@dataclass(frozen=True)
class Legend:
    values: tuple[int, ...]  # of each class, in the masks
    names: tuple[str, ...] | None
    ignored: tuple[int, ...]

    @classmethod
    def of(cls, settings: EvalSettings, sets: Sequence[Masked]) -> "Legend":
        met = {value: name for each in sets for value, name in each.first_with.items()}
        file = settings.classnames or _names_nearby(settings, sets)
        names = read_names(file) if file else []
        ignored = ignored_values(settings)
        if len(names) > VOID or max(met) > VOID:  # then 255 is a class like any other
            ignored = ignored_values(settings, _VOID_16_BITS)
        if file is None:
            return cls(tuple(sorted(met.keys() - ignored)), None, tuple(sorted(ignored)))._checked()
        if isinstance(names, dict) and all(key.isdecimal() for key in names):
            by_value = {int(key): name for key, name in names.items() if int(key) not in ignored}
        else:
            names = list(names.values()) if isinstance(names, dict) else names
            if len(names) not in met:  # the highest value tells where names start: seek it in all
                met |= sets[0].unlimited().first_with
            ignored |= _unnamed_void(len(names), met, file) if settings.ignore is None else set()
            by_value = _in_order(names, ignored, max(met.keys() - {VOID, _VOID_16_BITS}, default=0))
        if stray := sorted(met.keys() - by_value.keys() - ignored):
            raise InputError(
                f"The mask of {met[stray[0]]} holds the value {stray[0]}, and {file} names "
                f"{len(by_value):,} classes. Add names, or --ignore {stray[0]}."
            )
        spoken = distinct_classes(name.replace("_", " ") for name in by_value.values())
        return cls(tuple(by_value), tuple(spoken), tuple(sorted(ignored)))._checked()

    def _checked(self) -> "Legend":
        if len(self.values) < 2:
            raise InputError(
                f"The masks hold under two classes beside the ignored {some(self.ignored)}. Store "
                "the classes as 0, 1, 2 and so on."
            )
        return self

    def __len__(self) -> int:
        return len(self.values)

    def numbers(self, mask: np.ndarray) -> np.ndarray:
        """Class numbers. An ignored pixel gets the one after the last."""
        table = np.full(max(*self.values, mask.max()) + 1, len(self), np.int16)
        table[list(self.values)] = np.arange(len(self))
        return table[mask]


def _in_order(names: list[str], ignored: set[int], highest: int) -> dict[int, str]:
    """A list that ends at the masks' highest value names the void too."""
    skipped = set() if len(names) == highest + 1 else ignored
    named = dict(zip((value for value in count() if value not in skipped), names, strict=False))
    for value in sorted(named.keys() & ignored):
        console.note(f"'{named.pop(value)}' is taken for the name of the ignored value {value}.")
    return named


def _names_nearby(settings: EvalSettings, sets: Sequence[Masked]) -> Path | None:
    folder = Path(settings.masks).expanduser().absolute() if settings.masks else None
    places = [folder, *folder.parents[:2]] if folder else [sets[0].folder]
    found = next((p for place in places if (p := place / "classnames.txt").is_file()), None)
    if found:
        console.note(f"The class names come from {found}.")
    return found


def _unnamed_void(names: int, met: dict[int, str], file: object) -> set[int]:
    """N names for the values 0 to N leave one end unnamed, and that one is void."""
    if names not in met or names == VOID:
        return set()
    void = 0 if names == _ADE20K_CLASSES or 0 not in met else names
    console.warn(
        f"{file} has {names:,} names for the values 0 to {names}, so {void} is taken for void. "
        f"If it is {names - void}, add --ignore {names - void}."
    )
    return {void}


def overlaps(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """(3, classes): one image's right, predicted and true pixels. Void pixels count nowhere."""
    predicted, truth = predicted[truth < classes], truth[truth < classes]
    parts = truth[predicted == truth], predicted, truth
    return np.stack([np.bincount(part, minlength=classes + 1)[:classes] for part in parts])


def ious(counts: np.ndarray) -> np.ndarray:
    """Of each class; NaN for one that is neither true nor predicted anywhere."""
    union = counts[1] + counts[2] - counts[0]
    return np.where(union > 0, counts[0] / union.clip(min=1), np.nan)


def miou(counts: np.ndarray) -> float:
    return float(np.nanmean(ious(counts))) if counts[2].any() else np.nan


def _pixel_accuracy(counts: np.ndarray) -> float:
    return float(counts[0].sum() / counts[2].sum()) if counts[2].any() else np.nan


def report(by_image: np.ndarray, legend: Legend) -> dict[str, Any]:
    """From each image's `overlaps`."""
    total, names = by_image.sum(0), legend.names or tuple(map(str, legend.values))
    if not total[2].any():
        raise InputError(f"The test masks hold nothing but the ignored {some(legend.ignored)}.")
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
