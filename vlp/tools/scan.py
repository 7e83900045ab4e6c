"""One pass over a source of any size, with each image's features from the cache where it can be."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Blocks
from vlp.evaluate.features.extractor import Extractor, Selection, account


class Scan:
    def __init__(self, extractor: Extractor, blocks: Blocks) -> None:
        self.extractor, self.blocks = extractor, blocks
        self.samples, self.rejections = 0, list(blocks.rejections)

    def __iter__(self) -> Iterator[tuple[list[Entry], Tensor]]:
        """Readable entries and their pooled features."""
        for block in self.blocks:
            encoded = self.extractor.encode(Selection(block))
            self.samples += len(encoded.selection)
            self.rejections += encoded.selection.rejections
            yield encoded.selection.entries, encoded.rows[:]

    def counts(self) -> dict[str, Any]:
        found = account(self.blocks.source, self.samples, self.rejections)
        return found | {"encoded_images": self.extractor.encoded}
