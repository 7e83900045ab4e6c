"""The training stream as a `torch.utils.data` dataset, for a training loop of your own."""

import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from vlp import distributed
from vlp.config.settings import Settings, validated
from vlp.data.batch import Damage, Inputs
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.fetcher import Fetcher
from vlp.data.images.picture import Picture
from vlp.data.shards.sample import Sample
from vlp.data.stream import Stream
from vlp.errors import FLAGS, InputError
from vlp.utils import console, host, rng
from vlp.utils.arithmetic import ceil_div

_SAMPLES_BEFORE_JUDGING = 1000
_PREFETCH_FACTOR = 2  # This is the DataLoader's default.


class _Ranges(Settings):
    batch_size: PositiveInt
    steps: PositiveInt | None
    epochs: float | None = Field(gt=0)
    start_step: NonNegativeInt
    seed: int
    target: Literal["caption", "label"]
    rank: NonNegativeInt
    world_size: PositiveInt


class ShardDataset(IterableDataset[tuple[Any, Any]]):
    """One rank's batches of `(images, captions)`, in the order that `vlp train` uses.

    Its items are whole batches, so load it with `DataLoader(dataset, batch_size=None)`. A batch
    depends only on the shards, the seed and the step. To resume, make the dataset again with
    `start_step`; the numbers of workers and of ranks may differ from before.

    Args:
        shards: A folder, a tar, a glob, a brace pattern or a URL, or a list of those.
        transform: Turns an upright RGB PIL image into what `default_collate` can stack. The global
            generators of Python, NumPy and torch are seeded for each sample and then restored, so
            torchvision's and timm's random transforms resume exactly too.
        batch_size: The samples of one step, over all ranks.
        steps: The step at which the dataset ends, counted from the start of training.
        epochs: That end in passes over the data, rounded up to a whole step. The default is 1.
        start_step: How many steps are already done.
        seed: Decides the order, each visit's caption, and the transform's random numbers.
        target: "caption" gives a list of strings, and "label" a tensor of class numbers.
        rank: This process's rank. By default it is the launcher's or `torch.distributed`'s.
        world_size: The number of ranks, with the same default.
        weights: This and the remaining arguments are the recipe's `data` keys of these names.

    Attributes:
        samples: How many samples the shards hold.
        steps: The step at which the dataset ends.
        classes: The class names beside the shards, where the target is "label" and there are any.
    """

    @host.library_call()
    def __init__(
        self,
        shards: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        transform: Callable[[Image.Image], Any],
        *,
        batch_size: int,
        steps: int | None = None,
        epochs: float | None = None,
        start_step: int = 0,
        seed: int = 0,
        target: Literal["caption", "label"] = "caption",
        rank: int | None = None,
        world_size: int | None = None,
        weights: Sequence[float] | None = None,
        caption_field: str | None = None,
        caption_weights: dict[str, float] | None = None,
        lanes: int = 8,
        open_shards: int = 64,
        max_damaged: float = 0.01,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise InputError("Give both rank and world_size, or neither.")
        if rank is None:
            launcher = distributed.RankInfo.from_environment()
            rank, world_size = launcher.rank, launcher.world
        arguments = locals()
        checked = validated(_Ranges, {key: arguments[key] for key in _Ranges.model_fields}, FLAGS)
        _check_together(checked)
        patterns = [shards] if isinstance(shards, str | os.PathLike) else list(shards)
        if not patterns or not all(patterns):
            raise InputError("shards is empty. Name a folder, a tar, a pattern or a URL.")
        data_keys = {
            "train": [os.fspath(pattern) for pattern in patterns],
            "weights": weights,
            "caption_field": caption_field,
            "caption_weights": caption_weights,
            "lanes": lanes,
            "open_shards": open_shards,
            "max_damaged": max_damaged,
        }
        self._settings = validated(DataSettings, data_keys, "")
        corpus = Corpus.open(self._settings, needs_captions=target == "caption", section="")
        if target == "label":
            corpus.require_labels()
        self.transform = transform
        self.target = target
        self.batch_size = checked.batch_size
        self.start_step = checked.start_step
        self.samples = corpus.samples
        self.classes = corpus.class_names() if target == "label" else None
        samples_to_see = max(1, round((checked.epochs or 1) * corpus.samples))
        self.steps = checked.steps or ceil_div(samples_to_see, self.batch_size)
        if self.start_step > self.steps:
            raise InputError(
                f"start_step={start_step} is past the dataset's end at step {self.steps:,}. Raise "
                "steps or epochs, which count from the start of training."
            )
        self._rows = distributed.share(self.batch_size, checked.world_size, checked.rank)
        self._stream = Stream(corpus, Inputs(), checked.seed)
        self._damaged_shards: set[int] = set()

    def __len__(self) -> int:
        """Return the number of batches from `start_step` to the end."""
        return self.steps - self.start_step

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        """Yield the batches. Workers take the steps in turn, as a DataLoader collects them."""
        worker = get_worker_info()
        worker_id, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        steps = range(self.start_step, self.steps)
        lead = _PREFETCH_FACTOR * workers
        damaged = 0
        with closing(Fetcher(self._stream, self.batch_size, self._rows, steps, lead)) as fetcher:
            for batches, step in enumerate(steps[worker_id::workers], 1):
                if worker_id == 0:  # One worker fetches remote shards ahead of all of them.
                    fetcher.look_ahead(step)
                damage: list[Damage] = []
                batch = self._batch(step, damage)
                damaged += len(damage)
                if damage:
                    self._check_damage(damaged, batches * len(batch[1]), damage[-1])
                yield batch

    def batch(self, step: int) -> tuple[Any, Any]:
        """Return this rank's batch of any step, counted from 0, without reading earlier ones."""
        if step < 0:
            raise InputError(f"Steps are counted from 0, and this one is {step}.")
        return self._batch(step, [])

    def _batch(self, step: int, damage: list[Damage]) -> tuple[Any, Any]:
        stream = self._stream
        positions = stream.order.batch(step, self.batch_size, self._rows)
        samples = stream.decode_each(positions, self._decode, damage)
        transformed = []
        with host.kept_python_generators(), torch.random.fork_rng(devices=()):
            for position, (image, target) in zip(positions.tolist(), samples, strict=True):
                _seed_generators(rng.key(stream.seed, "transform", position))
                transformed.append((self.transform(image), target))
        for each in damage:
            self._warn_once_for_each_shard(each)
        images, targets = zip(*transformed, strict=True)
        collated = list(targets) if self.target == "caption" else torch.tensor(targets)
        return default_collate(list(images)), collated

    def _decode(self, sample: Sample, caption_draw: float) -> tuple[Image.Image, str | int]:
        target: str | int
        if self.target == "caption":
            target = self._settings.caption_choice.pick(sample, caption_draw)
        else:
            target = sample.class_number(len(self.classes) if self.classes else 2**63)
        return Picture(sample.image).decode(), target

    def _warn_once_for_each_shard(self, damage: Damage) -> None:
        if damage.shard not in self._damaged_shards:
            self._damaged_shards.add(damage.shard)
            console.warn(
                f"Sample {damage.row} of {self._stream.shards[damage.shard]} is replaced: "
                f"{damage.problem}. `verify_shards` lists all damaged samples.",
                any_rank=True,
            )

    def _check_damage(self, damaged: int, seen: int, last: Damage) -> None:
        """Stop when too many of the samples that this process has read were damaged."""
        limit = self._settings.max_damaged
        if damaged > limit * max(seen, _SAMPLES_BEFORE_JUDGING):
            raise InputError(
                f"{damaged:,} of {seen:,} samples were damaged, the last in "
                f"{self._stream.shards[last.shard]}: {last.problem}. Raise max_damaged from "
                f"{limit:g} to go on, or find them with `verify_shards`."
            )


def _check_together(arguments: _Ranges) -> None:
    if arguments.steps and arguments.epochs:
        raise InputError("Give steps or epochs, not both.")
    if arguments.rank >= arguments.world_size:
        raise InputError(f"rank={arguments.rank} must be below world_size={arguments.world_size}.")
    if arguments.batch_size < arguments.world_size:
        raise InputError(
            f"batch_size={arguments.batch_size} counts the samples of all ranks, and leaves some "
            f"of the {arguments.world_size} without one. Raise it."
        )


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    # Seeded alike, NumPy's and torch's Mersenne Twisters would give the same numbers.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed every GPU too.
