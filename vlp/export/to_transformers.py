"""Export a folder of transformers, in the first stock class that computes the model."""

import json
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn

from vlp.data.views import CentreView
from vlp.export import text_towers, to_llava
from vlp.export.as_timm import TimmForm, preprocessing, timm_form
from vlp.export.base import Export, Inexpressible, prefixed
from vlp.export.clip_classes import Built, clip_text, clip_vision, image_processor
from vlp.models.heads.contrastive import JointSpace
from vlp.models.image.towers.from_transformers import has_trained_pooler
from vlp.models.network import Network
from vlp.models.text.pretrained import LibraryText
from vlp.utils.quiet import quiet_transformers

# The default backend resizes a few pixels to another level than Pillow does, and SigLIP notices.
_WITH_PILLOW = ', backend="pil"'
_START = f"""\
import transformers

model = transformers.{{model}}.from_pretrained(folder)
processor = transformers.AutoImageProcessor.from_pretrained(folder{_WITH_PILLOW})
pixels = processor(images, return_tensors="pt")
"""
_TOKENS = """\
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
tokens = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt")["input_ids"]
"""
_IMAGE_SIDE = "image_features = model.get_image_features(**pixels).pooler_output\n"
_TEXT_SIDE = _TOKENS + "text_features = model.get_text_features(tokens).pooler_output\n"
_MASKED_TEXT_SIDE = """\
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
text_features = model.get_text_features(**tokens).pooler_output
"""
_LOWER_CASE = "texts = [text.lower() for text in texts]  # The tokenizer does not do this itself.\n"
_TEXT_APART = """\
text_model = transformers.CLIPTextModelWithProjection.from_pretrained(folder, subfolder="text")
text_features = text_model(tokens).text_embeds
"""
# `AutoModel` would load these with a random pooler, or with shuffled patches.
_MISLEADING = ("vit", "deit", "vit_mae")


@quiet_transformers()
def plan(network: Network) -> Export:
    """Plan the export of a network in the first stock class of transformers that computes it."""
    if network.assistant:
        return to_llava.plan(network)
    spec = network.image.spec
    joint = network.joint
    if spec.pooling == "class+mean" and spec.args.get("model_type", "").startswith("dinov2"):
        return _dinov2_classifier(network)
    if joint is None:
        return _tower_alone(network)
    if isinstance(joint.text, LibraryText) and joint.text.spec.half_of_pair and _is_native(network):
        return _published_pair(network, joint.text)
    text, text_projection = clip_text(joint)
    shared = prefixed("text_model.", text[1]) | {"text_projection.weight": text_projection}
    shared["logit_scale"] = joint.temperature.log_scale[0]
    form = timm_form(network)
    form = form if form.projection else form.then(torch.eye(network.image.width))
    assert form.projection is not None
    if form.projection[1].any():
        raise Inexpressible("its projections have no bias, and this tower's has one")
    shared["visual_projection.weight"] = form.projection[0]
    sizes = {"projection_dim": joint.spec.embed_dim, "text_config": text[0].to_dict()}
    usage = _pair_usage(joint)
    if text[0].model_type == "clip_text_model" and (vision := clip_vision(form)):
        config = hf.CLIPConfig(vision_config=vision[0].to_dict(), **sizes)
        weights = shared | prefixed("vision_model.", vision[1])
        return _export(hf.CLIPModel, (config, weights), network, usage)
    # `CLIPModel` reads only the class token, but the dual encoder takes any timm tower's pooling.
    wrapper = _wrapper(form, network, hidden_size=form.projection[0].shape[1])
    config = hf.VisionTextDualEncoderConfig(vision_config=wrapper.to_dict(), **sizes)
    weights = shared | prefixed("vision_model.timm_model.", form.weights)
    return _export(hf.VisionTextDualEncoderModel, (config, weights), network, usage)


def _pair_usage(joint: JointSpace) -> str:
    """Return the card's code for a pair. An encoder such as BERT needs its padding masked."""
    library = joint.spec.library
    is_masked = library is not None and library.half_of_pair == "AutoModel"
    return (
        _START.format(model="AutoModel")
        + _IMAGE_SIDE
        + (_LOWER_CASE if joint.spec.tokenizer.clean == "lower_only" else "")
        + (_MASKED_TEXT_SIDE if is_masked else _TEXT_SIDE)
    )


def _export(
    model_class: Any,
    built: Built,
    network: Network,
    usage: str,
    write_more: Callable[[Path], None] | None = None,
) -> Export:
    is_wrapper = model_class is hf.TimmWrapperModel  # Its config holds its preprocessing.
    is_dual = model_class is hf.VisionTextDualEncoderModel
    has_timms_crop = is_wrapper or (is_dual and not CentreView.of(network.image.spec).rounds_down)

    def write(folder: Path) -> None:
        _save(model_class, built, folder)
        if not has_timms_crop:
            image_processor(network).save_pretrained(folder)
        elif not is_wrapper:
            _write_timms_processor(network, folder)
        if network.joint:
            text_towers.write_tokenizer(network.joint, folder)
        if write_more:
            write_more(folder)

    terms = {"logit_scale": "log_scale", "logit_bias": "bias"}
    temperature = network.joint.temperature.state_dict() if network.joint else {}
    lacks = tuple(
        name for name, ours in terms.items() if ours in temperature and name not in built[1]
    )
    usage = usage.replace(_WITH_PILLOW, "") if has_timms_crop else usage  # timm's has no other.
    return Export(model_class.__name__, write, usage, not has_timms_crop, lacks)


def _save(model_class: Any, built: Built, folder: Path) -> None:
    model = model_class(built[0])
    model.load_state_dict(built[1])
    model.save_pretrained(folder)


def _write_timms_processor(network: Network, folder: Path) -> None:
    """Write timm's processor, the only one that places the crop as torchvision does.

    A shift of one pixel can cost 0.02 of cosine.
    """
    # CLIP's keys are kept too, for code that names that processor's class.
    image = json.loads(image_processor(network).to_json_string()) | {
        "image_processor_type": "TimmWrapperImageProcessor",
        "pretrained_cfg": preprocessing(network),
    }
    document = {"processor_class": "VisionTextDualEncoderProcessor", "image_processor": image}
    (folder / "processor_config.json").write_text(json.dumps(document, indent=1) + "\n")


def _is_native(network: Network) -> bool:
    """Whether transformers' own class gives the features with no further argument."""
    spec = network.image.spec
    net = network.image.tower.net
    if spec.library != "hf" or spec.pooling != "own":
        return False
    if net.config.model_type in _MISLEADING and not has_trained_pooler(net.config):
        return False
    takes_any_size = not network.image.tower.trunk() or net.config.model_type.startswith("dinov2")
    return takes_any_size or net.config.image_size == spec.size


def _wrapper(form: TimmForm, network: Network, **more: Any) -> Any:
    described = {"architecture": form.architecture, "model_args": form.args}
    return hf.TimmWrapperConfig(
        **described, pretrained_cfg=preprocessing(network), num_labels=0, **more
    )


def _tower_alone(network: Network) -> Export:
    start = _START.format(model="AutoModel")
    net = network.image.tower.net
    pooled = start + "image_features = model(**pixels).pooler_output.flatten(1)\n"
    if _is_native(network):
        size = network.image.spec.size
        if getattr(net(torch.zeros(1, 3, size, size)), "pooler_output", None) is None:
            trunk = network.image.tower.trunk()
            read = "[:, 0]" if trunk and trunk.prefix else ".mean(1)"
            pooled = start + f"image_features = model(**pixels).last_hidden_state{read}\n"
        return _export(type(net), (net.config, net.state_dict()), network, pooled)
    form = timm_form(network)
    if form.projection:
        raise Inexpressible("its timm wrapper has no place for the layer that open_clip adds")
    if vision := clip_vision(form):
        return _export(hf.CLIPVisionModel, vision, network, pooled)
    built = _wrapper(form, network), prefixed("timm_model.", form.weights)
    return _export(hf.TimmWrapperModel, built, network, pooled)


def _published_pair(network: Network, text: LibraryText) -> Export:
    net = network.image.tower.net
    joint = network.joint
    assert joint is not None
    halves = {"vision_config": net.config.to_dict(), "text_config": text.net.config.to_dict()}
    weights = prefixed("vision_model.", net.state_dict()) | prefixed(
        "text_model.", text.net.state_dict()
    )
    usage = _pair_usage(joint)
    if text.spec.half_of_pair == "SiglipTextModel":
        bias = torch.zeros(1) if joint.temperature.bias is None else joint.temperature.bias
        weights |= {"logit_scale": joint.temperature.log_scale, "logit_bias": bias}
        return _export(hf.SiglipModel, (hf.SiglipConfig(**halves), weights), network, usage)
    weights |= joint.projection.state_dict(prefix="visual_projection.")
    weights |= text.text_projection.state_dict(prefix="text_projection.")
    weights["logit_scale"] = joint.temperature.log_scale[0]
    is_clip = all(half["model_type"].startswith("clip_") for half in halves.values())
    model_class: Any = hf.CLIPModel if is_clip else hf.VisionTextDualEncoderModel
    config = model_class.config_class(**halves, projection_dim=joint.spec.embed_dim)
    return _export(model_class, (config, weights), network, usage)


def _dinov2_classifier(network: Network) -> Export:
    """Export DINOv2's classifier, which reads the class token and the mean, as the projection."""
    net = network.image.tower.net
    joint = network.joint
    width = network.image.width
    layer = joint.projection if joint else None
    projection = layer.weight if isinstance(layer, nn.Linear) else torch.eye(width)
    config = deepcopy(net.config)
    config.num_labels = len(projection)
    model_class = hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    weights = prefixed(f"{model_class.base_model_prefix}.", net.state_dict())
    weights |= {"classifier.weight": projection, "classifier.bias": torch.zeros(len(projection))}
    usage = _START.format(model="AutoModelForImageClassification")
    usage += "image_features = model(**pixels).logits\n"
    if joint is None:
        return _export(model_class, (config, weights), network, usage)
    (text_config, text), text_projection = clip_text(joint)
    built = text_config, prefixed("text_model.", text) | {"text_projection.weight": text_projection}

    def write_text(folder: Path) -> None:
        _save(hf.CLIPTextModelWithProjection, built, folder / "text")

    return _export(
        model_class, (config, weights), network, usage + _TOKENS + _TEXT_APART, write_text
    )
