"""Any of vlp's tokenizers as one `tokenizer.json`, which the `tokenizers` library runs alone."""

import string
from typing import Any

import regex
from ftfy import chardata
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from vlp.export.base import Inexpressible
from vlp.text import stop_words, words
from vlp.text import tokenizer as bpe
from vlp.text.tokenizers import open_tokenizer
from vlp.text.tokens import TextForm

_UNKNOWN = "<unknown>"
_QUOTES = dict.fromkeys("ʼ‘’‚‛", "'") | dict.fromkeys("“”„‟", '"')


def repairs() -> dict[str, str]:
    """Return the characters that ftfy replaces. Of its repairs, only mojibake's needs more."""
    table: dict[int, Any] = chardata.LIGATURES | chardata.WIDTH_MAP | chardata.CONTROL_CHARS
    replaced = {chr(code): text or "" for code, text in table.items()}
    return {old: _QUOTES.get(new, new) for old, new in replaced.items()} | _QUOTES


def needs_repairs(form: TextForm) -> bool:
    """Whether vlp repairs a text before this tokenizer gets it."""
    return form.tokenizer.kind != "hf" or form.tokenizer.clean not in (None, "lower_only")


def check(form: TextForm) -> None:
    """Raise `Inexpressible` for a tokenizer that `tokenizers` cannot repeat."""
    kind = form.tokenizer.kind
    if kind == "wordnet" or (kind == "hf" and form.stop_words):
        raise Inexpressible("its head reads WordNet's nouns, or drops stop words from subwords")
    if kind == "hf":
        inner = open_tokenizer(form.tokenizer).inner  # type: ignore[attr-defined]
        if not (hasattr(inner, "backend_tokenizer") or type(inner).__name__ == "SiglipTokenizer"):
            raise Inexpressible(f"its {type(inner).__name__} has no form in `tokenizers`")


def build(form: TextForm) -> Tokenizer:
    """Return a tokenizer that cleans, splits, cuts and pads as the form does.

    For a bag it gives the caption's own ids, and the graph drops those that repeat.
    """
    ours: Any = open_tokenizer(form.tokenizer)
    kind = form.tokenizer.kind
    if kind == "hf":
        tokenizer = _from_transformers(ours.inner)
    else:
        tokenizer = _clip() if kind == "clip" else _whole_words(ours.words)
    steps = _cleaning(form.tokenizer.clean if kind == "hf" else "lower")
    if steps:
        tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    if form.stop_words:
        dropped = "|".join(map(_literal, sorted(form.stop_words.words | stop_words.PUNCTUATION)))
        splits = [_finding(stop_words.WORDS.pattern), _removing(rf"\A(?:{dropped})\z")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, tokenizer.pre_tokenizer])
    start, end = (ours.start, ours.end) if form.kind == "sequence" else ((), ())
    names = {each: f"id{each}" for each in (*start, *end)}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*map(names.get, start), "$A", *map(names.get, end)],
        special_tokens=[(name, each) for each, name in names.items()],
    )
    tokenizer.no_truncation()
    if form.room and kind != "words":
        tokenizer.enable_truncation(form.room + len(start + end))
    tokenizer.enable_padding(pad_id=ours.pad, pad_token=tokenizer.id_to_token(ours.pad) or "")
    return tokenizer


def _literal(text: str) -> str:
    return "".join(c if c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def _finding(pattern: str) -> Any:
    return pre_tokenizers.Split(Regex(pattern), "removed", invert=True)


def _removing(pattern: str) -> Any:
    return pre_tokenizers.Split(Regex(pattern), "removed")


def _lower() -> list[Any]:
    # Python gives a word's last sigma its own form, and Rust's tokenizers does not.
    return [
        normalizers.Replace(Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})"), "ς"),
        normalizers.Lowercase(),
    ]


def _no_punctuation() -> Any:
    return normalizers.Replace(Regex(f"[{_literal(string.punctuation)}]"), "")


def _single_spaces() -> list[Any]:
    return [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]


def _cleaning(kind: str | None) -> list[Any]:
    if kind in (None, "lower_only"):
        return _lower() if kind else []
    steps: list[Any] = [normalizers.NFC()]
    steps += [normalizers.Replace("_", " ")] * (kind in ("canonicalize", "whitespace_underscore"))
    steps += [_no_punctuation()] * (kind == "canonicalize")
    return steps + _lower() * (kind in ("canonicalize", "lower")) + _single_spaces()


def _clip() -> Tokenizer:
    tokenizer = Tokenizer.from_str(bpe.backend().to_str())
    splits = [_finding(bpe.PIECES.pattern), tokenizer.pre_tokenizer]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return tokenizer


def _whole_words(vocabulary: list[str]) -> Tokenizer:
    """With no dictionary of ICU's, a script without spaces is cut at the longest known words."""
    ids = {word: number for number, word in enumerate([*vocabulary, _UNKNOWN])}
    tokenizer = Tokenizer(models.WordLevel(ids, _UNKNOWN))
    unspaced = sorted(filter(words.is_unspaced, vocabulary), key=len, reverse=True)
    splits = [_finding(words.RUNS.pattern)]
    if unspaced:
        splits.append(
            pre_tokenizers.Split(Regex("|".join(map(regex.escape, unspaced))), "isolated")
        )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return tokenizer


def _from_transformers(inner: Any) -> Tokenizer:
    if hasattr(inner, "backend_tokenizer"):
        return Tokenizer.from_str(inner.backend_tokenizer.to_str())
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(inner.sp_model.serialized_model_proto())
    pieces = [(each.piece, each.score) for each in proto.pieces]
    trained = proto.trainer_spec
    tokenizer = Tokenizer(models.Unigram(pieces, trained.unk_id, trained.byte_fallback))
    steps = [normalizers.Replace("▁", " "), *_lower() * inner.do_lower_case, _no_punctuation()]
    if characters := proto.normalizer_spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(characters))
    tokenizer.normalizer = normalizers.Sequence(steps + _single_spaces())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer
