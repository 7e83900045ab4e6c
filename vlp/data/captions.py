"""Which of a sample's captions a run uses: its own, rewrites of them, or another field's."""

from dataclasses import dataclass

from vlp.data.limits import BadSample
from vlp.data.shards.sample import Sample

ORIGINAL = "original"
REWRITES = "rewrites"


@dataclass(frozen=True)
class CaptionChoice:
    """The rule that picks one of a sample's captions at each visit."""

    field: str | None = None  # The JSON field that holds the original captions.
    # The chance of each kind of caption. By default, all captions are equally likely.
    weights: dict[str, float] | None = None

    def kinds(self, sample: Sample) -> dict[str, list[str]]:
        """Return the sample's captions by kind, for the kinds that have a weight."""
        captions = sample.captions(self.field)
        # A build puts the rewrites last, and notes how many they are.
        count = sample.metadata().get(REWRITES) if self.field is None else 0
        has_rewrites = isinstance(count, int) and 0 < count < len(captions)
        originals = captions[:-count] if count and has_rewrites else captions
        # LaCLIP's rule: a rewrite of one word is a failure of the language model.
        rewrites = [t if len(t.split()) > 1 else captions[0] for t in captions[len(originals) :]]
        by_kind = {ORIGINAL: originals, REWRITES: rewrites}
        if self.weights:
            wanted = [kind for kind, weight in self.weights.items() if weight]
            chosen = {kind: by_kind.get(kind) or sample.captions(kind) for kind in wanted}
            by_kind = chosen if any(chosen.values()) else {ORIGINAL: by_kind[ORIGINAL]}
        return {kind: texts for kind, texts in by_kind.items() if texts}

    def every(self, sample: Sample) -> list[str]:
        """Return every caption that `pick` can give for this sample."""
        return [text for texts in self.kinds(sample).values() for text in texts]

    def pick(self, sample: Sample, draw: float) -> str:
        """Return the caption that a random number in [0, 1) selects."""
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
        return texts[-1]  # Rounding can leave the draw just past the end.
