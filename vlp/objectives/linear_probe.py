"""MAE's linear probe: a classifier on the batch-normalised features of a locked tower."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from vlp import distributed
from vlp.data.batch import Batch, Inputs
from vlp.data.views import RandomView
from vlp.errors import InputError
from vlp.models.heads.classifier import Classifier, ClassifierSpec
from vlp.models.network import Network
from vlp.objectives.base import (
    Context,
    EditWeights,
    Objective,
    ObjectiveSettings,
    Output,
    Preview,
    Step,
    Term,
)

_MOMENTUM = 0.1


class LinearProbeSettings(ObjectiveSettings):
    """The keys of `objective` for the linear probe."""

    classes: int | None = Field(default=None, ge=2)
    """The number of classes, for shards that have no `classnames.txt`."""


class LinearProbe(Objective):
    """A linear probe trains one linear layer on a frozen tower's features of random crops.

    The tower runs once, before the step, so that every layout normalises by the statistics of the
    global batch. The protocol is MAE's, https://arxiv.org/abs/2111.06377.
    """

    Settings = LinearProbeSettings
    needs_captions = False
    least_batch = 2
    why_not_in_sum = "it locks the tower"

    def __init__(self, settings: LinearProbeSettings, context: Context) -> None:
        super().__init__(settings, context)
        if context.init_from is None:
            raise InputError("A linear probe needs a trained tower to lock. Add init_from=MODEL.")
        classes = distributed.on_leader(lambda: context.corpus.classes(settings.classes))
        encoder = context.image_encoder().requires_grad_(False)
        self.network = Network(encoder, classifier=ClassifierSpec(classes=classes))
        view = RandomView(encoder.spec.size, (0.08, 1.0), flip=True)
        self.inputs = Inputs((context.corpus.settings.adjusted(view),), classes=len(classes))
        self._features: dict[int, Tensor] = {}  # Each key is a micro-batch's first position.
        self._moments: tuple[Tensor, Tensor] | None = None

    @property
    def classifier(self) -> Classifier:
        """The normalisation and the linear layer."""
        assert self.network.classifier is not None
        return self.network.classifier

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep the tower in evaluation mode."""
        super().train(mode)
        self.network.image.eval()
        return self

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Note where each micro-batch starts, and return the loss's divisor."""
        self._firsts = [int(batch.positions[0]) for batch in batches]
        return {"classification": step.batch_size}

    def preview_step(self, preview: Preview) -> None:
        """Encode the step's images, and compute the global batch's mean and variance."""
        parts = preview(self._encode)
        self._features = dict(zip(self._firsts, parts, strict=True))
        rows = torch.cat(parts)
        mean = distributed.all_reduce_sum(rows.sum(0)) / self.step.batch_size
        variance = distributed.all_reduce_sum((rows - mean).square().sum(0)) / self.step.batch_size
        self._moments = (mean, variance)

    def _encode(self, batch: Batch) -> Tensor:
        return self.network.image(batch.views[0]).float()

    def forward(self, batch: Batch) -> Output:
        """Return the cross-entropy, and the accuracy for the log."""
        features = self._features.get(int(batch.positions[0]))
        logits = self.classifier(
            self._encode(batch) if features is None else features, self._moments
        )
        assert batch.labels is not None
        loss = F.cross_entropy(logits.float(), batch.labels, reduction="sum")
        right = Term((logits.argmax(1) == batch.labels).sum(), len(batch))
        return Output({"classification": Term(loss, len(batch))}, {}, {"accuracy": right})

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Update the running statistics that inference uses."""
        assert self._moments is not None
        mean, variance = self._moments
        size = step.batch_size
        # The first batch replaces the initial values, which a short run would never forget.
        weight = max(_MOMENTUM, 1 / step.number)
        self.classifier.mean.lerp_(mean, weight)
        self.classifier.variance.lerp_(variance * size / (size - 1), weight)
