"""The plan of an export, which each format's `plan` function returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch import Tensor

from vlp.data.views import CentreView
from vlp.inference import Model
from vlp.models.io.weights import save_weights

Weights = dict[str, Tensor]


class Inexpressible(Exception):
    """No stock class of this format computes the model. The message is a clause that says why."""


@dataclass
class Export:
    """A plan for one export: how to write its folder, and the code that loads it."""

    loads_as: str
    """The name of the stock class that loads the folder."""
    write: Callable[[Path], None]
    usage: str
    """Python that reads `folder`, `images` and `texts`, and sets `image_features` and, with a text
    tower, `text_features`. The model card shows it, and the check runs it."""
    rounds_down: bool = False
    """Whether the library rounds an odd margin of the centre crop down."""
    lacks: tuple[str, ...] = ()
    """The parts of the dual encoder for which the class has no place."""
    holds: tuple[str, ...] = ()
    """The parts of the network that the class holds besides the two towers."""
    expected: Callable[[Model, list[Image.Image]], dict[str, Tensor]] | None = None
    """Computes the model's features by kind, where `usage` sets others than a dual encoder's."""
    texts: tuple[str, ...] = ()
    """Further texts for the check, where vlp has written the tokenizer itself."""
    quantise: Callable[[Path], None] | None = None
    """Turns the written folder to int8."""

    @property
    def has_text(self) -> bool:
        """Whether the export has a text tower."""
        return "text_features" in self.usage

    def shifts_crop(self, view: CentreView) -> bool:
        """Whether the library may place the centre crop one pixel from where `view` does."""
        is_cropped = view.resize != "squash" or view.crop_fraction != 1
        return is_cropped and self.rounds_down != view.rounds_down


def prefixed(prefix: str, weights: Weights) -> Weights:
    """Return the weights with a prefix on each name."""
    return {prefix + name: tensor for name, tensor in weights.items()}


def save(weights: Weights, path: Path) -> None:
    """Write weights that may be views of one another. Until then, a plan copies nothing."""
    save_weights({name: tensor.clone().contiguous() for name, tensor in weights.items()}, path)
