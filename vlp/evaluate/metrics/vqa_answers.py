"""Compare short answers as the VQA benchmark does, and read letters, yes and no out of them."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

_PUNCTUATION = r""";/[]"{}()=+\_-><@`,?!"""
_NUMBERS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS)} | {"none": "0"}
_ARTICLES = ("a", "an", "the")
# Contractions that are other words without their apostrophe, like "well" and "its", are left out.
_STEMS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were "
    "wo would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'ll": "how it somebody someone something they what who why you",
    "'s": "he how somebody someone that there what when where who why",
    "'re": "there they what why you",
}
_CONTRACTIONS = {
    word.replace("'", ""): word
    for word in (
        *(stem + ending for ending, stems in _STEMS.items() for stem in stems.split()),
        *("ma'am", "o'clock", "y'all"),
    )
}


def normalised(answer: str) -> str:
    """Normalise an answer's case, punctuation, numbers, articles and contractions, as VQA does."""
    text = " ".join(answer.lower().split())
    has_thousands = re.search(r"\d,\d", text)
    cleaned = text
    for mark in _PUNCTUATION:
        stands_apart = has_thousands or f"{mark} " in text or f" {mark}" in text
        cleaned = cleaned.replace(mark, "" if stands_apart else " ")
    words = (_DIGITS.get(word, word) for word in re.sub(r"\.(?!\d)", "", cleaned).split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in _ARTICLES)


def vqa_accuracy(answer: str, peoples: Sequence[str]) -> float:
    """Return min(1, matches / 3), averaged over leaving out each of the reference answers."""
    matches = [normalised(each) == normalised(answer) for each in peoples]
    return sum(min(1.0, (sum(matches) - left_out) / 3) for left_out in matches) / len(matches)


def chosen_letter(answer: str, choices: Sequence[str]) -> str | None:
    """Return the letter that an answer chooses, or None.

    "B", "(B) a cat", "The answer is B." and "a cat" all choose B. The A of "A dog runs" does not
    count as a letter.
    """
    by_letter = dict(zip(ascii_uppercase, choices, strict=False))
    if len(bare := answer.strip(" .()").upper()) == 1 and bare in by_letter:
        return bare
    for letter, choice in by_letter.items():
        if normalised(choice) == normalised(answer) != "":
            return letter
    match = re.search(r"(?:^|\(|(?i:answer is|answer:) )([A-Z])(?:[.):,\n]|$)", answer.strip())
    return match[1] if match and match[1] in by_letter else None


def says_yes(answer: str) -> bool:
    """Apply POPE's rule: an answer is yes unless its first sentence has "no" or "not"."""
    return not {"no", "not"} & set(normalised(answer.partition(".")[0]).split())
