"""`vlp tag`: the whole words that a SuperClass head sees in an image."""

from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import regex
import torch
from torch import Tensor

from vlp.config import recipe_files
from vlp.config.settings import validated
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.limits import BadSample
from vlp.data.shards import storage
from vlp.data.shards.reader import ShardReader
from vlp.errors import InputError, VlpError, abbreviated
from vlp.inference import Model
from vlp.models.heads.token_head import TokenHead
from vlp.models.io.model_folder import run_of
from vlp.text.tokenizer import clean
from vlp.text.tokenizers import open_tokenizer
from vlp.text.tokens import Tokens
from vlp.utils import console

_WORDS = regex.compile(r"[\p{L}\p{M}]{2,}")
_SAMPLES, _MOST_WORDS = 50_000, 50_000
_LEAST_SHARE = 0.05  # of the best word's score
_MOST_SHARE = 0.9  # of the captions; a token in more has no weight, and so was not learned


def head_of(model: Model) -> TokenHead:
    if model.network.head is None:
        raise InputError(
            f"{model.name} has no SuperClass head. Name the run that trained the tower, or use "
            "`vlp eval zeroshot` with your own class names."
        )
    return model.network.head


def caption_words(run: Path) -> Counter[str]:
    """From the first of a run's training captions, where its shards are on this machine."""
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
    """How many captions held each token; 0 for one that was counted, but has no row."""
    frequency = head.idf.frequency
    _, has_row = head.vocabulary.rows(torch.arange(len(frequency), device=frequency.device))
    return frequency * has_row


def token_words(head: TokenHead) -> list[str]:
    """The trained tokens that are a word by themselves. Some of those are mere endings."""
    tokenizer = open_tokenizer(head.spec.tokenizer)
    ids = _trained_frequency(head).nonzero()[:, 0].tolist()
    spelled = {each: word for each in ids if _WORDS.fullmatch(word := tokenizer.decode([each]))}
    again = tokenizer.encode(list(spelled.values()))
    return [word for (each, word), own in zip(spelled.items(), again, strict=True) if own == [each]]


class Tagger:
    """A word is as likely as its least likely token. Of its rarest, it gets only its share."""

    def __init__(self, model: Model, words: list[str] | None = None) -> None:
        self.model, self.head = model, head_of(model)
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
            name: sorted(telling or ids, key=frequency.__getitem__)
            for name, ids in known.items()
            if (telling := [each for each in ids if frequency[each] < everywhere]) or self.given
        }
        if self.given and not known:
            raise InputError(f"The head of {model.name} knows none of the words. Try others.")
        self.words, self.tokens = list(known), Tokens.pack(list(known.values())).to(model.device)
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
        found = by_token.new_ones(len(self.words))
        return found.scatter_reduce_(
            0, self.tokens.rows, by_token[self._columns] * self._shares, "amin"
        )

    def tags(self, pixels: Tensor, count: int) -> list[list[tuple[str, float]]]:
        """For each image, its best words, and how much likelier they are than usual."""
        encoding, head = self.model.network.image.encode(pixels.to(self.model.device)), self.head
        logits = head.logits(
            encoding.pooled if head.spec.reads == "pooled" else encoding.patches.mean(1)
        )
        if head.spec.loss == "softmax":
            chances, prior = logits.softmax(1), head.log_prior().exp()
        else:
            chances, prior = logits.sigmoid(), head.usual_logits().sigmoid()
        usual, found = self._by_word(prior), []
        for own in map(self._by_word, chances):
            # "The" is likely in any image, and seen in none.
            best = (own - usual).topk(min(count, len(own)))
            pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            least = -1.0 if self.given else _LEAST_SHARE * max([0, *best.values.tolist()])
            found.append([(self.words[index], score) for index, score in pairs if score > least])
        return found
