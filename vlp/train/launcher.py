"""The first release's `rank` and `world`, which still held after `train` had returned."""

from vlp.distributed import RankInfo


def rank() -> int:
    """Return the rank that the launcher gave this process."""
    return RankInfo.from_environment().rank


def world() -> int:
    """Return the number of ranks that the launcher started."""
    return RankInfo.from_environment().world
