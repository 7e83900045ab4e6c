"""Which formats a network will export to, which a run says before it trains."""

from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

from torch import nn

from vlp.export.base import Export, Inexpressible
from vlp.export.runner import FORMATS, planned, working_copy
from vlp.models import lora
from vlp.models.io.weights import named_tensors
from vlp.models.network import Network
from vlp.utils import devices


def formats_of(network: Network) -> str | None:
    """Write a sentence on the formats that hold a network, and on the keys that would add more."""
    # An outside objective's network may not even copy. That is no reason to stop its training.
    with suppress(Exception), devices.kept_generators():
        if lora.is_in(network):
            spec, weights = network.spec, lora.merged(named_tensors(network))
            network = Network.from_weights(spec, weights, allow_import=spec.tower_modules)
        return _described(working_copy(network))
    return None


def _described(network: Network) -> str:
    plans = _plans(network, FORMATS)
    listed = [kind + _limit(network, kind, plan) for kind, plan in plans.items()]
    sentences = [f"The model will export to {', '.join(listed) or 'no format'}."]
    keys = []
    for key, change in _changes(network).items():
        keys.append(key)
        change()
        if added := _plans(network, [kind for kind in FORMATS if kind not in plans]):
            sentences.append(f"{' with '.join(keys)} would add {' and '.join(added)}.")
            plans |= added
    if not network.joint and "open_clip" not in plans and "timm" in plans:
        sentences.append("open_clip needs a text tower, which cpu/lit adds.")
    return " ".join(sentences)


def _plans(network: Network, kinds: tuple[str, ...] | list[str]) -> dict[str, Export]:
    plans = {}
    # A library takes seconds to import, so none is asked where the answer is known without it.
    is_wrapped = network.image.spec.library == "timm" and not (network.joint or network.assistant)
    for kind in (each for each in kinds if network.joint or each != "open_clip"):
        with suppress(Inexpressible):
            plans[kind] = planned(
                network, "timm" if is_wrapped and kind == "transformers" else kind
            )
    return plans


def _limit(network: Network, kind: str, plan: Export) -> str:
    if kind == "onnx" and not find_spec("onnxscript"):
        return " (after pip install 'vlp[onnx]')"
    if network.joint:
        return "" if plan.has_text else " (the image side)"
    return " (the tower)" if network.head and "head" not in plan.holds else ""


def _changes(network: Network) -> dict[str, Callable[[], None]]:
    """Return the recipe keys that may add a format, each with its effect on the network."""
    image, joint = network.image, network.joint

    def pool_class_token() -> None:
        image.spec.pooling = image.tower.pooling = "class"
        image.width = image.patch_width
        if joint and isinstance(joint.projection, nn.Linear):
            joint.projection = nn.Linear(image.width, joint.spec.embed_dim, bias=False)

    changes: dict[str, Callable[[], None]] = {}
    if image.spec.pooling == "class+mean":
        changes["model.image.pooling=class"] = pool_class_token
    if joint and image.spec.crop_fraction < 1:
        changes["model.image.crop_fraction=1"] = lambda: setattr(image.spec, "crop_fraction", 1.0)
    return changes
