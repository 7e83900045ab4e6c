"""The contract between the training loop and a method."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from vlp import distributed
from vlp.config.settings import Settings
from vlp.data.batch import Batch, Inputs
from vlp.data.corpus import Corpus
from vlp.errors import InputError
from vlp.models.image.encoder import ImageEncoder, ImageSettings, from_library, is_library_name
from vlp.models.io.load import open_network
from vlp.models.network import Network, NetworkSpec
from vlp.models.text.encoder import TextSettings
from vlp.text.tokens import TextForm
from vlp.utils import console, rng


class ObjectiveSettings(Settings):
    name: str
    """The method. The other keys of this section are its own."""


class ModelSettings(Settings):
    image: ImageSettings = Field(default_factory=ImageSettings)
    text: TextSettings = Field(default_factory=TextSettings)


@dataclass(frozen=True)
class Context:
    """What an objective may know of its run."""

    model: ModelSettings
    init_from: str | None
    corpus: Corpus
    samples: int  # how many the run will see
    device: torch.device
    precision: str
    workers: int
    batch_size: int  # over all ranks
    seed: int
    resumed: NetworkSpec | None = None
    shared: Network | None = None  # what `start` gives to each part of a sum

    def image_encoder(self) -> ImageEncoder:
        """The tower of `init_from`, or a fresh one as `model.image` describes it."""
        return self.start(text=False).image

    def start(self, text: bool) -> Network:
        """That tower, and with `text` also the text tower that `init_from` pairs with it."""
        if self.shared:
            return self.shared
        if self.resumed:  # the checkpoint has the weights, and `init_from` may have changed
            joint = self.resumed.joint if text and self.init_from else None
            return Network(ImageEncoder(self.resumed.image), joint=joint)
        settings = self.model.image
        if self.init_from is None:
            if settings.name is None:
                raise InputError(
                    "The recipe names no tower. Add init_from=MODEL or model.image=NAME."
                )
            return Network(from_library(settings.name, settings, pretrained=False))
        if settings.name:
            console.note(f"The tower comes from {self.init_from}, in place of {settings.name}.")
            settings = settings.model_copy(update={"args": {}})
        elif settings.args and not is_library_name(self.init_from):
            raise InputError(f"model.image.args cannot change the tower of {self.init_from}.")
        return open_network(self.init_from, settings, text)

    def seen_tokens(self, form: TextForm) -> Tensor:
        """The ids that occur in the training captions, ascending."""
        _, frequency = distributed.on_leader(lambda: self.corpus.token_counts(form, complete=True))
        return torch.from_numpy(frequency.nonzero()[0])

    def uniform(self, purpose: str, batch: Batch, count: int = 1) -> np.ndarray:
        """(batch, count) numbers in [0, 1) that depend on the seed and each position alone."""
        return rng.uniform(rng.key(self.seed, purpose), batch.positions, count)

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32")


class Step(NamedTuple):
    number: int  # counted from 1
    total: int
    batch_size: int  # over all ranks
    logged: bool = False

    @property
    def progress(self) -> float:
        """The share of the run that lies before this step."""
        return (self.number - 1) / self.total


class Term(NamedTuple):
    """Part of a mean. The loop adds sums and counts over the global batch, and then divides."""

    sum: Tensor
    over: Tensor | float


class Statistic(Term):
    """A mean that `batch_loss` gives beside its terms, and that is no part of the loss."""


class Output(NamedTuple):
    terms: dict[str, Term]  # each adds its mean to the loss
    features: dict[str, Tensor]  # a row for each sample, gathered for `batch_loss`
    statistics: dict[str, Term]  # detached; their means are logged and given to `after_step`
    watched: Tensor | None = None  # the tower's features, which the loop watches for collapse


class Rate(NamedTuple):
    """How one parameter's learning rate differs from the run's."""

    factor: float = 1.0
    constant: bool = False  # it stays at the peak
    decays: bool = True  # where it is a matrix


class CollapseSign(NamedTuple):
    """A range of a logged figure in which the run is probably collapsing.

    The figure is a scalar statistic of the objective, or `NAME_in_use`, which is the perplexity
    of its statistic `use/NAME`. The warning reads "The run may be collapsing: {meaning}".
    """

    figure: str
    meaning: str
    below: float = -math.inf
    above: float = math.inf

    def shows(self, value: float) -> bool:
        """Whether this value of the figure is a sign of collapse."""
        return value < self.below or value > self.above


class EditWeights(Protocol):
    def __call__(
        self, changed: Sequence[nn.Parameter], read: Sequence[nn.Parameter] = ()
    ) -> AbstractContextManager[None]:
        """Inside this context the parameters are whole and in fp32, and a change lasts."""


Preview = Callable[[Callable[[Batch], Tensor]], list[Tensor]]
"""Runs a function on each of this rank's micro-batches, as `forward` runs, with no gradients."""


class Objective(nn.Module):
    """A method. The loop calls its hooks in the order in which they stand here.

    Use a parameter only inside the `forward` of the module that owns it: under ZeRO-3 it is
    empty anywhere else.
    """

    Settings: ClassVar[type[ObjectiveSettings]]
    needs_captions: ClassVar[bool] = True
    takes_any_size: ClassVar[bool] = False
    """Whether `train.first_sizes` may make its one view smaller."""
    continues: ClassVar[tuple[str, ...]] = ()
    """Where `init_from` is a run of one of these, its heads, teacher and centres are taken too."""
    least_batch: ClassVar[int] = 1
    """The smallest global batch that the loss works on: 2 if it needs negatives or statistics."""
    why_not_in_sum: ClassVar[str | None] = None
    """If the method cannot be a part of `sum`, the reason, as a clause that follows "because"."""
    collapse_signs: Sequence[CollapseSign] = ()
    """The values of this method's statistics at which the loop warns of a collapse."""

    network: Network
    """What the run's `model/` holds."""
    inputs: Inputs

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__()
        least = self.least_batch_for(settings)
        # An earlier release started some runs with too small a batch, and those still resume.
        if context.batch_size < least and not context.resumed:
            raise InputError(
                f"{settings.name} compares the samples of a batch, and train.batch_size="
                f"{context.batch_size} leaves nothing to compare. Give {least} or more."
            )
        self.context = context
        self.step = Step(1, 1, context.batch_size)

    def begin(self, step: Step) -> None:
        """The loop sets `step`, here and in any objective within, to the one under way."""
        for module in self.modules():
            if isinstance(module, Objective):
                module.step = step

    @classmethod
    def reads_captions(cls, settings: Any) -> bool:
        return cls.needs_captions

    @classmethod
    def least_batch_for(cls, settings: Any) -> int:
        """Return the smallest global batch. Override this where it depends on the settings."""
        return cls.least_batch

    def rate(self, name: str, parameter: nn.Parameter) -> Rate:
        """Asked once for each trained parameter."""
        return Rate()

    def prepare(self) -> None:
        """Long work before the first step, on every rank, with the weights on the device."""

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float] | None:
        """See this rank's share of the step once; collectives are allowed.

        May return each per-sample term's count over the global batch. Without that, the loop
        finds the counts with a pass that takes no gradients.
        """
        return None

    def preview_step(self, preview: Preview) -> None:
        """For what must run the model on the whole step first; collectives are allowed."""

    def forward(self, batch: Batch) -> Output:
        """Per sample: it may run twice on a batch, so it writes no state and uses no collective."""
        raise NotImplementedError

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Terms that couple samples, from the global batch's features.

        Each rank returns the part that its `own` rows contribute.
        """
        return {}

    def before_update(self, norms: dict[str, float], step: Step) -> dict[str, float]:
        """Given the norm of each parameter's reduced gradient, factors to scale any of them by.

        A factor of 0 freezes the parameter for this step, against weight decay too.
        """
        return {}

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Once for each update that was applied."""

    @property
    def reads_pooled_only(self) -> bool:
        """Whether the last block of `network.image` may leave its patch tokens uncomputed."""
        return False

    @property
    def couples_samples(self) -> bool:
        return type(self).batch_loss is not Objective.batch_loss
