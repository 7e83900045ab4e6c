"""Score several models that share their first blocks, and run those blocks once for each image."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from vlp.data.features import store
from vlp.data.features.store import FeatureStore
from vlp.inference import Model
from vlp.models.image.encoder import ImageEncoder
from vlp.models.locked_blocks import LockedImageBlocks
from vlp.utils import checksums, host

# Tokens are large, and the run's checkpoints may need the same disk.
_MOST_BYTES = _SPARED_BYTES = 5e9


def equal_parameters(first: ImageEncoder, second: ImageEncoder) -> set[str]:
    """Name the parameters that two encoders have alike."""
    others = dict(second.named_parameters())
    pairs = ((name, own, others.get(name)) for name, own in first.named_parameters())
    return {name for name, own, its in pairs if its is not None and own.equal(its.to(own.device))}


@contextmanager
def reusing_tokens(model: Model, fixed: Collection[str]) -> Iterator[None]:
    """In the block, cache the output of the tower's first blocks, whose parameters are `fixed`."""
    encoder = model.network.image
    if not (fixed and (blocks := LockedImageBlocks.of(encoder, lambda name, _: name in fixed))):
        yield
        return
    digest, infer = blocks.digest(), encoder.infer
    stores: dict[str, FeatureStore] = {}

    def cached_infer(images: Tensor) -> Tensor:
        if model.precision not in stores:
            folder = store.folder_of(digest, "pixels", "tokens", model.precision)
            stores[model.precision] = FeatureStore(folder)
        cache = stores[model.precision]
        keys = np.array([checksums.content_key(each.tobytes()) for each in images.cpu().numpy()])
        if (is_new := ~cache.holds(keys)).any():
            held = sum(path.stat().st_size for path in cache.folder.glob("[!.]*"))
            if held > _MOST_BYTES or store.bytes_free() < _SPARED_BYTES:
                return infer(images)
            cache.add(keys[is_new], blocks.tokens(images[is_new]).float().cpu())
            cache.flush()
        parts = cache.rows(keys)[:].to(images.device).split(encoder.inference_batch(images))
        return torch.cat([blocks.rest(part, infer) for part in parts])

    with host.replaced(encoder, "infer", cached_infer):
        yield
