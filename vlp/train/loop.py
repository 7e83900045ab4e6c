"""The training loop, which is the same for every method."""

import math
import time
from collections.abc import Iterator, Mapping
from copy import deepcopy
from datetime import timedelta
from typing import Any

from torch import Tensor

from vlp import distributed
from vlp.data.batch import Batch
from vlp.data.loader import load_steps
from vlp.data.shards import retries
from vlp.errors import Interrupted, VlpError
from vlp.evaluate.runner import Evaluation
from vlp.models.image.locking import is_locked
from vlp.objectives.base import Step
from vlp.train.calibration import calibrated
from vlp.train.monitor import collapse, start_scores
from vlp.train.monitor.faults import DamageWatch
from vlp.train.monitor.scoring import Scorer
from vlp.train.monitor.speed import Speed
from vlp.train.setup import Job
from vlp.train.step.update import Outcome
from vlp.train.storage.run_folder import RunFolder
from vlp.train.storage.writer import BackgroundWriter, Snapshot
from vlp.utils import console, host

# A download, the spans beside it and a second download may each meet the same outage.
_OUTAGES_IN_A_WAIT = 3


class Loop:
    """The loop runs a job's steps, and logs, evaluates and saves.

    Only rank 0 has an `evaluation`, and the `others` of any further sets by their prefixes.
    """

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        evaluation: Evaluation | None,
        others: Mapping[str, Evaluation] | None = None,
    ) -> None:
        self.job = job
        self.folder = folder
        self.evaluations = {"": evaluation, **(others or {})} if evaluation else {}
        self.settings = job.recipe.train
        self.state = job.state
        self.damage = DamageWatch(job.stream.shards, job.recipe.data.max_damaged)
        self.scores: dict[str, float] = {}
        self._writer = BackgroundWriter(folder)
        self._saved_at = time.monotonic()
        self._saved_step = job.state.step
        self._collapse = collapse.CollapseWatch(job.objective.collapse_signs)

    def run(self, stop_requests: list[int], saves_first: bool = False) -> None:
        """Train to the last step. However it ends, a save in flight is finished first.

        A branch `saves_first`, so that it no longer needs its parent's checkpoint.
        """
        with self._writer, host.replaced(retries, "stop_requests", stop_requests):
            if saves_first:
                self._save(None, checkpoint=True)
                self._writer.wait()
            if self.state.step == 0 and self._evaluation_is_due():
                self._evaluate_start()
            start_scores.keep_comparable(self.state, self.job.recipe.eval)
            self._train(stop_requests)
            self._writer.wait()

    def _train(self, stop_requests: list[int]) -> None:
        job = self.job
        state = self.state
        settings = self.settings
        context = job.objective.context
        speed = Speed(settings.batch_size, job.utilisation, context.workers)
        todo = range(state.step, job.steps)
        is_remote = job.stream.is_remote
        timeout = job.recipe.engine.timeout + is_remote * _OUTAGES_IN_A_WAIT * retries.patience()
        with (
            load_steps(
                job.stream, job.layout, todo, context.device, context.workers, timeout
            ) as data,
            console.progress("training", job.steps, state.step) as bar,
        ):
            for batches in self._or_save(data, len(todo), timeout) if is_remote else data:
                waited = {"waited": speed.microseconds_waited()}
                number = state.step + 1
                logged = number in (1, job.steps) or number % settings.log_every == 0
                step = Step(number, job.steps, settings.batch_size, logged)
                tallies = self._tallies(batches, stop=bool(stop_requests)) | waited
                outcome = job.updater.step(batches, step, state.loss_scale, tallies)
                if outcome.tallies["write_failed"]:
                    self._writer.wait()  # This raises rank 0's error on every rank.
                self._count(outcome)
                self._report_damage(outcome, batches)
                speed.step_done(int(batches[0].positions[0]), outcome.tallies["waited"])
                rate = console.rate_text(speed.recent)
                bar.advance(1, f"loss {outcome.loss:.3f}  {rate} samples/s")
                self._end_step(outcome, step, logged, speed)
                speed.restart()

    def _or_save(
        self, data: Iterator[list[Batch]], steps: int, timeout: float
    ) -> Iterator[list[Batch]]:
        """Yield each step's batches once every rank has its own. If one cannot, all save and stop.

        Only remote shards are worth this collective, since a disk does not come back by itself.
        """
        for _ in range(steps):
            try:
                with (
                    distributed.control_timeout(timedelta(seconds=timeout)),
                    distributed.together(),
                ):
                    batches = next(data)
            except (VlpError, OSError):
                if self.state.step > self._saved_step:
                    self._save(None, checkpoint=True)
                    self._writer.wait()
                    console.note(f"The run is saved after step {self.state.step:,}.")
                raise
            yield batches

    def _evaluate_start(self) -> None:
        weights = self._copy_weights(every_rank=True)
        self._writer.log({"step": 0} | self._evaluate(weights))
        self._save(weights, checkpoint=False)
        # The loader forks its workers next, and no thread may hold a lock at that moment.
        self._writer.wait()

    def _end_step(self, outcome: Outcome, step: Step, logged: bool, speed: Speed) -> None:
        """Evaluate, log, save and stop, each where it is due."""
        job = self.job
        state = self.state
        weights = self._copy_weights(every_rank=True) if self._evaluation_is_due() else None
        scores = {} if weights is None else self._evaluate(weights)
        if logged or scores or not outcome.applied:
            figures = collapse.figures(outcome.statistics)
            self._collapse.see(figures, step)
            self._log(outcome, figures | speed.report() | scores)

        diverged = self._has_diverged()
        stop = outcome.tallies["stop"] and state.step < job.steps
        due = bool(stop or outcome.tallies["save"]) or self._due(self.settings.checkpoint_every)
        self._save(weights, checkpoint=due and not diverged)
        if diverged or stop:
            # Every rank waits, because a launcher kills rank 0 soon after another rank exits.
            self._writer.wait()
        if diverged:
            raise VlpError(
                f"The loss or its gradient was not finite for {state.skipped_in_a_row} steps "
                f"in a row, up to step {state.step:,}. Lower optimizer.lr or set "
                "optimizer.clip_norm, in a new run_dir."
            )
        if stop:
            raise Interrupted(
                f"Stopped on request at step {state.step:,} of {job.steps:,}, and saved. "
                "The same command resumes."
            )

    def _due(self, every: int | None) -> bool:
        return self.state.step == self.job.steps or bool(every and self.state.step % every == 0)

    def _tallies(self, batches: list[Batch], stop: bool) -> dict[str, int]:
        minutes = self.settings.checkpoint_minutes or math.inf
        return {
            "damaged": sum(len(batch.damage) for batch in batches),
            "cut": sum(batch.cut for batch in batches),
            "stop": stop,
            "save": time.monotonic() - self._saved_at > 60 * minutes,
            "write_failed": self._writer.has_failed,
        }

    def _count(self, outcome: Outcome) -> None:
        state = self.state
        state.step += 1
        state.scores = {}
        state.damaged += outcome.tallies["damaged"]
        state.captions_cut += outcome.tallies["cut"]
        scale_was_too_high = state.loss_scale.update(outcome.applied)
        if outcome.applied:
            state.updates += 1
            state.skipped_in_a_row = 0
            state.loss = outcome.loss
        elif not scale_was_too_high:
            state.skipped_in_a_row += 1
            console.warn(f"Step {state.step:,} is skipped: its loss or gradient is not finite.")

    def _report_damage(self, outcome: Outcome, batches: list[Batch]) -> None:
        if not outcome.tallies["damaged"]:
            return
        local_damage = [damage for batch in batches for damage in batch.damage]
        samples = self.state.step * self.settings.batch_size
        try:
            self.damage.report(local_damage, self.state.damaged, samples)
        except VlpError:  # All ranks raise it, so all can wait for the save in flight.
            self._writer.wait()
            raise

    def _has_diverged(self) -> bool:
        # At the end no later step can show that the weights are sound, so two are enough.
        most = self.settings.max_skipped
        return self.state.skipped_in_a_row >= (min(2, most) if self._due(None) else most)

    def _log(self, outcome: Outcome, extra: dict[str, Any]) -> None:
        state = self.state
        line: dict[str, Any] = {
            "step": state.step,
            "loss": outcome.loss,
            "lr": outcome.learning_rate,
            "grad_norm": outcome.gradient_norm,
            "samples": state.step * self.settings.batch_size,
            "damaged": state.damaged,
            "captions_cut": state.captions_cut,
        }
        if len(outcome.losses) > 1:
            line |= {f"loss/{name}": value for name, value in outcome.losses.items()}
        if state.loss_scale.dynamic:
            line["loss_scale"] = state.loss_scale.value
        if not outcome.applied:
            line["skipped"] = True
        self._writer.log(line | extra)

    def _copy_weights(self, every_rank: bool = False) -> dict[str, Tensor]:
        """Copy the weights to the host. It waits for the last save, so only one copy is held."""
        self._writer.wait()
        return calibrated(self.job.objective, self.job.engine.weights(every_rank))

    def _save(self, evaluated: dict[str, Tensor] | None, checkpoint: bool) -> None:
        """Start to write a checkpoint, and the weights just `evaluated` if they are the best."""
        settings = self.job.recipe.eval
        score = None
        if evaluated is not None and settings and self.scores:
            is_allowed = start_scores.allows(settings, self.scores, self.state.start_scores)
            score = self.scores[settings.keep_best] if settings.keep_best and is_allowed else None
        if not checkpoint and score is None:
            return
        weights = self._copy_weights() if evaluated is None else evaluated
        optimizer = self.job.engine.optimizer_state() if checkpoint else None
        spec = self.job.objective.network.spec
        self._writer.start(Snapshot(deepcopy(self.state), spec, weights, optimizer, score))
        if checkpoint:
            self._saved_at = time.monotonic()
            self._saved_step = self.state.step

    def _evaluation_is_due(self) -> bool:
        if (settings := self.job.recipe.eval) is None:
            return False
        return self._due(settings.every) if self.state.step else settings.scores_start

    def _evaluate(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        """Score a copy of the weights, and return what the log gets."""
        objective = self.job.objective
        settings = self.job.recipe.eval
        assert settings is not None
        device, is_frozen = objective.context.device, is_locked(objective.network.image)
        scorer = Scorer(settings, self.evaluations, device, self.folder.path, is_frozen)
        if objective.inputs.features and not is_frozen:
            tower = objective.network.image.named_parameters()
            scorer.locked = {name for name, parameter in tower if not parameter.requires_grad}
        verdict = scorer.score(objective.network.spec, weights, self.state.step)
        self.scores = self.state.scores = verdict.metrics
        if self.state.step == 0:
            start_scores.note(self.state, settings, self.scores)
        if verdict.failure:
            console.warn(f"Training goes on, but its evaluation failed: {verdict.failure}.")
            return {"eval_error": verdict.failure}
        listed = ", ".join(f"{name} {value:.1%}" for name, value in self.scores.items())
        console.note(f"Step {self.state.step:,}: {listed}")
        return {f"eval/{name}": value for name, value in self.scores.items()}
