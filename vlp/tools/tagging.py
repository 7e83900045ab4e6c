"""`tag`: list the whole words that a SuperClass head sees in an image."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal, Unpack

import regex
import torch
from PIL import Image
from torch import Tensor

from vlp.config import recipe_files
from vlp.config.settings import validated
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.labels.class_names import read_text_list
from vlp.data.limits import BadSample
from vlp.data.shards import storage
from vlp.data.shards.reader import ShardReader
from vlp.errors import InputError, VlpError, abbreviated, option
from vlp.inference import ImageLike, Images, LoadOptions, Model, ModelLike, as_model
from vlp.models.heads.token_head import TokenHead
from vlp.models.io.model_folder import run_of
from vlp.text.tokenizer import clean
from vlp.text.tokenizers import open_tokenizer
from vlp.text.tokens import Tokens
from vlp.tools.scan import predicting
from vlp.utils import console, host
from vlp.utils.arguments import as_strings, check_count
from vlp.utils.typed_result import TypedResult

_WORDS = regex.compile(r"[\p{L}\p{M}]{2,}")
_SAMPLES = 50_000
_MOST_WORDS = 50_000
_LEAST_SHARE = 0.05  # A word is listed if it has this share of the best word's score.
_MOST_SHARE = 0.9  # A token in a larger share of the captions has no weight, and was not learned.


class Tag(TypedResult):
    """A word that the head sees in an image."""

    word: str
    score: float
    """The word's probability for this image, less its prior."""


class TaggedImage(TypedResult):
    """An image with its tags, from the highest score down."""

    image: str | None
    """The image's path, or None for an image in memory."""
    tags: list[Tag]


class TagResult(TypedResult):
    """The tags of some images, in the order of the images."""

    images: list[TaggedImage]
    words_from: Literal["given", "captions", "tokens"]
    """Where the candidates came from: `words`, the training captions, or the head's tokens."""


@host.library_call()
def tag(
    model: ModelLike,
    images: Images,
    *,
    top: int = 10,
    words: str | os.PathLike[str] | Iterable[str] | None = None,
    **load_options: Unpack[LoadOptions],
) -> TagResult:
    """List the words that a model's SuperClass head sees in each image.

    Args:
        model: A loaded model, or anything that `vlp.load` takes.
        images: One image or several, each a path, bytes or a PIL image.
        top: The most words to list for an image.
        words: The candidates, as a list or as a file with one on each line. By default they are
            the words of the run's training captions.
        load_options: The keywords of `vlp.load`.
    """
    check_count("top", top)
    candidates = None
    if isinstance(words, str | os.PathLike):
        candidates = read_text_list(os.fspath(words), option("words"))
    elif words is not None and not (candidates := as_strings("words", words)):
        raise InputError(f"{option('words')} is empty. Give some words, or leave it out.")
    loaded = as_model(model, **load_options)
    each_image = [images] if isinstance(images, str | os.PathLike | bytes | Image.Image) else images
    paths: list[str | None] = []

    def noting_paths() -> Iterator[ImageLike]:
        # The images may come from a generator, and need not all fit in memory.
        for image in each_image:
            paths.append(os.fspath(image) if isinstance(image, str | os.PathLike) else None)
            yield image

    with predicting(loaded):
        tagger = Tagger(loaded, candidates)
        if tagger.source == "tokens":
            console.note(
                "The training captions are not at hand, so only words of one token are scored."
            )
        tags = [
            [Tag(word=word, score=score) for word, score in best]
            for pixels in loaded.decoded(noting_paths())
            for best in tagger.tags(pixels, top)
        ]
    tagged = [TaggedImage(image=path, tags=best) for path, best in zip(paths, tags, strict=True)]
    return TagResult(images=tagged, words_from=tagger.source)


def head_of(model: Model) -> TokenHead:
    """Return a model's SuperClass head, or refuse a model that has none."""
    if model.network.head is None:
        raise InputError(
            f"{model.name} has no SuperClass head. Name the run that trained the tower, or use "
            "`vlp eval zeroshot` with your own class names."
        )
    return model.network.head


def caption_words(run: Path) -> Counter[str]:
    """Count the words of a run's first training captions, if its shards are on this machine."""
    counts: Counter[str] = Counter()
    with suppress(VlpError, OSError):
        settings = validated(
            DataSettings, recipe_files.read_yaml(run / "config.yaml").get("data", {}), ""
        )
        if not any(map(storage.is_remote, settings.sources)):
            reader = ShardReader(Corpus.open(settings, needs_captions=True).shards)
            for place in islice(reader.places(), _SAMPLES):
                with suppress(BadSample):
                    for caption in reader.read(*place).captions(settings.caption_field):
                        counts.update(set(_WORDS.findall(clean(caption))))
    return Counter(dict(counts.most_common(_MOST_WORDS)))


def _trained_frequency(head: TokenHead) -> Tensor:
    """Return how many captions held each token, or 0 for a token that has no row in the head."""
    frequency = head.idf.frequency
    _, has_row = head.vocabulary.rows(torch.arange(len(frequency), device=frequency.device))
    return frequency * has_row


def token_words(head: TokenHead) -> list[str]:
    """List the trained tokens that spell a word by themselves. Some are only word endings."""
    tokenizer = open_tokenizer(head.spec.tokenizer)
    ids = _trained_frequency(head).nonzero()[:, 0].tolist()
    spelled = {each: word for each in ids if _WORDS.fullmatch(word := tokenizer.decode([each]))}
    encoded = tokenizer.encode(list(spelled.values()))
    return [
        word
        for (token, word), tokens in zip(spelled.items(), encoded, strict=True)
        if tokens == [token]
    ]


class Tagger:
    """A scorer of whole words, built on a SuperClass head's probabilities of subword tokens.

    A word is as likely as its least likely token. Words that have the same rarest token divide its
    probability by how often each occurs in the captions.
    """

    def __init__(self, model: Model, words: list[str] | None = None) -> None:
        self.model = model
        self.head = head_of(model)
        self.given = words is not None
        counts = Counter(set(words or []))
        if not words and (run := run_of(Path(model.name))):
            counts = caption_words(run)
        self.source = "given" if words else "captions" if counts else "tokens"
        counts = counts or Counter(token_words(self.head))
        names = sorted(counts)
        frequency = _trained_frequency(self.head).cpu().numpy()
        rows = self.head.spec.text_form().content(names)
        known = {n: r for n, r in zip(names, rows, strict=True) if r and frequency[r].all()}
        if self.given and (unknown := [name for name in names if name not in known]):
            console.warn(f"The head was not trained on, and leaves out: {abbreviated(unknown)}.")
        everywhere = _MOST_SHARE * self.head.idf.captions.item()
        known = {
            name: sorted(informative or ids, key=frequency.__getitem__)
            for name, ids in known.items()
            if (informative := [each for each in ids if frequency[each] < everywhere]) or self.given
        }
        if self.given and not known:
            raise InputError(f"The head of {model.name} knows none of the words. Try others.")
        self.words = list(known)
        self.tokens = Tokens.pack(list(known.values())).to(model.device)
        uses: Counter[int] = Counter()
        for name, ids in known.items():
            uses.update(dict.fromkeys(ids, counts[name]))
        shares = [
            1.0 if place or self.given else counts[name] / uses[each]
            for name, ids in known.items()
            for place, each in enumerate(ids)
        ]
        self._shares = torch.tensor(shares, device=model.device)
        self._columns = self.head.vocabulary.rows(self.tokens.ids)[0]

    def _by_word(self, by_token: Tensor) -> Tensor:
        probabilities = by_token[self._columns] * self._shares
        by_word = by_token.new_ones(len(self.words))
        return by_word.scatter_reduce_(0, self.tokens.rows, probabilities, "amin")

    def tags(self, pixels: Tensor, count: int) -> list[list[tuple[str, float]]]:
        """Return each image's best words, each with its probability less its prior."""
        head = self.head
        encoding = self.model.network.image.encode(pixels.to(self.model.device))
        logits = head.logits(
            encoding.pooled if head.spec.reads == "pooled" else encoding.patches.mean(1)
        )
        if head.spec.loss == "softmax":
            probabilities = logits.softmax(1)
            token_prior = head.log_prior().exp()
        else:
            probabilities = logits.sigmoid()
            token_prior = head.usual_logits().sigmoid()
        prior = self._by_word(token_prior)
        tags = []
        for by_word in map(self._by_word, probabilities):
            # The prior is taken off, or "the" would be among the best words of every image.
            best = (by_word - prior).topk(min(count, len(by_word)))
            pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            least = -1.0 if self.given else _LEAST_SHARE * max([0, *best.values.tolist()])
            tags.append([(self.words[index], score) for index, score in pairs if score > least])
        return tags
