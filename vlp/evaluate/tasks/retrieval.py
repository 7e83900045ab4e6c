"""Recall in both directions between all images and all of their captions."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.data.sources.groups import group_in
from vlp.errors import InputError, did_you_mean, option
from vlp.evaluate.features.extractor import Extractor, Selection
from vlp.evaluate.metrics import intervals
from vlp.evaluate.metrics.paired import Outcomes
from vlp.evaluate.metrics.ranking import Scores, ranks_of_truth
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared.base import (
    Opener,
    Task,
    encode_for_texts,
    need_text,
    text_scores,
    way_of_matching,
)
from vlp.models.network import Network
from vlp.utils import console

DEPTHS = (1, 5, 10)
_EXAMPLES = 4
_SHOWN = 5


def ranks(scores: Scores, owners: Tensor, texts: Tensor, groups: Tensor) -> dict[str, np.ndarray]:
    """Return the rank of each caption's best right image, and of each image's best right text.

    `scores` are those of the images for the distinct texts. Each caption has an image in `owners`,
    and a text in `texts`. Images with the same number in `groups`, and their captions, are right
    for each other.
    """

    def right_texts(images: slice) -> Tensor:
        rows, captions = torch.where(groups[images, None] == groups[owners])
        right = torch.zeros(len(groups[images]), scores.width, dtype=torch.bool)
        right[rows, texts[captions]] = True
        return right

    by_text = scores.transposed()
    by_caption = Scores(by_text.queries[texts], by_text.candidates)
    return {
        "text_to_image": ranks_of_truth(
            by_caption, lambda c: groups[owners[c], None] == groups
        ).numpy(),
        "image_to_text": ranks_of_truth(scores, right_texts).numpy(),
    }


def recalls(
    found: dict[str, np.ndarray], owners: np.ndarray, texts: np.ndarray | None = None
) -> dict[str, Any]:
    """Return the recalls at 1, 5 and 10 with their intervals, from the result of `ranks`.

    The captions of one image are not independent, and captions with one number in `texts` are a
    single query. Each interval is the wider of the two that these give.
    """
    images, firsts = np.unique(owners, return_index=True)
    clusterings = {"text_to_image": [owners], "image_to_text": [images]}
    if texts is not None and len(np.unique(texts)) < len(texts):
        clusterings["text_to_image"].append(texts)
        clusterings["image_to_text"].append(texts[firsts])
    metrics, bounds, outcomes, parts = {}, {}, {}, []
    for way, clusters in clusterings.items():
        # Images that share a caption are still queries of their own.
        by_query = clusters if way == "text_to_image" else clusters[:1]
        for k in DEPTHS:
            hits, name = found[way] < k, f"{way}_r{k}"
            metrics[name] = float(hits.mean())
            bounds[name] = _widest(intervals.clustered(hits, each) for each in by_query)
            outcomes[name] = Outcomes.of_mean(hits, *by_query)
            parts.append(Outcomes.of_mean(hits, *clusters))
    metrics["mean_recall"] = sum(metrics.values()) / len(metrics)
    outcomes["mean_recall"] = Outcomes.averaged(parts)
    ways_to_cluster = range(len(parts[0].clusterings))
    bounds["mean_recall"] = _widest(_of_mean_recall(parts, way) for way in ways_to_cluster)
    return {"metrics": metrics, "intervals": bounds, "outcomes": outcomes}


def _widest(candidates: Iterable[intervals.Interval]) -> intervals.Interval:
    return max(candidates, key=lambda interval: interval[1] - interval[0])


def _of_mean_recall(parts: list[Outcomes], clustering: int) -> intervals.Interval:
    numbers = [part.clusterings[clustering] for part in parts]
    count = 1 + max(each.max() for each in numbers)
    sums = [
        [np.bincount(each, part.values, count), np.bincount(each, minlength=count)]
        for part, each in zip(parts, numbers, strict=True)
    ]
    with np.errstate(invalid="ignore"):  # A resample of a few texts may hold no image.
        return intervals.bootstrap(np.transpose(sums), lambda s: (s[0] / s[1]).mean())


class Retrieval(Task):
    """The `retrieval` task, which ranks all images for each caption and the reverse."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        if not any(entry.captions for entry in self.test.entries):
            raise InputError(
                f"{settings.data} has no captions to retrieve. Give captioned images, or choose "
                "the task zeroshot."
            )
        self.test_samples = Selection(self.test).having("captions")
        self.column = settings.group_column or self.test.group_column()
        if self.column:
            _check_column(self.test, self.column)
        if self.column and not settings.group_column:
            console.note(f"As in the shards' build, images with one '{self.column}' are a group.")

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a model that cannot score texts."""
        need_text(network, name)

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Return the recalls in both directions, with some hits and misses as examples."""
        test = encode_for_texts(extractor, self.test_samples)
        selection = test.selection
        entries = test.selection.entries
        distinct = _numbered([caption for entry in entries for caption in entry.captions])
        scores = text_scores(extractor.model, test, list(distinct))
        texts = torch.tensor([distinct[caption] for entry in entries for caption in entry.captions])
        owners = torch.repeat_interleave(torch.tensor([len(entry.captions) for entry in entries]))
        # Rows that embed the same image share a key, and would otherwise tie and so miss.
        keys = selection.examples.keys[selection.indices].tolist()
        named = [_group(e, self.column) or key for e, key in zip(entries, keys, strict=True)]
        groups = _numbered(named)
        by_direction = ranks(scores, owners, texts, torch.tensor([groups[name] for name in named]))

        def example(caption: int) -> dict[str, Any]:
            best = scores.transposed().rows(texts[[caption]])[0].topk(min(_SHOWN, len(entries)))
            return {
                "caption": list(distinct)[texts[caption]],
                "image": entries[owners[caption]].name,
                "rank": int(by_direction["text_to_image"][caption]) + 1,
                "best": [entries[place].name for place in best.indices],
            }

        order = np.random.default_rng(0).permutation(len(texts))
        rank = by_direction["text_to_image"][order]
        shown = [*order[rank == 0][:_EXAMPLES], *order[rank > 0][:_EXAMPLES]]
        return {
            "protocol": way_of_matching(extractor.model),
            **recalls(by_direction, owners.numpy(), texts.numpy()),
            **selection.counts(),
            "captions": len(texts),
            "distinct_captions": len(distinct),
            **({"groups": len(groups)} if self.column else {}),
            "examples": [example(int(caption)) for caption in shown],
        }


def _numbered(items: list[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _group(entry: Entry, column: str | None) -> str | None:
    fields = entry.extras | ({"label": entry.label} if entry.label else {})
    return group_in(fields, column) if column else None


def _check_column(examples: EvalDataset, column: str) -> None:
    if not any(_group(entry, column) for entry in examples.entries):
        known = examples.entries[0].extras
        hint = did_you_mean(column, known) if known else "It has no other columns."
        raise InputError(
            f"{examples.source} has no '{column}' for {option('group_column')}. {hint}"
        )
