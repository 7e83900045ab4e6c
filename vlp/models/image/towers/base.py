"""What every image tower offers, whichever library it comes from."""

from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from vlp.config.settings import Stored

Pooling = Literal["own", "mean", "class", "class+mean"]
Library = Literal["open_clip", "timm", "hf", "module"]
Triple = tuple[float, float, float]

EXPORT_RECORD = "vlp-export.json"
"""The file by which a library's folder shows that vlp exported it."""

# With these arguments, a library reads weights from a file or the hub while it builds a tower.
_FIRST_WEIGHTS = {
    "timm": ("pretrained", "checkpoint_path"),
    "open_clip": ("timm_model_pretrained",),
}


class ImageSpec(Stored):
    """All that is needed beside the weights to rebuild a tower and prepare its images."""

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
    has_transformers_crop: bool = False  # It marks another library's tower in such a folder.

    later_keys = ("has_transformers_crop",)

    @property
    def crop_rounds_down(self) -> bool:
        """Whether an odd margin of the centre crop is rounded down, as transformers does."""
        return self.library == "hf" or self.has_transformers_crop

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
    """A tower's output for a batch of images."""

    pooled: Tensor  # (batch, width)
    patches: Tensor  # (batch, cells, width). These are the last tokens or map, row by row.


class Published(NamedTuple):
    """A library's description of a tower, with its published weights if they were wanted."""

    spec: ImageSpec
    weights: dict[str, Tensor] | None
    pair: Any = None  # This is the library's whole model, where that has a text tower too.


class Vit(NamedTuple):
    """The parts of a plain ViT by which patches are hidden or left out."""

    patch_embedding: nn.Conv2d
    entry: nn.Module  # Its output is the tokens that the first block gets.
    positions: nn.Parameter  # (..., tokens, width). The patches' positions come last.
    prefix: int  # This counts the class and register tokens.


class Trunk(NamedTuple):
    """A transformer's blocks, which work on (batch, tokens, width), and the norm after them."""

    blocks: list[nn.Module]
    norm: nn.Module
    prefix: int  # This counts the class and register tokens.


class Tower(nn.Module):
    """The base of the adapters, which encode normalised (batch, 3, size, size) pixels."""

    net: Any

    def __init__(self, spec: ImageSpec) -> None:
        super().__init__()
        self.pooling = spec.pooling

    @classmethod
    def load_published(cls, name: str, pretrained: bool) -> Published:
        """Look up the library's settings for `name`, and with `pretrained` download its weights."""
        raise NotImplementedError

    def vit(self) -> Vit | None:
        """Return the parts of a plain ViT, or None for any other tower."""
        return None

    def trunk(self) -> Trunk | None:
        """Return a transformer's blocks, or None for a tower that has no such stack."""
        return None

    def pool_each(self, patches: Tensor) -> Tensor:
        """Pool each of (rows, width) cells as a map of its own, in a tower with no trunk."""
        return patches

    def pools_class_token(self) -> bool:
        """Whether this is a plain ViT whose pooled features come from its class token alone."""
        return False

    def skip_last_block_patches(self) -> None:
        """Let the last block skip the patch tokens, because only pooled features will be read."""

    def checkpoint_activations(self) -> None:
        """Recompute activations in the backward pass, to save memory."""
        raise NotImplementedError

    def pool(self, tokens: Tensor, prefix: int) -> Tensor:
        """Pool (batch, prefix + patches, width) tokens, of which the class token is the first."""
        if "class" in self.pooling and not prefix:
            raise ValueError("it has no class token; set model.image.pooling=mean")
        if self.pooling == "class":
            return tokens[:, 0]
        mean = tokens[:, prefix:].mean(1)
        return mean if self.pooling == "mean" else torch.cat([tokens[:, 0], mean], 1)


def cells(feature_map: Tensor, channels_last: bool = False) -> Tensor:
    """Flatten a feature map to (batch, cells, width), row by row."""
    return (feature_map if channels_last else feature_map.permute(0, 2, 3, 1)).flatten(1, 2)
