"""A recipe's `eval` section: one set or several, and how their scores choose weights."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from vlp.errors import InputError, did_you_mean, options_spelled, redacted
from vlp.evaluate.results import EvalResult
from vlp.evaluate.runner import Evaluation, check_model
from vlp.evaluate.settings import METRICS, EvalSettings
from vlp.models.network import Network
from vlp.utils import files

Scores = Mapping[str, float]
"""The main set's scores under their metrics' names, and any other set's under `SET/METRIC`."""

_ROUNDING = 1e-9


class PeriodicEval(EvalSettings):
    """The `eval` section: an evaluation that is repeated during training."""

    every: PositiveInt = 1000
    """Steps between evaluations. The last step is evaluated too."""
    at_start: bool = False
    """Also evaluate before step 1. Its line in the log has step 0 and no loss."""
    keep_best: str | None = None
    """A metric, such as `mean_recall` or `top1`. `model/` then holds the best weights by it."""
    sets: dict[str, EvalSettings] = Field(default={})
    """Further sets by name, each with its own `task`, `data` and other keys, as in
    `{general: {task: zeroshot, data: cifar10/test}}`. Their metrics are named `SET/METRIC`."""
    keep_within: dict[str, float] = Field(default={})
    """How far a score may fall below its start in the weights that are kept, as in
    `{general: 0.02}` for two points. Name a set for its first metric, or `SET/METRIC`."""

    later_keys = (*EvalSettings.later_keys, "sets", "keep_within")

    @field_validator("sets", "keep_within", mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """An override cannot delete a key, so `null` stands for that."""
        is_dict = isinstance(value, dict)
        return {k: v for k, v in value.items() if v is not None} if is_dict else value or {}

    @field_validator("sets")
    @classmethod
    def _plain_names(cls, sets: dict[str, EvalSettings]) -> dict[str, EvalSettings]:
        for name in sets:
            if not re.fullmatch(r"[\w-]+", name):
                raise ValueError(f"name the set '{name}' with letters, digits and dashes")
        return sets

    @model_validator(mode="after")
    def _known_metrics(self) -> Self:
        known = [
            prefix + m for prefix, each in self.by_prefix().items() for m in METRICS[each.task]
        ]
        if self.keep_best and self.keep_best not in known:
            raise ValueError(f"keep_best must be one of {', '.join(known)}")
        for name in self.margins().keys() - known:
            hint = did_you_mean(name, [*self.sets, *known])
            raise InputError(f"eval.keep_within has '{name}', which is no set or metric. {hint}")
        for name, margin in self.keep_within.items():
            if not 0 <= margin < 1:
                raise InputError(f"eval.keep_within.{name} is a share: 0.02 means two points.")
        if self.keep_within and not self.keep_best:
            raise ValueError("keep_within limits the choice of keep_best, so give that too")
        return self

    @property
    def scores_start(self) -> bool:
        """Whether the weights are scored before step 1."""
        return self.at_start or bool(self.keep_within)

    def by_prefix(self) -> dict[str, EvalSettings]:
        """Return each set's settings, by what its metrics' names begin with."""
        return {"": self} | {f"{name}/": each for name, each in self.sets.items()}

    def first_metrics(self) -> dict[str, str]:
        """Return the full name of each named set's first metric."""
        return {name: f"{name}/{METRICS[each.task][0]}" for name, each in self.sets.items()}

    def margins(self) -> dict[str, float]:
        """Return `keep_within` by the metrics' full names."""
        firsts = self.first_metrics()
        return {firsts.get(name, name): margin for name, margin in self.keep_within.items()}

    def fallen(self, scores: Scores, start: Scores) -> list[str]:
        """Name the scores that are further below their start than `keep_within` allows."""
        margins = self.margins().items()
        return [name for name, most in margins if start[name] - scores[name] > most + _ROUNDING]

    def identities(self) -> dict[str, str]:
        """Return a digest for each prefix, which is equal where two scores can be compared."""
        keys = set(EvalSettings.model_fields) - {"precision"}
        sets = self.by_prefix().items()
        return {
            prefix: files.digest(redacted(each.model_dump(include=keys))) for prefix, each in sets
        }


def open_sets(settings: PeriodicEval, network: Network, name: str) -> dict[str, Evaluation]:
    """Check that a network can do every set's task, and open the data. The keys are prefixes."""
    opened = {}
    for prefix, each in settings.by_prefix().items():
        with options_spelled(f"eval.sets.{prefix[:-1]}." if prefix else "eval."):
            check_model(each, network, name)
            opened[prefix] = Evaluation(each)
    return opened


def named_scores(results: Mapping[str, EvalResult]) -> dict[str, float]:
    """Join the metrics of results, each after its prefix."""
    return {p + name: score for p, each in results.items() for name, score in each.metrics.items()}


def prefix_of(metric: str) -> str:
    """Return the prefix of the set that a metric's full name belongs to."""
    return metric[: metric.rfind("/") + 1]
