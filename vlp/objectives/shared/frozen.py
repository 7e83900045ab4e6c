"""A frozen encoder's features in a run: cached where that saves work, and otherwise live."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlp import distributed
from vlp.data.batch import Batch, Inputs
from vlp.data.features import store
from vlp.data.features.caption_cache import CaptionCache
from vlp.data.features.image_cache import FeatureCache
from vlp.data.stream import Stream
from vlp.data.views import CentreView, FixedViews
from vlp.errors import InputError
from vlp.models.image.encoder import ImageEncoder
from vlp.models.locked_blocks import LockedImageBlocks
from vlp.objectives.base import Context
from vlp.text.tokens import TextForm, Tokens
from vlp.utils import console

_DISK_SHARE = 0.9
_SAMPLES_TO_FIT = 1024
_FITTING_BATCH = 64


def fixed_views(encoder: ImageEncoder, context: Context, count: int, hint: str) -> FixedViews:
    """Return the centre crop and `count - 1` crops. `hint` ends the refusal of a colour change."""
    crops = context.corpus.settings.training_view(encoder.spec.size)
    if crops.colour:
        raise InputError(f"Cached views keep their colours. {hint}.")
    return FixedViews(CentreView.of(encoder.spec), crops, count)


def cached_images(
    encoder: ImageEncoder,
    views: FixedViews,
    context: Context,
    what: str = "Image features",
    blocks: LockedImageBlocks | None = None,
) -> FeatureCache | None:
    """Cache each view's features, unless that would save nothing or would not fit on disk.

    With `blocks`, the features are the tokens that those blocks give.
    """
    shards = context.corpus.shards
    if context.samples <= context.corpus.samples * views.count:
        console.note("The run sees each view about once, so its features are not cached.")
        return None
    width = blocks.tokens(blocks.blank()).shape[1] if blocks else encoder.width
    cache = FeatureCache((blocks or encoder).digest(), views, width, context.precision)
    with distributed.together():
        local_sizes = cache.bytes_needed(shards), cache.bytes_free()
    all_needed, all_free = zip(*distributed.gather_objects(local_sizes), strict=True)
    if not _fits(needed := sum(all_needed), min(all_free), cache.folder, "images"):
        return None
    size = f"at most {console.size_text(needed)} to write" if needed else "all there"
    console.note(f"{what}: {size}, in {cache.folder}")

    @torch.no_grad()
    def encode(pixels: Tensor) -> Tensor:
        with context.autocast():
            return (blocks.tokens if blocks else encoder.infer)(pixels.to(context.device))

    cache.fill(shards, encode, context.workers)
    return cache


def _fits(needed: float, free: int, folder: Path, what: str) -> bool:
    if not (fits := needed <= _DISK_SHARE * free):
        console.warn(
            f"The features need {console.size_text(needed)} and {folder} has "
            f"{console.size_text(free)} free, so {what} are encoded at every step. "
            "VLP_CACHE names another place."
        )
    return fits


def instead_of_first_view(inputs: Inputs, cache: FeatureCache | None) -> Inputs:
    """Return the inputs with any cached features in the place of their first view."""
    return replace(inputs, views=inputs.views[1:], features=cache) if cache else inputs


def cached_captions(
    encode: Callable[[Tokens], Tensor], weights_digest: str, form: TextForm, context: Context
) -> CaptionCache | None:
    """Cache every caption's features, unless that would save nothing or would not fit on disk."""
    corpus = context.corpus
    captions = distributed.on_leader(corpus.estimate_captions)
    if context.samples <= captions:
        return None
    cache = CaptionCache(weights_digest, form, context.precision)

    @torch.no_grad()
    def on_device(tokens: Tokens) -> Tensor:
        with context.autocast():
            return encode(tokens.to(context.device))

    needed = 4 * on_device(form([""])).shape[1] * captions
    written = sum(path.stat().st_size for path in cache.folder.glob("[!.]*"))
    free = min(distributed.gather_objects(store.bytes_free() + written))
    if not _fits(needed, free, cache.folder, "captions"):
        return None
    cache.fill(corpus.shards, corpus.settings.caption_choice, on_device)
    return cache


def first_features(read: Callable[[Batch], Tensor], inputs: Inputs, context: Context) -> Tensor:
    """Return what `read` gives for the stream's first samples. It is the same on every rank."""
    count = min(context.corpus.samples, _SAMPLES_TO_FIT)

    @torch.no_grad()
    def read_all() -> Tensor:
        stream = Stream(context.corpus, inputs, context.seed)
        parts = np.split(np.arange(count), range(_FITTING_BATCH, count, _FITTING_BATCH))
        with context.autocast():
            return torch.cat(
                [read(stream.batch(p).to(context.device)).float().cpu() for p in parts]
            )

    return distributed.on_leader(read_all)
