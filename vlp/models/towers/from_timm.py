"""timm's models, without their classifier. `args` goes to `timm.create_model`."""

import timm
from torch import Tensor

from vlp.errors import InputError, nearest
from vlp.models.towers.base import ImageSpec, Tower


class TimmTower(Tower):
    def __init__(self, spec: ImageSpec) -> None:
        super().__init__(spec)
        args = spec.args | {"num_classes": 0}
        if timm.get_pretrained_cfg(spec.name).fixed_input_size:
            args["img_size"] = spec.size
        self.net = timm.create_model(spec.name, **args)
        self._pools_tokens = spec.pooling != "own" and hasattr(self.net, "num_prefix_tokens")
        if "class" in spec.pooling and not self._pools_tokens:
            raise ValueError("it has no class token; set model.image.pooling=mean")

    def forward(self, pixels: Tensor) -> Tensor:
        if self._pools_tokens:
            return self.pool(self.net.forward_features(pixels), self.net.num_prefix_tokens)
        return self.net(pixels)  # a ConvNet's own pooling is the mean

    def checkpoint_activations(self) -> None:
        self.net.set_grad_checkpointing(True)

    @classmethod
    def describe(cls, name: str, pretrained: bool) -> tuple[ImageSpec, dict[str, Tensor] | None]:
        name = name.removeprefix("timm/")
        if not timm.is_model(name):
            raise InputError(f"timm has no model '{name}'. {nearest(name, timm.list_models())}")
        config = timm.get_pretrained_cfg(name)
        weights = None
        if pretrained:
            net = timm.create_model(name, pretrained=True, num_classes=0)
            weights = {f"net.{key}": value for key, value in net.state_dict().items()}
        spec = ImageSpec(
            library="timm",
            # With its tag, so that a later default in timm cannot change the architecture.
            name=name if "." in name or not config.tag else f"{name}.{config.tag}",
            args={},
            size=config.input_size[-1],
            mean=config.mean,
            std=config.std,
            crop_fraction=min(1.0, config.crop_pct) if pretrained else 1.0,
            resize="squash" if config.crop_mode == "squash" else "shortest",
            interpolation="bilinear" if config.interpolation == "bilinear" else "bicubic",
        )
        return spec, weights
