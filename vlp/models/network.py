"""The network, which is an image encoder with the heads that a saved model keeps."""

from collections.abc import Callable
from typing import Any

from pydantic import Field, field_validator
from torch import Tensor, nn

from vlp.config.settings import Stored
from vlp.errors import InputError
from vlp.models import imports
from vlp.models.heads import own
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
from vlp.models.io.weights import load_exactly, named_tensors, tensors_digest
from vlp.models.projectors import Projector, ProjectorSpec
from vlp.utils import devices

TEXT_PARTS = ("joint", "head", "captioner")
"""The parts that can score a text against an image, with the preferred one first."""
TOKENIZED_PARTS = (*TEXT_PARTS, "assistant")

_POOLED_PARTS = ("head", "joint", "projector", "classifier")
# Heads are built in this order, which decides the random numbers of their first weights.
_BUILT_IN: dict[str, Callable[[Any, ImageEncoder], nn.Module]] = {
    "head": lambda spec, encoder: TokenHead(
        spec, encoder.patch_width if spec.reads == "patch mean" else encoder.width
    ),
    "joint": lambda spec, encoder: JointSpace(spec, encoder.width),
    "captioner": lambda spec, encoder: Captioner(spec, encoder.patch_width),
    "slots": lambda spec, encoder: Slots(spec, encoder.patch_width),
    "concepts": lambda spec, encoder: Concepts(spec, encoder.patch_width),
    "projector": lambda spec, _: Projector(spec),
    "classifier": lambda spec, encoder: Classifier(spec, encoder.width),
    "segmenter": Segmenter,
    "detector": Detector,
    "assistant": LlavaModel,
}


class NetworkSpec(Stored):
    """The architecture of a network, as a model's `config.json` stores it."""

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
    own_heads: dict[str, own.OwnHeadSpec] = Field(default={})

    later_keys = ("segmenter", "detector", "assistant", "own_heads")

    @field_validator("image")
    @classmethod
    def _reads_no_other_weights(cls, image: ImageSpec) -> ImageSpec:
        return image.without_first_weights()

    @property
    def tower_modules(self) -> list[str]:
        """The Python module that defines a tower of one's own, in a list that may be empty."""
        return imports.module_names(self.image.name if self.image.library == "module" else None)


class Network(nn.Module):
    """An image encoder and its heads. This is what a run saves as its model.

    Each built-in head is an attribute that is None where the model lacks it. `add_head` adds any
    other.
    """

    head: TokenHead | None
    joint: JointSpace | None
    captioner: Captioner | None
    slots: Slots | None
    concepts: Concepts | None
    projector: Projector | None
    classifier: Classifier | None
    segmenter: Segmenter | None
    detector: Detector | None
    assistant: LlavaModel | None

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
        specs: list[Any] = [head, joint, captioner, slots, concepts, projector, classifier]
        specs += [segmenter, detector, assistant]
        for (role, build), spec in zip(_BUILT_IN.items(), specs, strict=True):
            setattr(self, role, build(spec, encoder) if spec else None)

    def add_head(self, name: str, kind: type[own.Head], /, **args: Any) -> own.Head:
        """Build `kind(**args)` as the attribute `name`, and keep it in the saved model.

        `kind` is any `nn.Module` subclass at the top level of a module, and `args` are values that
        JSON can hold. The head is returned.
        """
        self._check_free(name)
        self.add_module(name, head := own.new_head(kind, args))
        return head

    def _check_free(self, name: str) -> None:
        if not name.isidentifier() or hasattr(Network, name) or hasattr(self, name):
            raise InputError(
                f"A head cannot be named {name!r:.80}. Choose a Python name that the network "
                f"does not have yet. It has image, {', '.join(_BUILT_IN)} and nn.Module's names."
            )

    @property
    def own_heads(self) -> dict[str, nn.Module]:
        """The heads that are not built in, by their names."""
        return {name: part for name, part in self.named_children() if own.own_spec(part)}

    @property
    def spec(self) -> NetworkSpec:
        """The description from which `from_spec` builds this architecture again."""
        own_specs = {name: own.own_spec(head) for name, head in self.own_heads.items()}
        parts = {name: part for name, part in self.named_children() if name not in own_specs}
        for name, part in parts.items():
            if name not in ("image", *_BUILT_IN) or not hasattr(part, "spec"):
                raise InputError(
                    f"network.{name} cannot be saved, because nothing says how to build it again. "
                    "Create it with network.add_head(NAME, CLASS, **arguments), under a new name."
                )
        specs = {name: part.spec for name, part in parts.items()}
        return NetworkSpec.model_validate(specs | {"own_heads": own_specs})

    def digest(self) -> str:
        """Return a hash of the weights, the architecture and the preprocessing."""
        prefixes = tuple(f"{name}." for name in self.own_heads)
        tensors = {k: v for k, v in self.state_dict().items() if not k.startswith(prefixes)}
        # An unimported head has only the stored tensors, and has them in another order.
        stored = named_tensors(self)
        tensors |= {name: stored[name] for name in sorted(stored) if name.startswith(prefixes)}
        return tensors_digest(tensors, self.spec.model_dump_json())

    @classmethod
    def from_spec(cls, spec: NetworkSpec, allow_import: imports.AllowImport = ()) -> "Network":
        """Build a network with fresh weights. Only the modules in `allow_import` are imported."""
        allowed = imports.module_names(allow_import)
        specs = {role: getattr(spec, role) for role in _BUILT_IN}
        network = cls(ImageEncoder(spec.image, allowed), **specs)
        for name, head in spec.own_heads.items():
            network._check_free(name)
            network.add_module(name, own.stored_head(name, head, allowed))
        return network

    @classmethod
    def from_weights(
        cls,
        spec: NetworkSpec,
        weights: dict[str, Tensor],
        settings: ImageSettings | None = None,
        allow_import: imports.AllowImport = (),
    ) -> "Network":
        """Build a stored network. `settings` may change the image's size, pooling and crop."""
        settings = settings or ImageSettings()
        allowed = [*imports.module_names(allow_import), *settings.allowed_modules]
        network = cls.from_spec(spec, allowed)
        for name, head in network.own_heads.items():
            if isinstance(head, own.UnimportedHead):
                prefix = f"{name}."
                head.hold({k[len(prefix) :]: v for k, v in weights.items() if k.startswith(prefix)})
        load_exactly(network, weights, "the model's config.json")
        wanted = settings.applied_to(spec.image)
        if wanted != spec.image:
            tower_weights = network.image.tower.state_dict()
            network.image = ImageEncoder(wanted, allowed)
            network.image.load_tower(tower_weights)
        if wanted.pooling != spec.image.pooling:  # These heads were trained on other features.
            for name in _POOLED_PARTS:
                setattr(network, name, None)
            for name in network.own_heads:
                delattr(network, name)
        return network

    def loading_problem(self) -> str | None:
        """Rebuild the network as loading would, and return why that fails, if it does."""
        spec = self.spec
        # A head that came unimported from `init_from` must stay so.
        allowed = spec.tower_modules + [
            spec.own_heads[name].name
            for name, head in self.own_heads.items()
            if not isinstance(head, own.UnimportedHead)
        ]
        weights = {name: tensor.detach() for name, tensor in named_tensors(self).items()}
        try:
            with devices.kept_generators():
                Network.from_weights(spec, weights, allow_import=allowed)
        except InputError as error:
            return str(error)
        return None
