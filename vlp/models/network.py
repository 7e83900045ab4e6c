"""The parts of a model that outlive its training."""

from torch import Tensor, nn

from vlp.config.settings import Stored
from vlp.models.heads.captioner import Captioner, CaptionerSpec
from vlp.models.heads.classifier import Classifier, ClassifierSpec
from vlp.models.heads.concepts import Concepts, ConceptsSpec
from vlp.models.heads.contrastive import JointSpace, JointSpec
from vlp.models.heads.detector import Detector, DetectorSpec
from vlp.models.heads.llava import LlavaModel, LlavaSpec
from vlp.models.heads.segmenter import Segmenter, SegmenterSpec
from vlp.models.heads.slots import Slots, SlotsSpec
from vlp.models.heads.token_head import HeadSpec, TokenHead
from vlp.models.image.encoder import ImageEncoder, ImageSettings
from vlp.models.image.towers.base import ImageSpec
from vlp.models.io.weights import load_exactly, weights_digest
from vlp.models.projectors import Projector, ProjectorSpec

TEXT_PARTS = ("joint", "head", "captioner")
"""The parts that can score a text against an image, the preferred one first."""
TOKENIZED_PARTS = (*TEXT_PARTS, "assistant")


class NetworkSpec(Stored):
    image: ImageSpec
    head: HeadSpec | None = None
    joint: JointSpec | None = None
    captioner: CaptionerSpec | None = None
    slots: SlotsSpec | None = None
    concepts: ConceptsSpec | None = None
    projector: ProjectorSpec | None = None
    classifier: ClassifierSpec | None = None
    segmenter: SegmenterSpec | None = None
    detector: DetectorSpec | None = None
    assistant: LlavaSpec | None = None

    later_keys = ("segmenter", "detector", "assistant")


class Network(nn.Module):
    def __init__(
        self,
        encoder: ImageEncoder,
        head: HeadSpec | None = None,
        joint: JointSpec | None = None,
        captioner: CaptionerSpec | None = None,
        slots: SlotsSpec | None = None,
        concepts: ConceptsSpec | None = None,
        projector: ProjectorSpec | None = None,
        classifier: ClassifierSpec | None = None,
        segmenter: SegmenterSpec | None = None,
        detector: DetectorSpec | None = None,
        assistant: LlavaSpec | None = None,
    ) -> None:
        super().__init__()
        self.image = encoder
        reads_patches = head is not None and head.reads == "patch mean"
        head_width = encoder.patch_width if reads_patches else encoder.width
        self.head = TokenHead(head, head_width) if head else None
        self.joint = JointSpace(joint, encoder.width) if joint else None
        self.captioner = Captioner(captioner, encoder.patch_width) if captioner else None
        self.slots = Slots(slots, encoder.patch_width) if slots else None
        self.concepts = Concepts(concepts, encoder.patch_width) if concepts else None
        self.projector = Projector(projector) if projector else None
        self.classifier = Classifier(classifier, encoder.width) if classifier else None
        self.segmenter = Segmenter(segmenter, encoder) if segmenter else None
        self.detector = Detector(detector, encoder) if detector else None
        self.assistant = LlavaModel(assistant, encoder) if assistant else None

    @property
    def spec(self) -> NetworkSpec:
        return NetworkSpec.model_validate({name: part.spec for name, part in self.named_children()})

    def digest(self) -> str:
        """Of the weights, the architecture and the preprocessing."""
        return weights_digest(self, self.spec.model_dump_json())

    @classmethod
    def from_spec(cls, spec: NetworkSpec) -> "Network":
        parts = {name: part for name, part in spec if name != "image"}
        return cls(ImageEncoder(spec.image), **parts)

    @classmethod
    def from_weights(
        cls, spec: NetworkSpec, weights: dict[str, Tensor], settings: ImageSettings | None = None
    ) -> "Network":
        """`settings` may change the image's size, pooling and crop."""
        network = cls.from_spec(spec)
        load_exactly(network, weights, "the model's config.json")
        wanted = settings.applied_to(spec.image) if settings else spec.image
        if wanted != spec.image:
            stored, network.image = network.image, ImageEncoder(wanted)
            network.image.load_tower(stored.tower.state_dict())
        if wanted.pooling != spec.image.pooling:  # they were trained on other features
            network.head = network.joint = network.projector = network.classifier = None
        return network
