"""SigLIP: CLIP's towers, with a sigmoid on each pair in place of the softmax over the batch."""

from vlp.objectives.base import Context
from vlp.objectives.clip import Clip, ClipSettings


class SigLip(Clip):
    """SigLIP classifies every image-text pair of the batch as matching or not.

    Paper: Sigmoid Loss for Language Image Pre-Training, https://arxiv.org/abs/2303.15343.
    """

    def __init__(self, settings: ClipSettings, context: Context) -> None:
        super().__init__(settings, context, sigmoid=True)
