"""JSON of conversations, in LLaVA's layout, and of questions with their answers.

Each item is a sample of its own, also where several are about one image.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from vlp.data.limits import BadSample
from vlp.data.sources.columns import is_caption_column
from vlp.data.sources.image_finder import ImageFinder
from vlp.data.sources.records import Record, Rejected, Rows, Source, SourceOptions, tidy_captions
from vlp.data.sources.tables import json_safe
from vlp.text.chat import IMAGE, Turn

_ROLES = {"human": "user", "gpt": "assistant"} | {r: r for r in ("user", "assistant", "system")}
_IMAGE_KEYS = ("image", "file_name", "image_path")
_BRIEFLY = "Answer with one word or a short phrase."
_BY_LETTER = "Answer with the letter of the right choice."


def is_dialogue(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    is_popes = str(item.get("text")).endswith("?") and item.get("label") in ("yes", "no")
    is_answered = "question" in item and bool({"answer", "answers", "label"} & item.keys())
    return "conversations" in item or is_answered or is_popes


def is_dialogue_alone(item: Any) -> bool:
    """Where an item has captions too, its file is a table of those, with the rest as columns."""
    if not is_dialogue(item):
        return False
    others = item.keys() - {"question" if "question" in item else "text"}
    names_image = not item.keys().isdisjoint(_IMAGE_KEYS) or "conversations" in item
    return names_image and not any(map(is_caption_column, others))


def dialogues(path: Path, items: Iterable[tuple[int, Any]], options: SourceOptions) -> Source:
    finder = ImageFinder(path, options.images)

    def rows() -> Rows:
        for line, item in items:
            told = item if isinstance(item, dict) else {}
            key = next((key for key in _IMAGE_KEYS if key in told), "image")
            named = told.get(key) or ""
            named = named[0] if isinstance(named, list) and len(named) == 1 else named
            try:
                if not told:
                    raise (
                        item if isinstance(item, BadSample) else BadSample("bad JSON", "no object")
                    )
                if not isinstance(named, str):
                    raise BadSample("several images", "a conversation may have one")
                extras = {name: json_safe(value) for name, value in told.items() if name != key}
                turns(extras)
                yield Record(*finder.find(named), extras=extras, line=line, identity=f"#{line}")
            except BadSample as problem:
                name = str(named or told.get("id", ""))[:200]
                yield Rejected(line, name, problem.reason, problem.detail)

    return Source("conversations", rows())


class Question(NamedTuple):
    prompt: str  # with any choices, and the instruction to be brief
    answers: list[str]  # people's; for a multiple choice, the right letter
    choices: list[str]


def question(told: dict[str, Any]) -> Question:
    """Of a conversation, its first exchange."""
    if "conversations" in told:
        asked, answer = [turn.text for turn in turns(told) if turn.role != "system"][:2]
        return Question(asked, [answer], [])
    if not is_dialogue(told):
        raise BadSample("no question")
    asked = "".join(_texts([told.get("question", told.get("text"))]))
    given = told.get("answers", told.get("answer", told.get("label")))
    listed = given if isinstance(given, list) else [given]
    answers = _texts(each.get("answer") if isinstance(each, dict) else each for each in listed)
    if not (asked and answers):
        raise BadSample("no answer" if asked else "no question")
    if not (choices := told.get("choices", told.get("options"))):
        return Question(f"{asked}\n{_BRIEFLY}", answers, [])
    if not (isinstance(choices, list) and len(_texts(choices)) == len(choices) <= 26):
        raise BadSample("bad choices", "give a list of up to 26 texts")
    by_letter = dict(zip(ascii_uppercase, _texts(choices), strict=False))
    lines = [asked, *(f"{letter}. {text}" for letter, text in by_letter.items()), _BY_LETTER]
    return Question("\n".join(lines), [_letter(listed[0], by_letter)], list(by_letter.values()))


def _letter(answer: Any, choices: dict[str, str]) -> str:
    """A number counts from 0, and a text is a letter or the choice itself."""
    if type(answer) is int and 0 <= answer < len(choices):
        return ascii_uppercase[answer]
    text = str(answer).strip()
    for letter, choice in choices.items():
        if text == letter or (text not in choices and text == choice):
            return letter
    raise BadSample("bad choices", f"the answer '{text[:80]}' is none of them")


def _texts(values: Iterable[Any]) -> list[str]:
    spoken = (("no", "yes")[each] if isinstance(each, bool) else each for each in values)
    return tidy_captions(str(each) for each in spoken if isinstance(each, str | int | float))


def turns(told: dict[str, Any]) -> list[Turn]:
    """Any system text, then questions and answers in turn. No text holds the image's mark."""
    if "conversations" not in told:
        asked = question(told)
        return [
            Turn("user", asked.prompt),
            Turn("assistant", Counter(asked.answers).most_common(1)[0][0]),
        ]
    listed = told["conversations"]
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise BadSample("bad conversation", "it is no list of turns")
    found = []
    for each in listed:
        speaker, text = each.get("from", each.get("role")), each.get("value", each.get("content"))
        if not (isinstance(speaker, str) and speaker in _ROLES and isinstance(text, str)):
            raise BadSample("bad conversation", "a turn needs 'from', human or gpt, and a 'value'")
        found.append(Turn(_ROLES[speaker], "".join(tidy_captions([text.replace(IMAGE, "")]))))
    roles = [turn.role for turn in found[bool(found and found[0].role == "system") :]]
    if not roles or roles != ["user", "assistant"] * (len(roles) // 2):
        raise BadSample("bad conversation", "human and gpt must take turns, and gpt must end")
    if any(turn.role == "assistant" and not turn.text for turn in found):
        raise BadSample("bad conversation", "an answer is empty")
    return found
