"""Any tokenizer of transformers: WordPiece, SentencePiece or byte-level BPE."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlp.errors import InputError, first_line
from vlp.text.parallelism import single_threaded
from vlp.text.tokenizers.base import Tokenizer, TokenizerSpec
from vlp.utils.quiet import quiet_transformers


@quiet_transformers()
@single_threaded()
def load(name: str, called: str) -> Any:
    """Load a tokenizer from the hub or a folder, with no remote code. Messages name it `called`."""
    import transformers

    try:
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # transformers makes such a tokenizer when its files are missing.
        if len(loaded) <= len(loaded.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
        return loaded
    except Exception as error:  # Hubs and their HTTP clients raise many kinds of error.
        raise InputError(
            f"Cannot load the tokenizer {called}: {first_line(error)}. Check the name and the "
            "network."
        ) from error


@contextmanager
def rebuilt(spec: TokenizerSpec) -> Iterator[Any]:
    """Yield a new tokenizer of transformers from a spec. Its files exist until the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in spec.files.items():
            Path(folder, Path(name).name).write_bytes(content)
        yield load(folder, spec.name)


class TransformersTokenizer(Tokenizer):
    """A transformers tokenizer, rebuilt from the files in its spec."""

    def __init__(self, spec: TokenizerSpec) -> None:
        with rebuilt(spec) as tokenizer:
            self.inner = tokenizer
        self._clean: Callable[[str], str] | None = None
        if spec.clean == "lower_only":
            self._clean = str.lower
        elif spec.clean:
            from open_clip.tokenizer import get_clean_fn

            self._clean = get_clean_fn(spec.clean)
        self.size = len(self.inner)
        self.pad = self.inner.pad_token_id or 0
        (bare,) = self.encode(["a"])
        with single_threaded():
            wrapped = self.inner("a")["input_ids"]
        at = next(i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare)
        self.start, self.end = tuple(wrapped[:at]), tuple(wrapped[at + len(bare) :])
        if not self.end and self.inner.eos_token_id is not None and not self.start:
            # GPT-2 adds no marker, and an empty sequence needs at least one token.
            self.end = (self.inner.eos_token_id,)

    @single_threaded()
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, uncut and without special tokens."""
        texts = list(map(self._clean, texts) if self._clean else texts)
        # JSON can hold half of a surrogate pair, which Rust refuses.
        texts = [text.encode(errors="replace").decode() for text in texts]
        if not texts:
            return []
        # Without `verbose=False`, it warns of long texts, which vlp cuts and counts by itself.
        return self.inner(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids."""
        return self.inner.decode(list(ids)).strip()

    @staticmethod
    def describe(name: str) -> TokenizerSpec:
        """Load the tokenizer of a hub model or a folder, and return its spec."""
        return stored(load(name, f"hf:{name}"), f"hf:{name}")


@quiet_transformers()
def stored(tokenizer: Any, name: str) -> TokenizerSpec:
    """Return a spec that holds a loaded tokenizer's files."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    return TokenizerSpec(kind="hf", name=name, files=files)
