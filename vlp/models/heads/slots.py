"""SlotCon's and SlotMIM's grouping: each patch is scored against a few prototypes."""

from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.models.projectors import Prototypes, gelu_mlp, mlp


class SlotsSpec(Settings):
    """The architecture of `Slots`."""

    widths: list[int]  # These are the widths of the projector's layers.
    prototypes: int
    batch_norm: bool


class Slots(nn.Module):
    """A projector for patch tokens, and the prototypes among which the patches are grouped."""

    def __init__(self, spec: SlotsSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.projector = (mlp if spec.batch_norm else gelu_mlp)([width, *spec.widths])
        self.prototypes = Prototypes(spec.widths[-1], spec.prototypes, std=1.0)

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return each patch's projection, and its cosine with each prototype."""
        z = self.projector(patches.flatten(0, -2)).unflatten(0, patches.shape[:-1]).float()
        return z, self.prototypes(z)

    def assignments(self, patches: Tensor) -> Tensor:
        """Return (batch, cells, prototypes) shares that sum to 1 for each cell."""
        return (self(patches)[1] / 0.07).softmax(-1)
