"""Choose a source's rows by their split and by the values of their fields."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from vlp.data.sources import cells
from vlp.data.sources.cells import Row, simplified
from vlp.data.sources.columns import SPLIT_NAMES
from vlp.data.sources.records import SourceOptions
from vlp.errors import InputError, abbreviated, clipped, did_you_mean, option
from vlp.utils import console

NOT_CHOSEN = "not chosen"

_SPLIT_COLUMN = re.compile("(data|dataset|image|traintest)?split(s|name)?")
# These hold splits only if their values say so.
_VAGUE_COLUMN = re.compile(r"(data|sub|image)?set|partition|phase|usage|stage|fold|column\d+")
# pandas writes 1 as 1.0 in a column that has an empty cell.
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_REMEMBERED_VALUES = 1000


def is_split_column(name: str) -> bool:
    """Return whether this is a usual name for the column that says which split a row is in."""
    return bool(_SPLIT_COLUMN.fullmatch(simplified(name)))


@lru_cache(4096)
def may_hold_splits(name: str) -> bool:
    """Return whether a column of this name may hold splits, as `set` or `subset` may."""
    return is_split_column(name) or bool(_VAGUE_COLUMN.fullmatch(simplified(name)))


def wanted_splits(options: SourceOptions) -> list[str]:
    """Return the names in the option `split`, in lower case."""
    return [_folded(name) for name in (options.split or "").split(",") if name.strip()]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


class RowFilter:
    """The options `split` and `where`, with a tally of the rows that they have met.

    `column` turns a field's name into the source's own. `class_names` lets a value be a class's
    name where the row holds its number.
    """

    def __init__(
        self,
        source: object,
        options: SourceOptions,
        column: Callable[[str], str] = str,
        class_names: Mapping[str, list[str]] | None = None,
    ) -> None:
        self.left_out = 0
        self._source = source
        self._options = options
        self._class_names = class_names or {}
        self._wanted = wanted_splits(options)
        self._conditions: dict[tuple[str, bool], set[str]] = defaultdict(set)
        for condition in options.where:
            if not (match := re.fullmatch(r"(.+?)(!=|==?)(.*)", condition, re.DOTALL)):
                raise InputError(
                    f"{option('where', clipped(condition))} is no condition. Write FIELD=VALUE."
                )
            key = column(match[1].strip()), match[2] != "!="
            self._conditions[key].add(_folded(match[3]))
        self._splits: Counter[str] = Counter()
        self._values: dict[str, set[str]] = {name: set() for name, _ in self._conditions}
        self._fitting = 0

    def keeps(self, row: Row) -> bool:
        """Return whether a row is chosen."""
        return self._fits(row) and self._is_wanted(self._splits_of(row) if self._wanted else [])

    def count(self, row: Row) -> bool:
        """Add a row to the tally, and return whether it is chosen."""
        for name, values in self._values.items():
            if len(values) < _REMEMBERED_VALUES:
                values.update(self._texts(row, name))
        is_kept = False
        if self._fits(row):
            self._fitting += 1
            splits = self._splits_of(row)
            self._splits.update(splits)
            is_kept = self._is_wanted(splits)
        self.left_out += not is_kept
        return is_kept

    def check(self, rows: Iterable[Any] = ()) -> dict[str, int]:
        """Count any more rows, and refuse a choice that nothing fits. Return what is left out."""
        for row in rows:
            if isinstance(row, dict):
                self.count(row)
        self._check_conditions()
        for split in self._wanted:
            if not self._splits:
                raise InputError(
                    f"{self._source} has no column of splits. Leave out {option('split')}, or "
                    f"choose rows with {option('where', 'FIELD=VALUE')}."
                )
            if split not in self._splits:
                hint = did_you_mean(split, (clipped(name, 20) for name in self._splits))
                raise InputError(f"{self._source} has no split '{split}'. {hint}")
        chosen_already = any(may_hold_splits(name) for name, _ in self._conditions)
        if len(self._splits) > 1 and not (self._wanted or chosen_already):
            sizes = (f"{clipped(name, 20)} ({size:,})" for name, size in self._splits.items())
            console.warn(
                f"All splits of {self._source} are read: {abbreviated(sizes, 8)}. "
                f"Choose with {option('split')}."
            )
        return {NOT_CHOSEN: self.left_out} if self.left_out else {}

    def _check_conditions(self) -> None:
        for (name, is_equal), wanted in self._conditions.items():
            met = self._values[name]
            if not met - {""}:
                raise InputError(f"No row of {self._source} has a '{name}' for {option('where')}.")
            if len(met) < _REMEMBERED_VALUES and (unmet := sorted(wanted - met)):
                hint = did_you_mean(unmet[0], (clipped(value, 20) for value in met - {""}))
                message = f"No row of {self._source} has {name}={unmet[0]}. {hint}"
                if is_equal:
                    raise InputError(message)
                console.warn(message)
        if self._conditions and not self._fitting:
            conditions = " and ".join(self._options.where)
            raise InputError(f"No row of {self._source} has {conditions}. Check {option('where')}.")

    def _fits(self, row: Row) -> bool:
        return all(
            wanted.isdisjoint(self._texts(row, name)) != is_equal
            for (name, is_equal), wanted in self._conditions.items()
        )

    def _is_wanted(self, splits: list[str]) -> bool:
        return not self._wanted or any(split in self._wanted for split in splits)

    def _splits_of(self, row: Row) -> list[str]:
        vague = []
        for name in filter(may_hold_splits, row):
            texts = [text for text in self._texts(row, name, one_spelling=True) if text]
            if is_split_column(name):
                return texts
            vague += [text for text in texts if text in SPLIT_NAMES or text in self._wanted]
        return vague[:1]

    def _texts(self, row: Row, name: str, one_spelling: bool = False) -> list[str]:
        """Return a field's values in lower case, in each way in which a person might type them."""
        value = cells.at_path(row, name)
        if value is None:
            value = next((v for key, v in row.items() if simplified(key) == simplified(name)), None)
        classes = self._class_names.get(name, [])
        texts = []
        for item in cells.flattened(value):
            spellings = [str(item), str(cells.json_safe(item))]
            if isinstance(item, float) and item.is_integer():
                spellings.insert(0, str(int(item)))
            elif isinstance(item, str) and (whole := _WHOLE_NUMBER.fullmatch(item)):
                spellings.append(whole[1])
            elif isinstance(item, int) and 0 <= item < len(classes):
                spellings.insert(0, classes[item])
            texts += spellings[:1] if one_spelling else spellings
        return [_folded(text) for text in texts] or [""]
