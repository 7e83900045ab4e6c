"""The API's functions on existing shards. `shards` is a folder, a tar, a pattern or a URL."""

import os
from pathlib import Path

from pydantic import Field, PositiveInt

from vlp.config.settings import Settings, validated
from vlp.data.build import label_tables, statistics, verify
from vlp.data.build.results import IdfResult, IndexResult, InspectResult, VerifyResult, WordsResult
from vlp.data.shards.index import write_index
from vlp.errors import FLAGS
from vlp.text.tokenizer import CONTEXT_LENGTH
from vlp.text.tokenizers.wordnet import CATLIP_SIZE
from vlp.text.tokens import TextForm
from vlp.utils import host


class _IdfRanges(Settings):
    context_length: int | None = Field(ge=3)


class _WordRanges(Settings):
    size: PositiveInt
    min_count: PositiveInt


@host.library_call()
def inspect_shards(
    shards: str | os.PathLike[str], *, caption_field: str | None = None, all: bool = False
) -> InspectResult:
    """Count the samples of shards, and describe their images, captions and duplicates.

    The description comes from about 200,000 samples, or with `all` from every shard.
    `caption_field` names the JSON field that holds the captions.
    """
    return InspectResult(statistics.inspect(os.fspath(shards), caption_field, everything=all))


@host.library_call()
def verify_shards(shards: str | os.PathLike[str]) -> VerifyResult:
    """Decode every sample, and list what is damaged. Damage is a result, and raises no error."""
    return VerifyResult(verify.verify(os.fspath(shards)))


@host.library_call()
def index_shards(shards: str | os.PathLike[str], *, scan: bool = False) -> IndexResult:
    """Write the index that lets a run start at once.

    With `scan`, the tars are read even where img2dataset's side files give their counts.
    """
    return IndexResult(write_index(os.fspath(shards), scan))


@host.library_call()
def build_idf_table(
    shards: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    caption_field: str | None = None,
    tokenizer: str = "clip",
    context_length: int | None = CONTEXT_LENGTH,
    stop_words: str | None = None,
    markers: bool = False,
) -> IdfResult:
    """Count in how many captions each token occurs, and write the counts to the JSON file `out`.

    A recipe reads that file as `objective.idf_table`. The last four arguments must be the same
    as that recipe's keys of these names.
    """
    ranges = validated(_IdfRanges, {"context_length": context_length}, FLAGS)
    form = TextForm.bag(tokenizer, ranges.context_length, stop_words, markers)
    return IdfResult(label_tables.write_idf(os.fspath(shards), Path(out), caption_field, form))


@host.library_call()
def build_word_vocabulary(
    shards: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: int = CATLIP_SIZE,
    min_count: int = 1,
    caption_field: str | None = None,
) -> WordsResult:
    """Write the captions' commonest WordNet nouns to the JSON file `out`, as CatLIP's labels.

    It keeps at most `size` nouns, each of which occurs in at least `min_count` captions. A recipe
    reads the file as `objective.tokenizer=wordnet:FILE`.
    """
    ranges = validated(_WordRanges, {"size": size, "min_count": min_count}, FLAGS)
    return WordsResult(
        label_tables.write_words_of(
            os.fspath(shards), Path(out), caption_field, ranges.size, ranges.min_count
        )
    )
