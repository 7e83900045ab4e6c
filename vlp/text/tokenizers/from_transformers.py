"""Any tokenizer of transformers: WordPiece, SentencePiece or byte-level BPE."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlp.errors import InputError, first_line
from vlp.text.parallelism import single_threaded
from vlp.text.tokenizers.base import Tokenizer, TokenizerSpec
from vlp.utils.quiet import quiet_transformers


@quiet_transformers()
@single_threaded()
def load(name: str, called: str) -> Any:
    import transformers

    try:
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(loaded) <= len(loaded.all_special_ids) + 1:  # what it makes of missing files
            raise ValueError("it has no vocabulary")
        return loaded
    except Exception as error:  # hubs and their HTTP clients raise many kinds
        raise InputError(
            f"Cannot load the tokenizer {called}: {first_line(error)}. Check the name and the "
            "network."
        ) from None


class TransformersTokenizer(Tokenizer):
    def __init__(self, spec: TokenizerSpec) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in spec.files.items():
                Path(folder, Path(name).name).write_bytes(content)
            self.inner = load(folder, spec.name)
        self._clean = None
        if spec.clean:
            from open_clip.tokenizer import get_clean_fn

            self._clean = get_clean_fn(spec.clean)
        self.size, self.pad = len(self.inner), self.inner.pad_token_id or 0
        (bare,) = self.encode(["a"])
        with single_threaded():
            wrapped = self.inner("a")["input_ids"]
        at = next(i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare)
        self.start, self.end = tuple(wrapped[:at]), tuple(wrapped[at + len(bare) :])
        if not self.end and self.inner.eos_token_id is not None and not self.start:
            self.end = (self.inner.eos_token_id,)  # GPT-2 adds none, and a sequence needs a token

    @single_threaded()
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        texts = list(map(self._clean, texts) if self._clean else texts)
        # JSON can hold half of a surrogate pair, which Rust refuses.
        texts = [text.encode(errors="replace").decode() for text in texts]
        if not texts:
            return []
        # Without `verbose=False`, it warns of long texts, which vlp cuts and counts by itself.
        return self.inner(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(list(ids)).strip()

    @staticmethod
    def describe(name: str) -> TokenizerSpec:
        return stored(load(name, f"hf:{name}"), f"hf:{name}")


@quiet_transformers()
def stored(tokenizer: Any, name: str) -> TokenizerSpec:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    return TokenizerSpec(kind="hf", name=name, files=files)
