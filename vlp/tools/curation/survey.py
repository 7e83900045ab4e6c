"""What can be measured of a source with no model, as a few numbers for each sample and caption."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

import numpy as np

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Blocks
from vlp.text.words import content_words
from vlp.utils import checksums, console, parallel

IMAGE = np.dtype([("key", "i8"), ("width", "i4"), ("height", "i4"), ("blank", "?")])
"""What is measured of an image. One that does not decode has a width of 0."""

_CHUNK = 256
_SAMPLES_FOR_WORKERS = 5000
_THUMBNAIL = 32
_LEAST_CONTRAST = 6  # A thumbnail whose channels each span fewer of the 256 levels is one colour.


def caption_key(caption: str) -> int:
    """Return a hash that is equal for captions which differ only in case and in white space."""
    return checksums.content_key(
        " ".join(caption.casefold().split()).encode(errors="surrogatepass")
    )


def count_words(captions: Iterable[str]) -> Counter[str]:
    """Count the captions that hold each content word."""
    return Counter(word for caption in captions for word in content_words(caption))


class Survey:
    """An open source, whose samples and captions are numbered in its order.

    Each measure is taken on its first use, in one pass.
    """

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        counts = np.fromiter((len(entry.captions) for entry in self.entries()), np.int64)
        self.starts = np.concatenate([[0], counts.cumsum()])
        """The number of each sample's first caption, and at the end that of all captions."""
        self.owners = np.repeat(np.arange(len(counts)), counts)
        """The number of each caption's sample."""

    def __len__(self) -> int:
        return len(self.starts) - 1

    def entries(self) -> Iterator[Entry]:
        """Yield the samples."""
        return self.blocks.catalog.entries()

    def captions(self) -> Iterator[str]:
        """Yield every caption."""
        return (caption for entry in self.entries() for caption in entry.captions)

    def captions_of(self, sample: int) -> slice:
        """Return the numbers of a sample's captions."""
        return slice(self.starts[sample], self.starts[sample + 1])

    def at(self, samples: Iterable[int]) -> dict[int, Entry]:
        """Return some of the samples by their numbers."""
        wanted = set(samples)
        numbered = islice(enumerate(self.entries()), max(wanted, default=-1) + 1)
        return {number: entry for number, entry in numbered if number in wanted}

    def any_caption(self, flags: np.ndarray) -> np.ndarray:
        """Return, for each sample, whether any of its captions is flagged."""
        return np.bincount(self.owners[flags], minlength=len(self)) > 0

    @cached_property
    def caption_keys(self) -> np.ndarray:
        """Each caption's `caption_key`."""
        return np.fromiter(map(caption_key, self.captions()), np.int64)

    @cached_property
    def repeats(self) -> np.ndarray:
        """For each caption, how often the source has it."""
        _, places, counts = np.unique(self.caption_keys, return_inverse=True, return_counts=True)
        return counts[places]

    @cached_property
    def images(self) -> np.ndarray:
        """Each sample's `IMAGE`."""
        slices = (entry.image for entry in self.entries())
        chunks = iter(lambda: list(islice(slices, _CHUNK)), [])
        workers = 1 if len(self) < _SAMPLES_FOR_WORKERS else None
        parts = []
        with console.progress("measuring images", len(self)) as bar:
            for part in parallel.ordered_map(_measured, chunks, workers):
                parts.append(part)
                bar.advance(len(part))
        return np.concatenate(parts)

    @property
    def aspects(self) -> np.ndarray:
        """Each image's longer side over its shorter one."""
        sides = np.sort([self.images["width"], self.images["height"]], axis=0)
        return sides[1] / sides[0].clip(1)

    @property
    def shorter_sides(self) -> np.ndarray:
        """Each image's shorter side in pixels."""
        return np.minimum(self.images["width"], self.images["height"])


def _measured(images: list[FileSlice]) -> np.ndarray:
    measures = np.zeros(len(images), IMAGE)
    for number, image in enumerate(images):
        try:
            picture = Picture(data := image.read())
            decoded = picture.decode(_THUMBNAIL / min(picture.width, picture.height))
        except BadSample:
            continue
        levels = np.asarray(decoded.resize((_THUMBNAIL, _THUMBNAIL))).reshape(-1, 3)
        is_blank = np.ptp(levels, axis=0).max() < _LEAST_CONTRAST
        measures[number] = checksums.content_key(data), picture.width, picture.height, is_blank
    return measures
