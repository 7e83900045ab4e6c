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
_LEAST_PEOPLE = 4  # With fewer answers, no prediction could score 1.


class Vqa(writing.WritingTask):
    """The `vqa` task, which scores a LLaVA model's greedy answers to questions."""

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
        self.test_samples = Selection(self.test).without(problems)

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Answer each question, and return the scores with some answers as examples."""
        max_tokens = self.settings.max_tokens or _TOKENS
        items = [
            (entry.image, question(entry.extras).prompt) for entry in self.test_samples.entries
        ]
        job = partial(writing.in_batches, partial(_answered, max_tokens))
        scored, outcomes = extractor.measure(job, self.test_samples, items)
        (predictions, ended) = zip(*outcomes, strict=True)
        entries = scored.entries
        questions = [question(entry.extras) for entry in entries]
        samples = [
            {"image": entry.name, "asked": item.prompt, "said": text, "right": item.answers}
            for entry, item, text in zip(
                entries[: writing.SAMPLES_SHOWN], questions, predictions, strict=False
            )
        ]
        counts = scored.counts() | writing.unfinished(ended, max_tokens)
        return {
            "protocol": "greedy",
            **report(questions, predictions),
            **counts,
            "written": samples,
        }


def _answered(max_tokens: int, model: Model, patches: Tensor, prompts: list[str]) -> list[Any]:
    assert model.network.assistant is not None
    with model.autocast():
        return model.network.assistant.generate(patches, prompts, max_tokens)


def _f1(counts: np.ndarray) -> float:
    """Return F1 from the counts of right yeses, predicted yeses and true yeses."""
    return float(2 * counts[0] / (counts[1] + counts[2])) if counts[1:].any() else np.nan


def report(questions: Sequence[Question], said: Sequence[str]) -> dict[str, Any]:
    """Score the predicted answers `said`. Each metric covers the questions of its own kind."""
    scores: dict[str, list[float]] = {"exact_match": [], "vqa_accuracy": [], "multiple_choice": []}
    yeses = []
    for item, text in zip(questions, said, strict=True):
        if item.choices:
            is_right = vqa_answers.chosen_letter(text, item.choices) == item.answers[0]
            scores["multiple_choice"].append(is_right)
            scores["exact_match"].append(is_right)
            continue
        truths = set(map(vqa_answers.normalised, item.answers))
        scores["exact_match"].append(vqa_answers.normalised(text) in truths)
        if len(item.answers) >= _LEAST_PEOPLE:
            scores["vqa_accuracy"].append(vqa_answers.vqa_accuracy(text, item.answers))
        if truths in ({"yes"}, {"no"}):
            predicted = vqa_answers.says_yes(text)
            is_true = truths == {"yes"}
            yeses.append([predicted and is_true, predicted, is_true])
    rows = {name: np.array(each, float) for name, each in scores.items() if each}
    metrics = {name: float(each.mean()) for name, each in rows.items()}
    bounds = {name: intervals.wilson(metrics[name], len(each)) for name, each in rows.items()}
    if np.any(yeses):
        rows["yes_no_f1"] = counts = np.array(yeses, float)
        metrics["yes_no_f1"] = _f1(counts.sum(0))
        bounds["yes_no_f1"] = intervals.bootstrap(counts, _f1)
    return {
        "metrics": metrics,
        "intervals": bounds,
        "questions": {k: len(v) for k, v in rows.items()},
    }
