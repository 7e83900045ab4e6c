"""A user's own `nn.Module` as a tower. `args` holds the keyword arguments of its constructor."""

from torch import Tensor, nn

from vlp.models import imports
from vlp.models.image.towers.base import Encoding, ImageSpec, Published, Tower, cells

_DEFAULT_SIZE = 224
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_WHAT = "The model's tower"


class ModuleTower(Tower):
    """The adapter for a module that maps images to vectors, to tokens or to a feature map."""

    def __init__(self, spec: ImageSpec, allow_import: imports.AllowImport = ()) -> None:
        super().__init__(spec)
        self.net = imports.import_class(spec.name, allow_import, _WHAT)(**spec.args)

    def forward(self, pixels: Tensor) -> Encoding:
        """Run the module, and pool its output. A vector counts as a map of one cell."""
        # vlp's pixels are channels-last in memory, which a module's `view` calls may not expect.
        output = self.net(pixels.contiguous())
        if not (isinstance(output, Tensor) and 2 <= output.ndim <= 4):
            is_tensor = isinstance(output, Tensor)
            given = f"the shape {tuple(output.shape)}" if is_tensor else type(output).__name__
            raise ValueError(
                f"its forward gives {given}, and must give one tensor of (batch, width), "
                "(batch, tokens, width) or (batch, width, rows, columns)"
            )
        if len(output) != len(pixels):
            raise ValueError(f"its forward gives {len(output)} rows for a batch of {len(pixels)}")
        prefix = 0
        if output.ndim == 3:
            tokens = output
            prefix = getattr(self.net, "num_prefix_tokens", 0)
        else:
            tokens = cells(output) if output.ndim == 4 else output[:, None]
        pooled = tokens[:, prefix:].mean(1) if self.pooling == "own" else self.pool(tokens, prefix)
        return Encoding(pooled, tokens[:, prefix:])

    def checkpoint_activations(self) -> None:
        """Use timm's switch. Training itself calls a module's own `checkpoint_activations`."""
        if hasattr(self.net, "set_grad_checkpointing"):
            self.net.set_grad_checkpointing(True)
        elif not any(hasattr(part, "checkpoint_activations") for part in self.net.modules()):
            raise NotImplementedError("its class has no method checkpoint_activations()")

    @classmethod
    def load_published(cls, name: str, pretrained: bool) -> Published:
        """Describe the class that the user names, with any preprocessing that it declares."""
        kind: type[nn.Module] = imports.import_class(name, name, _WHAT)
        spec = ImageSpec(
            library="module",
            name=name,
            args={},
            size=getattr(kind, "image_size", _DEFAULT_SIZE),
            mean=getattr(kind, "image_mean", _IMAGENET_MEAN),
            std=getattr(kind, "image_std", _IMAGENET_STD),
        )
        return Published(spec, None)
