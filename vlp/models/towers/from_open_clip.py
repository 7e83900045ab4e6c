"""open_clip's image towers. `args` is its `vision_cfg`, with `embed_dim` and `quick_gelu`."""

import open_clip
from open_clip.model import _build_vision_tower
from open_clip.transformer import VisionTransformer
from torch import Tensor

from vlp.errors import InputError, nearest
from vlp.models.towers.base import ImageSpec, Tower


class OpenClipTower(Tower):
    def __init__(self, spec: ImageSpec) -> None:
        super().__init__(spec)
        config = spec.args | {"image_size": spec.size}
        embed_dim, quick_gelu = config.pop("embed_dim"), config.pop("quick_gelu")
        self.net = _build_vision_tower(embed_dim, config, quick_gelu)
        self._pools_tokens = False
        if isinstance(self.net, VisionTransformer):
            self.net.proj = None  # it belongs to a text tower, which is not loaded
            self.net.output_tokens = False
            if spec.pooling != "own" and self.net.attn_pool is None:
                self.net.pool_type, self._pools_tokens = "none", True
        if "class" in spec.pooling and not self._pools_tokens:
            raise ValueError("it pools in its own way; set model.image.pooling=own")

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.net(pixels)
        return self.pool(output, prefix=1) if self._pools_tokens else output

    def checkpoint_activations(self) -> None:
        self.net.set_grad_checkpointing(True)

    @classmethod
    def describe(cls, name: str, pretrained: bool) -> tuple[ImageSpec, dict[str, Tensor] | None]:
        has_schema = name.startswith(("hf-hub:", "local-dir:"))
        architecture, _, tag = (name, "", "") if has_schema else name.partition("/")
        config = open_clip.get_model_config(architecture)
        if config is None or "vision_cfg" not in config:
            known = nearest(architecture, open_clip.list_models())
            raise InputError(f"open_clip has no image model '{architecture}'. {known}")
        args = config["vision_cfg"] | {"timm_model_pretrained": False}
        args |= {"embed_dim": config["embed_dim"], "quick_gelu": config.get("quick_gelu", False)}
        preprocess = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD}
        weights = None
        if pretrained and (tag or has_schema):
            args["quick_gelu"] |= open_clip.get_pretrained_cfg(architecture, tag).get(
                "quick_gelu", False
            )
            visual = open_clip.create_model(
                architecture,
                tag or None,
                force_quick_gelu=args["quick_gelu"],
                pretrained_text=False,
                require_pretrained=True,
            ).visual
            preprocess = visual.preprocess_cfg
            weights = {f"net.{k}": v for k, v in visual.state_dict().items() if k != "proj"}
        size = args.pop("image_size", 224)
        spec = ImageSpec(
            library="open_clip",
            name=name,
            args=args,
            size=size if isinstance(size, int) else size[0],
            mean=preprocess["mean"],
            std=preprocess["std"],
            resize="squash" if preprocess.get("resize_mode") == "squash" else "shortest",
            interpolation="bilinear"
            if preprocess.get("interpolation") == "bilinear"
            else "bicubic",
        )
        return spec, weights
