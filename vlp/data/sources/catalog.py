"""A source's rows, joined into one entry for each image and kept on disk to spare memory."""

import hashlib
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from vlp.data.images.file_slice import FileSlice
from vlp.data.sources import Record, Rejected, Source
from vlp.data.sources.groups import group_in, is_named
from vlp.data.sources.records import Origin
from vlp.errors import InputError, did_you_mean, option
from vlp.utils import console, files, rng

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -48000;
CREATE TABLE rows (identity BLOB, place INTEGER, grouping INTEGER, record TEXT);
CREATE TABLE rejected (row TEXT);
"""


@dataclass(slots=True)
class Entry:
    """One image, with all that the source says of it."""

    name: str
    image: FileSlice
    captions: list[str]
    label: str | None
    extras: dict[str, Any]
    lines: list[int | None]  # There is one for each of the image's rows.
    members: dict[str, FileSlice]
    origin: Origin | None = None


class Catalog:
    """An SQLite table of a source's images, which gives them in order or shuffled."""

    def __init__(
        self, source: Source, folder: Path, seed: int = 0, group: str | None = None
    ) -> None:
        """Read the whole source. `folder` is empty, and is the catalog's to fill."""
        self.rows = 0
        self.rejected: Counter[str] = Counter()
        self._seed = seed
        self._group = group
        self._spool_path = folder / "embedded"
        with files.writing_to(folder):
            self._database = sqlite3.connect(folder / "catalog.sqlite")
            self._fill(source)

    def _fill(self, source: Source) -> None:
        self._database.executescript(_SCHEMA)
        labels: set[str] = set()
        content = hashlib.sha256()
        with self._spool_path.open("wb") as self._spool, console.progress("reading", None) as bar:
            for row in source.rows:
                self.rows += 1
                if isinstance(row, Rejected):
                    self.rejected[row.reason] += 1
                    self._database.execute("INSERT INTO rejected VALUES (?)", [json.dumps(row)])
                    content.update(json.dumps(row).encode())
                else:
                    content.update(self._add(row))
                    labels.update(row.labels if row.label is None else [row.label])
                bar.advance()
        self._database.commit()
        self.fingerprint = content.hexdigest()[:24]
        fixed = source.classes or []
        unlisted = sorted(labels - set(fixed))
        self.classes = (fixed + unlisted if fixed else _class_order(labels)) if labels else []
        self._sql("CREATE INDEX by_identity ON rows (identity)")
        if self._group:
            self._join_groups_that_share_an_image()
        self._sql(
            "CREATE TABLE images AS SELECT identity, min(rowid) AS first, min(place) AS place, "
            "min(grouping) AS grouping, 0 AS held_out FROM rows GROUP BY identity"
        )

    def __len__(self) -> int:
        return self._sql("SELECT count(*) FROM images").fetchone()[0]

    def close(self) -> None:
        """Close the database."""
        self._database.close()

    def rejections(self) -> Iterator[Rejected]:
        """Yield the source's rows that gave no record."""
        return (Rejected(*json.loads(row)) for (row,) in self._sql("SELECT row FROM rejected"))

    def keep(self, count: int) -> None:
        """Drop all but a seeded subset."""
        self._sql(
            "DELETE FROM images WHERE rowid NOT IN "
            "(SELECT rowid FROM images ORDER BY place, first LIMIT ?)",
            count,
        )

    def hold_out(self, count: int) -> int:
        """Hold out whole groups, in a seeded order, up to `count` images. Return how many."""
        order = "SELECT grouping FROM images ORDER BY grouping LIMIT 1 OFFSET ?"
        last = self._sql(order, count - 1).fetchone()[0]
        if not self._sql("SELECT count(*) FROM images WHERE grouping > ?", last).fetchone()[0]:
            last -= 1  # The last group stays for training.
        return self._sql("UPDATE images SET held_out = 1 WHERE grouping <= ?", last).rowcount

    def entries(self, shuffled: bool = False, held_out: bool = False) -> Iterator[Entry]:
        """Yield the training side's entries, or the held-out side's."""
        order = "place, first" if shuffled else "first"
        with files.writing_to(self._spool_path.parent):
            self._sql(f"CREATE INDEX IF NOT EXISTS by_{order[:5]} ON images (held_out, {order})")
        rows = self._sql(
            "SELECT first, record FROM images CROSS JOIN rows USING (identity) WHERE held_out = ? "
            f"ORDER BY images.{order}, rows.rowid",
            held_out,
        )
        for _, group in groupby(rows, key=lambda row: row[0]):
            yield _merge([json.loads(record) for _, record in group])

    def changed_since(self, time_ns: int) -> bool:
        """Return whether any image file was modified after this time.

        An edit can keep a file's size, and so the fingerprint.
        """
        entries = chain(self.entries(), self.entries(held_out=True))
        paths = (each.path for entry in entries for each in (entry.image, *entry.members.values()))
        return any(os.stat(p).st_mtime_ns > time_ns for p in paths if p != str(self._spool_path))

    def _join_groups_that_share_an_image(self) -> None:
        self._sql("CREATE INDEX by_grouping ON rows (grouping)")
        bridges = (
            "SELECT DISTINCT min(grouping), max(grouping) FROM rows GROUP BY identity "
            "HAVING min(grouping) < max(grouping)"
        )
        while pairs := self._sql(bridges).fetchall():
            # The lowest go first, so that no group moves to a name that an earlier update retired.
            moved: dict[int, int] = {}
            for low, high in sorted(pairs):
                moved.setdefault(high, moved.get(low, low))
            update = "UPDATE rows SET grouping = ? WHERE grouping = ?"
            self._database.executemany(update, [(low, high) for high, low in moved.items()])

    def _sql(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._database.execute(statement, values)

    def _add(self, record: Record) -> bytes:
        """Store a row, and return what identifies its content wherever the files are."""
        embedded = (
            hashlib.sha256(record.image).hexdigest() if isinstance(record.image, bytes) else ""
        )
        identity = (record.identity or embedded or record.name).encode(errors="surrogatepass")
        image = self._on_disk(record.image)
        members = {name: self._on_disk(content) for name, content in record.members.items()}
        fields = [record.name, record.captions, record.rewrites, record.label, record.extras]
        # Remote shards must be shuffled and split as they are on a disk, where no bytes are held.
        telling = "" if record.is_from_shard else embedded
        self._sql(
            "INSERT INTO rows VALUES (?, ?, ?, ?)",
            hashlib.blake2b(identity, digest_size=16).digest(),
            # The place depends on the name, so that the order of the source's rows does not matter.
            rng.key(self._seed, "place", record.name, telling),
            rng.key(
                self._seed, "split", record.side or self._group_of(record) or telling or record.name
            ),
            json.dumps([*fields, record.line, image, members, record.origin]),
        )
        # The prefix keeps a build from resuming one that was begun in the order of those bytes.
        content = embedded if telling == embedded else f"copy of {embedded}"
        sizes = [each.size for each in (image, *members.values())]
        return json.dumps([*fields, content, sizes]).encode()

    def _group_of(self, record: Record) -> str:
        if self._group is None:
            return ""
        fields = record.extras | ({"label": record.label} if record.label else {})
        if any(is_named(name, self._group) for name in fields):
            return group_in(fields, self._group) or ""
        if self.rows == 1 + self.rejected.total():
            hint = did_you_mean(self._group, fields) if fields else "It has no other columns."
            raise InputError(
                f"The source has no '{self._group}' for {option('group_column')}. {hint}"
            )
        return ""

    def _on_disk(self, content: FileSlice | bytes) -> FileSlice:
        if isinstance(content, FileSlice):
            return content
        start = self._spool.tell()
        return FileSlice(str(self._spool_path), start, self._spool.write(content))


def _class_order(labels: set[str]) -> list[str]:
    """Order the classes. Names are sorted as in torchvision, and numbers by their value.

    Numbers are their own index, unless over half of the classes would then be empty.
    """
    if all(label.isdecimal() and label == str(int(label)) and len(label) < 6 for label in labels):
        count = max(map(int, labels)) + 1
        return [*map(str, range(count))] if count <= 2 * len(labels) else sorted(labels, key=int)
    return sorted(labels)


def _merge(rows: list[list[Any]]) -> Entry:
    names, captions, rewrites, labels, extras, lines, images, members, origins = zip(
        *rows, strict=True
    )
    merged = dict(extras[0])
    if len(rows) > 1:
        for name in dict.fromkeys(name for row in extras for name in row):
            values = [row.get(name) for row in extras]
            merged[name] = values[0] if values.count(values[0]) == len(values) else values
    if count := sum(map(len, rewrites)):
        # A shard's captions may end in the rewrites of an earlier build.
        earlier = merged.get("rewrites") if origins[0] else None
        merged["rewrites"] = count + (earlier if isinstance(earlier, int) else 0)
    lists = [row.get("labels") for row in extras]
    if len(rows) > 1 and all(isinstance(each, list) for each in lists):
        every = [label for each in lists for label in each]
        merged["labels"] = [label for at, label in enumerate(every) if label not in every[:at]]
    elif len(set(labels)) > 1:
        merged["labels"] = list(dict.fromkeys(labels))
    return Entry(
        name=names[0],
        image=FileSlice(*images[0]),
        captions=[text for texts in (*captions, *rewrites) for text in texts],
        label=labels[0] if len(set(labels)) == 1 else None,
        extras=merged,
        lines=list(lines),
        members={name: FileSlice(*where) for name, where in members[0].items()},
        origin=origins[0] and Origin(*origins[0]),
    )
