"""Which of a sample's captions a run uses: its own, rewrites of them, or another field's."""

from dataclasses import dataclass

from vlp.data.limits import BadSample
from vlp.data.shards.sample import Sample

ORIGINAL, REWRITES = "original", "rewrites"


@dataclass(frozen=True)
class CaptionChoice:
    field: str | None = None  # of the JSON, where the original captions are
    weights: dict[str, float] | None = None  # by kind; by default, all captions count alike

    def kinds(self, sample: Sample) -> dict[str, list[str]]:
        """The captions of each kind that this sample has and that has a weight."""
        captions = sample.captions(self.field)
        # A build puts the rewrites last, and notes how many they are.
        count = sample.metadata().get(REWRITES) if self.field is None else 0
        own = (
            len(captions) - count if isinstance(count, int) and 0 < count < len(captions) else None
        )
        # LaCLIP's rule: a rewrite of one word is a failure of the language model.
        rewrites = [t if len(t.split()) > 1 else captions[0] for t in captions[own:]] if own else []
        found = {ORIGINAL: captions[:own], REWRITES: rewrites}
        if self.weights:
            wanted = [kind for kind, weight in self.weights.items() if weight]
            chosen = {kind: found.get(kind) or sample.captions(kind) for kind in wanted}
            found = chosen if any(chosen.values()) else {ORIGINAL: found[ORIGINAL]}
        return {kind: texts for kind, texts in found.items() if texts}

    def every(self, sample: Sample) -> list[str]:
        return [text for texts in self.kinds(sample).values() for text in texts]

    def pick(self, sample: Sample, draw: float) -> str:
        if not (kinds := self.kinds(sample)):
            raise BadSample("no caption")
        by_weight = self.weights and len(kinds) > 1
        shares = {
            k: self.weights[k] if self.weights and by_weight else len(kinds[k]) for k in kinds
        }
        left = draw * sum(shares.values())
        for kind, texts in kinds.items():
            if left < shares[kind]:
                return texts[min(len(texts) - 1, int(left * (len(texts) / shares[kind])))]
            left -= shares[kind]
        return texts[-1]  # rounding can leave the draw just past the end
