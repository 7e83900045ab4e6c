"""Which samples and captions a filter has dropped so far, and why."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from vlp.data.sources.catalog import Entry
from vlp.tools.curation.survey import Survey

KEPT = "kept"
UNREADABLE = "unreadable image"


class Decisions:
    """A byte for each sample and each caption, which is 0 or the first reason to drop it."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self._reasons = [KEPT]
        self._samples = np.zeros(len(survey), np.uint8)
        self._captions = np.zeros(len(survey.owners), np.uint8)

    def _code(self, reason: str) -> int:
        if reason not in self._reasons:
            self._reasons.append(reason)
        return self._reasons.index(reason)

    @property
    def kept(self) -> np.ndarray:
        """A flag for each sample."""
        return self._samples == 0

    @property
    def kept_captions(self) -> np.ndarray:
        """A flag for each caption. Those of a dropped sample are not kept."""
        return (self._captions == 0) & self.kept[self.survey.owners]

    def drop(self, samples: np.ndarray, reason: str) -> None:
        """Drop the flagged samples."""
        self._samples[samples & self.kept] = self._code(reason)

    def drop_captions(self, captions: np.ndarray, reason: str) -> None:
        """Drop the flagged captions, and with them any sample that then has none left."""
        captions = captions & self.kept_captions
        self._captions[captions] = self._code(reason)
        survey = self.survey
        self.drop(survey.any_caption(captions) & ~survey.any_caption(self._captions == 0), reason)

    def dropped_as(self, reason: str) -> np.ndarray:
        """Return the numbers of the samples that were dropped for this reason."""
        return np.flatnonzero(self._samples == self._code(reason))

    def of_sample(self, sample: int) -> str:
        """Return `KEPT`, or why a sample is dropped."""
        return self._reasons[self._samples[sample]]

    def of_captions(self, sample: int) -> list[str]:
        """Return the same for each of a sample's captions."""
        codes = self._captions[self.survey.captions_of(sample)]
        return [self._reasons[code or self._samples[sample]] for code in codes]

    def kept_entries(self) -> Iterator[tuple[int, Entry, list[str]]]:
        """Yield each kept sample's number, its entry and its kept captions."""
        for number, entry in enumerate(self.survey.entries()):
            if not self._samples[number]:
                pairs = zip(entry.captions, self.of_captions(number), strict=True)
                yield number, entry, [caption for caption, decision in pairs if decision == KEPT]

    def counts(self) -> tuple[dict[str, int], dict[str, int]]:
        """Count the dropped samples by reason, and the dropped captions of the kept samples."""

        def named(codes: np.ndarray) -> dict[str, int]:
            counts = Counter(dict(zip(self._reasons, np.bincount(codes).tolist(), strict=False)))
            return {reason: count for reason, count in counts.items() if count and reason != KEPT}

        return named(self._samples), named(self._captions[self.kept[self.survey.owners]])
