"""A weighted sum of several objectives that train one tower."""

from dataclasses import replace
from typing import Any, TypeVar

from pydantic import Field, PositiveFloat, SerializeAsAny, model_validator
from torch import Tensor, nn

from vlp.data.batch import Batch, Inputs
from vlp.errors import InputError, did_you_mean
from vlp.models.network import Network
from vlp.objectives import objective_class, objective_settings
from vlp.objectives.base import (
    CollapseSign,
    Context,
    EditWeights,
    Objective,
    ObjectiveSettings,
    Output,
    Preview,
    Rate,
    Statistic,
    Step,
    Term,
)
from vlp.objectives.shared.distillation import StudentSettings

T = TypeVar("T")


class SumSettings(ObjectiveSettings):
    """The keys of `objective` for a sum of objectives."""

    parts: dict[str, SerializeAsAny[ObjectiveSettings]] = Field(min_length=1)
    """Each objective's keys under its name, as in `{superclass: {}, dcl: {temperature: 0.2}}`."""
    weights: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Each part's weight under its name. The default is 1."""

    @model_validator(mode="before")
    @classmethod
    def _typed_parts(cls, value: Any) -> Any:
        parts = value.get("parts") if isinstance(value, dict) else None
        if not isinstance(parts, dict) or not all(
            isinstance(p or {}, dict) for p in parts.values()
        ):
            return value
        typed = {
            name: objective_settings({"name": name} | (keys or {}), f"objective.parts.{name}.")
            for name, keys in parts.items()
        }
        return value | {"parts": typed}

    @model_validator(mode="after")
    def _consistent(self) -> "SumSettings":
        for name in self.weights.keys() - self.parts.keys():
            raise ValueError(
                f"weights names '{name}', which is no part. {did_you_mean(name, self.parts)}"
            )
        for name, part in self.parts.items():
            if reason := objective_class(part.name).why_not_in_sum:
                raise ValueError(f"{part.name} cannot be a part of a sum, because {reason}")
            if isinstance(part, StudentSettings) and part.teacher:
                raise ValueError(f"a part of a sum takes no teacher, and {name} has one")
            if not name.isidentifier() or hasattr(nn.ModuleDict(), name):
                raise ValueError(
                    f"'{name}' cannot label a part; write, say, mine: {{name: '{part.name}'}}"
                )
        return self


class WeightedSum(Objective):
    """A sum trains several objectives on one tower, each with its own views and weight.

    Every hook is passed on to the parts, whose terms and statistics get the prefix `PART/`. The
    run's model is the tower that trains, even where a part has a teacher.
    """

    Settings = SumSettings
    why_not_in_sum = "sums do not nest; list its parts beside the others"

    @classmethod
    def reads_captions(cls, settings: SumSettings) -> bool:
        """Whether any part reads captions."""
        return any(objective_class(p.name).reads_captions(p) for p in settings.parts.values())

    def __init__(self, settings: SumSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.weights = dict.fromkeys(settings.parts, 1.0) | settings.weights
        start = context.start(text=self.reads_captions(settings))
        self.network = Network(start.image)
        self.parts: Any = nn.ModuleDict()
        self._inputs: dict[str, tuple[slice, slice]] = {}
        self.inputs = Inputs()
        signs: list[CollapseSign] = []
        for name, keys in settings.parts.items():
            part = objective_class(keys.name)(keys, replace(context, shared=start))
            self.parts[name] = part
            self._add_inputs(name, part.inputs)
            self._add_heads(part.network)
            signs += [s._replace(figure=f"{name}/{s.figure}") for s in part.collapse_signs]
        self.collapse_signs = signs

    def _add_inputs(self, name: str, inputs: Inputs) -> None:
        if inputs.annotator is not None or inputs.features is not None:
            raise InputError(
                f"{name} cannot be a part of a sum, because its annotator or its cached features "
                "take the place of all views. Train it in a run of its own."
            )
        before = self.inputs
        if len({before.classes, inputs.classes} - {0}) > 1:
            raise InputError(
                f"{name} expects {inputs.classes:,} classes, and an earlier part of the sum "
                f"{before.classes:,}. They read the same labels, so give both the same number."
            )
        self.inputs = Inputs(
            before.views + inputs.views,
            before.texts + inputs.texts,
            classes=before.classes or inputs.classes,
            held_out=before.held_out or inputs.held_out,
            group_field=before.group_field or inputs.group_field,
            negatives=before.negatives or inputs.negatives,
        )
        self._inputs[name] = (
            slice(len(before.views), len(self.inputs.views)),
            slice(len(before.texts), len(self.inputs.texts)),
        )

    def _add_heads(self, network: Network) -> None:
        for role, module in network.named_children():
            if getattr(self.network, role, None) is None:
                setattr(self.network, role, module)
            elif role not in ("image", "projector"):  # The model keeps the first projector.
                raise InputError(f"Two of objective.parts would be the model's {role}. Keep one.")

    @property
    def couples_samples(self) -> bool:
        """Whether any part compares samples."""
        return any(part.couples_samples for part in self.parts.values())

    def rate(self, name: str, parameter: nn.Parameter) -> Rate:
        """Ask the part that owns the parameter. The shared tower has the run's rate."""
        if not name.startswith("parts."):
            return Rate()
        _, part, rest = name.split(".", 2)
        return self.parts[part].rate(rest, parameter)

    def prepare(self) -> None:
        """Let each part prepare."""
        for part in self.parts.values():
            part.prepare()

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float] | None:
        """Return the counts of all parts' terms, or None unless every part knows its own."""
        counts = {}
        for name, part in self.parts.items():
            counts[name] = part.before_step([self._view_of(name, b) for b in batches], step)
        if None in counts.values():
            return None
        return {f"{name}/{term}": n for name, terms in counts.items() for term, n in terms.items()}

    def preview_step(self, preview: Preview) -> None:
        """Let each part preview its own views."""
        for name, part in self.parts.items():
            part.preview_step(lambda work, n=name: preview(lambda b: work(self._view_of(n, b))))

    def forward(self, batch: Batch) -> Output:
        """Run each part on its own views. The first features offered are watched for collapse."""
        total = Output({}, {}, {})
        for name, part in self.parts.items():
            output = part(self._view_of(name, batch))
            total.terms.update(self._weighted(name, output.terms))
            total.features.update(_named(name, output.features))
            total.statistics.update(_named(name, output.statistics))
            if total.watched is None:
                total = total._replace(watched=output.watched)
        return total

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the weighted batch terms of all parts."""
        terms: dict[str, Term] = {}
        for name, part in self.parts.items():
            terms |= self._weighted(name, part.batch_loss(_of_part(name, features), own))
        return terms

    def before_update(self, norms: dict[str, float], step: Step) -> dict[str, float]:
        """Merge the parts' factors. Where several scale the same gradient, the smallest wins."""
        names = {id(p): name for name, p in self.named_parameters() if name in norms}
        factors: dict[str, float] = {}
        for part in self.parts.values():
            # A part knows its parameters by other names than the sum does.
            in_sum = {key: names[id(p)] for key, p in part.named_parameters() if id(p) in names}
            chosen = part.before_update({key: norms[name] for key, name in in_sum.items()}, step)
            for key, factor in chosen.items():
                factors[in_sum[key]] = min(factor, factors.get(in_sum[key], factor))
        return factors

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Give each part its own statistics."""
        for name, part in self.parts.items():
            part.after_step(step, _of_part(name, statistics), edit)

    def _view_of(self, name: str, batch: Batch) -> Batch:
        views, texts = self._inputs[name]
        return replace(
            batch, views=batch.views[views], crops=batch.crops[views], texts=batch.texts[texts]
        )

    def _weighted(self, name: str, terms: dict[str, Term]) -> dict[str, Term]:
        weight = self.weights[name]
        scaled = {
            k: t if isinstance(t, Statistic) else Term(weight * t.sum, t.over)
            for k, t in terms.items()
        }
        return _named(name, scaled)


def _named(part: str, values: dict[str, T]) -> dict[str, T]:
    return {f"{part}/{name}": value for name, value in values.items()}


def _of_part(part: str, values: dict[str, T]) -> dict[str, T]:
    return {k.removeprefix(f"{part}/"): v for k, v in values.items() if k.startswith(f"{part}/")}
