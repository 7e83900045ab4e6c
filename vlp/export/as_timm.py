"""Describe an image tower of any library as a timm model, which all three formats can hold."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from vlp.export.base import Inexpressible, Weights
from vlp.models.image.encoder import ImageEncoder
from vlp.models.image.towers import timm_configs
from vlp.models.image.towers.from_timm import is_plain_vit
from vlp.models.locked_blocks import Reached
from vlp.models.network import Network

_TRAINING_ONLY = re.compile(r"drop\w*_rate")
_POOLS = {"mean": "avg", "class": "token"}
_ACTIVATIONS = ("gelu", "quick_gelu")
# The parts of a block: timm's name, and the patterns of open_clip's and transformers' names.
_BLOCK = {
    "norm1.": r"(ln_1|norm1|layer_norm1|layernorm_before)\.",
    "norm2.": r"(ln_2|norm2|layer_norm2|layernorm_after)\.",
    "attn.qkv.": r"attn\.in_proj_",
    "q.": r".*\.(q_proj|query)\.",
    "k.": r".*\.(k_proj|key)\.",
    "v.": r".*\.(v_proj|value)\.",
    "attn.proj.": r"(.*\.(out_proj|o_proj)|attention\.output\.dense)\.",
    "mlp.fc1.": r"(mlp\.(c_fc|fc1)|intermediate\.dense)\.",
    "mlp.fc2.": r"(mlp\.(c_proj|fc2)|output\.dense)\.",
    "ls1.gamma": r"ls_1\.gamma|layer_scale1\.lambda1",
    "ls2.gamma": r"ls_2\.gamma|layer_scale2\.lambda1",
}


@dataclass(frozen=True)
class TimmForm:
    """An image tower as timm would build it: an architecture, its arguments and its weights."""

    architecture: str
    args: dict[str, Any]
    weights: Weights  # These are the model's weights without a classifier.
    projection: tuple[Tensor, Tensor] | None = None  # A weight and a bias follow the pooling.

    def then(self, weight: Tensor) -> "TimmForm":
        """Return this form with one more linear map folded into its projection."""
        before, bias = self.projection or (torch.eye(weight.shape[1]), torch.zeros(weight.shape[1]))
        return replace(self, projection=(weight @ before, weight @ bias))


def preprocessing(network: Network) -> dict[str, Any]:
    """Return the network's preprocessing as timm's `pretrained_cfg`."""
    spec = network.image.spec
    return {
        "input_size": [3, spec.size, spec.size],
        "interpolation": spec.interpolation,
        "crop_pct": spec.crop_fraction,
        "crop_mode": "squash" if spec.resize == "squash" else "center",
        "mean": list(spec.mean),
        "std": list(spec.std),
    }


def timm_form(network: Network) -> TimmForm:
    """Describe the timm model that gives the network's image embedding, before normalisation."""
    encoder = network.image
    spec = encoder.spec
    net = encoder.tower.net
    if spec.pooling == "class+mean":
        raise Inexpressible("it has no pooling that joins the class token and the mean")
    if spec.library == "timm":
        form = _native(encoder)
    elif hasattr(net, "trunk"):
        form = _open_clips_trunk(encoder)
    else:
        form = _converted_vit(encoder)
    if network.joint and isinstance(projection := network.joint.projection, nn.Linear):
        return form.then(projection.weight)
    return form


def _native(encoder: ImageEncoder) -> TimmForm:
    spec = encoder.spec
    net = encoder.tower.net
    args = {key: value for key, value in spec.args.items() if not _TRAINING_ONLY.fullmatch(key)}
    weights = net.state_dict()
    if args.pop("cifar_stem", False):
        raise Inexpressible("timm's ResNets have no CIFAR stem")
    if timm_configs.has_fixed_size(spec.name):
        args["img_size"] = spec.size
    projection = None
    if args.pop(timm_configs.PROJECTION, 0):
        layer = net.get_classifier()
        name = next(name for name, module in net.named_modules() if module is layer)
        projection = weights.pop(f"{name}.weight").flatten(1), weights.pop(f"{name}.bias")
    if spec.pooling != "own" and hasattr(net, "num_prefix_tokens"):
        projection = None
        if not is_plain_vit(net) or net.attn_pool or not isinstance(net.fc_norm, nn.Identity):
            raise Inexpressible(
                f"timm's {spec.name} cannot pool by the {spec.pooling} of its tokens"
            )
        args |= {"global_pool": _POOLS[spec.pooling], "fc_norm": False}
    return TimmForm(spec.name.partition(".")[0], args, weights, projection)


def _open_clips_trunk(encoder: ImageEncoder) -> TimmForm:
    spec = encoder.spec
    net = encoder.tower.net
    layers = [m for m in (net.trunk.get_classifier(), *net.head) if [*m.parameters()]]
    if len(layers) > 1 or not all(isinstance(layer, nn.Linear) for layer in layers):
        raise Inexpressible("the head that open_clip puts on this timm tower is no linear layer")
    args = dict(spec.args.get("timm_model_kwargs") or {})
    args |= {"global_pool": pool} if (pool := spec.args.get("timm_pool", "avg")) else {}
    head_pointers = {p.data_ptr() for layer in layers for p in layer.parameters()}
    weights = {k: v for k, v in net.trunk.state_dict().items() if v.data_ptr() not in head_pointers}
    form = TimmForm(spec.args["timm_model_name"], args, weights)
    for layer in layers:
        bias = torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias
        form = replace(form, projection=(layer.weight, bias))
    return form


def _converted_vit(encoder: ImageEncoder) -> TimmForm:
    """Rename a ViT of open_clip or transformers into timm's `VisionTransformer`."""
    spec = encoder.spec
    net = encoder.tower.net
    vit = encoder.tower.vit()
    trunk = encoder.tower.trunk()
    if vit is None or trunk is None or (spec.pooling == "own" and hasattr(net, "head")):
        raise Inexpressible(f"{spec.library}:{spec.name} is no plain ViT and no timm model")
    if spec.pooling == "own" and getattr(net, "pooler", None) is not None:
        raise Inexpressible("its ViTs have no dense layer after the class token, as this one has")
    if spec.library == "hf":
        heads = net.config.num_attention_heads
        activation = net.config.hidden_act
        first_norm = getattr(net, "pre_layrnorm", None)
        pool = "token" if trunk.prefix else "avg"
        norm_is_last = False
    else:
        heads = spec.args["width"] // spec.args.get("head_width", 64)
        activation = "quick_gelu" if spec.args["quick_gelu"] else "gelu"
        first_norm = None if isinstance(net.ln_pre, nn.Identity) else net.ln_pre
        pool = {"tok": "token", "avg": "avg"}.get(spec.args.get("pool_type", "tok"), "")
        norm_is_last = net.final_ln_after_pool and spec.pooling == "own"
    pool = _POOLS.get(spec.pooling, pool)
    if not pool or activation not in _ACTIVATIONS or spec.args.get("act_kwargs"):
        raise Inexpressible("its activation or its pooling is an unusual one")

    weights: Weights = {}
    for number, block in enumerate(trunk.blocks):
        weights |= {f"blocks.{number}.{k}": v for k, v in block_weights(block).items()}
    parts = {"patch_embed.proj": vit.patch_embedding, "norm_pre": first_norm}
    parts["fc_norm" if norm_is_last else "norm"] = trunk.norm
    for name, part in parts.items():
        weights |= part.state_dict(prefix=f"{name}.") if part else {}
    tokens = _entering_tokens(encoder, first_norm)
    width = encoder.patch_width
    first, registers, weights["pos_embed"] = tokens.tensor_split(
        [min(1, trunk.prefix), trunk.prefix], 1
    )
    weights |= {k: v for k, v in {"cls_token": first, "reg_token": registers}.items() if v.numel()}
    if first_norm is None:  # timm's patch embedding has a bias unless a norm follows it.
        weights.setdefault("patch_embed.proj.bias", torch.zeros(width))
    args = {
        "img_size": spec.size,
        "patch_size": vit.patch_embedding.stride[0],
        "embed_dim": width,
        "depth": len(trunk.blocks),
        "num_heads": heads,
        "mlp_ratio": (len(weights["blocks.0.mlp.fc1.weight"]) + 1e-6) / width,
        "qkv_bias": "blocks.0.attn.qkv.bias" in weights,
        "init_values": 1.0 if "blocks.0.ls1.gamma" in weights else None,
        "act_layer": activation,
        "pre_norm": first_norm is not None,
        "class_token": bool(trunk.prefix),
        "reg_tokens": registers.shape[1],
        "no_embed_class": True,
        "global_pool": pool,
        "fc_norm": norm_is_last,
    }
    # These two architectures differ in their norms' epsilon, which no JSON argument can set.
    is_like_clip = getattr(trunk.norm, "eps", 0) > 5e-6
    return TimmForm(
        "vit_base_patch16_clip_224" if is_like_clip else "vit_base_patch16_224", args, weights
    )


def block_weights(block: nn.Module) -> Weights:
    """Return the weights of a pre-norm transformer block under timm's names."""
    weights: Weights = {}
    for name, tensor in block.state_dict().items():
        matches = ((timm_name, re.match(pattern, name)) for timm_name, pattern in _BLOCK.items())
        renamed = next(
            (timm_name + name[match.end() :] for timm_name, match in matches if match), None
        )
        if renamed is None:
            raise Inexpressible(f"its blocks have a part, {name}, that a plain block lacks")
        weights[renamed] = tensor
    for kind in ("weight", "bias"):
        if f"q.{kind}" in weights:
            weights[f"attn.qkv.{kind}"] = torch.cat(
                [weights.pop(f"{each}.{kind}") for each in "qkv"]
            )
    return weights


def _entering_tokens(encoder: ImageEncoder, first_norm: nn.Module | None) -> Tensor:
    """Return the prefix tokens and the position embeddings, as (1, tokens, width).

    They are read from a pass with zeroed patches, so the tower's own library interpolates them.
    """
    vit = encoder.tower.vit()
    trunk = encoder.tower.trunk()
    size = encoder.spec.size
    seen = []
    assert vit is not None and trunk is not None

    def stop(_: nn.Module, arguments: tuple) -> None:
        seen.append(arguments[0])
        raise Reached

    with (
        vit.patch_embedding.register_forward_hook(lambda _, __, output: torch.zeros_like(output)),
        (first_norm or trunk.blocks[0]).register_forward_pre_hook(stop),
        suppress(Reached),
    ):
        encoder(torch.zeros(1, size, size, 3, dtype=torch.uint8))
    return seen[0]
