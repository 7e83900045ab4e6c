"""The folder that a build writes: whose shards are in it, and whether the build is finished."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlp.data.build.journal import Journal
from vlp.data.labels.class_names import plain_class_name
from vlp.data.shards import index_files, side_files, storage
from vlp.data.shards.benchmark import TEMPLATES_FILE
from vlp.data.shards.locate import is_shard_name
from vlp.data.shards.side_files import CLASS_NAMES_FILE, GROUP_FILE, LEGEND_FILE, RECORD_FILE
from vlp.data.sources import Rejected
from vlp.errors import InputError, VlpError, abbreviated, option
from vlp.utils import files

VERSION = side_files.VERSION
REJECTED_FILE = "rejected.jsonl"
PARTS = ("", *side_files.SPLIT_FOLDERS)


def built_with(folder: Path) -> dict[str, Any]:
    """Return the plan of the build that wrote `folder`. It is empty for another tool's shards."""
    return side_files.build_record(str(folder)).get("plan", {})


class BuildFolder:
    """A build's output folder, with its journal and the record of any earlier build."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.overwrite = overwrite
        self._work = path / index_files.UNFINISHED_BUILD
        self.journal = Journal(self._work / "journal.sqlite")
        record = path / RECORD_FILE
        self._record = files.read_json(record, "vlp-build", VERSION) if record.exists() else None
        self._unfinished = self.journal.plan() is not None
        self.is_new = not self._shards()

    @classmethod
    @contextmanager
    def open(cls, path: Path, overwrite: bool) -> Iterator["BuildFolder"]:
        """Lock the folder for one build. The journal outlives the block only if it can resume."""
        if path.exists() and not path.is_dir():
            raise InputError(f"{option('out', path)} is a file. Name a folder.")
        work = path / index_files.UNFINISHED_BUILD
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(work / "lock", timeout=2)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(f"Another build is writing to {path}. Wait for it to end.") from error
        output = None
        try:
            output = cls(path, overwrite)
            output._refuse_foreign_shards()
            yield output
        finally:
            if output:
                output.journal.close()
                files.remove(work / "catalog")
            if not (output and output._unfinished and output._shards()):
                files.remove(work)
            lock.release()

    def scratch(self) -> Path:
        """Return an empty folder for the catalog."""
        folder = self._work / "catalog"
        files.remove(folder)
        folder.mkdir()
        return folder

    def finished(
        self, plan: dict[str, Any], changed_since: Callable[[int], bool]
    ) -> dict[str, Any] | None:
        """Return the summary of this very build, if the folder already holds all of it."""
        record = self._record
        if record and record["plan"] == plan and self._shards() == record["shards"]:
            if changed_since((self.path / RECORD_FILE).stat().st_mtime_ns):
                raise InputError(
                    f"The source's images changed after {self.path} was built. Choose another "
                    f"{option('out')}, or build again with {option('overwrite', True)}."
                )
            self._unfinished = False
            return record["summary"]
        return None

    def begin(
        self, plan: dict[str, Any], reads: Sequence[str], names_classes: bool = False
    ) -> None:
        """Carry on with the same plan, or clear our own shards for a new one."""
        present = self._shards()
        if {Path(url).resolve() for url in reads} & {(self.path / n).resolve() for n in present}:
            raise InputError(
                f"{option('out', self.path)} holds the source's shards. Choose another folder."
            )
        earlier = self.journal.plan() or (self._record or {}).get("plan") or plan
        if present and earlier != plan and not self.overwrite:
            changed = abbreviated(
                name for name in plan | earlier if plan.get(name) != earlier.get(name)
            )
            raise InputError(
                f"{self.path} holds shards of another build (what differs: {changed}). "
                f"Choose another {option('out')}, or replace them with {option('overwrite', True)}."
            )
        written = {CLASS_NAMES_FILE: names_classes, TEMPLATES_FILE: "templates" in plan}
        for file in (self.path / name for name in written if written[name]):
            if file.exists() and not (self._record or self._unfinished):
                raise InputError(f"The build would replace {file}. Choose another {option('out')}.")
        done = {name for part in PARTS for name in self.journal.shards(part)}
        self._unfinished = True
        if self.journal.plan() != plan or not done <= present.keys():
            self.journal.claim(*present)
            self.journal.start(plan)
            done = set()
        (self.path / RECORD_FILE).unlink(missing_ok=True)
        for name in present.keys() - done:
            index_files.beside(storage.stat(str(self.path / name))).unlink(missing_ok=True)
            (self.path / name).unlink()
        for folder in (self.path / part for part in PARTS):
            (folder / index_files.MANIFEST).unlink(missing_ok=True)
            (folder / LEGEND_FILE).unlink(missing_ok=True)
            (folder / GROUP_FILE).unlink(missing_ok=True)
            if self._record and (self._record["plan"]["classes"] or self._record.get("named")):
                (folder / CLASS_NAMES_FILE).unlink(missing_ok=True)
            if "templates" in earlier:
                (folder / TEMPLATES_FILE).unlink(missing_ok=True)
            files.remove_partials(folder)
            files.remove_partials(folder / index_files.SPANS_FOLDER)

    def finish(
        self, plan: dict[str, Any], summary: dict[str, Any], classes: list[str]
    ) -> dict[str, Any]:
        """Write the index, the class names, the legend and the record that ends the build."""
        names = "".join(" ".join(plain_class_name(name).splitlines()) + "\n" for name in classes)
        texts = {
            CLASS_NAMES_FILE: names,
            GROUP_FILE: plan.get("group_column"),
            LEGEND_FILE: plan.get("legend"),
            TEMPLATES_FILE: plan.get("templates"),
        }
        beside = {name: text for name, text in texts.items() if text}
        for part in PARTS:
            entries = {}
            for name in self.journal.shards(part):
                file = storage.stat(str(self.path / name))
                stored = index_files.read_spans(index_files.beside(file))
                if stored is None:
                    raise VlpError(f"The index of {file.url} is gone. Delete that shard and rerun.")
                entries[file.name] = stored[0]
            if entries:
                text = index_files.manifest_text(entries)
                files.write_text(self.path / part / index_files.MANIFEST, text)
                for name, text in beside.items():
                    files.write_text(self.path / part / name, text)
        record = {
            "plan": plan,
            "shards": self._shards(),
            "summary": summary,
            "named": bool(classes),
            "side_files": beside,
        }
        files.write_json(self.path / RECORD_FILE, "vlp-build", VERSION, record)
        self._unfinished = False
        return summary

    def owns_rejected_file(self) -> bool:
        """Return whether `rejected.jsonl` is absent or a build's, as opposed to the user's own."""
        try:
            with (self.path / REJECTED_FILE).open("rb") as file:
                return tuple(json.loads(file.readline(2**20))) == Rejected._fields
        except FileNotFoundError:
            return True
        except (ValueError, TypeError):
            return False

    def _shards(self) -> dict[str, int]:
        """Return the size of each shard in the folders that a build may write."""
        return {
            path.relative_to(self.path).as_posix(): path.stat().st_size
            for part in PARTS
            for path in sorted((self.path / part).glob("*"))
            if is_shard_name(path.name)
        }

    def _refuse_foreign_shards(self) -> None:
        recorded = (self._record or {}).get("shards", {})
        claimed = self.journal.claims()
        foreign = [
            name
            for name, size in self._shards().items()
            if name not in claimed
            and (name not in recorded if self.overwrite else recorded.get(name) != size)
        ]
        if foreign:
            were_ours = set(foreign) <= set(recorded)
            hint = f", or if they are damaged, {option('overwrite', True)}" if were_ours else ""
            raise InputError(
                f"{self.path} holds shards that `vlp shards build` did not leave there: "
                f"{abbreviated(foreign)}. Choose another {option('out')}{hint}."
            )
