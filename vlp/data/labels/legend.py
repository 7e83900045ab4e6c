"""Which values of a set of masks are classes, what they are called, and which are ignored."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np

from vlp.data.labels.class_names import distinct_classes, read_names
from vlp.data.shards.side_files import CLASS_NAMES_FILE
from vlp.errors import InputError, abbreviated, option
from vlp.utils import console, files

KIND = "vlp-masks"
VERSION = 1
VOID = 255
_VOID_16_BITS = 2**16 - 1
_ADE20K_CLASSES = 150


@dataclass(frozen=True)
class Legend:
    """The classes of a set of masks: their pixel values, their names, and the void values."""

    values: tuple[int, ...]  # Each class has this value in the masks.
    names: tuple[str, ...] | None
    ignored: tuple[int, ...]

    @classmethod
    def of(
        cls,
        met: Collection[int],
        file: str | Path | None,
        ignore: Collection[int] | None,
        met_in_all: Callable[[], Iterable[int]] = tuple,
        encoding: str | None = None,
    ) -> Self:
        """Make a legend from the values `met` in some masks, and from any file of names.

        `met_in_all` reads every mask, and is called only if that is needed. `strays` gives the
        values that the legend leaves out.
        """
        names = read_names(file, encoding) if file else []
        met = set(met)
        # In a 16-bit mask, 255 is a class like any other.
        ignored = {_VOID_16_BITS if max(len(names), *met) > VOID else VOID, *(ignore or ())}
        if file is None:
            return cls(tuple(sorted(met - ignored)), None, tuple(sorted(ignored)))._checked()
        if isinstance(names, dict) and all(key.removeprefix("-").isdecimal() for key in names):
            by_value = {int(key): name for key, name in names.items() if key.isdecimal()}
            by_value = {value: name for value, name in by_value.items() if value not in ignored}
        else:
            names = list(names.values()) if isinstance(names, dict) else names
            # The highest value tells where the names start, so seek it in all masks.
            if len(names) not in met:
                met.update(met_in_all())
            ignored |= _unnamed_void(len(names), met, file) if ignore is None else set()
            by_value = _in_order(names, ignored, max(met - {VOID, _VOID_16_BITS}, default=0))
        spoken = distinct_classes(name.replace("_", " ") for name in by_value.values())
        return cls(tuple(by_value), tuple(spoken), tuple(sorted(ignored)))._checked()

    @classmethod
    def numbered(cls, classes: int, ignore: Collection[int]) -> Self:
        """Make a legend whose classes are the lowest values that are not ignored."""
        ignored = {_VOID_16_BITS if classes > VOID else VOID, *ignore}
        values = [value for value in range(classes + len(ignored)) if value not in ignored]
        return cls(tuple(values[:classes]), None, tuple(sorted(ignored)))

    @classmethod
    def parse(cls, text: str | bytes, where: object) -> Self:
        """Read what `text` wrote. Messages call its file `where`."""
        stored = files.parse_json(text, where, KIND, VERSION)
        try:
            values, ignored = (tuple(map(int, stored[key])) for key in ("values", "ignored"))
            return cls(values, stored["names"] and tuple(stored["names"]), ignored)._checked()
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{where} is damaged. Build the shards again.") from error

    def text(self) -> str:
        """Return the legend as the JSON that is stored beside shards."""
        return json.dumps({"format": KIND, "version": VERSION, **asdict(self)}) + "\n"

    def ignoring(self, more: Collection[int]) -> Self:
        """Return a legend in which these values are void too."""
        kept = [index for index, value in enumerate(self.values) if value not in more]
        return replace(
            self,
            values=tuple(self.values[index] for index in kept),
            names=self.names and tuple(self.names[index] for index in kept),
            ignored=tuple(sorted({*self.ignored, *more})),
        )._checked()

    def _checked(self) -> Self:
        if len(self.values) < 2:
            raise InputError(
                f"The masks hold under two classes beside the ignored {abbreviated(self.ignored)}. "
                "Store the classes as 0, 1, 2 and so on."
            )
        return self

    def __len__(self) -> int:
        return len(self.values)

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes' names, or their values as text where they have no names."""
        return self.names or tuple(map(str, self.values))

    def strays(self, met: Iterable[int]) -> list[int]:
        """Return the values that are neither a class nor ignored."""
        return sorted(set(met).difference(self.values, self.ignored))

    def numbers(self, mask: np.ndarray) -> np.ndarray:
        """Turn a mask's values into class numbers. Void gets the number after the last."""
        table = np.full(max(*self.values, int(mask.max())) + 1, len(self), np.int16)
        table[list(self.values)] = np.arange(len(self))
        return table[mask]


def values_in(mask: np.ndarray) -> list[int]:
    """Return a mask's distinct values, in ascending order."""
    return np.flatnonzero(np.bincount(mask.ravel())).tolist()


def names_near(*folders: Path) -> Path | None:
    """Return the first `classnames.txt` in these folders, and note which it is."""
    file = next((path for each in folders if (path := each / CLASS_NAMES_FILE).is_file()), None)
    if file:
        console.note(f"The class names come from {file}.")
    return file


def names_of_masks(folder: str) -> Path | None:
    """Find a `classnames.txt` in the folder of masks, or up to two folders above it."""
    path = Path(folder).expanduser().absolute()
    return names_near(path, *path.parents[:2])


def _in_order(names: list[str], ignored: set[int], highest: int) -> dict[int, str]:
    """Give names to ascending values. A list with a name for every value names the void too."""
    skipped = set() if len(names) == highest + 1 else ignored
    named = dict(zip((value for value in count() if value not in skipped), names, strict=False))
    for value in sorted(named.keys() & ignored):
        console.note(f"'{named.pop(value)}' is taken for the name of the ignored value {value}.")
    return named


def _unnamed_void(names: int, met: set[int], file: object) -> set[int]:
    """Guess the void value where N names for the values 0 to N leave one end unnamed."""
    if names not in met or names == VOID:
        return set()
    void = 0 if names == _ADE20K_CLASSES or 0 not in met else names
    console.warn(
        f"{file} has {names:,} names for the values 0 to {names}, so {void} is taken for void. "
        f"If it is {names - void}, add that value to {option('ignore')}."
    )
    return {void}
