"""What each format's planner returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch import Tensor

from vlp.data.views import CentreView
from vlp.inference import Model

Weights = dict[str, Tensor]


class Inexpressible(Exception):
    """No stock class of this format computes the model. The message is a clause that says why."""


@dataclass
class Export:
    loads_as: str  # the stock class
    write: Callable[[Path], None]
    usage: str
    """Python that reads `folder`, `images` and `texts`, and sets `image_features` and, with a text
    tower, `text_features`. The model card shows it, and the check runs it."""
    rounds_down: bool = False  # where the centre crop's margin is odd
    lacks: tuple[str, ...] = ()  # parts of the pair that the class has no place for
    holds: tuple[str, ...] = ()  # parts of the network, beside the pair
    expected: Callable[[Model, list[Image.Image]], dict[str, Tensor]] | None = None
    """Where `usage` sets other features than a pair's: the model's own, by their kind."""

    @property
    def has_text(self) -> bool:
        return "text_features" in self.usage

    def shifts_crop(self, view: CentreView) -> bool:
        return self.rounds_down != view.rounds_down and (view.resize, view.crop_fraction) != (
            "squash",
            1,
        )


def prefixed(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: tensor.clone().contiguous() for name, tensor in weights.items()}
