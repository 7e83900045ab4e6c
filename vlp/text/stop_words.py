"""Stop-word and punctuation removal, on whole words and before the BPE."""

import string
from dataclasses import dataclass

import regex

from vlp.errors import InputError, did_you_mean
from vlp.text import nltk_data
from vlp.text.tokenizer import clean

# The SuperClass ablation keeps the backtick.
PUNCTUATION = frozenset(string.punctuation) - {"`"}
WORDS = regex.compile(r"[\p{L}\p{N}\p{M}]+(?:'\p{L}+)?|\S")


@dataclass(frozen=True)
class StopWords:
    """A list of words that are removed from captions before they are tokenised."""

    words: frozenset[str]

    @classmethod
    def from_nltk(cls, language: str) -> "StopWords":
        """Load nltk's list for a language, such as "english"."""
        stopwords = nltk_data.corpus("stopwords")
        languages = stopwords.fileids()
        if language not in languages:
            raise InputError(
                f"nltk has no stop words for '{language}'. {did_you_mean(language, languages)}"
            )
        return cls(frozenset(stopwords.words(language)))

    def remove(self, text: str) -> str:
        """Return the cleaned text without its stop words and punctuation."""
        words = WORDS.findall(clean(text))
        return " ".join(w for w in words if w not in self.words and w not in PUNCTUATION)
