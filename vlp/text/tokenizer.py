"""CLIP's byte-level BPE, run by Rust `tokenizers` on open_clip's merge table."""

import gzip
import html
import importlib.util
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import ftfy
import regex
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from vlp.text.parallelism import single_threaded

VOCABULARY_SIZE = 49_408
START, END = 49_406, 49_407
CONTEXT_LENGTH = 77

_MARKERS = ("<start_of_text>", "<end_of_text>")
_WORD_END = "</w>"
# Split here and not in Rust, whose Unicode tables can be of another year than open_clip's.
PIECES = regex.compile(
    "|".join([*_MARKERS, r"'(?:[stmd]|re|ve|ll)", r"\p{L}+", r"\p{N}", r"[^\s\p{L}\p{N}]+"]),
    regex.IGNORECASE,
)


def clean(text: str) -> str:
    """Repair, unescape, collapse white space and lower-case, as CLIP does."""
    # ftfy costs more than the BPE, and cannot change printable ASCII that holds no entity.
    if "&" in text or not (text.isascii() and text.isprintable()):
        text = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(text.split()).lower()


@single_threaded()
def encode(texts: Sequence[str]) -> list[list[int]]:
    """Return the ids of each text, uncut and without the start and end tokens."""
    pieces = [PIECES.findall(clean(text)) for text in texts]
    encodings = backend().encode_batch_fast(pieces, is_pretokenized=True, add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def decode(ids: Sequence[int]) -> str:
    """Return the text of these ids."""
    return backend().decode(list(ids), skip_special_tokens=False).replace(_WORD_END, " ").strip()


def tables() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Return each token's id, and the BPE merges."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = _merges(VOCABULARY_SIZE - 2 * len(alphabet) - len(_MARKERS))
    tokens = [*alphabet, *(c + _WORD_END for c in alphabet), *map("".join, merges), *_MARKERS]
    return {token: index for index, token in enumerate(tokens)}, merges


@cache
def backend() -> tokenizers.Tokenizer:
    """Return the BPE, which takes texts that are cleaned and split into `PIECES`."""
    bpe = tokenizers.Tokenizer(models.BPE(*tables(), end_of_word_suffix=_WORD_END))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens(list(_MARKERS))
    return bpe


def _merges(count: int) -> list[tuple[str, str]]:
    # The file is found without importing open_clip, which takes seconds and loads its models.
    package = importlib.util.find_spec("open_clip")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("open_clip_torch holds the tokenizer's vocabulary; install it.")
    table = Path(package.origin).with_name("bpe_simple_vocab_16e6.txt.gz")
    lines = gzip.decompress(table.read_bytes()).decode().split("\n")[1 : count + 1]
    return [(left, right) for left, right in map(str.split, lines)]
