"""SigLIP: CLIP's towers, with a sigmoid on each pair in place of the softmax over the batch."""

from vlp.objectives.base import Context
from vlp.objectives.clip import Clip, ClipSettings


class SigLip(Clip):
    def __init__(self, settings: ClipSettings, context: Context) -> None:
        super().__init__(settings, context, sigmoid=True)
