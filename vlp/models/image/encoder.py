"""The image encoder, which maps uint8 pixels to pooled features and patch tokens."""

import math
import re
from contextlib import nullcontext
from typing import Any

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.errors import InputError, first_line
from vlp.models import imports
from vlp.models.image import kernels
from vlp.models.image.towers import LIBRARIES, tower_class
from vlp.models.image.towers.base import Encoding, ImageSpec, Pooling, Published, Tower
from vlp.models.image.towers.from_module import ModuleTower
from vlp.models.io.weights import load_exactly, weights_digest

_TOKENS_FOR_A_THREAD = 1024
_POSITIONS = (
    "net.pos_embed",
    "net.trunk.pos_embed",
    "net.positional_embedding",
    "net.attnpool.positional_embedding",
)


class ImageSettings(Settings):
    """The `model.image` section, which chooses the tower and its input."""

    name: str | None = None
    """The architecture, with fresh weights: `open_clip:NAME`, `timm:NAME`, `hf:NAME`, or
    `module:Class` for an `nn.Module` of your own."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Changes to the architecture, in its library's terms, or the arguments of your own class."""
    arch: str | None = None
    """Where `init_from` is a bare checkpoint file: open_clip's name for it, or its config file."""
    size: int | None = Field(default=None, ge=8)
    """The side of the input in pixels. By default, the tower's own."""
    pooling: Pooling | None = None
    """`mean` of the patches, `class` token, `class+mean`, or the tower's `own` (the default)."""
    crop_fraction: float | None = Field(default=None, gt=0, le=1)
    """The share of the shorter side that evaluation's centre crop keeps."""
    allow_import: list[str] | None = None
    """The Python modules that may be imported to rebuild the tower of `init_from`."""

    @field_validator("allow_import", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def own_class(self) -> str | None:
        """The `module:Class` in `name`, or None where the tower comes from a library."""
        return self.name if self.name and _is_own_class(self.name) else None

    @property
    def allowed_modules(self) -> list[str]:
        """The modules that the user has named, in `allow_import` or as the tower's own."""
        return imports.module_names(self.allow_import) + imports.module_names(self.own_class)

    def applied_to(self, spec: ImageSpec) -> ImageSpec:
        """Return `spec` with the size, the pooling and the crop that are set here."""
        changes = self.model_dump(include={"size", "pooling", "crop_fraction"}, exclude_none=True)
        return spec.model_copy(update=changes)


class ImageEncoder(nn.Module):
    """A tower with its input normalisation.

    `width` is the size of the pooled features, `cells` the number of patch tokens, and
    `patch_width` their size. A tower of one's own is imported only from a module in `allow_import`.
    """

    _scale: Tensor
    _shift: Tensor

    def __init__(self, spec: ImageSpec, allow_import: imports.AllowImport = ()) -> None:
        super().__init__()
        self.spec = spec
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (spec.mean, spec.std))
        self.register_buffer("_scale", 1 / (255 * std), persistent=False)
        self.register_buffer("_shift", -mean / std, persistent=False)
        try:
            is_own = spec.library == "module"
            self.tower: Tower = (
                ModuleTower(spec, allow_import) if is_own else tower_class(spec.library)(spec)
            )
            with torch.no_grad():
                blank = torch.zeros(1, spec.size, spec.size, 3, dtype=torch.uint8)
                pooled, patches = self.eval().encode(blank)
            self.width: int = pooled.shape[1]
            self.cells, self.patch_width = patches.shape[1:]
        except InputError:
            raise
        except (TypeError, ValueError, AssertionError, RuntimeError, ZeroDivisionError) as error:
            raise InputError(
                f"Cannot build {spec.label} at {spec.size} px: {first_line(error)}. "
                "Check the image size, model.image and model.image.args."
            ) from error
        self.train()

    def tune_kernels(self, tuner: kernels.Tuner) -> None:
        """Compile a transformer's blocks, or on a CPU move their linear layers to oneDNN."""
        trunk = self.tower.trunk()
        if trunk and tuner.compile_block:
            kernels.tune_each(trunk.blocks, tuner.compile_block)
        elif trunk and tuner.device.type == "cpu" and kernels.has_onednn():
            # transformers recomputes from inside a block's `forward`, and would miss a wrapper.
            parts = [part for block in trunk.blocks for part in block.children()]
            kernels.tune_each(filter(_has_matrix, parts), kernels.on_onednn)

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, size, size, 3) uint8 images to (batch, width) pooled features."""
        return self.encode(images).pooled

    def infer(self, images: Tensor) -> Tensor:
        """Return the pooled features of a tower in evaluation mode, by the fastest way."""
        trunk = self.tower.trunk() if self.tower.pools_class_token() else None
        skipping = kernels.ClassTokenOnly(trunk.blocks[-1]) if trunk else nullcontext()
        with kernels.fastest_linear(images.device), skipping:
            return torch.cat([self(part) for part in images.split(self.inference_batch(images))])

    def inference_batch(self, images: Tensor) -> int:
        """Return how many of these images to encode at once. A CPU's share must fit its cache."""
        if not images.is_cpu:
            return len(images)
        pixels = images.shape[1] * images.shape[2]
        # A ConvNet's first maps are larger than its cells tell, so it counts patches of 16 px.
        tokens = max(
            self.cells * pixels // self.spec.size**2, 1 if self.tower.trunk() else pixels // 256
        )
        return max(1, _TOKENS_FOR_A_THREAD * torch.get_num_threads() // max(1, tokens))

    def encode(self, images: Tensor) -> Encoding:
        """Map (batch, size, size, 3) uint8 images to pooled features and patch tokens."""
        return self.tower(self.normalised(images))

    def normalised(self, images: Tensor) -> Tensor:
        """Return normalised (batch, 3, size, size) pixels, which are channels-last in memory."""
        pixels = images.permute(0, 3, 1, 2).to(self._scale.dtype, copy=True)
        return pixels.mul_(self._scale).add_(self._shift)

    def grid(self, height: int, width: int) -> tuple[int, int] | None:
        """Return the rows and columns of cells at another size, or None if the tower refuses it."""
        blank = torch.zeros(1, height, width, 3, dtype=torch.uint8, device=self._scale.device)
        try:
            with torch.no_grad():
                count = self.encode(blank).patches.shape[1]
        except (ValueError, AssertionError, RuntimeError):
            return None
        rows = round(math.sqrt(count * height / width))
        return (rows, count // rows) if rows and count % rows == 0 else None

    def digest(self) -> str:
        """Return a hash of the weights, the architecture and the preprocessing."""
        return weights_digest(self, self.spec.model_dump_json())

    def check_size(self, size: int, mend: str) -> None:
        """Refuse a second image size that the tower cannot take. `mend` is the error's hint."""
        was_training = self.training
        try:
            with torch.no_grad():
                self.eval()(torch.zeros(1, size, size, 3, dtype=torch.uint8))
        except (ValueError, AssertionError, RuntimeError) as error:
            raise InputError(
                f"{self.spec.name} cannot also take {size} px: {first_line(error)}. {mend}"
            ) from error
        self.train(was_training)

    def load_tower(self, weights: dict[str, Tensor]) -> None:
        """Load the tower's weights, and interpolate positions that belong to another size."""
        current = self.tower.state_dict()
        fitted = dict(weights)
        for name in _POSITIONS:
            stored, wanted = weights.get(name), current.get(name)
            if stored is not None and wanted is not None and _differ_in_length(stored, wanted):
                fitted[name] = _resized_positions(stored, wanted.shape)
        spec = self.spec
        inside = "visual." if spec.library == "open_clip" else ""
        what = f"{spec.label} at {spec.size} px"
        load_exactly(self.tower, fitted, what, lambda name: inside + name.removeprefix("net."))


def _has_matrix(module: nn.Module) -> bool:
    return any(each.ndim == 2 for each in module.parameters())


def _differ_in_length(table: Tensor, other: Tensor) -> bool:
    return table.shape != other.shape and table.shape[-1] == other.shape[-1]


def _resized_positions(table: Tensor, shape: torch.Size) -> Tensor:
    from timm.layers import resample_abs_pos_embed

    side = math.isqrt(shape[-2])
    table = table.reshape(1, -1, shape[-1])
    prefix = shape[-2] - side**2
    return resample_abs_pos_embed(table, [side, side], num_prefix_tokens=prefix).reshape(shape)


def is_library_name(name: str) -> bool:
    """Whether `name` starts with `timm:`, `open_clip:` or `hf:`."""
    return name.partition(":")[0] in LIBRARIES and ":" in name


def _is_own_class(name: str) -> bool:
    return imports.is_class_path(name) and not is_library_name(name)


def from_library(name: str, settings: ImageSettings, pretrained: bool) -> ImageEncoder:
    """Build the encoder that a library's name or a `module:Class` describes."""
    return build_encoder(load_published(name, pretrained), settings)


def load_published(name: str, pretrained: bool) -> Published:
    """Look up a tower's architecture and preprocessing. `pretrained` downloads its weights too."""
    if _is_own_class(name):
        return ModuleTower.load_published(name, pretrained)
    if not is_library_name(name):
        raise InputError(
            f"'{name}' names no library. Write timm:NAME, open_clip:NAME or hf:NAME, or "
            "module:Class for a tower of your own."
        )
    library, _, model = name.partition(":")
    try:
        return tower_class(library).load_published(model, pretrained)
    except InputError:
        raise
    except Exception as error:  # Hubs and their HTTP clients raise many kinds of error.
        if misfit := re.search(r"loading state_dict for \w+:\s+(.{1,300})", str(error)):
            raise InputError(f"The weights of {name} do not fit its config. {misfit[1]}") from error
        raise InputError(
            f"Cannot load {name}: {first_line(error)}. Check the name and the network."
        ) from error


def build_encoder(published: Published, settings: ImageSettings) -> ImageEncoder:
    """Build an encoder from a published tower, with the changes in `settings`."""
    spec = settings.applied_to(published.spec)
    spec.args = spec.args | settings.args
    # `load_published` has imported the class already, since the caller named it.
    encoder = ImageEncoder(spec, spec.name if spec.library == "module" else ())
    if published.weights is not None:
        encoder.load_tower(published.weights)
    return encoder
