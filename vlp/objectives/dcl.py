"""DCL and DCLW: SimCLR's loss without the positive pair in its denominator."""

from pydantic import PositiveFloat
from torch import Tensor

from vlp.losses import two_views
from vlp.objectives.simclr import SimClr, SimClrSettings


class Dcl(SimClr):
    """DCL decouples the positive pair from the negatives, so that it works with small batches.

    Paper: Decoupled Contrastive Learning, https://arxiv.org/abs/2110.06848.
    """

    decoupled = True


class DclwSettings(SimClrSettings):
    """The keys of `objective` for DCLW."""

    sigma: PositiveFloat = 0.5
    """The temperature of the weights on positive pairs."""


class Dclw(Dcl):
    """DCLW is DCL with more weight on the positive pairs whose views are far apart.

    Paper: Decoupled Contrastive Learning, https://arxiv.org/abs/2110.06848.
    """

    Settings = DclwSettings

    def weights(self, z: Tensor) -> Tensor:
        """Return a weight for each positive pair. Their mean is 1."""
        return two_views.dclw_weights(z, self.settings.sigma)
