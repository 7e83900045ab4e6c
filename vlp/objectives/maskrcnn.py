"""Detection and instance segmentation with Mask R-CNN, on ViTDet's feature pyramid."""

from contextlib import suppress
from itertools import islice
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt
from torch.nn.modules.batchnorm import _BatchNorm

from vlp import distributed
from vlp.data.annotators.instances import Instances
from vlp.data.batch import Batch, Inputs
from vlp.data.corpus import Corpus
from vlp.data.labels import segmentation_maps
from vlp.data.limits import BadSample
from vlp.data.shards.reader import ShardReader
from vlp.data.sources.annotations import has_instances, refuse_boxes_alone
from vlp.data.views import RandomView
from vlp.errors import InputError
from vlp.models.heads.detector import DetectorSpec
from vlp.models.network import Network
from vlp.objectives.base import Context, Output, Term
from vlp.objectives.shared.transfer import ScaledSettings, Transfer
from vlp.utils import console, rng
from vlp.utils.arithmetic import ceil_div

_FIRST_SAMPLES = 100


class MaskRcnnSettings(ScaledSettings):
    """The keys of `objective` for Mask R-CNN."""

    layer_decay: float = Field(default=0.7, gt=0, le=1)
    """Each block of the tower has this fraction of the next block's learning rate."""
    scales: tuple[PositiveFloat, PositiveFloat] = (0.1, 2.0)
    """The range of an image's longer side, in multiples of the crop's."""
    window: PositiveInt | None = 14
    """All but four of a ViT's blocks attend within windows of this side, in patches."""
    width: PositiveInt = 256
    """The number of channels in the pyramid and in the heads' convolutions."""
    box_width: PositiveInt = 1024
    """The width of the box head's linear layer."""
    convolutions: PositiveInt = 4
    """The number of convolutions in the box head, and in the mask head."""
    smallest_anchor: PositiveInt = 32
    """The side of the finest level's anchors, in pixels. It doubles at each of the five levels."""
    proposals: PositiveInt = 1000
    """The number of proposals that are kept for each image."""
    regions: int = Field(default=512, ge=4)
    """The number of an image's proposals that the heads train on."""


def _categories(corpus: Corpus) -> list[str]:
    hint = "Build the shards from COCO's instances JSON"
    corpus.require(lambda sample: has_instances(sample.metadata()), "boxes", hint)
    first = ShardReader(corpus.shards)
    with suppress(BadSample):
        samples = [
            first.read(*place).metadata() for place in islice(first.places(), _FIRST_SAMPLES)
        ]
        refuse_boxes_alone(samples, corpus.settings.train)
    if names := corpus.class_names():
        return names
    console.note("The shards have no classnames.txt, so their categories are being read")
    reader = ShardReader(corpus.shards)
    categories: set[str] = set()
    for place in reader.places():
        with suppress(BadSample):
            if has_instances(metadata := reader.read(*place).metadata()):
                categories.update(str(each["category"]) for each in metadata["instances"])
    if not categories:
        raise InputError(f"No image of {corpus.settings.train} has an object. {hint}.")
    return sorted(categories)


class MaskRcnn(Transfer):
    """Mask R-CNN proposes regions, and predicts a class, a box and a mask for each.

    Papers: Mask R-CNN, https://arxiv.org/abs/1703.06870, and ViTDet,
    https://arxiv.org/abs/2203.16527.
    """

    Settings = MaskRcnnSettings

    def __init__(self, settings: MaskRcnnSettings, context: Context) -> None:
        super().__init__(settings, context)
        segmentation_maps.coco_masks()
        spec = context.resumed and context.resumed.detector
        if not spec:
            classes = distributed.on_leader(lambda: _categories(context.corpus))
            spec = DetectorSpec(
                classes=classes, **settings.model_dump(include={*DetectorSpec.model_fields})
            )
        encoder = self.tower(settings)
        if (size := encoder.spec.size) % 32:
            larger = 32 * ceil_div(size, 32)
            raise InputError(f"The size must be a multiple of 32. Try model.image.size={larger}.")
        self.network = Network(encoder, detector=spec)
        view = self.unscaled_view(RandomView(size, flip=True))
        self.inputs = Inputs(
            annotator=Instances(
                size,
                settings.scales,
                view.flip,
                view.colour,
                encoder.spec.mean,
                tuple(spec.classes),
            )
        )

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but fix a pretrained tower's BatchNorm, as a device holds few images."""
        super().train(mode)
        for layer in self.network.image.modules() if self.context.init_from else ():
            if isinstance(layer, _BatchNorm):
                layer.eval()
        return self

    def forward(self, batch: Batch) -> Output:
        """Return the losses of the proposal network, the box head and the mask head."""
        assert self.network.detector is not None
        counts = batch.targets["counts"].tolist()
        keys = ("boxes", "labels", "masks")
        by_image = zip(*(batch.targets[key].split(counts) for key in keys), strict=True)
        targets = [dict(zip(keys, each, strict=True)) for each in by_image]
        seeds = [rng.key(self.context.seed, "regions", p) for p in batch.positions.tolist()]
        losses = self.network.detector(self.network.image, batch.views[0], targets, seeds)
        terms = {name: Term(*loss) for name, loss in losses.items()}
        return Output(terms, {}, {})
