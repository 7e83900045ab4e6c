"""MAE: a small decoder reconstructs an image's masked patches from the few that are encoded."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from vlp.data.batch import Batch
from vlp.data.images import patch_masks
from vlp.errors import InputError
from vlp.losses.distillation import patch_errors
from vlp.models import patches
from vlp.objectives.base import Context, ObjectiveSettings, Output, Step, Term
from vlp.objectives.shared.image_only import ImageOnly, crop


class MaeSettings(ObjectiveSettings):
    """The keys of `objective` for MAE."""

    mask_ratio: float = Field(default=0.75, gt=0, lt=1)
    """The fraction of the patches that the encoder does not see."""
    decoder_width: PositiveInt = 512
    """The width of the pixel decoder."""
    decoder_layers: PositiveInt = 8
    """The number of the decoder's blocks."""
    decoder_heads: PositiveInt = 16
    """The number of attention heads in each of the decoder's blocks."""
    standardise: bool = True
    """Standardise each target patch by its own mean and deviation."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.decoder_width % self.decoder_heads:
            raise ValueError("decoder_width is not a multiple of decoder_heads")
        return self


class PixelDecoder(nn.Module):
    """MAE's decoder: a transformer from the visible tokens to every patch's pixels."""

    positions: Tensor

    def __init__(self, settings: MaeSettings, tower_width: int, side: int, patch: int) -> None:
        from timm.layers import LayerNorm
        from timm.models.vision_transformer import Block

        super().__init__()
        width, heads = settings.decoder_width, settings.decoder_heads
        self.embed = nn.Linear(tower_width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        table = F.pad(patches.sin_cos(side, width), (0, 0, 1, 0))
        self.register_buffer("positions", table, persistent=False)
        self.blocks = nn.Sequential(
            *(
                Block(width, heads, qkv_bias=True, norm_layer=LayerNorm)
                for _ in range(settings.decoder_layers)
            )
        )
        self.pixels = nn.Sequential(LayerNorm(width), nn.Linear(width, 3 * patch * patch))
        patches.xavier(self)

    def forward(self, tokens: Tensor, kept: Tensor) -> Tensor:
        """Predict all patches from `tokens`: the class token and then the `kept` patches."""
        x = self.embed(tokens)
        places = F.pad(kept + 1, (1, 0))
        blank = self.mask_token.to(x.dtype).repeat(len(x), len(self.positions), 1)
        x = blank.scatter(1, places[..., None].expand_as(x), x) + self.positions
        return self.pixels(self.blocks(x)[:, 1:]).float()


class Mae(ImageOnly):
    """A masked autoencoder (MAE) learns by reconstructing the pixels of masked patches.

    Paper: Masked Autoencoders Are Scalable Vision Learners, https://arxiv.org/abs/2111.06377.
    """

    Settings = MaeSettings
    views = (crop(0.2),)

    def __init__(self, settings: MaeSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.start_like_mae(train_positions=False)
        encoder = self.network.image
        self.kept = int(encoder.cells * (1 - settings.mask_ratio) + 1e-9)
        if not 0 < self.kept < encoder.cells:
            raise InputError(
                f"objective.mask_ratio keeps {self.kept} of the {encoder.cells} patches. Change it."
            )
        patch = patches.plain_vit(encoder, "mae").patch_embedding.stride[0]
        side = patches.grid_side(encoder, "mae")
        self.decoder = PixelDecoder(settings, encoder.patch_width, side, patch)

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Return the number of masked patches in the global batch."""
        return {"pixels": step.batch_size * (self.network.image.cells - self.kept)}

    def forward(self, batch: Batch) -> Output:
        """Return the squared error on the masked patches."""
        encoder = self.network.image
        images = batch.views[0]
        drawn = self.context.uniform("patches", batch, encoder.cells)
        kept = self.on_device(patch_masks.disjoint_sets(drawn, 1, self.kept))
        pooled, seen = patches.encode_sets(encoder, images, kept)
        tokens = torch.cat([pooled[:, None, : encoder.patch_width], seen], 1)
        errors = patch_errors(
            self.decoder(tokens, kept[0]), encoder.normalised(images), self.settings.standardise
        )
        term = Term(errors.scatter(1, kept[0], 0.0).sum(), len(batch) * (encoder.cells - self.kept))
        return Output({"pixels": term}, {}, {}, pooled)
