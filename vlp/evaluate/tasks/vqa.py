"""Visual questions: VQA accuracy, exact match, multiple choice and yes/no F1."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from vlp.data.limits import BadSample
from vlp.data.sources.dialogues import Question, is_dialogue, question
from vlp.errors import InputError
from vlp.evaluate.features.extractor import Extractor, Selection
from vlp.evaluate.metrics import intervals, vqa_answers
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared import writing
from vlp.evaluate.tasks.shared.base import Opener
from vlp.inference import Model

_TOKENS = 16
_LEAST_PEOPLE = 4  # with fewer answers, no prediction could score 1


class Vqa(writing.WritingTask):
    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        if not any(is_dialogue(entry.extras) for entry in self.test.entries):
            raise InputError(
                f"{self.test.source} has no questions. Give JSON whose items have an image, a "
                "question, and an answer or answers."
            )
        problems = {}
        for place, entry in enumerate(self.test.entries):
            try:
                question(entry.extras)
            except BadSample as problem:
                problems[place] = problem
        self.asked = Selection(self.test).without(problems)

    def run(self, extractor: Extractor) -> dict[str, Any]:
        most = self.settings.max_tokens or _TOKENS
        items = [(entry.image, question(entry.extras).prompt) for entry in self.asked.entries]
        job = partial(writing.in_batches, partial(_answered, most))
        scored, found = extractor.measure(job, self.asked, items)
        (said, ended), entries = zip(*found, strict=True), scored.entries
        questions = [question(entry.extras) for entry in entries]
        samples = [
            {"image": entry.name, "asked": asked.prompt, "said": text, "right": asked.answers}
            for entry, asked, text in zip(
                entries[: writing.SAMPLES_SHOWN], questions, said, strict=False
            )
        ]
        counts = scored.counts() | writing.unfinished(ended, most)
        return {"protocol": "greedy", **report(questions, said), **counts, "written": samples}


def _answered(most: int, model: Model, patches: Tensor, prompts: list[str]) -> list[Any]:
    assert model.network.assistant is not None
    with model.autocast():
        return model.network.assistant.generate(patches, prompts, most)


def _f1(counts: np.ndarray) -> float:
    """From the numbers of right yeses, of predicted ones and of true ones."""
    return float(2 * counts[0] / (counts[1] + counts[2])) if counts[1:].any() else np.nan


def report(questions: Sequence[Question], said: Sequence[str]) -> dict[str, Any]:
    """Each metric is over the questions of its kind, and `questions` says how many those are."""
    scores: dict[str, list[float]] = {"exact_match": [], "vqa_accuracy": [], "multiple_choice": []}
    yeses = []
    for asked, text in zip(questions, said, strict=True):
        if asked.choices:
            is_right = vqa_answers.chosen_letter(text, asked.choices) == asked.answers[0]
            scores["multiple_choice"].append(is_right)
            scores["exact_match"].append(is_right)
            continue
        truths = set(map(vqa_answers.normalised, asked.answers))
        scores["exact_match"].append(vqa_answers.normalised(text) in truths)
        if len(asked.answers) >= _LEAST_PEOPLE:
            scores["vqa_accuracy"].append(vqa_answers.vqa_accuracy(text, asked.answers))
        if truths in ({"yes"}, {"no"}):
            predicted, is_true = vqa_answers.says_yes(text), truths == {"yes"}
            yeses.append([predicted and is_true, predicted, is_true])
    rows = {name: np.array(each, float) for name, each in scores.items() if each}
    metrics = {name: float(each.mean()) for name, each in rows.items()}
    bounds = {name: intervals.wilson(metrics[name], len(each)) for name, each in rows.items()}
    if np.any(yeses):
        rows["yes_no_f1"] = counts = np.array(yeses, float)
        metrics["yes_no_f1"], bounds["yes_no_f1"] = (
            _f1(counts.sum(0)),
            intervals.bootstrap(counts, _f1),
        )
    return {
        "metrics": metrics,
        "intervals": bounds,
        "questions": {k: len(v) for k, v in rows.items()},
    }
