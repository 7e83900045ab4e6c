"""torchvision's Mask R-CNN, with ViTDet's pyramid and heads, on any tower."""

from collections import OrderedDict
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.models.image.encoder import ImageEncoder
from vlp.models.image.windows import windowed

_STRIDES = (4, 8, 16, 32)
_LEVELS = ["0", "1", "2", "3"]
_USUAL_ANCHOR = 32  # This is the side in pixels of Mask R-CNN's smallest anchor.
_USUAL_BOX = 224  # A box with this side in pixels is read at stride 16.


class DetectorSpec(Settings):
    """The class names and the architecture of a `Detector`."""

    classes: list[str]
    width: int
    box_width: int
    convolutions: int
    window: int | None
    smallest_anchor: int
    proposals: int
    regions: int


class Detector(nn.Module):
    """Mask R-CNN's feature pyramid, region proposal network and RoI heads."""

    def __init__(self, spec: DetectorSpec, encoder: ImageEncoder) -> None:
        from timm.layers import LayerNorm2d
        from torchvision.ops import Conv2dNormActivation, FeaturePyramidNetwork

        from vlp.models.image.pyramid import Rescaled, Taps

        super().__init__()
        self.spec = spec
        self.taps = Taps(encoder, last_only=True)
        width = spec.width
        self.rescaled = Rescaled(self.taps, narrows=True)
        linear: dict[str, Any] = {"norm_layer": LayerNorm2d, "activation_layer": None}
        if self.taps.is_flat:  # Each level comes from the last map, with no top-down path.
            self.levels: Any = nn.ModuleList(
                nn.Sequential(
                    Conv2dNormActivation(each, width, 1, **linear),
                    Conv2dNormActivation(width, width, 3, **linear),
                )
                for each in self.rescaled.widths
            )
        else:
            self.levels = FeaturePyramidNetwork(self.taps.widths, width, norm_layer=LayerNorm2d)
        self.rpn, self.roi_heads = _heads(spec, LayerNorm2d)
        self.rpn.fg_bg_sampler = _Sampler(self.rpn.fg_bg_sampler)
        self.roi_heads.fg_bg_sampler = _Sampler(self.roi_heads.fg_bg_sampler)

    def forward(
        self,
        encoder: ImageEncoder,
        images: Tensor,
        targets: list[dict[str, Tensor]] | None = None,
        seeds: list[int] | None = None,
    ) -> Any:
        """Return each image's detections.

        With `targets`, and a seed for each image, it returns each loss's sum and count instead.
        """
        from torchvision.models.detection.image_list import ImageList

        levels = self._pyramid(encoder, images)
        side = images.shape[1]
        anchors, regions = self.rpn.fg_bg_sampler, self.roi_heads.fg_bg_sampler
        anchors.seeds = regions.seeds = seeds
        canvas = ImageList(images.permute(0, 3, 1, 2), [(side, side)] * len(images))
        # In 16 bits torchvision would round the anchors and the true boxes, by several pixels.
        with torch.autocast(images.device.type, enabled=False):
            levels = {name: each.float() for name, each in levels.items()}
            proposals, first = self.rpn(canvas, levels, targets)
            detections, second = self.roi_heads(levels, proposals, canvas.image_sizes, targets)
        if targets is None:
            return detections
        # torchvision gives means over this pass, and the loop needs them over the global batch.
        means = {
            "objectness": (first["loss_objectness"], anchors.chosen),
            "proposal_box": (first["loss_rpn_box_reg"], anchors.chosen),
            "class": (second["loss_classifier"], regions.chosen),
            "box": (second["loss_box_reg"], regions.chosen),
            "mask": (second["loss_mask"], regions.positive),
        }
        return {name: (mean * count, count) for name, (mean, count) in means.items()}

    def busiest_pass(self, encoder: ImageEncoder, images: Tensor, *_: Any) -> Any:
        """Run every layer on the most regions that training can choose, whatever the images hold.

        A plan traces this in place of `forward`, whose shapes depend on its values.
        """
        levels, heads = self._pyramid(encoder, images), self.roi_heads
        regions = len(images) * self.spec.regions
        positive = round(regions * heads.fg_bg_sampler.inner.positive_fraction)
        with torch.autocast(images.device.type, enabled=False):
            maps = [each.float() for each in levels.values()]
            boxes, masks = (
                maps[0].mean((0, 2, 3))[:, None, None].repeat(count, 1, *pool.output_size)
                for count, pool in ((regions, heads.box_roi_pool), (positive, heads.mask_roi_pool))
            )
            outputs = [
                *chain(*self.rpn.head(maps)),
                *heads.box_predictor(heads.box_head(boxes)),
                heads.mask_predictor(heads.mask_head(masks)),
            ]
        return {"all": (sum(each.square().sum() for each in outputs), len(images))}

    def _pyramid(self, encoder: ImageEncoder, images: Tensor) -> dict[str, Tensor]:
        with windowed(encoder, self.spec.window):
            maps = self.taps(encoder, images)
        side = images.shape[1]
        # torchvision takes every stride for a power of two, which a patch of 14 is not.
        if self.taps.is_flat:
            maps = self.rescaled([_at(maps[-1], side // 16)] * len(_STRIDES))
            maps = [level(each) for level, each in zip(self.levels, maps, strict=True)]
        else:
            maps = [_at(each, side // stride) for each, stride in zip(maps, _STRIDES, strict=True)]
            maps = list(self.levels(OrderedDict(zip(_LEVELS, maps, strict=True))).values())
        return dict(zip(_LEVELS, maps, strict=True)) | {"pool": F.max_pool2d(maps[-1], 1, 2)}


def _at(cells: Tensor, side: int) -> Tensor:
    return cells if cells.shape[2] == side else F.interpolate(cells, side, mode="bilinear")


def _heads(spec: DetectorSpec, norm: type[nn.Module]) -> tuple[Any, Any]:
    from torchvision.models import detection
    from torchvision.ops import MultiScaleRoIAlign

    width = spec.width
    classes = 1 + len(spec.classes)  # The first is the background.
    backbone = nn.Module()
    vars(backbone)["out_channels"] = width
    sizes = tuple((spec.smallest_anchor * 2**level,) for level in range(5))
    read = {"canonical_scale": _USUAL_BOX * spec.smallest_anchor // _USUAL_ANCHOR}
    layers = [width] * spec.convolutions
    model = detection.MaskRCNN(
        backbone,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * 5),
        rpn_head=detection.rpn.RPNHead(width, 3, conv_depth=2),
        rpn_pre_nms_top_n_train=2 * spec.proposals,
        rpn_pre_nms_top_n_test=spec.proposals,
        rpn_post_nms_top_n_train=spec.proposals,
        rpn_post_nms_top_n_test=spec.proposals,
        box_batch_size_per_image=spec.regions,
        box_roi_pool=MultiScaleRoIAlign(_LEVELS, 7, 2, **read),
        box_head=detection.faster_rcnn.FastRCNNConvFCHead(
            (width, 7, 7), layers, [spec.box_width], norm
        ),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(spec.box_width, classes),
        mask_roi_pool=MultiScaleRoIAlign(_LEVELS, 14, 2, **read),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(width, layers, 1, norm),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(width, width, classes),
    )
    return model.rpn, model.roi_heads


class _Sampler:
    """A wrapper of torchvision's sampler that seeds it for each image and counts its choices."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.seeds: list[int] | None = None
        self.chosen = self.positive = torch.zeros(())

    def __call__(self, labels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        positives, negatives = [], []
        for image_labels, seed in zip(labels, self.seeds or (), strict=True):
            (torch.cuda if image_labels.is_cuda else torch.default_generator).manual_seed(seed)
            (positive,), (negative,) = self.inner([image_labels])
            positives.append(positive)
            negatives.append(negative)
        self.positive = torch.cat(positives).sum()
        self.chosen = self.positive + torch.cat(negatives).sum()
        return positives, negatives
