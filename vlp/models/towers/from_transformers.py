"""Vision models of transformers, and the image half of its dual encoders. `args` is the config."""

import inspect
from typing import Any

import transformers
from torch import Tensor
from transformers import AutoConfig, AutoImageProcessor, AutoModel

from vlp.errors import InputError
from vlp.models.towers.base import ImageSpec, Tower

_BILINEAR = 2
_UNTRAINED_POOLER = ("vit", "deit")  # a dense layer that their checkpoints do not hold


def _options(config: Any) -> dict[str, Any]:
    return {"add_pooling_layer": False} if config.model_type in _UNTRAINED_POOLER else {}


class TransformersTower(Tower):
    def __init__(self, spec: ImageSpec) -> None:
        super().__init__(spec)
        config = AutoConfig.for_model(**spec.args)
        self.net = AutoModel.from_config(config, **_options(config)).float()
        self._call: dict[str, Any] = {}
        takes = inspect.signature(self.net.forward).parameters
        if "interpolate_pos_encoding" in takes and spec.size != getattr(config, "image_size", None):
            self._call["interpolate_pos_encoding"] = True

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.net(pixel_values=pixels, **self._call)
        tokens, pooled = output.last_hidden_state, getattr(output, "pooler_output", None)
        if self.pooling == "own" and pooled is not None:
            return pooled.flatten(1)
        if tokens.ndim == 4:
            tokens = tokens.flatten(2).transpose(1, 2)
        patch = getattr(self.net.config, "patch_size", None)
        patches = (pixels.shape[-1] // patch) ** 2 if isinstance(patch, int) else tokens.shape[1]
        prefix = max(0, tokens.shape[1] - patches)
        if self.pooling == "own":
            return tokens[:, 0] if prefix else tokens.mean(1)
        return self.pool(tokens, prefix)

    def checkpoint_activations(self) -> None:
        self.net.gradient_checkpointing_enable({"use_reentrant": False})

    @classmethod
    def describe(cls, name: str, pretrained: bool) -> tuple[ImageSpec, dict[str, Tensor] | None]:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", None) or config
        if not hasattr(config, "num_channels"):
            raise InputError(f"hf:{name} is a {config.model_type} model, not an image encoder.")
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # MAE would hide patches from its features too
        weights = None
        if pretrained:
            net, report = AutoModel.from_pretrained(
                name, config=config, output_loading_info=True, **_options(config)
            )
            # BatchNorm's step counter is absent from converted checkpoints, and is never read.
            if missing := [k for k in report["missing_keys"] if "num_batches_tracked" not in k]:
                raise InputError(f"hf:{name} has no weights for {min(missing)}.")
            weights = {f"net.{key}": value for key, value in net.float().state_dict().items()}
        args = config.to_dict()
        for name_of_task in ("id2label", "label2id", "_name_or_path", "dtype"):
            args.pop(name_of_task, None)
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
        return ImageSpec(library="hf", name=name, args=args, **_preprocessing(processor)), weights


def _preprocessing(processor: dict[str, Any]) -> dict[str, Any]:
    sizes = dict(processor["size"])
    side = size = sizes.get("shortest_edge") or sizes["height"]
    squash, fraction = not sizes.get("shortest_edge"), 1.0
    if processor.get("crop_pct"):  # ConvNeXt's rule, which ResNets share
        squash = size >= 384
        fraction = 1.0 if squash else processor["crop_pct"]
    elif processor.get("do_center_crop"):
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
