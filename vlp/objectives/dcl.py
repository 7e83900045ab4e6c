"""DCL: SimCLR without the positive pair in the denominator, which frees it of large batches."""

from pydantic import PositiveFloat
from torch import Tensor

from vlp.losses import two_views
from vlp.objectives.simclr import SimClr, SimClrSettings


class Dcl(SimClr):
    decoupled = True


class DclwSettings(SimClrSettings):
    sigma: PositiveFloat = 0.5
    """The temperature of the weights on positive pairs."""


class Dclw(Dcl):
    Settings = DclwSettings

    def weights(self, z: Tensor) -> Tensor:
        return two_views.dclw_weights(z, self.settings.sigma)
