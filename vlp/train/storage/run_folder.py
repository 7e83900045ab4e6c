"""The run folder: whether this run may use it, what to resume from, and saving. Rank 0 only."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from vlp import __version__
from vlp.config import recipe_files
from vlp.data.corpus import Corpus
from vlp.errors import InputError, redacted
from vlp.models.io.model_folder import (
    RECIPE_FILE,
    amend_training_record,
    checked_config,
    network_weights,
    run_of,
    save_folder,
    training_record,
)
from vlp.models.network import NetworkSpec
from vlp.objectives.base import REVISION
from vlp.train.monitor import metrics
from vlp.train.monitor.metrics import Metrics
from vlp.train.recipe import Recipe
from vlp.train.storage import checkpoints, continuation, shard_record
from vlp.train.storage.checkpoints import Checkpoint, State
from vlp.train.storage.lease import Lease
from vlp.train.storage.mirror import Mirror
from vlp.train.storage.stored_recipe import earlier_recipe
from vlp.utils import console, files

CONFIG_FILE = RECIPE_FILE
_FETCHED = f".mirror{files.PARTIAL}"


def _scores(state: State) -> dict[str, Any]:
    """Return what a model records of its scores before and after training, if it has both."""
    both = {"start_scores": state.start_scores, "scores": state.scores}
    return both if all(both.values()) else {}


class RunFolder:
    """A run's folder, with its recipe, log, checkpoints and model."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.run_dir is not None
        self.recipe, self.path = recipe, Path(recipe.run_dir).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.mirror = Mirror(recipe.train.mirror) if recipe.train.mirror else None
        self.metrics: Metrics | None = None
        self._run: dict[str, Any] = {}
        self._fetched: Checkpoint | None = None
        self._parent: Checkpoint | None = None
        self._mirrored_step = 0
        self._best_is_mirrored = False
        self._keeps_best = bool(recipe.eval and recipe.eval.keep_best)

    def check(self) -> None:
        """Refuse a folder that holds something else. Writes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run_dir={self.path} is a file. Name a folder.")
        if (self.path / CONFIG_FILE).exists():
            try:
                stored = earlier_recipe(
                    recipe_files.read(str(self.path / CONFIG_FILE)), self.recipe
                )
            except files.NewerFormat:
                raise
            except InputError as error:
                raise InputError(
                    f"{self.path / CONFIG_FILE} is not that of a run ({error}) "
                    "Choose another run_dir."
                ) from error
            continuation.refuse_other_recipe(stored, self.recipe, self.path / CONFIG_FILE)
        elif not checkpoints.listed(self.checkpoints):
            for name in ("model", metrics.FILE):
                if (self.path / name).exists():
                    raise InputError(
                        f"{self.path} holds {name} and is no run. Choose another run_dir."
                    )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the folder's lease inside this context, so that no second job writes to it."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with Lease(self.path) as self._lease:
                try:
                    yield
                finally:
                    if self.metrics:
                        self.metrics.close()
                    # Other partial files may belong to a writer that is still at work.
                    files.remove(self.path / _FETCHED)
        finally:
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()  # This works only where a refused run left it empty.

    def find_checkpoint(self, corpus: Corpus, steps: int, fetch: bool = True) -> Checkpoint | None:
        """Find the newest whole checkpoint: here, at the mirror, or else of a branch's parent.

        It refuses one of another run.
        """
        self._run = {"recipe": self.recipe.as_stored(), "steps": steps, "id": uuid.uuid4().hex}
        self._run |= shard_record.record_of(corpus) | {"revision": REVISION}
        newest = checkpoints.newest_whole(self.checkpoints)
        if self.mirror and fetch:
            if mirrored := self.mirror.newest():
                self._mirrored_step, run = mirrored
                stored = earlier_recipe(run["recipe"], self.recipe)
                continuation.refuse_other_recipe(stored, self.recipe, self.mirror.url)
                # An older copy may lack shards that have been added since.
                if not newest or newest.state.step <= self._mirrored_step:
                    shard_record.resume(run, self._mirrored_step, corpus, self.mirror.url)
            self.mirror.check_writable()
            scratch = self.path / _FETCHED
            self._fetched = self.mirror.download(scratch, newest.state.step if newest else 0)
            newest = self._fetched or newest
        if newest is None:
            if checkpoints.listed(self.checkpoints):
                raise InputError(
                    f"Every checkpoint in {self.checkpoints} is damaged. Restore one, or choose "
                    "another run_dir."
                )
            # A best model can be older than the first checkpoint, and this run will find it again.
            record = training_record(self.path / "model") if self._keeps_best else {}
            is_early_best = "best" in record and record["step"] < record["steps"]
            if (self.path / "model").exists() and not is_early_best:
                raise InputError(
                    f"{self.path} holds a trained model and no checkpoint to go on from. Choose "
                    "another run_dir."
                )
            if not (parent := self.recipe.train.branch_from):
                return None
            self._parent = newest = continuation.parent_checkpoint(parent)
        return self._continued(newest, corpus)

    def _continued(self, checkpoint: Checkpoint, corpus: Corpus) -> Checkpoint:
        """Check that the run may go on from a checkpoint, and note in both how it does."""
        recipe, state, is_branch = self.recipe, checkpoint.state, checkpoint.is_of_parent
        where = self.mirror.url if self.mirror and self._fetched else self.path
        where = checkpoint.folder if is_branch else where
        stored = earlier_recipe(checkpoint.run["recipe"], recipe)
        continuation.refuse_other_recipe(stored, recipe, where, is_branch)
        shards = shard_record.resume(checkpoint.run, state.step, corpus, where)
        checkpoint.places, checkpoint.adds_shards = shards.places, shards.adds_shards
        steps = recipe.train.total_steps(replace(corpus, places=shards.places).samples)
        self._run |= shards.record | {"steps": steps, "revision": checkpoint.run.get("revision", 1)}
        if is_branch:
            state.anchors = continuation.cool_down(checkpoint, recipe, steps)
            return checkpoint
        continuation.check_length(checkpoint, recipe, steps, where)
        if shards.adds_shards and state.step == steps:
            raise InputError(
                f"{where} has finished its {steps:,} steps, so it would not see the added shards. "
                "Add train.lengthen=true and a longer length."
            )
        self._run["id"] = checkpoint.run.get("id") or metrics.id_by_path(self.path, recipe)
        if not self._fetched and not metrics.starts_as(self.path, checkpoint.run.get("log")):
            console.warn(f"{self.path / metrics.FILE} is not what the run wrote. It goes on.")
        return checkpoint

    def begin(self, step: int) -> None:
        """Make the folder ready to go on after `step`. This is the first write to it."""
        files.write_text(
            self.path / CONFIG_FILE, yaml.safe_dump(self._run["recipe"], sort_keys=False)
        )
        files.remove_partials(self.checkpoints)
        checkpoints.set_aside(self.checkpoints, step)
        if step == 0 and (early_best := self.path / "model").exists():
            # Its data or its length may have been other ones. Renamed, it goes whole or not at all.
            early_best.rename(self.path / f".model{files.PARTIAL}")
        if self._fetched:
            (self._fetched.folder / metrics.FILE).replace(self.path / metrics.FILE)
            with files.atomic(checkpoints.folder_of(self.checkpoints, step)) as scratch:
                self._fetched.folder.rename(scratch)
        if self.mirror and self._fetched and self._keeps_best:
            self._best_is_mirrored = self.mirror.download_model(self.path / "model")
        parent_run = run_of(self._parent.folder) if self._parent else None
        if parent_run and (log := parent_run / metrics.FILE).is_file():
            shutil.copyfile(log, self.path / metrics.FILE)
        files.remove_partials(self.path)
        self._set_damaged_model_aside()
        shard_record.announce(self._run, step)
        self.metrics = Metrics(self.path, self.recipe, step, self._run["id"])
        if self.mirror and self._mirrored_step < step and not self._parent:
            newest = checkpoints.listed(self.checkpoints)[0]
            self.mirror.upload(newest, self.metrics.path, self.recipe.train.keep_checkpoints)
        self._mirror_best()
        if step < self._run["steps"] and (best := self._stored_best()) and not self.best():
            console.warn(
                f"The evaluation is not that which chose step {best['step']:,} as the best, so "
                f"{self.path / 'model'} will be replaced. Copy it now to keep it."
            )

    def _set_damaged_model_aside(self) -> None:
        """A best model is never written again, so its damage would otherwise stay."""
        try:
            if (self.path / "model").exists():
                checked_config(self.path / "model")
        except files.NewerFormat:
            raise
        except InputError as error:
            files.remove(aside := self.path / "damaged-model")
            (self.path / "model").rename(aside)
            self._best_is_mirrored = False
            cause = str(error).partition(". Restore")[0]
            console.warn(f"{cause}. It is now {aside}, and the run writes its latest weights.")

    def log(self, line: dict[str, Any]) -> None:
        """Append a line to `metrics.jsonl` and to the dashboards."""
        assert self.metrics is not None
        self.metrics.write(line)

    def logged_bytes(self) -> int:
        """Return the length of `metrics.jsonl` so far."""
        assert self.metrics is not None
        return self.metrics.size()

    def save(
        self,
        state: State,
        spec: NetworkSpec,
        weights: dict[str, Tensor],
        optimizer: dict[str, Tensor],
        logged_bytes: int | None = None,
    ) -> None:
        """Write the checkpoint, the model and the mirror's copy, and drop older checkpoints.

        `logged_bytes` is the log's length at this step, where later steps are logged meanwhile.
        """
        assert self.metrics is not None
        self._lease.check()
        self.metrics.sync()
        run = self._run | {"network": spec.model_dump(mode="json")}
        run["log"] = metrics.fingerprint(self.path, logged_bytes)
        folder = checkpoints.save(self.checkpoints, state, run, (weights, optimizer))
        self._lease.check()  # The write may have taken minutes.
        # While steps are being skipped, the older checkpoints may be the last healthy ones.
        keep = state.step if state.skipped_in_a_row else self.recipe.train.keep_checkpoints
        checkpoints.prune(self.checkpoints, keep)
        self.save_model(state, spec, weights)
        if self.mirror:
            self._lease.check()
            self._mirror_best()
            self.mirror.upload(folder, self.metrics.path, keep, logged_bytes)

    def save_model(
        self, state: State, spec: NetworkSpec, weights: dict[str, Tensor], any_best: bool = False
    ) -> None:
        """Write `model/`, unless it holds this evaluation's best, or with `any_best` any best."""
        if self._stored_best() if any_best else self.best():
            amend_training_record(self.path / "model", self._training(state))
        else:
            training = self._training(state) | _scores(state)
            save_folder(self.path / "model", spec, network_weights(weights), training)

    def best(self) -> dict[str, Any] | None:
        """Return the metric, score and step of `model/`, if this run's evaluation kept it."""
        best = self._stored_best() if self._keeps_best else None
        # Version 1 took the digest with any signature of the data's URL.
        same = self._evaluation(), self._evaluation(with_secrets=True)
        return best if best and best["evaluation"] in same else None

    def _stored_best(self) -> dict[str, Any] | None:
        return training_record(self.path / "model").get("best")

    def _mirror_best(self) -> None:
        if self.mirror and not self._best_is_mirrored and self.best():
            self._best_is_mirrored = self.mirror.upload_model(self.path / "model")

    def offer_best(
        self, state: State, spec: NetworkSpec, weights: dict[str, Tensor], score: float
    ) -> None:
        """Write these weights to `model/` if their score is the best so far."""
        assert self.recipe.eval is not None
        if (best := self.best()) and best["score"] >= score:
            return
        self._lease.check()
        best = {"metric": self.recipe.eval.keep_best, "score": score, "step": state.step}
        # Only a checkpoint finishes a run.
        training = self._training(state) | {"step": min(state.step, self._run["steps"] - 1)}
        training |= _scores(state) | {"best": best | {"evaluation": self._evaluation()}}
        save_folder(self.path / "model", spec, network_weights(weights), training)
        self._best_is_mirrored = False
        self._mirror_best()

    def _evaluation(self, with_secrets: bool = False) -> str:
        """Return a digest that is the same for evaluations whose scores can be compared."""
        settings, ignored = self.recipe.eval, {"every", "at_start", "precision"}
        keys = settings and settings.model_dump(exclude=ignored)
        return files.digest(keys if with_secrets else redacted(keys))

    def _training(self, state: State) -> dict[str, Any]:
        return {
            "objective": self.recipe.objective.name,
            "step": state.step,
            "steps": self._run["steps"],
            "batch_size": self.recipe.train.batch_size,
            "vlp": __version__,
        }
