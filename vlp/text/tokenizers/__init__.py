"""CLIP's BPE, transformers' tokenizers, whole words and WordNet's nouns, behind one interface."""

from collections.abc import Sequence
from functools import lru_cache

from vlp.errors import InputError
from vlp.text import tokenizer as bpe
from vlp.text.tokenizers.base import Tokenizer, TokenizerSpec
from vlp.text.tokenizers.from_transformers import TransformersTokenizer
from vlp.text.tokenizers.whole_words import WordTokenizer
from vlp.text.tokenizers.wordnet import WordNetTokenizer

__all__ = ["CLIP", "Tokenizer", "TokenizerSpec", "describe", "open_tokenizer"]

CLIP = TokenizerSpec()


class ClipTokenizer(Tokenizer):
    """CLIP's byte-level BPE, with 49,408 tokens."""

    size = bpe.VOCABULARY_SIZE
    start = (bpe.START,)
    end = (bpe.END,)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, uncut and without the start and end tokens."""
        return bpe.encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids."""
        return bpe.decode(ids)


def describe(name: str) -> TokenizerSpec:
    """Return the spec of the tokenizer that `clip`, `hf:NAME` or `wordnet:FILE` names."""
    kind, _, rest = name.partition(":")
    if name == "clip":
        return CLIP
    if kind == "hf" and rest:
        return TransformersTokenizer.describe(rest)
    if kind == "wordnet" and rest:
        return WordNetTokenizer.describe(rest)
    raise InputError(f"There is no tokenizer '{name}'. Write clip, hf:NAME or wordnet:FILE.")


@lru_cache(maxsize=8)
def open_tokenizer(spec: TokenizerSpec) -> Tokenizer:
    """Build the tokenizer that a spec describes. The latest few are cached."""
    if spec.kind == "clip":
        return ClipTokenizer()
    if spec.kind == "words":
        return WordTokenizer(spec)
    return TransformersTokenizer(spec) if spec.kind == "hf" else WordNetTokenizer(spec)
