"""MoCo v2: a view picks the teacher's key of its image out of a queue of earlier keys."""

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from vlp.data.batch import Batch
from vlp.errors import InputError
from vlp.losses import two_views
from vlp.models.projectors import mlp
from vlp.objectives.base import Context, EditWeights, Output, Step, Term
from vlp.objectives.shared.image_only import MOCO_VIEWS, ImageOnly, Share
from vlp.objectives.shared.teacher import Queue, Teacher
from vlp.objectives.shared.two_views import ProjectorSettings, widths


class MocoSettings(ProjectorSettings):
    """The keys of `objective` for MoCo v2."""

    projector: list[PositiveInt] = widths(2048, 128)
    temperature: PositiveFloat = 0.2
    """The temperature that divides the cosines."""
    queue: PositiveInt = 65_536
    """The number of earlier keys that are kept as negatives."""
    momentum: Share = 0.999
    """The teacher's EMA momentum, which is constant."""
    decoupled: bool = False
    """Use DCL's loss, which leaves the positive key out of the denominator."""


class Moco(ImageOnly):
    """Momentum Contrast (MoCo) v2 takes its negatives from a queue of an EMA teacher's keys.

    Paper: Improved Baselines with Momentum Contrastive Learning, https://arxiv.org/abs/2003.04297.
    """

    Settings = MocoSettings
    views = MOCO_VIEWS

    def __init__(self, settings: MocoSettings, context: Context) -> None:
        super().__init__(settings, context)
        if settings.queue < context.batch_size:
            raise InputError(f"objective.queue={settings.queue} cannot hold one batch. Raise it.")
        layers = [self.network.image.width, *settings.projector]
        self.projector = mlp(layers, batch_norm=False, activation=settings.activation)
        self.teacher = Teacher(image=self.network.image, projector=self.projector)
        self.queue = Queue(settings.queue, settings.projector[-1])

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Return the loss's divisor, which is the batch size."""
        return {"contrastive": step.batch_size}

    def forward(self, batch: Batch) -> Output:
        """Return the loss against the queue, and the new keys as a statistic."""
        settings = self.settings
        size = self.context.batch_size
        features = self.network.image(batch.views[0])
        queries = F.normalize(self.projector(features).float(), dim=1)
        keys = F.normalize(
            self.teacher.projector(self.teacher.image(batch.views[1])).float(), dim=1
        )
        loss = two_views.queue_loss(
            queries, keys, self.queue.keys, settings.temperature, settings.decoupled
        )
        # Each key goes to its sample's row, so the step's sum is all keys in the stream's order.
        placed = keys.new_zeros(size, keys.shape[1])
        placed[self.on_device(batch.positions % size)] = keys
        statistics = {"keys": Term(placed * size, len(batch))}
        return Output({"contrastive": Term(loss, len(batch))}, {}, statistics, features)

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Update the teacher, and add the step's keys to the queue."""
        self.teacher.follow(self.settings.momentum, edit)
        self.queue.push(statistics["keys"])
