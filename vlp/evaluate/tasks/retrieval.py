"""Recall in both directions between all images and all of their captions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlp.data.sources.catalog import Entry
from vlp.data.sources.columns import simplified
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import InputError, did_you_mean, option
from vlp.evaluate.features.extractor import Extractor, Selection
from vlp.evaluate.metrics import intervals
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


def recalls(found: dict[str, np.ndarray], owners: np.ndarray) -> dict[str, Any]:
    """Return the recalls at 1, 5 and 10 with their intervals, from the result of `ranks`."""
    metrics = {}
    bounds = {}
    sums = []
    for way, clusters in (("text_to_image", owners), ("image_to_text", np.unique(owners))):
        for k in DEPTHS:
            hits = found[way] < k
            metrics[f"{way}_r{k}"] = float(hits.mean())
            bounds[f"{way}_r{k}"] = intervals.clustered(hits, clusters)
            sums.append([np.bincount(clusters, hits), np.bincount(clusters)])
    metrics["mean_recall"] = sum(metrics.values()) / len(metrics)
    bounds["mean_recall"] = intervals.bootstrap(np.transpose(sums), lambda s: (s[0] / s[1]).mean())
    return {"metrics": metrics, "intervals": bounds}


class Retrieval(Task):
    """The `retrieval` task, which ranks all images for each caption and the reverse."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        if not any(entry.captions for entry in self.test.entries):
            raise InputError(f"{settings.data} has no captions to retrieve. Give captioned images.")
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
            **recalls(by_direction, owners.numpy()),
            **selection.counts(),
            "captions": len(texts),
            "distinct_captions": len(distinct),
            **({"groups": len(groups)} if self.column else {}),
            "examples": [example(int(caption)) for caption in shown],
        }


def _numbered(items: list[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _fields(entry: Entry) -> dict[str, Any]:
    fields = entry.extras | ({"label": entry.label} if entry.label else {})
    return {simplified(name): value for name, value in fields.items()}


def _group(entry: Entry, column: str | None) -> str | None:
    fields = _fields(entry) if column else {}
    value = fields.get(simplified(column or ""), fields.get(f"column{column}"))
    return None if value in (None, "") else f"group {value}"


def _check_column(examples: EvalDataset, column: str) -> None:
    if not any(_group(entry, column) for entry in examples.entries):
        known = examples.entries[0].extras
        hint = did_you_mean(column, known) if known else "It has no other columns."
        raise InputError(
            f"{examples.source} has no '{column}' for {option('group_column')}. {hint}"
        )
