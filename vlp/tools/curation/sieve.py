"""A filter's rules in their order: the plain ones, the model's, the ranking, and the balance."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from vlp.data.sources import Rejected
from vlp.data.sources.eval_dataset import Blocks
from vlp.data.sources.groups import group_in
from vlp.errors import InputError
from vlp.evaluate.features.extractor import Extractor
from vlp.text.words import content_words
from vlp.tools.curation import balance, near_copies
from vlp.tools.curation.criteria import NearestCosine, TextMatch, whole_words
from vlp.tools.curation.decisions import UNREADABLE, Decisions
from vlp.tools.curation.judge import Judge
from vlp.tools.curation.neighbours import groups_of
from vlp.tools.curation.outputs import Measures
from vlp.tools.curation.rules import Rules, all_but_best
from vlp.tools.curation.survey import Survey, count_words
from vlp.tools.scan import Scan
from vlp.utils import rng

NEAR_ABOVE = 0.95


@dataclass(frozen=True)
class FilterOptions:
    """The rules of one filtering, which `filter_shards` describes."""

    keep: float | None = None
    drop_texts: tuple[str, ...] = ()
    drop_above: float = 0.95
    drop_near: tuple[str, ...] = ()
    near_above: float | Literal["auto"] = NEAR_ABOVE
    overwrite: bool = False
    rules: Rules = field(default_factory=Rules)
    by_caption: bool = False
    folds: int | None = None
    drop_similar: bool = False
    similar_above: float | None = None
    balance: float | None = None
    val_fraction: float | None = None


class Sieve:
    """One filtering of an open source. A sample's reason is that of the first rule to drop it."""

    def __init__(self, extractor: Extractor | None, blocks: Blocks, options: FilterOptions) -> None:
        self.extractor, self.options = extractor, options
        self.survey = survey = Survey(blocks)
        self.decisions = Decisions(survey)
        sizes = len(survey.owners), *[len(survey)] * 3
        self.measures = Measures(*(np.full(size, np.nan) for size in sizes))
        self.copies: np.ndarray | None = None
        self.facts: dict[str, Any] = {"unknown_captions": 0}
        reads_captions = options.keep or options.balance or options.rules.read_captions
        if (reads_captions or (options.drop_texts and not extractor)) and not len(survey.owners):
            raise InputError(f"{blocks.source} has no captions to score. Give captioned shards.")

    def decide(self) -> Decisions:
        """Apply every rule."""
        options, decisions, survey = self.options, self.decisions, self.survey
        options.rules.apply(decisions)
        if self.extractor:
            self._measure_images(self.extractor)
        if options.drop_texts:
            pattern = whole_words(options.drop_texts)
            holds = np.fromiter((bool(pattern.search(text)) for text in survey.captions()), bool)
            self.measures.text_matches[survey.any_caption(holds)] = 1.0
        if options.drop_near:
            decisions.drop(self._are_near(options.near_above), "near-duplicate")
        decisions.drop(self.measures.text_matches >= options.drop_above, "matches a text")
        if self.extractor and (options.drop_similar or options.val_fraction):
            found = near_copies.find([self._scan()], options.similar_above)
            self.copies, self.facts["similar_above"] = found
        if options.keep:
            self._score_captions()
        if options.drop_similar and self.copies is not None:
            pixels = survey.images["width"].astype(np.int64) * survey.images["height"]
            merits = decisions.kept, np.nan_to_num(self.measures.scores, nan=-np.inf), pixels
            decisions.drop(all_but_best(self.copies, *merits), "near copy")
        if options.keep:
            self._keep_best(options.keep)
        if options.balance:
            self._balance(options.balance)
        if options.keep and decisions.kept.any():
            self.facts["least_kept_score"] = float(self.measures.scores[decisions.kept].min())
        return decisions

    def _scan(self) -> Scan:
        assert self.extractor is not None
        return Scan(self.extractor, self.survey.blocks)

    def _measure_images(self, extractor: Extractor) -> None:
        options, model, scan = self.options, extractor.model, self._scan()
        sees_texts = options.drop_texts and (model.network.joint or model.network.head)
        match = TextMatch(model, scan.blocks, options.drop_texts) if sees_texts else None
        by_cosine = options.drop_near and options.near_above != "auto"
        nearest = NearestCosine(extractor, options.drop_near) if by_cosine else None
        is_unreadable = np.ones(len(self.survey), bool)
        for _, features in scan:
            is_unreadable[scan.numbers] = False
            if match:
                self.measures.text_matches[scan.numbers] = match(model.image_vectors(features))
            if nearest:
                self.measures.nearest_cosines[scan.numbers] = nearest(features)
        self.decisions.drop(is_unreadable, UNREADABLE)
        self.facts |= {"evaluation_rejected": nearest.rejected} if nearest else {}

    def _are_near(self, cosine: float | Literal["auto"]) -> np.ndarray:
        if cosine != "auto":
            return self.measures.nearest_cosines >= cosine
        own, count = self._scan(), len(self.survey)
        with ExitStack() as stack:
            opened = [stack.enter_context(Blocks(source)) for source in self.options.drop_near]
            others = [Scan(own.extractor, blocks) for blocks in opened]
            groups, threshold = near_copies.find([own, *others], self.options.similar_above)
        rejected = sum(scan.counts()["rejected"] for scan in others)
        self.facts |= {"evaluation_rejected": rejected, "similar_above": threshold}
        return np.isin(groups[:count], groups[count:])

    def _score_captions(self) -> None:
        survey, measures = self.survey, self.measures
        self.decisions.drop(np.diff(survey.starts) == 0, "no caption")
        judge = Judge(self._scan(), survey, self.options.folds, self.copies)
        for each in judge():
            measures.caption_scores[survey.captions_of(each.number)] = each.scores
        # A dropped sample is shown with the mean of all its captions, and a kept one of the rest.
        counted = self.decisions.kept_captions | ~self.decisions.kept[survey.owners]
        owners, scores = survey.owners[counted], measures.caption_scores[counted]
        totals, counts = (np.bincount(owners, each, len(survey)) for each in (scores, None))
        np.divide(totals, counts, out=measures.scores, where=counts > 0)
        self.facts |= {"unknown_captions": judge.unknown_captions, "folds": judge.folds}

    def _keep_best(self, share: float) -> None:
        decisions, measures = self.decisions, self.measures
        by_caption = self.options.by_caption
        scores = measures.caption_scores if by_caption else measures.scores
        is_left = decisions.kept_captions if by_caption else decisions.kept
        readable = (
            (~np.isnan(scores)).sum() if by_caption else len(scores) - len(self._unreadable())
        )
        order = np.argsort(-np.where(is_left, scores, -np.inf), kind="stable")
        is_low = np.ones(len(scores), bool)
        is_low[order[: round(share * readable)]] = False
        (decisions.drop_captions if by_caption else decisions.drop)(is_low, "low score")

    def _balance(self, tail_share: float) -> None:
        decisions = self.decisions
        counts = count_words(text for *_, texts in decisions.kept_entries() for text in texts)
        most = balance.cap(counts, tail_share)
        is_thinned = np.zeros(len(self.survey), bool)
        for number, entry, texts in decisions.kept_entries():
            chance = balance.chance(
                (w for text in texts for w in content_words(text)), counts, most
            )
            # The name decides the draw, so that a sample's fate does not depend on the order.
            is_thinned[number] = rng.uniform(rng.key(0, "balance", entry.name), [0])[0, 0] >= chance
        decisions.drop(is_thinned, "no rare word")
        self.facts["balance_cap"] = most

    def sides(self, group_column: str | None) -> np.ndarray | None:
        """Number the samples so that near copies, and the samples of a group, are equal."""
        if self.copies is None or not self.options.val_fraction:
            return None
        pairs, firsts = [*enumerate(self.copies.tolist())], dict[str, int]()
        for number, entry in enumerate(self.survey.entries()) if group_column else ():
            if group := group_in(entry.extras | {"label": entry.label}, group_column or ""):
                pairs.append((number, firsts.setdefault(group, number)))
        return groups_of(len(self.survey), np.array(pairs))

    def _unreadable(self) -> np.ndarray:
        return self.decisions.dropped_as(UNREADABLE)

    def unreadable(self) -> list[Rejected]:
        """List the samples whose images did not decode."""
        entries = self.survey.at(self._unreadable().tolist()).values()
        return [Rejected(entry.lines[0], entry.name, UNREADABLE, "") for entry in entries]
