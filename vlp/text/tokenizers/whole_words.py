"""Labels that are whole words: the commonest of the training captions."""

import json
from collections.abc import Sequence

from vlp.text import words
from vlp.text.tokenizers.base import Tokenizer, TokenizerSpec

_FILE = "words.json"


class WordTokenizer(Tokenizer):
    """A tokenizer whose tokens are the words of a list. It drops other words."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self.words: list[str] = json.loads(spec.files[_FILE])
        self._ids = {word: index for index, word in enumerate(self.words)}
        self.size = len(self.words)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of the known words in each text."""
        ids = self._ids
        return [[ids[word] for word in words.split(text) if word in ids] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the words of these ids, joined by spaces."""
        return " ".join(self.words[index] for index in ids)

    @staticmethod
    def describe(vocabulary: Sequence[str]) -> TokenizerSpec:
        """Return the spec of a list of words."""
        content = json.dumps(list(vocabulary)).encode()
        return TokenizerSpec(kind="words", name="words", files={_FILE: content})
