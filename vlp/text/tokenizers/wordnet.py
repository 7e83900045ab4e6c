"""CatLIP's labels: the WordNet noun synsets that a caption's words name."""

import json
import os
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote_plus

import regex

from vlp.errors import InputError
from vlp.text import nltk_data
from vlp.text.tokenizer import clean
from vlp.text.tokenizers.base import TokenizerSpec
from vlp.text.tokenizers.whole_words import WORDS_FILE, ListTokenizer
from vlp.utils import files

VERSION = 1
CATLIP_SIZE = 24_320
_TAGS = regex.compile(r"<[^<>]*>")
_WORDS = regex.compile(r"[\p{L}\p{N}]+(?:-[\p{L}\p{N}]+)*")

Synset = tuple[str, str]  # This is an id, such as n02084071, and a lemma.


@cache
def _wordnet() -> tuple[Any, Any]:
    from nltk.stem import WordNetLemmatizer

    return nltk_data.corpus("wordnet"), WordNetLemmatizer()


@cache
def _reopen_files(process: int) -> None:
    """Make nltk reopen its files once in each process, since a fork shares their offsets."""
    _wordnet()[0]._data_file_map.clear()


@lru_cache(maxsize=2**18)
def _synset(word: str) -> Synset | None:
    _reopen_files(os.getpid())
    wordnet, lemmatizer = _wordnet()
    lemma = lemmatizer.lemmatize(word, "n")
    senses = wordnet.synsets(lemma, "n")
    # A synonym, whose first sense goes by another name, is dropped and not merged.
    if not senses or senses[0].name() != f"{lemma}.n.01":
        return None
    return f"n{senses[0].offset():08d}", lemma


def synsets(text: str) -> list[Synset]:
    """Return the synset of each noun in a caption, in order."""
    words = _WORDS.findall(clean(_TAGS.sub(" ", unquote_plus(text))))
    return [synset for synset in map(_synset, words) if synset]


def require_wordnet() -> None:
    """Load WordNet now, so that missing data is reported before any work."""
    _wordnet()


def vocabulary(counts: Counter[Synset], size: int, min_count: int = 1) -> dict[str, Any]:
    """Return a vocabulary file's content: the commonest synsets, whose places are their ids."""
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:size]
    words = [{"id": id, "word": word, "captions": n} for (id, word), n in ranked if n >= min_count]
    if not words:
        raise InputError(
            f"No WordNet noun occurs in {min_count:,} or more captions. They must be English."
        )
    return {"words": words}


class WordNetTokenizer(ListTokenizer):
    """A tokenizer whose tokens are the nouns of a vocabulary file. It drops other words."""

    def split(self, text: str) -> list[str]:
        """Return the lemmas of a text's nouns. Offsets would differ between builds of WordNet."""
        return [lemma for _, lemma in synsets(text)]

    @staticmethod
    def describe(path: str | Path) -> TokenizerSpec:
        """Check a file that `vlp shards words` wrote, and return its spec."""
        if not (path := Path(path).expanduser()).is_file():
            raise InputError(f"{path} does not exist. Make it with `vlp shards words`.")
        entries = files.read_json(path, "vlp-words", VERSION).get("words")
        listed = entries if isinstance(entries, list) else []
        words: list[Any] = [entry.get("word") for entry in listed if isinstance(entry, dict)]
        if not words or len({w for w in words if isinstance(w, str)}) != len(listed):
            raise InputError(f"{path} does not list each word once. Run `vlp shards words` again.")
        if odd := [word for word in words if _WORDS.findall(clean(word)) != [word]]:
            raise InputError(
                f"{path} lists {odd[0]!r}, which no caption can give. Write single words in lower "
                "case, or run `vlp shards words` again."
            )
        return TokenizerSpec(
            kind="wordnet", name="wordnet", files={WORDS_FILE: json.dumps(words).encode()}
        )
