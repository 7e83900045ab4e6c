"""JSON of conversations, in LLaVA's layout, and of questions with their answers.

Each item is a sample of its own, also where several are about one image.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from vlp.data.limits import BadSample
from vlp.data.sources.cells import is_caption_column, json_safe
from vlp.data.sources.formats import replayable
from vlp.data.sources.image_finder import ImageFinder
from vlp.data.sources.records import Record, Rejected, Rows, Source, SourceOptions, tidy_captions
from vlp.data.sources.row_filter import RowFilter
from vlp.errors import option
from vlp.text.chat import IMAGE, Turn

_ROLES = {"human": "user", "gpt": "assistant"} | {r: r for r in ("user", "assistant", "system")}
_IMAGE_KEYS = ("image", "file_name", "image_path")
_BRIEFLY = "Answer with one word or a short phrase."
_BY_LETTER = "Answer with the letter of the right choice."


def is_dialogue(item: object) -> bool:
    """Return whether a JSON item is a conversation, or a question with its answer."""
    if not isinstance(item, dict):
        return False
    is_popes = str(item.get("text")).endswith("?") and item.get("label") in ("yes", "no")
    is_answered = "question" in item and bool({"answer", "answers", "label"} & item.keys())
    return "conversations" in item or is_answered or is_popes


def is_dialogue_alone(item: Any) -> bool:
    """Return whether an item is a dialogue and has no caption.

    A file whose items have captions too is read as a table, with the rest as columns.
    """
    if not is_dialogue(item):
        return False
    others = item.keys() - {"question" if "question" in item else "text"}
    names_image = not item.keys().isdisjoint(_IMAGE_KEYS) or "conversations" in item
    return names_image and not any(map(is_caption_column, others))


def dialogues(path: Path | str, items: Iterable[tuple[int, Any]], options: SourceOptions) -> Source:
    """Read numbered JSON items as a source with one sample for each dialogue."""
    finder = ImageFinder(path, options.images)
    items = replayable(items)
    row_filter = RowFilter(path, options)
    left_out = row_filter.check(item for _, item in items)

    def rows() -> Rows:
        for line, item in items:
            fields = item if isinstance(item, dict) else {}
            if fields and not row_filter.keeps(fields):
                continue
            key = next((key for key in _IMAGE_KEYS if key in fields), "image")
            named = fields.get(key) or ""
            named = named[0] if isinstance(named, list) and len(named) == 1 else named
            try:
                if not fields:
                    raise (
                        item if isinstance(item, BadSample) else BadSample("bad JSON", "no object")
                    )
                if not isinstance(named, str):
                    raise BadSample("several images", "a conversation may have one")
                extras = {name: json_safe(value) for name, value in fields.items() if name != key}
                turns(extras)
                yield Record(*finder.find(named), extras=extras, line=line, identity=f"#{line}")
            except BadSample as problem:
                name = str(named or fields.get("id", ""))[:200]
                yield Rejected(line, name, problem.reason, problem.detail)

    source = Source("conversations", rows(), left_out=left_out)
    if any(isinstance(item, dict) and "conversations" in item for _, item in items):
        source.caption_hint = (
            "They are conversations, which is what LLaVA trains on. To take the answers as "
            f"captions, add {option('caption_column', 'conversations')}."
        )
    return source


class Question(NamedTuple):
    """A question as the model is asked it, with the answers that count as right."""

    prompt: str  # It includes any choices, and the instruction to be brief.
    # These are the annotated answers or, for a multiple choice, the right letter.
    answers: list[str]
    choices: list[str]


def question(told: dict[str, Any]) -> Question:
    """Read the question in a sample's metadata. A conversation gives its first exchange."""
    if "conversations" in told:
        text, answer = [turn.text for turn in turns(told) if turn.role != "system"][:2]
        return Question(text, [answer], [])
    if not is_dialogue(told):
        raise BadSample("no question")
    text = "".join(_texts([told.get("question", told.get("text"))]))
    given = told.get("answers", told.get("answer", told.get("label")))
    listed = given if isinstance(given, list) else [given]
    answers = _texts(each.get("answer") if isinstance(each, dict) else each for each in listed)
    if not (text and answers):
        raise BadSample("no answer" if text else "no question")
    if not (choices := told.get("choices", told.get("options"))):
        return Question(f"{text}\n{_BRIEFLY}", answers, [])
    if not (isinstance(choices, list) and len(_texts(choices)) == len(choices) <= 26):
        raise BadSample("bad choices", "give a list of up to 26 texts")
    by_letter = dict(zip(ascii_uppercase, _texts(choices), strict=False))
    lines = [text, *(f"{letter}. {choice}" for letter, choice in by_letter.items()), _BY_LETTER]
    return Question("\n".join(lines), [_letter(listed[0], by_letter)], list(by_letter.values()))


def _letter(answer: Any, choices: dict[str, str]) -> str:
    """Return the letter of an answer that is a number from 0, a letter, or a choice's text."""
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
    """Read a sample's metadata as any system text, then questions and answers in turn.

    The `<image>` marker is removed from the texts.
    """
    if "conversations" not in told:
        item = question(told)
        return [
            Turn("user", item.prompt),
            Turn("assistant", Counter(item.answers).most_common(1)[0][0]),
        ]
    listed = told["conversations"]
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise BadSample("bad conversation", "it is no list of turns")
    messages = []
    for each in listed:
        speaker = each.get("from", each.get("role"))
        text = each.get("value", each.get("content"))
        if not (isinstance(speaker, str) and speaker in _ROLES and isinstance(text, str)):
            raise BadSample("bad conversation", "a turn needs 'from', human or gpt, and a 'value'")
        messages.append(Turn(_ROLES[speaker], "".join(tidy_captions([text.replace(IMAGE, "")]))))
    roles = [turn.role for turn in messages[bool(messages and messages[0].role == "system") :]]
    if not roles or roles != ["user", "assistant"] * (len(roles) // 2):
        raise BadSample("bad conversation", "human and gpt must take turns, and gpt must end")
    if any(turn.role == "assistant" and not turn.text for turn in messages):
        raise BadSample("bad conversation", "an answer is empty")
    return messages
