"""Give every machine the cached files that any rank has made, so that none makes them again."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from vlp import distributed
from vlp.utils import checksums, files


def pooled(folder: Path, own: Collection[Path]) -> list[Path]:
    """Return the files in `folder` that any rank names, after copying those that are not here.

    Every rank calls this with files that it has checked. Machines that share a disk copy nothing.
    """
    names = sorted(path.name for path in own)
    place = distributed.RankInfo.from_environment()
    if place.local_world >= distributed.world():
        return sorted(
            {folder / name for each in distributed.gather_objects(names) for name in each}
        )

    offers: dict[str, tuple[int, str | None]] = {}
    summed = [(name, _checksum(folder / name)) for name in names]
    for rank, offered in enumerate(distributed.gather_objects(summed)):
        offers |= {name: (rank, checksum) for name, checksum in offered}
    # The ranks of a machine take turns to look for a file, and to write it.
    lacking = torch.zeros(len(offers), dtype=torch.int64)
    for index, (name, (_, checksum)) in enumerate(offers.items()):
        if index % place.local_world == place.local_rank:
            lacking[index] = _checksum(folder / name) != checksum
    wanted = distributed.sum_on_host(lacking.clone()).tolist()
    for index, (name, (owner, _)) in enumerate(offers.items()):
        if wanted[index]:
            content = distributed.on_rank(owner, (folder / name).read_bytes)
            with distributed.together():
                if lacking[index]:
                    with files.atomic(folder / name) as scratch:
                        scratch.write_bytes(content)
    return sorted(folder / name for name in offers)


def _checksum(path: Path) -> str | None:
    try:
        return checksums.checksum([np.memmap(path, mode="r")])
    except (FileNotFoundError, ValueError):  # An empty file cannot be mapped.
        return None
