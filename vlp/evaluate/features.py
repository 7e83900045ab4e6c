"""The pooled features of a data set. An image that cannot be read is counted, never hidden."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlp import console
from vlp.data.catalog import Entry
from vlp.data.examples import Examples
from vlp.data.images import Picture
from vlp.data.limits import Unusable
from vlp.data.sources import Rejected
from vlp.errors import some
from vlp.inference import Model


@dataclass
class Encoded:
    entries: list[Entry]
    features: Tensor  # a row for each entry
    rejections: list[Rejected]

    def counts(self) -> dict[str, Any]:
        reasons = Counter(row.reason for row in self.rejections)
        return {
            "samples": len(self.entries),
            "rejected": reasons.total(),
            "rejected_by_reason": dict(reasons),
        }


def encode(
    model: Model,
    examples: Examples,
    needs: str,
    entries: list[Entry] | None = None,
    how: Callable[[Tensor], Tensor] | None = None,
) -> Encoded:
    """`needs` is "captions" or "label": an entry without it is rejected too.

    `how` takes a batch of pixels to its rows; by default, the pooled features.
    """
    chosen = examples.entries if entries is None else entries
    problems: dict[int, Unusable] = {}

    def pixels(index: int) -> Tensor | None:
        try:
            if not getattr(chosen[index], needs):
                raise Unusable(f"no {needs.removesuffix('s')}")
            return model.view(Picture(chosen[index].image.read()))
        except Unusable as problem:
            problems[index] = problem
            return None

    def batches() -> Iterator[Tensor]:
        with console.progress("encoding images", len(chosen)) as bar:
            for batch in model.decode(range(len(chosen)), pixels):
                yield batch
                bar.advance(len(batch))

    features = (
        torch.cat([torch.empty(0), *map(how, batches())]) if how else model.encode_pixels(batches())
    )
    lost = [
        Rejected(chosen[index].lines[0], chosen[index].name, problem.reason, problem.detail)
        for index, problem in sorted(problems.items())
    ]
    examples.check(lost, len(chosen))
    if rejections := examples.rejections + lost:
        listed = some(f"{row.source} ({row.reason})" for row in rejections)
        console.warn(f"Left out of {examples.source}, and counted as rejected: {listed}.")
    return Encoded([e for i, e in enumerate(chosen) if i not in problems], features, rejections)
