"""The rules of a filter that need no model: on keys, fields, captions and images."""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from vlp.data.shards.selection import KeyList, names_of
from vlp.data.sources.catalog import Entry
from vlp.data.sources.cells import at_path, plain_text
from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import InputError, did_you_mean, option
from vlp.text import words
from vlp.tools.curation import caption_kinds
from vlp.tools.curation.decisions import UNREADABLE, Decisions
from vlp.tools.curation.survey import Survey
from vlp.utils.arguments import check_count

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_RULE = re.compile(rf"\s*([^<>=!]+?)\s*({'|'.join(_OPERATORS)})\s*(.*?)\s*")
_MOST_FIELD_RULES = 100


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


@dataclass(frozen=True)
class FieldRule:
    """A condition on one field of a sample's JSON or row, such as `similarity>=0.28`."""

    field: str
    sign: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a rule, or raise an error that shows its form."""
        named = option("rule", f"'{text}'")
        if not (match := _RULE.fullmatch(text)):
            raise InputError(
                f"{named} is no rule. Write a field, a sign and a value: 'score>=0.5'."
            )
        if match[2][0] in "<>" and _number(match[3]) is None:
            raise InputError(f"{named} orders by '{match[3]}', which is no number.")
        return cls(*match.groups())

    def holds(self, entry: Entry) -> bool | None:
        """Whether a sample meets the rule, or None if it has no such value."""
        fields = entry.extras | ({"label": entry.label} if entry.label else {})
        if (value := at_path(fields, self.field)) in (None, ""):
            return None
        is_order = self.sign[0] in "<>"
        # A text such as a product's code is compared as it is written, with its zeros.
        if is_order or (type(value) in (int, float) and _number(self.value) is not None):
            number = _number(value)
            return None if number is None else _OPERATORS[self.sign](number, float(self.value))
        return _OPERATORS[self.sign](plain_text(value).casefold(), self.value.casefold())


@dataclass(frozen=True)
class Rules:
    """The rules that need no model. `filter_shards` describes each."""

    keys: str | None = None
    drop_keys: str | None = None
    rule: tuple[str, ...] = ()
    drop_junk: tuple[str, ...] = ()
    min_words: int | None = None
    max_words: int | None = None
    max_repeats: int | None = None
    scripts: tuple[str, ...] = ()
    min_side: int | None = None
    max_aspect: float | None = None
    drop_unreadable: bool = False
    drop_blank: bool = False
    drop_identical: bool = False
    drop_shared: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("min_words", "max_words", "max_repeats", "min_side"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count)
        if self.max_aspect is not None and not (_number(self.max_aspect) or 0) >= 1:
            raise InputError(f"{option('max_aspect', self.max_aspect)} must be 1 or more.")
        choices = {"drop_junk": caption_kinds.JUNK_KINDS, "scripts": caption_kinds.SCRIPTS}
        for name, known in choices.items():
            for each in sorted({*getattr(self, name)} - {*known}):
                raise InputError(f"{option(name)} has no '{each}'. {did_you_mean(each, known)}")
        if len([*map(FieldRule.parse, self.rule)]) > _MOST_FIELD_RULES:
            raise InputError(f"Give {option('rule')} at most {_MOST_FIELD_RULES} times.")

    @property
    def read_captions(self) -> bool:
        """Whether any rule is on the captions."""
        return any((self.drop_junk, self.min_words, self.max_words, self.max_repeats, self.scripts))

    def apply(self, decisions: Decisions) -> None:
        """Drop what the rules drop. Each reads the source only if it is in use."""
        survey = decisions.survey
        if self.keys:
            decisions.drop(~_listed(survey, self.keys), "not in the list")
        if self.drop_keys:
            decisions.drop(_listed(survey, self.drop_keys), "in the list")
        for text in self.rule:
            _apply_field_rule(decisions, text)
        self._on_captions(decisions)
        self._on_images(decisions)

    def _on_captions(self, decisions: Decisions) -> None:
        survey = decisions.survey

        def each(measure: Callable[[str], Any], kind: Any = bool) -> np.ndarray:
            return np.fromiter(map(measure, survey.captions()), kind)

        if self.drop_junk:
            codes = {kind: code for code, kind in enumerate(self.drop_junk, 1)}
            kinds = each(lambda text: codes.get(caption_kinds.junk_kind(text) or "", 0), np.uint8)
            for kind, code in codes.items():
                decisions.drop_captions(kinds == code, f"junk: {kind}")
        if self.min_words or self.max_words:
            lengths = each(lambda text: len(words.split(text)), np.int32)
            decisions.drop_captions(lengths < (self.min_words or 0), "too few words")
            decisions.drop_captions(lengths > (self.max_words or np.inf), "too many words")
        if self.max_repeats:
            decisions.drop_captions(survey.repeats > self.max_repeats, "repeated caption")
        if self.scripts:
            is_other = each(lambda text: caption_kinds.script_of(text) not in self.scripts)
            decisions.drop_captions(is_other, "another script")

    def _on_images(self, decisions: Decisions) -> None:
        survey = decisions.survey
        uses = (
            self.min_side,
            self.max_aspect,
            self.drop_blank,
            self.drop_identical,
            self.drop_shared,
        )
        if not (any(uses) or self.drop_unreadable):
            return
        images = survey.images
        decisions.drop(images["width"] == 0, UNREADABLE)
        decisions.drop(survey.shorter_sides < (self.min_side or 0), "tiny image")
        decisions.drop(survey.aspects > (self.max_aspect or np.inf), "extreme shape")
        decisions.drop(images["blank"] & self.drop_blank, "blank image")
        for source in self.drop_shared:
            with Blocks(source) as blocks:
                is_shared = np.isin(images["key"], Survey(blocks).images["key"])
            decisions.drop(is_shared, "shared with another set")
        if self.drop_identical:
            decisions.drop(all_but_best(images["key"], decisions.kept), "identical image")


def all_but_best(groups: np.ndarray, *merits: np.ndarray) -> np.ndarray:
    """Flag all of each group but its best, by the merits in turn, and then its first."""
    order = np.lexsort([-np.asarray(merit, np.float64) for merit in reversed(merits)])
    flags = np.ones(len(groups), bool)
    flags[order[np.unique(groups[order], return_index=True)[1]]] = False
    return flags


def names_of_entry(entry: Entry) -> Iterable[str]:
    """List all that a list of keys may call a sample by."""
    origin = entry.origin
    return names_of(entry.name, entry.extras, *((origin.shard_name, origin.key) if origin else ()))


def _listed(survey: Survey, file: str) -> np.ndarray:
    listed = KeyList(Path(file).expanduser())
    flags = np.fromiter((listed.has_any(names_of_entry(e)) for e in survey.entries()), bool)
    listed.report_unused(survey.blocks.source, next(survey.entries()).name)
    return flags


def _apply_field_rule(decisions: Decisions, text: str) -> None:
    rule, survey = FieldRule.parse(text), decisions.survey
    codes = {None: -1, False: 0, True: 1}
    met = np.fromiter((codes[rule.holds(entry)] for entry in survey.entries()), np.int8)
    if (met < 0).all():
        fields = next(survey.entries()).extras
        hint = did_you_mean(rule.field, fields) if fields else "It has no fields."
        hint = "Its values are no numbers." if rule.field in fields else hint
        raise InputError(f"No sample has a '{rule.field}' for {option('rule')}. {hint}")
    decisions.drop(met < 0, f"no {rule.field}")
    decisions.drop(met == 0, f"fails {text}")
