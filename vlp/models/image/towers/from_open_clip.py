"""open_clip's image towers. `args` is its `vision_cfg`, with `embed_dim` and `quick_gelu`."""

import re
from functools import partial
from typing import Any, NamedTuple

import open_clip
import torch
from open_clip.model import _build_vision_tower
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from vlp.errors import InputError, did_you_mean
from vlp.models.hf_configs import check_open_clip_text
from vlp.models.image.towers.base import Encoding, ImageSpec, Published, Tower, Trunk, Vit, cells
from vlp.models.image.towers.from_timm import allow_any_size, patch_tokens, pooled_alone, trunk_of
from vlp.models.image.towers.timm_configs import warn_of_naflex

# The SuperClass authors' names for a ViT that pools by the mean, as a classifier and after LiT.
_MEAN_POOLED = re.compile(r"CLS-(.+)|(ViT-.+)-avg")


def built_in_name(name: str) -> str:
    """Return open_clip's name for an architecture, which the SuperClass authors may rename."""
    match = None if name in open_clip.list_models() else _MEAN_POOLED.fullmatch(name)
    return (match[1] or match[2]) if match else name


def check_supported(name: str, config: dict[str, Any]) -> None:
    """Refuse a model for audio, or one such as GenLIP that reads images and texts in one trunk."""
    if "vision_cfg" not in config or "genlip_cfg" in config:
        raise InputError(f"{name} has no image tower of its own, so vlp does not support it.")


def model_config(name: str) -> dict[str, Any]:
    """Return the config of an image model that open_clip or the SuperClass authors name."""
    base = built_in_name(name)
    config = open_clip.get_model_config(base)
    if config is None:
        known = did_you_mean(base, open_clip.list_models())
        raise InputError(f"open_clip has no image model '{name}'. {known}")
    check_supported(name, config)
    if base != name:
        config["vision_cfg"]["pool_type"] = "avg"
    return config


def _embed_at_any_size(net: Any, pixels: Tensor) -> Tensor:
    """Embed patches at any image size. It replaces the ViT's `_embeds`, which takes only one."""
    grid = net.conv1(pixels)
    positions = resample_abs_pos_embed(
        net.positional_embedding[None], list(grid.shape[2:]), list(net.grid_size)
    )
    first = net.class_embedding.to(grid.dtype).expand(grid.shape[0], 1, -1)
    x = torch.cat([first, cells(grid)], 1) + positions.to(grid.dtype)
    return net.ln_pre(net.patch_dropout(x))


def _attend_to_itself(
    block: Any, q_x: Tensor, attn_mask: Tensor | None = None, **_: None
) -> Tensor:
    """Project queries, keys and values in one product. The block's own method makes three."""
    return block.attn(q_x, attn_mask=attn_mask)


def _class_token_alone(block: Any, x: Tensor, attn_mask: None = None) -> Tensor:
    """Run a block for the class token alone. The patches give only their keys and values."""
    normed = block.ln_1(x)
    first = x[:, :1] + block.ls_1(block.attn(normed[:, :1], normed, normed))
    return first + block.ls_2(block.mlp(block.ln_2(first)))


class OpenClipTower(Tower):
    """The adapter for open_clip's ViTs, ResNets and timm wrappers."""

    def __init__(self, spec: ImageSpec) -> None:
        super().__init__(spec)
        config = spec.args | {"image_size": spec.size}
        embed_dim = config.pop("embed_dim")
        quick_gelu = config.pop("quick_gelu")
        self.net = _build_vision_tower(embed_dim, config, quick_gelu)
        self._pools_tokens = False
        if isinstance(self.net, VisionTransformer):
            self.net.proj = None  # The projection belongs to `JointSpace`.
            self.net.output_tokens = True
            self.net._embeds = partial(_embed_at_any_size, self.net)
            for block in self.net.transformer.resblocks:
                if type(block) is ResidualAttentionBlock:
                    block.attention = partial(_attend_to_itself, block)
            if spec.pooling != "own" and self.net.attn_pool is None:
                self.net.pool_type = "none"
                self._pools_tokens = True
        elif hasattr(self.net, "trunk"):
            allow_any_size(self.net.trunk)
        if "class" in spec.pooling and not self._pools_tokens:
            raise ValueError("it pools in its own way; set model.image.pooling=own")

    def forward(self, pixels: Tensor) -> Encoding:
        """Map normalised pixels to pooled features and patch tokens."""
        net = self.net
        if isinstance(net, VisionTransformer):
            pooled, tokens = net(pixels)
            if self._pools_tokens:
                return Encoding(self.pool(tokens, prefix=1), tokens[:, 1:])
            return Encoding(pooled, tokens[:, 1:] if net.pool_type == "avg_all" else tokens)
        if hasattr(net, "trunk"):
            features = net.trunk.forward_features(pixels)
            pooled = net.head(net.trunk.forward_head(features))
            return Encoding(pooled, patch_tokens(net.trunk, features))
        maps: list[Tensor] = []
        with net.layer4.register_forward_hook(lambda _, __, output: maps.append(output)):
            return Encoding(net(pixels), cells(maps[0]))

    def vit(self) -> Vit | None:
        """Return the parts of a plain ViT, or None for any other tower."""
        net = self.net
        if not isinstance(net, VisionTransformer) or net.attn_pool is not None:
            return None
        return Vit(net.conv1, net.ln_pre, net.positional_embedding, 1)

    def trunk(self) -> Trunk | None:
        """Return a transformer's blocks, or None for a ConvNet."""
        net = self.net
        if not isinstance(net, VisionTransformer):
            return trunk_of(getattr(net, "trunk", None))
        # After a pooler that attends, the last norm is the pooler's.
        norm = net.ln_post if net.attn_pool is None else nn.Identity()
        return Trunk(list(net.transformer.resblocks), norm, 1)

    def pool_each(self, patches: Tensor) -> Tensor:
        """Pool each of (rows, width) cells as if it were a whole feature map."""
        net = self.net
        if hasattr(net, "trunk"):
            return net.head(pooled_alone(net.trunk, patches))
        return net.attnpool.c_proj(net.attnpool.v_proj(patches))

    def pools_class_token(self) -> bool:
        """Whether this is a plain ViT whose pooled features come from its class token alone."""
        if not (self.vit() and (self.pooling == "class" or self.net.pool_type == "tok")):
            return False
        return type(self.net.transformer.resblocks[-1]) is ResidualAttentionBlock

    def skip_last_block_patches(self) -> None:
        """Compute only the class token in the last block, if that is all that pooling reads."""
        if self.pools_class_token():
            last = self.net.transformer.resblocks[-1]
            last.forward = partial(_class_token_alone, last)

    def checkpoint_activations(self) -> None:
        """Turn on the library's activation checkpointing."""
        self.net.set_grad_checkpointing(True)

    @classmethod
    def load_published(cls, name: str, pretrained: bool) -> Published:
        """Look up a model's settings, and with `pretrained` download its weights."""
        has_schema = name.startswith(("hf-hub:", "local-dir:"))
        architecture, _, tag = (name, "", "") if has_schema else name.partition("/")
        config = model_config(architecture)
        if not (pretrained and (tag or has_schema)):
            return published(name, config, {}, None)
        if open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu"):
            config["quick_gelu"] = True
        check_open_clip_text(config.get("text_cfg") or {})
        pair = open_clip.create_model(
            architecture,
            tag or None,
            force_quick_gelu=config.get("quick_gelu", False),
            pretrained_text=False,
            require_pretrained=True,
        )
        return published(name, config, pair.visual.preprocess_cfg, pair.state_dict())


class Pair(NamedTuple):
    """The config and the weights of a whole open_clip model, with both of its towers."""

    config: dict[str, Any]
    weights: dict[str, Tensor]  # They have open_clip's names.


def published(
    name: str, config: dict[str, Any], preprocess: dict[str, Any], state: dict[str, Tensor] | None
) -> Published:
    """Describe a tower from open_clip's model config, preprocessing config and weights."""
    args = config["vision_cfg"] | {"timm_model_pretrained": False}
    args |= {"embed_dim": config["embed_dim"], "quick_gelu": config.get("quick_gelu", False)}
    size = args.pop("image_size", 224)
    if preprocess.get("resize_mode") == "longest":
        raise InputError(f"{name} pads its images to a square, which vlp cannot repeat.")
    spec = ImageSpec(
        library="open_clip",
        name=name,
        args=args,
        size=size if isinstance(size, int) else size[0],
        mean=preprocess.get("mean") or open_clip.OPENAI_DATASET_MEAN,
        std=preprocess.get("std") or open_clip.OPENAI_DATASET_STD,
        resize="squash" if preprocess.get("resize_mode") == "squash" else "shortest",
        interpolation="bilinear" if preprocess.get("interpolation") == "bilinear" else "bicubic",
    )
    if state is None:
        return Published(spec, None)
    warn_of_naflex(name, args.get("timm_model_name") or "", spec.size)
    visual = {k[7:]: v for k, v in state.items() if k.startswith("visual.")}
    weights = {f"net.{key}": value for key, value in visual.items() if key != "proj"}
    return Published(spec, weights, Pair(config, state) if "logit_scale" in state else None)
