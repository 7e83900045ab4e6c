"""Towers and preprocessing in the terms of transformers' CLIP classes."""

import math
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from vlp.export import text_towers
from vlp.export.as_timm import TimmForm, block_weights
from vlp.export.base import Inexpressible, Weights
from vlp.models.heads.contrastive import JointSpace
from vlp.models.network import Network
from vlp.models.text.pretrained import LibraryText

_CLIP_BLOCK = {"norm1": "layer_norm1", "norm2": "layer_norm2", "attn.proj": "self_attn.out_proj"}
_BILINEAR, _BICUBIC = 2, 3

Built = tuple[Any, Weights]  # A config, and the weights under its model's names.


def image_processor(network: Network, kind: Any = None) -> Any:
    """Return the network's preprocessing as a processor of class `kind`, by default CLIP's."""
    spec = network.image.spec
    side = math.floor(spec.size / spec.crop_fraction + 1e-6)
    return (kind or hf.CLIPImageProcessorPil)(
        size={"height": side, "width": side}
        if spec.resize == "squash"
        else {"shortest_edge": side},
        crop_size={"height": spec.size, "width": spec.size},
        resample=_BILINEAR if spec.interpolation == "bilinear" else _BICUBIC,
        image_mean=list(spec.mean),
        image_std=list(spec.std),
    )


def _clip_blocks(weights: Weights) -> Weights:
    """Rename the blocks' weights from timm's `blocks.N.` to the names of CLIP's encoder."""
    renamed: Weights = {}
    for name, tensor in weights.items():
        if name.startswith("blocks."):
            _, number, rest = name.split(".", 2)
            part, _, kind = rest.rpartition(".")
            names = (
                [f"self_attn.{each}_proj" for each in "qkv"]
                if part == "attn.qkv"
                else [_CLIP_BLOCK.get(part, part)]
            )
            for clip_name, piece in zip(names, tensor.chunk(len(names)), strict=True):
                renamed[f"encoder.layers.{number}.{clip_name}.{kind}"] = piece
    return renamed


def clip_vision(form: TimmForm) -> Built | None:
    """Return the tower as a `CLIPVisionModel`, or None if it has another shape."""
    args = form.args
    weights = form.weights
    like_clip = {"pre_norm": True, "global_pool": "token", "init_values": None, "reg_tokens": 0}
    if any(key not in args or args[key] != value for key, value in like_clip.items()):
        return None
    config = hf.CLIPVisionConfig(
        hidden_size=args["embed_dim"],
        intermediate_size=len(weights["blocks.0.mlp.fc1.weight"]),
        num_hidden_layers=args["depth"],
        num_attention_heads=args["num_heads"],
        image_size=args["img_size"],
        patch_size=args["patch_size"],
        hidden_act=args["act_layer"],
    )
    class_token = weights["cls_token"][0]
    last_norm = "fc_norm" if args["fc_norm"] else "norm"
    renamed = {
        "embeddings.class_embedding": class_token[0],
        "embeddings.patch_embedding.weight": weights["patch_embed.proj.weight"],
        # The class token has its position in it already.
        "embeddings.position_embedding.weight": torch.cat(
            [0 * class_token, weights["pos_embed"][0]]
        ),
    }
    for kind in ("weight", "bias"):
        renamed[f"pre_layrnorm.{kind}"] = weights[f"norm_pre.{kind}"]
        renamed[f"post_layernorm.{kind}"] = weights[f"{last_norm}.{kind}"]
    return config, renamed | _clip_blocks(weights)


def clip_text(joint: JointSpace) -> tuple[Built, Tensor]:
    """Return the text tower as a pair of transformers holds it, and its projection's weight.

    It is a `CLIPTextModel`, unless it came from such a pair as another class.
    """
    text = joint.text
    if isinstance(text, LibraryText) and text.spec.library == "hf":
        if not (text.spec.half_of_pair and isinstance(text.text_projection, nn.Linear)):
            raise Inexpressible(
                "its pairs cannot pool this text encoder, or not at this image size"
            )
        return (text.net.config, text.net.state_dict()), text.text_projection.weight
    text_config, weights, quick_gelu = text_towers.as_open_clip(joint)
    if not text_towers.is_plain(text_config) or joint.spec.tokenizer.kind != "clip":
        raise Inexpressible("its CLIP text tower has another shape or tokenizer")
    tower: Any = getattr(joint.text, "net", joint.text)
    blocks = {
        f"blocks.{number}.{name}": tensor
        for number, block in enumerate(tower.transformer.resblocks)
        for name, tensor in block_weights(block).items()
    }
    config = hf.CLIPTextConfig(
        hidden_size=len(weights["ln_final.weight"]),
        intermediate_size=len(blocks["blocks.0.mlp.fc1.weight"]),
        num_hidden_layers=len(tower.transformer.resblocks),
        num_attention_heads=text_config.get("heads", 8),
        max_position_embeddings=len(weights["positional_embedding"]),
        projection_dim=joint.spec.embed_dim,
        hidden_act="quick_gelu" if quick_gelu else "gelu",
    )
    renamed = {
        "embeddings.token_embedding.weight": weights["token_embedding.weight"],
        "embeddings.position_embedding.weight": weights["positional_embedding"],
        **{f"final_layer_norm.{kind}": weights[f"ln_final.{kind}"] for kind in ("weight", "bias")},
    }
    return (config, renamed | _clip_blocks(blocks)), weights["text_projection"].T
