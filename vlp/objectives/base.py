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
from vlp.errors import InputError, options_spelled
from vlp.models.image.encoder import ImageEncoder, ImageSettings, from_library, is_library_name
from vlp.models.io.load import open_network
from vlp.models.network import Network, NetworkSpec
from vlp.models.text.encoder import TextSettings
from vlp.text.tokens import TextForm
from vlp.utils import console, rng

REVISION = 2
"""This rises when a default changes what a step computes. A run keeps the one of its start."""


class ObjectiveSettings(Settings):
    """The base of every method's settings, which are the `objective` section of a recipe."""

    name: str
    """The method's name, or `module:Class`. It decides which other keys this section takes."""


class ModelSettings(Settings):
    """The `model` section of a recipe."""

    image: ImageSettings = Field(default_factory=ImageSettings)
    """The image tower."""
    text: TextSettings = Field(default_factory=TextSettings)
    """The text tower, for a method that trains one."""


@dataclass(frozen=True)
class Context:
    """The facts about a run that an objective is built from."""

    model: ModelSettings
    init_from: str | None
    corpus: Corpus
    samples: int
    """The number of samples that the run will see."""
    device: torch.device
    precision: str
    workers: int
    batch_size: int
    """The size of the global batch, over all ranks."""
    seed: int
    resumed: NetworkSpec | None = None
    """The architecture in the checkpoint, if the run resumes from one."""
    shared: Network | None = None
    """The network that all parts of a sum start from, if this objective is such a part."""
    teacher: Network | None = None
    """The model that `objective.teacher` names."""
    revision: int = REVISION
    """The `REVISION` that the run began with."""

    def image_encoder(self) -> ImageEncoder:
        """Return the tower of `init_from`, or a new one as `model.image` describes it."""
        return self.start(text=False).image

    @options_spelled("model.image.")
    def start(self, text: bool) -> Network:
        """Return the network to start from. With `text`, it includes `init_from`'s text tower."""
        if self.shared:
            return self.shared
        if self.resumed:  # The checkpoint has the weights, and `init_from` may have changed.
            joint = self.resumed.joint if text and self.init_from else None
            return Network(
                ImageEncoder(self.resumed.image, self.model.image.allowed_modules), joint=joint
            )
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
        """Return the token ids that occur in the training captions, in ascending order."""
        _, frequency = distributed.on_leader(lambda: self.corpus.token_counts(form, complete=True))
        return torch.from_numpy(frequency.nonzero()[0])

    def uniform(self, purpose: str, batch: Batch, count: int = 1) -> np.ndarray:
        """Draw (batch, count) numbers in [0, 1).

        They depend only on the seed, the purpose and each sample's position in the stream, so every
        layout draws the same ones.
        """
        return rng.uniform(rng.key(self.seed, purpose), batch.positions, count)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the run's mixed-precision context, for layers that run outside `forward`."""
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32")


class Step(NamedTuple):
    """One training step: its number from 1, the run's length and the global batch's size."""

    number: int
    total: int
    batch_size: int
    logged: bool = False

    @property
    def progress(self) -> float:
        """The fraction of the run that lies before this step."""
        return (self.number - 1) / self.total


class Term(NamedTuple):
    """A mean, given as a sum and a count.

    The loop adds both over the global batch and then divides, so the result does not depend on how
    the batch was split.
    """

    sum: Tensor
    over: Tensor | float


class Statistic(Term):
    """A mean that `batch_loss` returns only for the log. It is not added to the loss."""


class Output(NamedTuple):
    """What an objective's `forward` returns for one micro-batch."""

    terms: dict[str, Term]
    """The terms of the loss. Each adds its mean."""
    features: dict[str, Tensor]
    """Tensors with a row for each sample, which are gathered from all ranks for `batch_loss`."""
    statistics: dict[str, Term]
    """Means without a gradient, which are logged and given to `after_step`."""
    watched: Tensor | None = None
    """The tower's features, which the loop watches for collapse."""


class Rate(NamedTuple):
    """How one parameter's learning rate and weight decay differ from the run's."""

    factor: float = 1.0
    constant: bool = False
    """Whether the learning rate stays at its peak."""
    decays: bool = True
    """Whether weight decay applies, if the parameter is a matrix."""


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
    """A function that opens parameters for editing, even if ZeRO has sharded them."""

    def __call__(
        self, changed: Sequence[nn.Parameter], read: Sequence[nn.Parameter] = ()
    ) -> AbstractContextManager[None]:
        """Return a context in which the parameters are whole and in fp32, and edits persist."""


Preview = Callable[[Callable[[Batch], Tensor]], list[Tensor]]
"""A function that runs its argument on each of this rank's micro-batches, without gradients."""


class Objective(nn.Module):
    """The base class of a training method. From `prepare` on, hooks run in the order below.

    Use a parameter only inside the `forward` of the module that owns it. Under ZeRO-3 it is empty
    anywhere else.
    """

    Settings: ClassVar[type[ObjectiveSettings]]
    needs_captions: ClassVar[bool] = True
    takes_any_size: ClassVar[bool] = False
    """Whether `train.first_sizes` may train the first steps on smaller images."""
    continues: ClassVar[tuple[str, ...]] = ()
    """If `init_from` is a run of one of these methods, its heads, teacher and centres load too."""
    least_batch: ClassVar[int] = 1
    """The smallest global batch that the loss works on: 2 if it needs negatives or statistics."""
    why_not_in_sum: ClassVar[str | None] = None
    """If the method cannot be a part of `sum`, the reason, as a clause that follows "because"."""
    collapse_signs: Sequence[CollapseSign] = ()
    """The values of this method's statistics at which the loop warns of a collapse."""

    network: Network
    """The modules that are saved in the run's `model/`."""
    inputs: Inputs
    """The views, texts and labels that the method needs of each sample."""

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
        """Set `step` on this objective and on every objective inside it."""
        for module in self.modules():
            if isinstance(module, Objective):
                module.step = step

    @classmethod
    def reads_captions(cls, settings: Any) -> bool:
        """Whether the data must have captions. Override this where it depends on the settings."""
        return cls.needs_captions

    @classmethod
    def least_batch_for(cls, settings: Any) -> int:
        """Return the smallest global batch. Override this where it depends on the settings."""
        return cls.least_batch

    def rate(self, name: str, parameter: nn.Parameter) -> Rate:
        """Return a parameter's own learning rate. It is called once for each trained parameter."""
        return Rate()

    def prepare(self) -> None:
        """Do any long work before the first step. It runs on every rank, on the device."""

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float] | None:
        """Look at this rank's micro-batches once, before any forward pass.

        Collectives are allowed. It may return each per-sample term's count over the global batch.
        Otherwise the loop finds the counts with an extra pass that takes no gradients.
        """
        return None

    def preview_step(self, preview: Preview) -> None:
        """Run the model on the whole step first, if the loss needs it. Collectives are allowed."""

    def forward(self, batch: Batch) -> Output:
        """Compute the per-sample terms and features of one micro-batch.

        It may run twice on the same samples, so it must change no state and use no collective.
        """
        raise NotImplementedError

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Compute the terms that compare samples, from the features of the global batch.

        `own` selects this rank's rows, and each rank returns only the part that they contribute.
        """
        return {}

    def before_update(self, norms: dict[str, float], step: Step) -> dict[str, float]:
        """Return factors for any of the parameters' gradients, given each gradient's norm.

        A factor of 0 freezes the parameter for this step, against weight decay too.
        """
        return {}

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Update state such as a teacher. It is called once for each step that was not skipped."""

    @property
    def reads_pooled_only(self) -> bool:
        """Whether the last block of `network.image` may skip its patch tokens."""
        return False

    @property
    def couples_samples(self) -> bool:
        """Whether the method has a `batch_loss`, for which features must be gathered."""
        return type(self).batch_loss is not Objective.batch_loss
