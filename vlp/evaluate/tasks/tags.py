"""How well a SuperClass head's tags rank images, and whether their probabilities come true."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from vlp.data.labels.class_names import read_text_list
from vlp.errors import InputError, abbreviated, option
from vlp.evaluate.features.extractor import Extractor, Selection
from vlp.evaluate.metrics import calibration
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks import multilabel
from vlp.evaluate.tasks.shared.base import Opener, Task
from vlp.inference import needed_head
from vlp.models.heads.word_scorer import WordScorer
from vlp.models.network import Network
from vlp.text import words

_USUAL_WORDS = 100
_ROWS = 512


class Tags(Task):
    """The `tags` task. A tag is right if one of the image's captions uses the word."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        if not any(entry.captions for entry in self.test.entries):
            raise InputError(f"{settings.data} has no captions, which say what tags are right.")
        self.test_samples = Selection(self.test).having("captions")
        self.words = self._given() if settings.words else self._commonest()
        if not self.words:
            raise InputError(f"The captions of {settings.data} hold no content words.")

    def _given(self) -> list[str]:
        assert self.settings.words is not None
        lines = read_text_list(self.settings.words, option("words"), self.settings.encoding)
        if phrases := [line for line in lines if len(words.split(line)) != 1]:
            raise InputError(f"{option('words')} takes single words, not {abbreviated(phrases)}.")
        return list(dict.fromkeys(words.split(line)[0] for line in lines))

    def _commonest(self) -> list[str]:
        """List the words that most test captions hold, which are the same for every model."""
        used = ({*words.split(text)} for e in self.test_samples.entries for text in e.captions)
        counts = Counter(word for each in used for word in each if words.is_content_word(word))
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        return ranked[: self.settings.top_words or _USUAL_WORDS]

    def classes_as_read(self) -> object:
        """Return the words."""
        return self.words

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a model that has no head."""
        needed_head(network, name)

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Return the mean average precision over the words, and the tags' calibration."""
        model = extractor.model
        head = model.tagging_head()
        scorer = WordScorer(head, self.words)
        scorer.warn_of_unknown()
        test = extractor.encode(self.test_samples, head.spec.readout)
        parts = (test.rows[at : at + _ROWS] for at in range(0, len(test.rows), _ROWS))
        probabilities = torch.cat([scorer.probabilities(p.to(model.device)).cpu() for p in parts])
        truth = words.used([entry.captions for entry in test.selection.entries], self.words)
        scores = multilabel.report(Scores(probabilities), truth, self.words)
        for key in ("metrics", "intervals"):
            del scores[key]["map_all_classes"]
        return scores | {
            "protocol": "calibrated" if head.calibration else "uncalibrated",
            **test.selection.counts(),
            "chance": float(np.mean([*scores["per_class_samples"].values()] or [0])) / len(truth),
            "calibration": calibration.report(probabilities.numpy(), truth.numpy()),
        }
