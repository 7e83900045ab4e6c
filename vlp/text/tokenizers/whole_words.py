"""Labels that are whole words: the commonest of the training captions."""

import json
from collections.abc import Sequence

from vlp.text import words
from vlp.text.tokenizers.base import Tokenizer, TokenizerSpec

WORDS_FILE = "words.json"


class ListTokenizer(Tokenizer):
    """The base of the tokenizers whose tokens are the words of a list. They drop other words."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self.words: list[str] = json.loads(spec.files[WORDS_FILE])
        self._ids = {word: index for index, word in enumerate(self.words)}
        self.size = len(self.words)

    def split(self, text: str) -> list[str]:
        """Return a text's words, spelled as the list would have them."""
        raise NotImplementedError

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of the known words in each text."""
        ids = self._ids
        return [[ids[word] for word in self.split(text) if word in ids] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the words of these ids, joined by spaces."""
        return " ".join(self.words[index] for index in ids)


class WordTokenizer(ListTokenizer):
    """A tokenizer of whole words, in any script."""

    def split(self, text: str) -> list[str]:
        """Return a text's words and numbers in lower case."""
        return words.split(text)

    @staticmethod
    def describe(vocabulary: Sequence[str]) -> TokenizerSpec:
        """Return the spec of a list of words."""
        content = json.dumps(list(vocabulary)).encode()
        return TokenizerSpec(kind="words", name="words", files={WORDS_FILE: content})
