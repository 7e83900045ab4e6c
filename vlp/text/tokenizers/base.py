"""What every tokenizer offers, and the form in which a model stores one."""

import hashlib
from collections.abc import Sequence
from typing import Literal

from pydantic import ConfigDict, Field

from vlp.config.settings import Settings


class TokenizerSpec(Settings):
    """All that is needed to rebuild a tokenizer with no download."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    kind: Literal["clip", "hf", "wordnet"] = "clip"
    name: str = "clip"
    clean: Literal["whitespace", "lower", "canonicalize"] | None = None  # open_clip's, done first
    files: dict[str, bytes] = Field(default_factory=dict, repr=False)

    def __hash__(self) -> int:
        return hash((self.kind, self.name, self.clean))

    def digest(self) -> str:
        """The same for the same vocabulary under any name."""
        if self.kind == "clip":
            return "clip"
        # Of a transformers tokenizer's files, this one changes with the library's version.
        content = [v for k, v in sorted(self.files.items()) if k != "tokenizer_config.json"]
        return f"{self.kind}-{hashlib.sha256(b''.join(content)).hexdigest()[:16]}"


class Tokenizer:
    size: int
    start: tuple[int, ...] = ()  # the ids that a sequence begins with
    end: tuple[int, ...] = ()
    pad: int = 0

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, uncut and without start or end."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError
