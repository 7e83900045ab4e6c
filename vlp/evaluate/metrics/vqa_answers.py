"""Compare short answers as the VQA benchmark does, and read letters, yes and no out of them."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

_PUNCTUATION = r""";/[]"{}()=+\_-><@`,?!"""
_NUMBERS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS)} | {"none": "0"}
_ARTICLES = ("a", "an", "the")
# Not those, such as "well" and "its", that are other words without their apostrophe.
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
    text = " ".join(answer.lower().split())
    has_thousands, cleaned = re.search(r"\d,\d", text), text
    for mark in _PUNCTUATION:
        stands_apart = has_thousands or f"{mark} " in text or f" {mark}" in text
        cleaned = cleaned.replace(mark, "" if stands_apart else " ")
    words = (_DIGITS.get(word, word) for word in re.sub(r"\.(?!\d)", "", cleaned).split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in _ARTICLES)


def vqa_accuracy(answer: str, peoples: Sequence[str]) -> float:
    """min(1, matches / 3), averaged over leaving each person out."""
    matches = [normalised(each) == normalised(answer) for each in peoples]
    return sum(min(1.0, (sum(matches) - own) / 3) for own in matches) / len(matches)


def chosen_letter(answer: str, choices: Sequence[str]) -> str | None:
    """Of "B", "(B) a cat", "The answer is B." or "a cat". The A of "A dog runs" is none."""
    by_letter = dict(zip(ascii_uppercase, choices, strict=False))
    if len(bare := answer.strip(" .()").upper()) == 1 and bare in by_letter:
        return bare
    for letter, choice in by_letter.items():
        if normalised(choice) == normalised(answer) != "":
            return letter
    found = re.search(r"(?:^|\(|(?i:answer is|answer:) )([A-Z])(?:[.):,\n]|$)", answer.strip())
    return found[1] if found and found[1] in by_letter else None


def says_yes(answer: str) -> bool:
    """POPE's rule: whatever has no "no" or "not" in its first sentence."""
    return not {"no", "not"} & set(normalised(answer.partition(".")[0]).split())
