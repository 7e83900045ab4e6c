"""The image encoder: uint8 pixels in, pooled features and patch tokens out."""

import math
from typing import Any

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.errors import InputError, first_line
from vlp.models.image.towers import LIBRARIES, tower_class
from vlp.models.image.towers.base import Encoding, ImageSpec, Pooling, Published
from vlp.models.io.weights import load_exactly, weights_digest

_POSITIONS = (
    "net.pos_embed",
    "net.trunk.pos_embed",
    "net.positional_embedding",
    "net.attnpool.positional_embedding",
)


class ImageSettings(Settings):
    name: str | None = None
    """The architecture, with fresh weights: `open_clip:NAME`, `timm:NAME` or `hf:NAME`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Changes to the architecture, in its library's own terms."""
    arch: str | None = None
    """Where `init_from` is a bare checkpoint file: open_clip's name for it, or its config file."""
    size: int | None = Field(default=None, ge=8)
    """The side of the input in pixels. By default, the tower's own."""
    pooling: Pooling | None = None
    """`mean` of the patches, `class` token, `class+mean`, or the tower's `own` (the default)."""
    crop_fraction: float | None = Field(default=None, gt=0, le=1)
    """The share of the shorter side that evaluation's centre crop keeps."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    def applied_to(self, spec: ImageSpec) -> ImageSpec:
        changes = self.model_dump(exclude={"name", "args", "arch"}, exclude_none=True)
        return spec.model_copy(update=changes)


class ImageEncoder(nn.Module):
    _scale: Tensor
    _shift: Tensor

    def __init__(self, spec: ImageSpec) -> None:
        super().__init__()
        self.spec = spec
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (spec.mean, spec.std))
        self.register_buffer("_scale", 1 / (255 * std), persistent=False)
        self.register_buffer("_shift", -mean / std, persistent=False)
        try:
            self.tower = tower_class(spec.library)(spec)
            with torch.no_grad():
                blank = torch.zeros(1, spec.size, spec.size, 3, dtype=torch.uint8)
                pooled, patches = self.eval().encode(blank)
            self.width: int = pooled.shape[1]
            self.cells, self.patch_width = patches.shape[1:]
        except (TypeError, ValueError, AssertionError, RuntimeError, ZeroDivisionError) as error:
            raise InputError(
                f"Cannot build {spec.library}:{spec.name} at {spec.size} px: {first_line(error)}. "
                "Check the image size and model.image."
            ) from None
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        """(batch, size, size, 3) uint8 to (batch, width)."""
        return self.encode(images).pooled

    def encode(self, images: Tensor) -> Encoding:
        return self.tower(self.normalised(images))

    def normalised(self, images: Tensor) -> Tensor:
        """(batch, 3, size, size), channels-last in memory."""
        pixels = images.permute(0, 3, 1, 2).to(self._scale.dtype, copy=True)
        return pixels.mul_(self._scale).add_(self._shift)

    def grid(self, height: int, width: int) -> tuple[int, int] | None:
        """The rows and columns of cells at another size; None if the tower cannot take it."""
        blank = torch.zeros(1, height, width, 3, dtype=torch.uint8, device=self._scale.device)
        try:
            with torch.no_grad():
                count = self.encode(blank).patches.shape[1]
        except (ValueError, AssertionError, RuntimeError):
            return None
        rows = round(math.sqrt(count * height / width))
        return (rows, count // rows) if rows and count % rows == 0 else None

    def digest(self) -> str:
        """Of the weights, the architecture and the preprocessing."""
        return weights_digest(self, self.spec.model_dump_json())

    def check_size(self, size: int, mend: str) -> None:
        """Refuse a second image size that the tower cannot take."""
        was_training = self.training
        try:
            with torch.no_grad():
                self.eval()(torch.zeros(1, size, size, 3, dtype=torch.uint8))
        except (ValueError, AssertionError, RuntimeError) as error:
            raise InputError(
                f"{self.spec.name} cannot also take {size} px: {first_line(error)}. {mend}"
            ) from None
        self.train(was_training)

    def load_tower(self, weights: dict[str, Tensor]) -> None:
        """Load weights; those for another image size get their positions interpolated."""
        own = self.tower.state_dict()
        fitted = dict(weights)
        for name in _POSITIONS:
            if name in weights and name in own and _differ_in_length(weights[name], own[name]):
                fitted[name] = _resized_positions(weights[name], own[name].shape)
        spec, inside = self.spec, "visual." if self.spec.library == "open_clip" else ""
        what = f"{spec.library}:{spec.name} at {spec.size} px"
        load_exactly(self.tower, fitted, what, lambda name: inside + name.removeprefix("net."))


def _differ_in_length(table: Tensor, other: Tensor) -> bool:
    return table.shape != other.shape and table.shape[-1] == other.shape[-1]


def _resized_positions(table: Tensor, shape: torch.Size) -> Tensor:
    from timm.layers import resample_abs_pos_embed

    side = math.isqrt(shape[-2])
    table = table.reshape(1, -1, shape[-1])
    prefix = shape[-2] - side**2
    return resample_abs_pos_embed(table, [side, side], num_prefix_tokens=prefix).reshape(shape)


def is_library_name(name: str) -> bool:
    return name.partition(":")[0] in LIBRARIES and ":" in name


def from_library(name: str, settings: ImageSettings, pretrained: bool) -> ImageEncoder:
    return build_encoder(load_published(name, pretrained), settings)


def load_published(name: str, pretrained: bool) -> Published:
    if not is_library_name(name):
        raise InputError(f"'{name}' names no library. Write timm:NAME, open_clip:NAME or hf:NAME.")
    library, _, model = name.partition(":")
    try:
        return tower_class(library).load_published(model, pretrained)
    except InputError:
        raise
    except Exception as error:  # hubs and their HTTP clients raise many kinds
        raise InputError(
            f"Cannot load {name}: {first_line(error)}. Check the name and the network."
        ) from None


def build_encoder(published: Published, settings: ImageSettings) -> ImageEncoder:
    spec = settings.applied_to(published.spec)
    spec.args = spec.args | settings.args
    encoder = ImageEncoder(spec)
    if published.weights is not None:
        encoder.load_tower(published.weights)
    return encoder
