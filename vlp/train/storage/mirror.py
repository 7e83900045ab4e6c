"""A copy of the newest checkpoints at an fsspec URL, from which a fresh machine resumes."""

import os
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlp.data.shards import storage
from vlp.errors import InputError, first_line
from vlp.models.io import checkpoint
from vlp.train.monitor.metrics import FILE as METRICS_FILE
from vlp.train.storage import checkpoints
from vlp.train.storage.checkpoints import STATE_FILE, TENSOR_FILES, Checkpoint
from vlp.utils import console, files

_MODEL = "best-model.tar"


class Mirror:
    """The remote folder that `train.mirror` names."""

    def __init__(self, url: str) -> None:
        if not storage.is_remote(url):
            url = f"file://{os.path.abspath(os.path.expanduser(url))}"
        self.url = url.rstrip("/")
        if storage.is_http(url) or storage.is_command(url):
            raise InputError(
                "train.mirror cannot be written over HTTP or through a command. Use s3://, gs:// "
                "or a folder."
            )
        self._remote = storage.filesystem(self.url)

    def _names(self, patient: bool = True) -> list[str]:
        """List the finished copies, newest first. A copy's state file goes up last."""
        pattern = f"{self.url}/step-*/{STATE_FILE}"
        try:
            paths = storage.retrying(self.url, lambda: self._remote.glob(pattern), patient)
        except FileNotFoundError:
            return []
        names = [path.split("/")[-2] for path in paths]
        return sorted(
            filter(checkpoints.NAME.fullmatch, names), key=checkpoints.step_of, reverse=True
        )

    def newest(self) -> tuple[int, dict[str, Any]] | None:
        """Return the step of the newest readable copy, and what it says of its run."""
        for name in self._names():
            text = storage.read_small(url := f"{self.url}/{name}/{STATE_FILE}")
            with suppress(ValueError, KeyError, TypeError):
                state = files.parse_json(text or "", url, checkpoint.KIND, checkpoint.VERSION)
                return checkpoints.step_of(name), state["run"]
        return None

    def check_writable(self) -> None:
        """Write a small file, so that a wrong URL is refused before training."""
        try:
            self._remote.makedirs(self.url, exist_ok=True)
            self._remote.pipe_file(f"{self.url}/.vlp-mirror", b"")
        except Exception as error:  # Each protocol has errors of its own.
            raise InputError(
                f"Cannot write to train.mirror={self.url}: {first_line(error)}."
            ) from error

    def upload(
        self, folder: Path, metrics: Path, keep: int, logged_bytes: int | None = None
    ) -> None:
        """Copy a checkpoint, with the first `logged_bytes` of a log that may still be growing.

        A failure is a warning: the checkpoint on this machine is safe, and the run goes on.
        """
        target = f"{self.url}/{folder.name}"

        def copy() -> None:
            self._remote.makedirs(target, exist_ok=True)
            with metrics.open("rb") as log:
                self._remote.pipe_file(f"{target}/{metrics.name}", log.read(logged_bytes))
            for name in (*TENSOR_FILES, STATE_FILE):
                self._remote.put_file(str(folder / name), f"{target}/{name}")
            older = [
                n
                for n in self._names(patient=False)
                if checkpoints.step_of(n) <= checkpoints.step_of(folder.name)
            ]
            for name in older[keep:]:
                self._remote.rm_file(f"{self.url}/{name}/{STATE_FILE}")
                self._remote.rm(f"{self.url}/{name}", recursive=True)

        try:
            storage.retrying(self.url, copy, patient=False)
        except (InputError, OSError) as error:
            console.warn(f"{folder.name} was not copied to the mirror: {error}")

    def download(self, scratch: Path, after_step: int) -> Checkpoint | None:
        """Fetch the newest whole copy that is later than `after_step`, with its metrics."""
        for name in self._names():
            if checkpoints.step_of(name) <= after_step:
                break
            console.note(f"Fetching {self.url}/{name}")
            files.remove(scratch)
            scratch.mkdir(parents=True)
            try:
                for file in (*TENSOR_FILES, STATE_FILE, METRICS_FILE):
                    source = storage.stat(f"{self.url}/{name}/{file}")
                    with (scratch / file).open("wb") as target:
                        storage.download(source, target)
            except FileNotFoundError as error:
                console.warn(f"The mirror's {name} lacks {error}, and is passed over.")
                continue
            try:
                return checkpoints.read(scratch)
            except files.NewerFormat:
                raise
            except InputError as error:
                console.warn(f"The mirror's {name} is damaged and is passed over: {error}.")
        return None

    def upload_model(self, folder: Path) -> bool:
        """Copy the best model, which no checkpoint holds, and return whether that worked.

        It goes up as one object, which cannot be half replaced.
        """
        with tempfile.NamedTemporaryFile(
            dir=folder.parent, prefix=".", suffix=files.PARTIAL
        ) as file:
            with tarfile.open(fileobj=file, mode="w") as packed:
                packed.add(folder, ".")
            file.flush()

            def copy() -> None:
                self._remote.put_file(file.name, f"{self.url}/{_MODEL}{files.PARTIAL}")
                self._remote.mv(f"{self.url}/{_MODEL}{files.PARTIAL}", f"{self.url}/{_MODEL}")

            try:
                storage.retrying(self.url, copy, patient=False)
            except (InputError, OSError) as error:
                console.warn(f"The best model was not copied to the mirror: {error}")
                return False
        return True

    def download_model(self, folder: Path) -> bool:
        """Fetch the best model into a folder, and return whether the mirror had one."""
        try:
            with tempfile.TemporaryFile(dir=folder.parent) as file, files.atomic(folder) as scratch:
                storage.download(storage.stat(f"{self.url}/{_MODEL}"), file)
                file.seek(0)
                with tarfile.open(fileobj=file) as packed:
                    packed.extractall(scratch, filter="data")
        except (FileNotFoundError, tarfile.TarError):
            console.warn("The mirror has no whole best model, so the best is chosen from here on.")
            return False
        return True
