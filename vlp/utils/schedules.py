"""Values that change over a run, as pure functions of how far it has come."""

import math


def cosine(start: float, end: float, progress: float) -> float:
    """Go from `start` to `end` along half a cosine, as `progress` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def ramp(start: float, end: float, progress: float, until: float) -> float:
    """Follow a straight line that reaches `end` at the share `until` of the run, and stay there."""
    return end if progress >= until else start + (end - start) * progress / until
