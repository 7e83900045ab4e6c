"""The folder of results: a few small files, each of which is usable at any moment."""

import json
import sys
from pathlib import Path
from typing import Any

from eval.gpu_kit import KitError

MAX_FILE_BYTES = 15_000_000
_FILES = ("summary.json", "kit.log", "tests.jsonl", "speed.jsonl", "profile.txt", "profile.json.gz")


class Output:
    def __init__(self, folder: Path) -> None:
        """Earlier results are removed, so that none is taken for this run's."""
        self.folder = folder
        self.tests, self.speed = folder / "tests.jsonl", folder / "speed.jsonl"
        self.summary: dict[str, Any] = {}
        self._logged_bytes = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name in _FILES:
                (folder / name).unlink(missing_ok=True)
            self.record()
        except OSError as error:
            raise KitError(f"{folder} cannot take the results: {error.strerror}.") from error

    def record(self, **facts: Any) -> None:
        self.summary |= facts
        (self.folder / "summary.json").write_text(json.dumps(self.summary, indent=1) + "\n")

    def say(self, line: str) -> None:
        """The kit's own lines are logged even when its commands have filled the log."""
        self._log(f"{line}\n".encode())

    def relay(self, chunk: bytes) -> None:
        """Log what a command printed, until the log is full."""
        room = MAX_FILE_BYTES - self._logged_bytes
        if room > 0:
            self._log(chunk[:room])
            if len(chunk) >= room:
                self.say("\nThe log is full, so it leaves out what commands print from here on.")

    def _log(self, chunk: bytes) -> None:
        self._logged_bytes += len(chunk)
        with (self.folder / "kit.log").open("ab") as log:
            log.write(chunk)
        print(chunk.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a JSONL file, whose writer may have been killed."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]
