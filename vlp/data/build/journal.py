"""What an unfinished build has done, committed once for each shard so that a kill loses little."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlp.data.sources import Rejected
from vlp.errors import InputError

VERSION = 1

_SCHEMA = """
CREATE TABLE IF NOT EXISTS plan (plan TEXT);
CREATE TABLE IF NOT EXISTS claims (name TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS shards (part TEXT, name TEXT, entries INTEGER, samples INTEGER);
CREATE TABLE IF NOT EXISTS rejected (reason TEXT, row TEXT);
CREATE TABLE IF NOT EXISTS seen (digest BLOB PRIMARY KEY, name TEXT) WITHOUT ROWID;
"""


class Journal:
    """An SQLite record of a build's plan, finished shards, rejected rows and seen images."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path)
        if self._sql("PRAGMA user_version").fetchone()[0] > VERSION:
            raise InputError(f"A newer vlp began the build in {path.parent.parent}. Upgrade vlp.")
        self._database.executescript(f"PRAGMA user_version = {VERSION};{_SCHEMA}")

    def close(self) -> None:
        """Close the database, which drops what has not been committed."""
        self._database.close()

    def plan(self) -> dict[str, Any] | None:
        """Return the plan of the build that was begun here, or None."""
        row = self._sql("SELECT plan FROM plan").fetchone()
        return row and json.loads(row[0])

    def start(self, plan: dict[str, Any]) -> None:
        """Record a new plan and forget all progress, but not which files are ours."""
        for table in ("plan", "shards", "rejected", "seen"):
            self._sql(f"DELETE FROM {table}")
        self._sql("INSERT INTO plan VALUES (?)", json.dumps(plan))
        self._database.commit()

    def claim(self, *names: str) -> None:
        """Record that these files are ours, before they appear."""
        self._database.executemany("INSERT OR IGNORE INTO claims VALUES (?)", zip(names))
        self._database.commit()

    def claims(self) -> set[str]:
        """Return the names of the files that are ours."""
        return {name for (name,) in self._sql("SELECT name FROM claims")}

    def finish_shard(self, part: str, name: str | None, entries: int, samples: int) -> None:
        """Commit a shard, after which the part's first `entries` entries are dealt with.

        Without a name there is no shard, because the last entries were all rejected.
        """
        self._sql("INSERT INTO shards VALUES (?, ?, ?, ?)", part, name, entries, samples)
        self._database.commit()

    def entries_done(self, part: str) -> int:
        """Return how many of a part's entries are dealt with."""
        return self._sql("SELECT max(entries) FROM shards WHERE part = ?", part).fetchone()[0] or 0

    def shards(self, part: str) -> dict[str, int]:
        """Return the number of samples in each finished shard of a part."""
        return dict(self._sql("SELECT name, samples FROM shards WHERE part = ? AND samples", part))

    def reject(self, row: Rejected) -> None:
        """Record a rejected row."""
        self._sql("INSERT INTO rejected VALUES (?, ?)", row.reason, json.dumps(row))

    def rejections(self) -> Iterator[Rejected]:
        """Yield the rejected rows."""
        return (Rejected(*json.loads(row)) for (row,) in self._sql("SELECT row FROM rejected"))

    def reasons(self) -> Counter[str]:
        """Count the rejected rows by reason."""
        return Counter(dict(self._sql("SELECT reason, count(*) FROM rejected GROUP BY reason")))

    def earlier_copy(self, digest: bytes) -> str | None:
        """Return the name of a remembered image with the same bytes, or None."""
        row = self._sql("SELECT name FROM seen WHERE digest = ?", digest).fetchone()
        return row and json.loads(row[0])

    def remember(self, digest: bytes, name: str) -> None:
        """Record an image's digest, so that a later copy is recognised."""
        self._sql("INSERT OR IGNORE INTO seen VALUES (?, ?)", digest, json.dumps(name))

    def _sql(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._database.execute(statement, values)
