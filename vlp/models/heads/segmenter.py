"""UperNet on any tower's feature maps, built from the two heads in transformers."""

from types import SimpleNamespace

import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.models.image.encoder import ImageEncoder

_AUXILIARY_MAP = 2


class SegmenterSpec(Settings):
    """The classes and the architecture of a `Segmenter`."""

    values: list[int]  # These are the values that the classes have in the masks.
    names: list[str] | None
    ignored: list[int]
    width: int
    auxiliary_width: int
    dropout: float
    batch_norm: bool


class Segmenter(nn.Module):
    """UperNet's decoder and its auxiliary head, which give a class to each pixel."""

    def __init__(self, spec: SegmenterSpec, encoder: ImageEncoder) -> None:
        from transformers.models.upernet.modeling_upernet import UperNetFCNHead, UperNetHead

        from vlp.models.image.pyramid import Rescaled, Taps

        super().__init__()
        self.spec = spec
        self.taps = Taps(encoder)
        self.rescaled = Rescaled(self.taps, narrows=False)
        config = SimpleNamespace(
            num_labels=len(spec.values),
            hidden_size=spec.width,
            pool_scales=(1, 2, 3, 6),
            auxiliary_in_channels=None,
            auxiliary_channels=spec.auxiliary_width,
            auxiliary_num_convs=1,
            auxiliary_concat_input=False,
        )
        self.head = UperNetHead(config, self.rescaled.widths)
        self.auxiliary = UperNetFCNHead(config, self.rescaled.widths, _AUXILIARY_MAP)
        for head in (self.head, self.auxiliary):
            nn.init.normal_(head.classifier.weight, std=0.01)
            nn.init.zeros_(head.classifier.bias)
            head.classifier = nn.Sequential(nn.Dropout2d(spec.dropout), head.classifier)
        for part in list(self.modules()) if not spec.batch_norm else ():
            if isinstance(norm := getattr(part, "batch_norm", None), nn.BatchNorm2d):
                part.batch_norm = nn.GroupNorm(1, norm.num_features)

    def forward(self, encoder: ImageEncoder, images: Tensor) -> list[Tensor]:
        """Return (batch, classes, size, size) logits, and in training the auxiliary head's too."""
        maps = self.rescaled(self.taps(encoder, images))
        heads = (self.head, self.auxiliary) if self.training else (self.head,)
        return [F.interpolate(head(maps), images.shape[1], mode="bilinear") for head in heads]
