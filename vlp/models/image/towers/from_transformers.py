"""Vision models of transformers, and the image half of its dual encoders. `args` is the config."""

import inspect
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoImageProcessor, AutoModel

from vlp.errors import InputError, abbreviated
from vlp.models.hf_configs import published_config, rebuild_config, stored
from vlp.models.image.towers.base import (
    EXPORT_RECORD,
    Encoding,
    ImageSpec,
    Published,
    Tower,
    Trunk,
    Vit,
    cells,
)
from vlp.utils import console
from vlp.utils.quiet import quiet_transformers

_BILINEAR = 2
_UNTRAINED_POOLER = ("vit", "deit")  # Their checkpoints do not hold the pooler's dense layer.
_POOL_CLASS_TOKEN = ("vit", "deit", "dinov2", "clip_vision_model")
_PLAIN_VITS = ("vit", "deit", "dinov2", "ijepa", "clip_vision_model", "siglip_vision_model")
# A checkpoint may lack BatchNorm's step counter, and the norm that BEiT gets when it is fine-tuned.
_DISPENSABLE = re.compile(r"num_batches_tracked|pooler\.layernorm\.")
_DUAL_ENCODER = "vision-text-dual-encoder"
_PAIRS = ("clip", "siglip", _DUAL_ENCODER)
_NAFLEX = "siglip2_vision_model"  # SigLIP 2 at a fixed size has the type of SigLIP.


def has_trained_pooler(config: Any) -> bool:
    """Whether a ViT comes from a dual encoder, which trains the dense layer of its pooler."""
    return getattr(config, "trained_pooler", False)


def _options(config: Any) -> dict[str, Any]:
    drops_pooler = config.model_type in _UNTRAINED_POOLER and not has_trained_pooler(config)
    return {"add_pooling_layer": False} if drops_pooler else {}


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
            options["noise"] = torch.arange(count, device=pixels.device).expand(pixels.shape[0], -1)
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
        whole = published_config(name)
        config = _image_config(whole, name)
        net, pair = _loaded(name, whole, config) if pretrained else (None, None)
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
        if config.model_type == "timm_wrapper":
            spec = _timm_spec(name, config, processor)
            net = getattr(net, "timm_model", None)
        else:
            args = stored(config)
            spec = ImageSpec(library="hf", name=name, args=args, **_preprocessing(processor))
        return Published(spec, None if net is None else net.state_dict(prefix="net."), pair)


def _image_config(whole: Any, name: str) -> Any:
    """Return the config of a model's image tower, or refuse a tower that vlp cannot run."""
    config = getattr(whole, "vision_config", None) or whole
    if config.model_type == _NAFLEX:
        raise InputError(
            f"hf:{name} is a NaFlex model, which keeps each image's own shape, and vlp does not "
            "support that. Use one of a fixed size, such as hf:google/siglip2-base-patch16-224."
        )
    is_tower = hasattr(config, "num_channels") or config.model_type == "timm_wrapper"
    if config is not whole and not (is_tower and type(config) in MODEL_MAPPING):
        raise _unsupported(name, whole)
    if not is_tower:
        raise InputError(f"hf:{name} is a {config.model_type} model, not an image encoder.")
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # MAE would hide patches from its features too.
    if config.model_type == "timm_wrapper":
        from vlp.models.image.towers.timm_configs import architecture_args

        config.model_args = architecture_args(config.model_args or {})
    if whole.model_type == _DUAL_ENCODER and config.model_type in _UNTRAINED_POOLER:
        config.trained_pooler = True
    return config


def _unsupported(name: str, whole: Any) -> InputError:
    return InputError(
        f"hf:{name} is a model of the type {whole.model_type}, which vlp does not support. Of the "
        "pairs in transformers, it opens CLIP, SigLIP and VisionTextDualEncoderModel."
    )


def _loaded(name: str, whole: Any, config: Any) -> tuple[Any, Any]:
    """Load the image tower, and also the whole model if that is a pair which vlp can keep."""
    is_pair = whole.model_type in _PAIRS
    options = {} if is_pair else {"config": config, **_options(config)}
    net, report = AutoModel.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False, **options
    )
    if missing := [key for key in report["missing_keys"] if not _DISPENSABLE.search(key)]:
        if config is not whole and not is_pair:
            raise _unsupported(name, whole)
        raise InputError(f"hf:{name} has no weights for {min(missing)}.")
    net = net.float()
    if is_pair:
        return net.vision_model, net
    names = (key.removeprefix(f"{net.base_model_prefix}.") for key in report["unexpected_keys"])
    unused = sorted({key.partition(".")[0] for key in names} - {"pooler"})
    if config is not whole:
        console.warn(
            f"hf:{name} is loaded without its text tower and its projection, because vlp does not "
            f"support those of a {whole.model_type} model. Its features are the image tower's own."
        )
    elif unused and Path(name, EXPORT_RECORD).is_file():
        console.warn(
            f"hf:{name} is loaded without the pooling, the projection and any text tower of the "
            "model that it was exported from. Name that model's run to get its features."
        )
    elif unused:
        say = console.warn if "visual_projection" in unused else console.note
        say(f"The features of hf:{name} are its tower's, without {abbreviated(unused)}.")
    return net, None


def _timm_spec(name: str, config: Any, processor: dict[str, Any]) -> ImageSpec:
    """Describe the timm model inside transformers' wrapper as a tower of timm."""
    from vlp.models.image.towers.timm_configs import preprocessing

    if data_config := processor.get("data_config"):
        prepared = preprocessing(f"hf:{name}", data_config)
    else:
        prepared = _preprocessing(processor) | {"has_transformers_crop": True}
    return ImageSpec(library="timm", name=config.architecture, args=config.model_args, **prepared)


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
        **_normalisation(processor),
    }


def _normalisation(processor: dict[str, Any]) -> dict[str, list[float]]:
    """Return a processor's mean and deviation, as those of pixels between 0 and 1."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = round(255 * factor, 6)
    normalises = processor.get("do_normalize", True)
    mean, std = (processor["image_mean"], processor["image_std"]) if normalises else (0, 1)
    return {
        key: (np.broadcast_to(values, 3) / white).tolist()
        for key, values in {"mean": mean, "std": std}.items()
    }
