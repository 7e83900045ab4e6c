"""Fine-tuning's samples: a crop, RandAugment and erasing, mixed with a partner's."""

import math
import random
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.special import betaincinv
from torch import Tensor

from vlp.data.annotators.base import Annotator, Collated
from vlp.data.images.picture import Picture
from vlp.data.order import Integers
from vlp.data.shards.sample import Sample
from vlp.data.views import RandomView
from vlp.utils import host, rng

Labelled = tuple[Tensor, int]
Triple = tuple[float, float, float]

_ERASED_AREA = (0.02, 1 / 3)
_ERASED_LOG_ASPECT = math.log(1 / 0.3)
_ERASING_TRIES = 10


@cache
def rand_augment(policy: str, size: int, mean: Triple) -> Any:
    """Return timm's RandAugment for a policy string, such as `rand-m9-mstd0.5`."""
    from timm.data.auto_augment import rand_augment_transform

    fill = tuple(round(255 * each) for each in mean)
    how = {"translate_const": int(0.45 * size), "interpolation": Image.Resampling.BICUBIC}
    return rand_augment_transform(policy, how | {"img_mean": fill})


@dataclass(frozen=True)
class MixedLabels(Annotator[Labelled]):
    """The annotator of fine-tuning: RandAugment, random erasing, and mixup or CutMix."""

    view: RandomView
    classes: int
    mean: Triple
    std: Triple
    policy: str | None  # This is timm's RandAugment string.
    erase_share: float
    mixup: float  # These two are the alphas of the beta distributions. 0 turns one off.
    cutmix: float
    # This counts all ranks, since a whole step has one kind and one amount of mixing.
    batch_size: int
    seed: int

    def __post_init__(self) -> None:
        vars(self).update(draws=self.view.draws + 2, colour=self.view.colour)

    def sample(self, stored: Sample, draws: np.ndarray) -> Labelled:
        """Crop, augment and erase an image, and return it with its label."""
        label = stored.class_number(self.classes)
        seed = int(draws[-1] * 2**32)
        pixels = self.view(Picture(stored.image), draws[:-2]).contiguous().numpy()
        if self.policy:
            with host.kept_python_generators():  # timm draws from these.
                random.seed(seed)
                np.random.seed(seed)
                augment = rand_augment(self.policy, self.view.size, self.mean)
                pixels = np.array(augment(Image.fromarray(pixels)))
        if draws[-2] < self.erase_share:
            self._erase(pixels, np.random.default_rng(seed))
        return torch.from_numpy(pixels), label

    def _erase(self, pixels: np.ndarray, generator: np.random.Generator) -> None:
        """Fill a random rectangle with noise that is standard normal after normalisation."""
        side = len(pixels)
        for _ in range(_ERASING_TRIES):
            area = side**2 * generator.uniform(*_ERASED_AREA)
            aspect = math.exp(generator.uniform(-_ERASED_LOG_ASPECT, _ERASED_LOG_ASPECT))
            height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if max(height, width) < side:
                top, left = generator.integers([side - height + 1, side - width + 1])
                noise = generator.normal(self.mean, self.std, (height, width, 3))
                pixels[top : top + height, left : left + width] = np.rint(255 * noise.clip(0, 1))
                return

    def partners(self, positions: Integers, lanes: int) -> Integers | None:
        """Pair neighbours in a lane, which mostly share a micro-batch and are decoded once."""
        depths, lane = np.divmod(positions, lanes)
        return (depths ^ 1) * lanes + lane if self.mixup or self.cutmix else None

    def collate(
        self, samples: list[Labelled], partners: list[Labelled], positions: Integers
    ) -> Collated:
        """Mix each image with its partner's. The targets are both labels and the first's share."""
        (pixels, labels), (others, other_labels) = (
            (torch.stack([image for image, _ in each]), torch.tensor([label for _, label in each]))
            for each in (samples, partners or samples)
        )
        kept_share = self._mix(pixels, others, int(positions[0])) if partners else 1.0
        shares = torch.full((len(labels),), kept_share)
        return Collated(pixels, {"labels": labels, "others": other_labels, "shares": shares})

    def _mix(self, pixels: Tensor, others: Tensor, position: int) -> float:
        """Mix in the partners' pixels, in place. Return the share that is still the sample's."""
        stream = rng.key(self.seed, "mixing")
        side = self.view.size
        kind, amount, *centre = rng.uniform(stream, [position // self.batch_size], 4)[0]
        cuts = self.cutmix and (kind < 0.5 or not self.mixup)
        alpha = self.cutmix if cuts else self.mixup
        share = float(betaincinv(alpha, alpha, amount))
        if not cuts:
            pixels.copy_(others.float().lerp_(pixels.float(), share).round_())
            return share
        half = int(side * math.sqrt(1 - share)) // 2
        rows, columns = (
            slice(max(0, int(at * side) - half), min(side, int(at * side) + half)) for at in centre
        )
        pixels[:, rows, columns] = others[:, rows, columns]
        return 1 - (rows.stop - rows.start) * (columns.stop - columns.start) / side**2
