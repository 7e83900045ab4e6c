"""What every image tower offers, whichever library it comes from."""

from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from vlp.config.settings import Settings

Pooling = Literal["own", "mean", "class", "class+mean"]
Library = Literal["open_clip", "timm", "hf", "module"]
Triple = tuple[float, float, float]

# With these arguments, a library reads weights from a file or the hub while it builds a tower.
_FIRST_WEIGHTS = {
    "timm": ("pretrained", "checkpoint_path"),
    "open_clip": ("timm_model_pretrained",),
}


class ImageSpec(Settings):
    """All that is needed, beside the weights and with no download, to rebuild and feed a tower."""

    library: Library
    name: str
    args: dict[str, Any]
    size: int = Field(gt=0)
    pooling: Pooling = "own"
    mean: Triple
    std: Triple
    crop_fraction: float = Field(default=1.0, gt=0, le=1)
    resize: Literal["shortest", "squash"] = "shortest"
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"

    @property
    def label(self) -> str:
        """The tower's name as a recipe writes it."""
        return self.name if self.library == "module" else f"{self.library}:{self.name}"

    def without_first_weights(self) -> "ImageSpec":
        """Return the spec for a tower whose weights are stored, which must read no others."""
        sources = _FIRST_WEIGHTS.get(self.library, ())
        args = {key: value for key, value in self.args.items() if not (key in sources and value)}
        return self if args == self.args else self.model_copy(update={"args": args})


class Encoding(NamedTuple):
    pooled: Tensor  # (batch, width)
    patches: Tensor  # (batch, cells, width) the last tokens or feature map, row by row


class Published(NamedTuple):
    spec: ImageSpec
    weights: dict[str, Tensor] | None
    pair: Any = None  # the library's whole model, where that has a text tower too


class Vit(NamedTuple):
    """The parts of a plain ViT by which patches are hidden or left out."""

    patch_embedding: nn.Conv2d
    entry: nn.Module  # gives the tokens that the first block gets
    positions: nn.Parameter  # (..., tokens, width), the patches' last
    prefix: int  # class and register tokens


class Trunk(NamedTuple):
    """A transformer's blocks, which all work on (batch, tokens, width), and the norm after them."""

    blocks: list[nn.Module]
    norm: nn.Module
    prefix: int  # class and register tokens


class Tower(nn.Module):
    """Normalised (batch, 3, size, size) pixels to an `Encoding`."""

    net: Any

    def __init__(self, spec: ImageSpec) -> None:
        super().__init__()
        self.pooling = spec.pooling

    @classmethod
    def load_published(cls, name: str, pretrained: bool) -> Published:
        """The library's own settings for `name`, and its published weights if they are wanted."""
        raise NotImplementedError

    def vit(self) -> Vit | None:
        return None

    def trunk(self) -> Trunk | None:
        return None

    def pool_each(self, patches: Tensor) -> Tensor:
        """For a tower with no trunk: (rows, width) cells, each pooled as a map of its own."""
        return patches

    def skip_last_block_patches(self) -> None:
        """From now on only the pooled features are read, so the last block may skip the rest."""

    def checkpoint_activations(self) -> None:
        raise NotImplementedError

    def pool(self, tokens: Tensor, prefix: int) -> Tensor:
        """From (batch, prefix + patches, width), where the class token comes first."""
        if "class" in self.pooling and not prefix:
            raise ValueError("it has no class token; set model.image.pooling=mean")
        if self.pooling == "class":
            return tokens[:, 0]
        mean = tokens[:, prefix:].mean(1)
        return mean if self.pooling == "mean" else torch.cat([tokens[:, 0], mean], 1)


def cells(feature_map: Tensor, channels_last: bool = False) -> Tensor:
    """A map as (batch, cells, width)."""
    return (feature_map if channels_last else feature_map.permute(0, 2, 3, 1)).flatten(1, 2)
