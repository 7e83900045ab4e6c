"""Tables counted over all captions: the offline IDF, and vocabularies of words and of nouns."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vlp.data.build.statistics import count_tokens, each_shard
from vlp.data.captions import CaptionChoice
from vlp.data.limits import BadSample
from vlp.data.shards.index import Shard, open_shards, require_captions
from vlp.data.shards.reader import CHANGED, ShardReader
from vlp.errors import InputError, abbreviated, option
from vlp.text import words
from vlp.text.tokenizers import wordnet
from vlp.text.tokens import TextForm
from vlp.utils import files

IDF_VERSION = 1


def _captioned(pattern: str, caption_field: str | None) -> list[Shard]:
    shards = open_shards(pattern)
    require_captions(shards, pattern, caption_field, option("caption_field"))
    return shards


def _refuse_changed(shards: Collection[object]) -> None:
    if shards:
        raise InputError(
            f"Samples of {abbreviated(shards)} are damaged, so the counts would be wrong. "
            "`vlp shards verify` names them."
        )


def write_idf(
    pattern: str, out: Path, caption_field: str | None = None, form: TextForm | None = None
) -> dict[str, Any]:
    """Write each token's document frequency. Every caption of every sample is one document."""
    form = form or TextForm("bag")
    counts = count_tokens(_captioned(pattern, caption_field), form, CaptionChoice(caption_field))
    _refuse_changed(sorted(counts.changed))
    summary = {"captions": counts.captions, "cut": counts.cut, "damaged": counts.damaged}
    table = {str(token): int(counts.frequency[token]) for token in np.flatnonzero(counts.frequency)}
    files.write_json(out, "vlp-idf", IDF_VERSION, form.identity() | summary | {"frequency": table})
    return summary | {"tokenizer": form.tokenizer.name, "tokens": len(table), "out": str(out)}


def read_idf(path: Path, form: TextForm) -> tuple[int, np.ndarray]:
    """Read an IDF table: how many captions were counted, and how many held each token."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Make it with `vlp shards idf`.")
    table = TextForm("bag").identity() | files.read_json(path, "vlp-idf", IDF_VERSION)
    for key, wanted in form.identity().items():
        if table[key] != wanted:
            raise InputError(
                f"{path} was counted with another {key} than objective.{key} gives. Run "
                f"`vlp shards idf --{key.replace('_', '-')}` with the recipe's value."
            )
    captions = table.get("captions", 0)
    frequency = np.zeros(form.size, np.int64)
    try:
        for token, count in table["frequency"].items():
            are_counts = type(count) is type(captions) is int and 0 <= count <= captions < 2**62
            if not (token.isdecimal() and are_counts):
                raise ValueError
            frequency[int(token)] = count
    except (AttributeError, IndexError, KeyError, OverflowError, ValueError):
        frequency[:] = 0
    if not frequency.any():
        raise InputError(f"{path} holds no sound counts. Run `vlp shards idf` again.")
    return captions, frequency


def write_words(
    shards: Sequence[Shard], out: Path, choice: CaptionChoice, size: int, min_count: int = 1
) -> dict[str, Any]:
    """Write the vocabulary of the shards' commonest WordNet nouns, and return a summary."""
    wordnet.require_wordnet()
    counts: Counter[wordnet.Synset] = Counter()
    tallies: Counter[str] = Counter(captions=0, without_a_noun=0, damaged=0)
    for shard_counts, shard_tallies in each_shard(partial(_count_synsets, choice=choice), shards):
        counts.update(shard_counts)
        tallies.update(shard_tallies)
    content = wordnet.vocabulary(counts, size, min_count)
    files.write_json(out, "vlp-words", wordnet.VERSION, dict(tallies) | content)
    kept = len(content["words"])
    return {**tallies, "words": kept, "left_out": len(counts) - kept, "out": str(out)}


def write_words_of(
    pattern: str, out: Path, caption_field: str | None, size: int, min_count: int
) -> dict[str, Any]:
    """Open the shards that `pattern` names, and write their vocabulary of nouns."""
    shards = _captioned(pattern, caption_field)
    return write_words(shards, out, CaptionChoice(caption_field), size, min_count)


def count_words(shards: Sequence[Shard], choice: CaptionChoice) -> Counter[str]:
    """Count the captions that hold each whole word. Training counts the damaged samples."""
    counts: Counter[str] = Counter()
    for shard_counts in each_shard(partial(_count_words, choice=choice), shards):
        counts.update(shard_counts)
    return counts


def _count_words(shard: Shard, choice: CaptionChoice) -> Counter[str]:
    counts: Counter[str] = Counter()
    reader = ShardReader([shard])
    for row in range(shard.contents.samples):
        with suppress(BadSample):
            for caption in choice.every(reader.read(0, row)):
                counts.update({*words.split(caption)})
    return counts


def _count_synsets(
    shard: Shard, choice: CaptionChoice
) -> tuple[Counter[wordnet.Synset], Counter[str]]:
    counts: Counter[wordnet.Synset] = Counter()
    tallies: Counter[str] = Counter()
    reader = ShardReader([shard])
    for row in range(shard.contents.samples):
        try:
            by_caption = [set(wordnet.synsets(text)) for text in choice.every(reader.read(0, row))]
        except BadSample as problem:
            _refuse_changed([shard] if problem.reason == CHANGED.reason else [])
            tallies["damaged"] += 1
            continue
        tallies.update(captions=len(by_caption), without_a_noun=by_caption.count(set()))
        counts.update(synset for each in by_caption for synset in each)
    return counts, tallies
