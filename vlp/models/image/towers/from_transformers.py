"""Vision models of transformers, and the image half of its dual encoders. `args` is the config."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModel

from vlp.errors import InputError
from vlp.models.hf_configs import published_config, rebuild_config, stored
from vlp.models.image.towers.base import Encoding, ImageSpec, Published, Tower, Trunk, Vit, cells
from vlp.utils.quiet import quiet_transformers

_BILINEAR = 2
_UNTRAINED_POOLER = ("vit", "deit")  # Their checkpoints do not hold the pooler's dense layer.
_POOL_CLASS_TOKEN = ("vit", "deit", "dinov2", "clip_vision_model")
_PLAIN_VITS = ("vit", "deit", "dinov2", "ijepa", "clip_vision_model", "siglip_vision_model")
# A checkpoint may lack BatchNorm's step counter, and the norm that BEiT gets when it is fine-tuned.
_DISPENSABLE = re.compile(r"num_batches_tracked|pooler\.layernorm\.")
_PAIRS = ("clip", "siglip")


def _options(config: Any) -> dict[str, Any]:
    return {"add_pooling_layer": False} if config.model_type in _UNTRAINED_POOLER else {}


class TransformersTower(Tower):
    """The adapter for a vision model of transformers."""

    def __init__(self, spec: ImageSpec) -> None:
        super().__init__(spec)
        config = rebuild_config(spec.args)
        self.net = AutoModel.from_config(
            config, trust_remote_code=False, **_options(config)
        ).float()
        takes = inspect.signature(self.net.forward).parameters
        self._interpolates = "interpolate_pos_encoding" in takes
        self._prefix: int | None = None

    def forward(self, pixels: Tensor) -> Encoding:
        """Map normalised pixels to pooled features and patch tokens."""
        config = self.net.config
        side = pixels.shape[-1]
        options: dict[str, Any] = {}
        if self._interpolates and {*pixels.shape[2:]} != {getattr(config, "image_size", None)}:
            options["interpolate_pos_encoding"] = True
        if config.model_type == "vit_mae":  # Without this noise it would shuffle its patches.
            count = (pixels.shape[2] // config.patch_size) * (side // config.patch_size)
            options["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
        output = self.net(pixel_values=pixels, **options)
        tokens = output.last_hidden_state
        pooled = getattr(output, "pooler_output", None)
        if config.model_type == "clip_vision_model":  # It normalises only the class token.
            tokens = self.net.post_layernorm(tokens)
        if tokens.ndim == 4:
            tokens = cells(tokens)
        if self._prefix is None:  # The first image has all of its patches.
            patch = getattr(config, "patch_size", None)
            patches = (side // patch) ** 2 if isinstance(patch, int) else tokens.shape[1]
            self._prefix = max(0, tokens.shape[1] - patches)
        if self.pooling != "own":
            pooled = self.pool(tokens, self._prefix)
        elif pooled is None:
            pooled = tokens[:, 0] if self._prefix else tokens.mean(1)
        return Encoding(pooled.flatten(1), tokens[:, self._prefix :])

    def vit(self) -> Vit | None:
        """Return the parts of a plain ViT, or None for any other tower."""
        if self.net.config.model_type not in _PLAIN_VITS:
            return None
        entry = self.net.embeddings
        convolution = next(each for each in entry.modules() if isinstance(each, nn.Conv2d))
        positions = next(p for name, p in entry.named_parameters() if "position" in name)
        return Vit(convolution, entry, positions, self._prefix or 0)

    def trunk(self) -> Trunk | None:
        """Return a transformer's blocks, or None for a ConvNet."""
        net = self.net
        config = net.config
        depth = getattr(config, "num_hidden_layers", None)
        lists = [m for m in net.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
        norms = [
            getattr(net, n) for n in ("layernorm", "post_layernorm", "norm") if hasattr(net, n)
        ]
        if not (lists and norms and hasattr(config, "patch_size")):
            return None
        return Trunk(list(lists[0]), norms[0], self._prefix or 0)

    def pool_each(self, patches: Tensor) -> Tensor:
        """Pool each of (rows, width) cells as if it were a whole feature map."""
        # ConvNeXt normalises after its mean, and Swin before.
        is_after = self.net.config.model_type.startswith("convnext") and self.pooling == "own"
        return self.net.layernorm(patches) if is_after else patches

    def pools_class_token(self) -> bool:
        """Whether this is a plain ViT whose pooled features come from its class token alone."""
        return self.net.config.model_type in _POOL_CLASS_TOKEN and self.pooling in ("own", "class")

    def checkpoint_activations(self) -> None:
        """Turn on the library's activation checkpointing."""
        self.net.gradient_checkpointing_enable({"use_reentrant": False})

    @classmethod
    @quiet_transformers()
    def load_published(cls, name: str, pretrained: bool) -> Published:
        """Look up a model's settings, and with `pretrained` download its weights."""
        config = published_config(name)
        is_pair = config.model_type in _PAIRS
        config = getattr(config, "vision_config", None) or config
        if not hasattr(config, "num_channels"):
            raise InputError(f"hf:{name} is a {config.model_type} model, not an image encoder.")
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # MAE would hide patches from its features too.
        weights = pair = None
        if pretrained:
            options = {} if is_pair else {"config": config, **_options(config)}
            net, report = AutoModel.from_pretrained(
                name, output_loading_info=True, trust_remote_code=False, **options
            )
            pair, net = (net.float(), net.vision_model) if is_pair else (None, net)
            if missing := [k for k in report["missing_keys"] if not _DISPENSABLE.search(k)]:
                raise InputError(f"hf:{name} has no weights for {min(missing)}.")
            weights = {f"net.{key}": value for key, value in net.float().state_dict().items()}
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
        spec = ImageSpec(library="hf", name=name, args=stored(config), **_preprocessing(processor))
        return Published(spec, weights, pair)


def _preprocessing(processor: dict[str, Any]) -> dict[str, Any]:
    sizes = dict(processor["size"])
    side = size = sizes.get("shortest_edge") or sizes["height"]
    squash = not sizes.get("shortest_edge")
    fraction = 1.0
    if processor.get("crop_pct"):  # This is ConvNeXt's rule, which ResNets share.
        squash = size >= 384
        fraction = 1.0 if squash else processor["crop_pct"]
    elif processor.get("do_center_crop") and processor.get("crop_size"):
        size = dict(processor["crop_size"])["height"]
        fraction = min(1.0, size / side)
    return {
        "size": size,
        "crop_fraction": fraction,
        "resize": "squash" if squash else "shortest",
        "interpolation": "bilinear" if processor.get("resample") == _BILINEAR else "bicubic",
        "mean": processor["image_mean"],
        "std": processor["image_std"],
    }
