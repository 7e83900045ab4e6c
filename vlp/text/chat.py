"""Conversations as a language model's own chat template writes them, and where the answers are."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import regex

from vlp.errors import InputError, first_line
from vlp.text.parallelism import single_threaded
from vlp.text.tokenizers import TokenizerSpec, open_tokenizer

IMAGE = "<image>"
_SLOT = "\ue000{}\ue001"  # No template holds these private-use characters.
_SLOTS = re.compile("\ue000(\\d+)\ue001")

# A model without a template gets the layout of Vicuna's, on which LLaVA 1.5 was trained.
PLAIN_SPOKEN = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content + ' ' }}"
    "{% elif message.role == 'user' %}{{ 'USER: ' + message.content + ' ' }}"
    "{% else %}{{ 'ASSISTANT: ' + message.content + eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'ASSISTANT:' }}{% endif %}"
)


class Turn(NamedTuple):
    """One message of a conversation."""

    role: str  # system, user or assistant
    text: str


class Encoded(NamedTuple):
    """A conversation's token ids, and which of them the model must learn to write."""

    ids: list[int]  # One of them stands for the image.
    is_answer: list[bool]


class Chat:
    """An encoder of conversations about one image, through a language model's chat template.

    The image opens the first question. The tokenizer must have a token for `<image>`.
    """

    def __init__(self, spec: TokenizerSpec) -> None:
        tokenizer: Any = open_tokenizer(spec)
        self.name = spec.name
        self.inner = tokenizer.inner
        self.start = list(tokenizer.start)
        self.image: int = self.inner.convert_tokens_to_ids(IMAGE)
        self.template: str = self.inner.chat_template or PLAIN_SPOKEN
        special = {i: t.content for i, t in self.inner.added_tokens_decoder.items() if t.special}
        marks = {*special.values(), *self.inner.all_special_tokens}
        self._marks = regex.compile(r"\L<marks>", marks=[m for m in marks if len(m) > 1])
        self.newline: int = self._ids("a\n")[-1]
        exchange = [Turn("user", "a"), Turn("assistant", "b")]
        text, ((start, _),) = self._written(exchange, prompts=False)
        prompt, _ = self._written(exchange[:1], prompts=True)
        # A prompt may stop short of the answer, as by a space, and the model must write that too.
        self._lead = text[len(prompt) : start] if text.startswith(prompt) else ""
        trial = self.conversation(exchange)
        self.end = [i for i, answers in zip(*trial, strict=True) if answers][-1]
        self.ends: list[int] = sorted({self.end, self.inner.eos_token_id} - {None})

    def conversation(self, turns: Sequence[Turn]) -> Encoded:
        """Encode a whole conversation. An answer includes the token that ends it."""
        text, spans = self._written(turns, prompts=False)
        led = [(len(text[:start].removesuffix(self._lead)), stop) for start, stop in spans]
        return self._marked(text, led)

    def caption(self, text: str) -> Encoded:
        """Encode LLaVA's first stage, which has no template: image, caption and newline."""
        ids = self._ids(IMAGE + self._as_text(" ".join(text.split())))
        # The newline is added as an id, since some tokenizers would join it to a full stop.
        answer_start = len(self.start) + ids.index(self.image) + 1
        ids = [*self.start, *ids, self.newline]
        return Encoded(ids, [place >= answer_start for place in range(len(ids))])

    def prompt(self, question: str | None) -> list[int]:
        """Return the ids before the answer to a question or, given None, before a caption."""
        turns = None if question is None else [Turn("user", question)]
        return self.start + self._ids(self._written(turns, prompts=True)[0] if turns else IMAGE)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of generated ids, without special tokens."""
        return self.inner.decode(list(ids), skip_special_tokens=True).strip()

    @single_threaded()
    def _ids(self, text: str) -> list[int]:
        return self.inner(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _as_text(self, text: str) -> str:
        """Put a zero-width space into a user's `</s>` and the like, so that it stays text."""
        text = text.encode(errors="replace").decode()
        return self._marks.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _written(self, turns: Sequence[Turn], prompts: bool) -> tuple[str, list[tuple[int, int]]]:
        """Return the templated text, and the span of each answer in it.

        The template is given placeholders for the texts, so that their places are known exactly.
        """
        slots = [{"role": t.role, "content": _SLOT.format(n)} for n, t in enumerate(turns)]
        try:
            frame = self.inner.apply_chat_template(
                slots, chat_template=self.template, tokenize=False, add_generation_prompt=prompts
            )
        except Exception as error:  # A template can raise any error.
            raise InputError(
                f"The chat template of {self.name} fails: {first_line(error)}."
            ) from error
        pieces = _SLOTS.split(frame.removeprefix(self.start_text))
        if pieces[1::2] != [str(number) for number in range(len(turns))]:
            raise InputError(f"The chat template of {self.name} does not write each turn once.")
        first = next(number for number, turn in enumerate(turns) if turn.role == "user")
        text = pieces[0]
        spans = []
        for number, (turn, after) in enumerate(zip(turns, pieces[2::2], strict=True)):
            content = f"{IMAGE}\n" * (number == first) + self._as_text(turn.text)
            if turn.role == "assistant":
                spans.append((len(text), len(text) + len(content)))
            text += content + after
        return text, spans

    @property
    def start_text(self) -> str:
        """The text that the tokenizer adds by itself, which a template must not add again."""
        return "".join(self.inner.convert_ids_to_tokens(self.start))

    @single_threaded()
    def _marked(self, text: str, spans: list[tuple[int, int]]) -> Encoded:
        encoding = self.inner(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = encoding["input_ids"]
        places = encoding["offset_mapping"]
        is_answer = [False] * len(ids)
        for start, stop in spans:
            for index, (left, right) in enumerate(places):
                is_answer[index] |= right > start
                # Some templates put a space before the token that ends a turn.
                if right > stop and (
                    text[max(left, stop) : right].strip(" ") or right == len(text)
                ):
                    break
        return Encoded(self.start + ids, [False] * len(self.start) + is_answer)
