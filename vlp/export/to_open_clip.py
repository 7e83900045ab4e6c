"""Export a `local-dir:` folder of open_clip, with its own towers if they fit, or with timm's."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vlp.errors import option
from vlp.export import text_towers
from vlp.export.as_timm import timm_form
from vlp.export.base import Export, Inexpressible, Weights, prefixed, save
from vlp.export.text_towers import OpenClipText
from vlp.models.heads.contrastive import JointSpace
from vlp.models.network import Network
from vlp.models.text.pretrained import LibraryText

_USAGE = """\
import open_clip
import torch

model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
image_features = model.eval().encode_image(torch.stack([transform(image) for image in images]))
text_features = model.encode_text(tokenizer(texts))
"""


def plan(network: Network) -> Export:
    """Plan the export of a dual encoder as open_clip's `CLIP` or `CustomTextCLIP`."""
    spec = network.image.spec
    joint = network.joint
    if joint is None:
        raise Inexpressible(
            "its models are pairs, and this one has no text tower until LiT adds it"
        )
    text = _text(joint)
    vision, visual = _own_tower(network, text.quick_gelu) or _timm_tower(network)
    if spec.crop_fraction < 1:
        raise Inexpressible(
            f"it crops the whole shorter side, and this tower {spec.crop_fraction:.1%} of it; "
            f"{option('crop_fraction', 1)} accepts that"
        )
    config: dict[str, Any] = {
        "embed_dim": joint.spec.embed_dim,
        "quick_gelu": text.quick_gelu,
        "vision_cfg": vision | {"image_size": spec.size},
        "text_cfg": dict(text.config),
    }
    is_custom = joint.spec.library is not None and not text_towers.is_plain(text.config)
    weights = prefixed("visual.", visual) | prefixed("text." if is_custom else "", text.weights)
    weights["logit_scale"] = joint.temperature.log_scale[0].clone()
    config |= {"custom_text": True} if is_custom else {}
    if joint.temperature.bias is not None:
        weights["logit_bias"] = joint.temperature.bias[0].clone()
        config["init_logit_bias"] = -10  # Any value makes open_clip create the parameter.
    if (tokenizer := joint.spec.tokenizer).kind != "clip":
        config["text_cfg"]["hf_tokenizer_name"] = tokenizer.name.removeprefix("hf:")
    preprocess = spec.model_dump(include={"mean", "std", "interpolation"}) | {
        "resize_mode": spec.resize
    }

    def write(folder: Path) -> None:
        document = {"model_cfg": config, "preprocess_cfg": preprocess}
        (folder / "open_clip_config.json").write_text(json.dumps(document, indent=1) + "\n")
        save(weights, folder / "open_clip_model.safetensors")
        if tokenizer.kind != "clip":
            text_towers.write_tokenizer(joint, folder)

    return Export("CustomTextCLIP" if is_custom else "CLIP", write, _USAGE)


def _text(joint: JointSpace) -> OpenClipText:
    text = joint.text
    name = joint.spec.text.name
    if not isinstance(text, LibraryText) or text.spec.library != "hf" or text.spec.half_of_pair:
        return text_towers.as_open_clip(joint)
    # open_clip reads this encoder's config by name whenever it builds the model.
    config = {"hf_model_name": str(name).removeprefix("hf:"), "hf_model_pretrained": False}
    config |= {"hf_proj_type": "linear", "hf_pooler_type": "mean_pooler"}
    weights = prefixed("transformer.", text.net.state_dict()) | text.text_projection.state_dict(
        prefix="proj."
    )
    return OpenClipText(config | {"context_length": text.context}, weights)


def _own_tower(network: Network, quick_gelu: bool) -> tuple[dict[str, Any], Weights] | None:
    """Return the image tower as one of open_clip's own, or None if it needs timm's."""
    spec = network.image.spec
    net = network.image.tower.net
    joint = network.joint
    assert joint is not None
    if spec.library != "open_clip" or spec.pooling == "class+mean":
        return None
    config = {k: v for k, v in spec.args.items() if k not in ("embed_dim", "quick_gelu")}
    weights = net.state_dict()
    layer = joint.projection
    projection = layer.weight if isinstance(layer, nn.Linear) else torch.eye(network.image.width)
    if hasattr(net, "trunk"):
        return None if isinstance(layer, nn.Linear) else (config, weights)
    if hasattr(net, "attnpool"):  # The projection is folded into the ResNet's last layer.
        last = {k: projection @ v for k, v in weights.items() if k.startswith("attnpool.c_proj.")}
        return config, weights | last
    if spec.args["quick_gelu"] != quick_gelu:  # One setting serves both towers.
        return None
    if spec.pooling != "own" and net.attn_pool is None:
        config |= {
            "pool_type": "avg" if spec.pooling == "mean" else "tok",
            "final_ln_after_pool": False,
        }
    return config, weights | {"proj": projection.T}


def _timm_tower(network: Network) -> tuple[dict[str, Any], Weights]:
    form = timm_form(network)
    form = form if form.projection else form.then(torch.eye(network.image.width))
    assert form.projection is not None
    config: dict[str, Any] = {
        "timm_model_name": form.architecture,
        "timm_model_kwargs": form.args,
        "timm_pool": "",
    }
    config |= {"timm_proj": "linear", "timm_proj_bias": True}
    head = dict(zip(("head.proj.weight", "head.proj.bias"), form.projection, strict=True))
    return config, prefixed("trunk.", form.weights) | head
