"""Whole words, in any script, and which of them are function words."""

from collections.abc import Sequence

import regex
import torch
from torch import Tensor

from vlp.text.tokenizer import clean

RUNS = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]",
)
_LETTERS = regex.compile(r"[\p{L}\p{M}]+")

_ENGLISH = """
    a an the this that these those some any each every all both either neither another other others
    one two three four five six seven eight nine ten several many few much more most
    such no not nor and or but if as so than then while when where which who whom whose what how why
    because although though whilst yet also too very just only there here
    i me my mine you your yours he him his she her hers it its we us our ours they them their theirs
    himself herself itself themselves myself yourself ourselves someone something somebody
    am is are was were be been being has have had having do does did can could may might must shall
    should will would s t d m ll re ve
    about above across after against along alongside amid among amongst around at atop before behind
    below beneath beside besides between beyond by down during for from in inside into near next of
    off on onto out outside over past per through throughout to toward towards under underneath
    until up upon via with within without
"""
_CHINESE = """
    的 地 得 了 着 过 是 在 有 和 与 及 或 被 把 从 向 对 给 为 上 下 里 中 旁 这 那 他 她 它 们
    他们 她们 它们 一 个 一个 只 一只 位 一位 名 一名 条 一条 张 一张 些 一些 正 正在 也 都 很
    著 過 與 從 對 裡 這 們 個 一個 隻 一隻
"""
_JAPANESE = """
    の が を に は で と も へ や から まで て た し い いる ある います ます です てい って れ
"""
FUNCTION_WORDS = frozenset(f"{_ENGLISH} {_CHINESE} {_JAPANESE}".split())


def is_unspaced(text: str) -> bool:
    """Whether a text holds a script that puts no spaces between its words."""
    return not text.isascii() and _UNSPACED.search(text) is not None


def split(text: str) -> list[str]:
    """Return a text's words and numbers in lower case. ICU's dictionaries divide unspaced runs."""
    text = clean(text)
    if not is_unspaced(text):
        return RUNS.findall(text)
    from icu4py.breakers import WordBreaker

    return [run for piece in WordBreaker(text, "und") for run in RUNS.findall(piece)]


def used(captions: Sequence[Sequence[str]], words: Sequence[str]) -> Tensor:
    """Return the (images, words) truth of tags: whether one of an image's captions has the word."""
    columns = {word: column for column, word in enumerate(words)}
    truth = torch.zeros(len(captions), len(words), dtype=torch.bool)
    for row, texts in enumerate(captions):
        truth[row, [columns[w] for text in texts for w in split(text) if w in columns]] = True
    return truth


def is_word(text: str) -> bool:
    """Whether a text is all letters, and is more than a single letter of an alphabet."""
    return bool(_LETTERS.fullmatch(text)) and (len(text) > 1 or is_unspaced(text))


def is_content_word(text: str) -> bool:
    """Whether a text is a word, and not a function word of English, Chinese or Japanese."""
    return is_word(text) and text not in FUNCTION_WORDS


def content_words(caption: str) -> list[str]:
    """List a caption's distinct content words, in their order."""
    return list(dict.fromkeys(filter(is_content_word, split(caption))))
