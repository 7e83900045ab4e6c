"""timm's models, without their classifier. `args` goes to `timm.create_model`."""

from typing import Any

import timm
from timm.layers import Format, PatchEmbed
from timm.models import ResNet, VisionTransformer
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from vlp.models.image.towers import timm_configs
from vlp.models.image.towers.base import Encoding, ImageSpec, Published, Tower, Trunk, Vit, cells


def patch_tokens(net: Any, features: Tensor) -> Tensor:
    """Take (batch, cells, width) patch tokens from the output of timm's `forward_features`."""
    if features.ndim == 3:
        return features[:, getattr(net, "num_prefix_tokens", 0) :]
    return cells(features, getattr(net, "output_fmt", None) == "NHWC")


def is_plain_vit(net: Any) -> bool:
    """Whether a timm model is a `VisionTransformer` with the usual patch embedding."""
    return type(net) is VisionTransformer and type(net.patch_embed) is PatchEmbed


def allow_any_size(net: Any) -> None:
    """Let a plain ViT take any image size, as `dynamic_img_size` does where a model offers it."""
    if is_plain_vit(net):
        net.dynamic_img_size = True
        net.patch_embed.strict_img_size = False
        net.patch_embed.flatten = False
        net.patch_embed.output_fmt = Format.NHWC


def trunk_of(net: Any) -> Trunk | None:
    """Return the blocks of a timm transformer, or None for any other model."""
    if not all(hasattr(net, part) for part in ("blocks", "norm", "num_prefix_tokens")):
        return None
    return Trunk(list(net.blocks), net.norm, net.num_prefix_tokens)


def pooled_alone(net: Any, patches: Tensor) -> Tensor:
    """Run each of (rows, width) cells through a timm model's head as a 1 x 1 map."""
    channels_last = getattr(net, "output_fmt", None) == "NHWC"
    return net.forward_head(patches[:, None, None] if channels_last else patches[..., None, None])


def _use_cifar_stem(net: Any) -> None:
    """Replace a ResNet's stem by one 3 x 3 convolution, which keeps a small image's detail."""
    if not isinstance(net, ResNet):
        raise ValueError("cifar_stem is for a ResNet")
    net.conv1 = nn.Conv2d(3, net.bn1.num_features, 3, 1, 1, bias=False)
    net.maxpool = nn.Identity()


class TimmTower(Tower):
    """The adapter for any timm model."""

    def __init__(self, spec: ImageSpec) -> None:
        super().__init__(spec)
        args = dict(spec.args)
        args["num_classes"] = args.pop(timm_configs.PROJECTION, 0)
        if timm_configs.has_fixed_size(spec.name):
            args["img_size"] = spec.size
        cifar_stem = args.pop("cifar_stem", False)
        self.net = timm.create_model(spec.name, **args)
        if cifar_stem:
            _use_cifar_stem(self.net)
        self._pools_tokens = spec.pooling != "own" and hasattr(self.net, "num_prefix_tokens")
        if "class" in spec.pooling and not self._pools_tokens:
            raise ValueError("it has no class token; set model.image.pooling=mean")
        allow_any_size(self.net)

    def forward(self, pixels: Tensor) -> Encoding:
        """Map normalised pixels to pooled features and patch tokens."""
        features = self.net.forward_features(pixels)
        if self._pools_tokens:
            pooled = self.pool(features, self.net.num_prefix_tokens)
        else:
            pooled = self.net.forward_head(features)  # A ConvNet's own pooling is the mean.
        return Encoding(pooled, patch_tokens(self.net, features))

    def vit(self) -> Vit | None:
        """Return the parts of a plain ViT, or None for any other tower."""
        net = self.net
        if not is_plain_vit(net):
            return None
        return Vit(net.patch_embed.proj, net.norm_pre, net.pos_embed, net.num_prefix_tokens)

    def trunk(self) -> Trunk | None:
        """Return a transformer's blocks, or None for a ConvNet."""
        return trunk_of(self.net)

    def pool_each(self, patches: Tensor) -> Tensor:
        """Pool each of (rows, width) cells as if it were a whole feature map."""
        return pooled_alone(self.net, patches)

    def pools_class_token(self) -> bool:
        """Whether this is a plain ViT whose pooled features come from its class token alone."""
        net = self.net
        if not (is_plain_vit(net) and type(net.blocks[-1]) is Block):
            return False
        return self.pooling == "class" or (self.pooling == "own" and net.global_pool == "token")

    def checkpoint_activations(self) -> None:
        """Turn on the library's activation checkpointing."""
        self.net.set_grad_checkpointing(True)

    @classmethod
    def load_published(cls, name: str, pretrained: bool) -> Published:
        """Look up a model's settings, and with `pretrained` download its weights."""
        return timm_configs.load_published(name, pretrained)
