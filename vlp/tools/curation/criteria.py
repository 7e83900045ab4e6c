"""The measures by which `filter_shards` matches a sample to some texts, or to other sets."""

import unicodedata
from contextlib import ExitStack
from itertools import chain, islice

import regex
import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import abbreviated
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.tasks import knn
from vlp.inference import Model
from vlp.tools.scan import Scan
from vlp.utils import console

_REFERENCE_CAPTIONS = 512
# This matches a character that continues a word. The listed scripts put no spaces between words.
_WORD = r"[^\W\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"


def _whole_words(text: str) -> str:
    """Return a pattern that finds "cat" in "a cat's bowl", and not in "cattle"."""
    words = unicodedata.normalize("NFC", text).split()  # Captions are read as NFC too.
    edge = rf"(?!(?<={_WORD}){_WORD})"
    return edge + r"\s+".join(map(regex.escape, words)) + edge


def whole_words(texts: tuple[str, ...]) -> regex.Pattern[str]:
    """Return a pattern that finds any of the texts as whole words, in any case."""
    return regex.compile("|".join(map(_whole_words, texts)), regex.IGNORECASE)


class TextMatch:
    """A measure of how well an image fits the best of some texts, from 0 to 1.

    It is the share of the data's captions that fit the image worse, so one threshold serves any
    model.
    """

    def __init__(self, model: Model, blocks: Blocks, texts: tuple[str, ...]) -> None:
        captions = (e.captions[0] for e in blocks.catalog.entries(shuffled=True) if e.captions)
        self.reference = model.text_vectors(islice(captions, _REFERENCE_CAPTIONS))
        vectors = model.text_vectors(texts)
        is_known = vectors.any(1)  # A head has no vector for words that it never met.
        if unknown := [text for text, known in zip(texts, is_known, strict=True) if not known]:
            console.warn(
                f"The model cannot see, so only captions can match: {abbreviated(unknown)}."
            )
        self.vectors = vectors[is_known]

    def __call__(self, images: Tensor) -> list[float]:
        """Measure each image, given its row of `Model.image_vectors`."""
        best = F.pad(images @ self.vectors.T, (0, 1), value=-torch.inf).amax(1, keepdim=True)
        return (images @ self.reference.T < best).float().mean(1).tolist()


class NearestCosine:
    """A measure of an image's cosine to its nearest neighbour in some evaluation sets.

    The features are centred first, on the mean of those sets and of the source's first block.
    """

    def __init__(self, extractor: Extractor, sources: tuple[str, ...]) -> None:
        with ExitStack() as stack:
            scans = [Scan(extractor, stack.enter_context(Blocks(source))) for source in sources]
            self.bank = torch.cat([features for _, features in chain(*scans)])
        self.mean = torch.empty(0)
        self.rejected = sum(scan.counts()["rejected"] for scan in scans)

    def __call__(self, features: Tensor) -> list[float]:
        """Measure each image, given its pooled features."""
        if not len(self.mean):
            self.mean = torch.cat([features, self.bank]).mean(0)
            self.bank -= self.mean
        cosines = knn.nearest(features - self.mean, self.bank, 1)[0][:, 0]
        return cosines.double().round(decimals=5).tolist()  # An exact copy must get 1.
