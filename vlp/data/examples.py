"""A data set read in place, for evaluation: any source, with no shards built first."""

import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from vlp.data.catalog import Catalog
from vlp.data.sources import Rejected, SourceOptions, open_source
from vlp.errors import InputError, some

MAX_REJECTED = 0.5


class Examples:
    def __init__(self, source: str, options: SourceOptions | None = None) -> None:
        self.source = source
        opened = open_source(source, options)
        self._folder = tempfile.TemporaryDirectory(prefix="vlp-")  # holds any embedded images
        with closing(Catalog(opened, Path(self._folder.name))) as catalog:
            self.entries = list(catalog.entries())
            self.classes = catalog.classes
            self.rejections = list(catalog.rejections())
            self.check(self.rejections, catalog.rows)

    def check(self, rejections: list[Rejected], total: int) -> None:
        """A score on a minority of the data would mislead, however well it is annotated."""
        if len(rejections) > MAX_REJECTED * total or not total:
            reasons = Counter(row.reason for row in rejections)
            mend = "Check --images." if "missing image" in reasons else "Check the files."
            raise InputError(
                f"{len(rejections):,} of {total:,} rows of {self.source} cannot be used: "
                f"{some(f'{row.source} ({row.reason})' for row in rejections)}. {mend}"
            )
