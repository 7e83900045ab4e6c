"""What every tokenizer offers, and the form in which a model stores one."""

import hashlib
from collections.abc import Sequence
from typing import Literal

from pydantic import ConfigDict, Field

from vlp.config.settings import Settings

# `lower_only` is `str.lower`. The others are open_clip's, and also repair and tidy a text.
Cleaning = Literal["whitespace", "whitespace_underscore", "lower", "canonicalize", "lower_only"]


class TokenizerSpec(Settings):
    """All that is needed to rebuild a tokenizer with no download."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    kind: Literal["clip", "hf", "wordnet", "words"] = "clip"
    name: str = "clip"
    clean: Cleaning | None = None  # It is done to a text first.
    files: dict[str, bytes] = Field(default_factory=dict, repr=False)

    def __hash__(self) -> int:
        return hash((self.kind, self.name, self.clean))

    def digest(self) -> str:
        """Return a digest that is the same for the same vocabulary under any name."""
        if self.kind == "clip":
            return "clip"
        # Of a transformers tokenizer's files, this one changes with the library's version.
        content = [v for k, v in sorted(self.files.items()) if k != "tokenizer_config.json"]
        content += [b"lower"] if self.clean == "lower_only" else []
        return f"{self.kind}-{hashlib.sha256(b''.join(content)).hexdigest()[:16]}"


class Tokenizer:
    """The interface of all tokenizers: a vocabulary's size, its special ids, and two methods."""

    size: int
    start: tuple[int, ...] = ()  # A sequence begins with these ids.
    end: tuple[int, ...] = ()
    pad: int = 0

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, uncut and without the start and end tokens."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids."""
        raise NotImplementedError
