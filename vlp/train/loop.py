"""The one training loop. It names no method."""

import math
import time
from typing import Any

import torch

from vlp import console, ranks
from vlp.data.batch import Batch
from vlp.data.loader import load_steps
from vlp.errors import Interrupted, VlpError, first_line
from vlp.evaluate import results
from vlp.evaluate.tasks import Evaluation
from vlp.inference import Model
from vlp.models.folder import network_weights
from vlp.models.image import ImageSettings
from vlp.models.network import Network
from vlp.objectives.base import Step
from vlp.train import collapse
from vlp.train.faults import DamageWatch
from vlp.train.run_folder import RunFolder
from vlp.train.setup import Job
from vlp.train.speed import Speed
from vlp.train.update import Outcome


class Loop:
    """`folder` and `evaluation` are used on rank 0 alone."""

    def __init__(self, job: Job, folder: RunFolder, evaluation: Evaluation | None) -> None:
        self.job, self.folder, self.evaluation = job, folder, evaluation
        self.settings, self.state = job.recipe.train, job.state
        self.damage = DamageWatch(job.stream.shards, job.recipe.data.max_damaged)
        self.scores: dict[str, float] = {}
        self._saved_at = time.monotonic()
        self._collapse = collapse.CollapseWatch()

    def run(self, stop_requests: list[int]) -> None:
        job, state, settings = self.job, self.state, self.settings
        if state.step == 0 and (scores := self._evaluate()) and ranks.rank() == 0:
            self.folder.log({"step": 0} | scores)
        context = job.objective.context
        speed = Speed(settings.batch_size, job.utilisation, context.workers)
        todo, timeout = range(state.step, job.steps), job.recipe.engine.timeout
        with (
            load_steps(
                job.stream, job.layout, todo, context.device, context.workers, timeout
            ) as data,
            console.progress("training", job.steps, state.step) as bar,
        ):
            for batches in data:
                waited = {"waited": speed.microseconds_waited()}
                number = state.step + 1
                logged = number in (1, job.steps) or number % settings.log_every == 0
                step = Step(number, job.steps, settings.batch_size, logged)
                tallies = self._tallies(batches, stop=bool(stop_requests)) | waited
                outcome = job.updater.step(batches, step, state.loss_scale, tallies)
                self._count(outcome, batches)
                speed.step_done(int(batches[0].positions[0]), outcome.tallies["waited"])
                bar.advance(1, f"loss {outcome.loss:.3f}  {speed.recent:,.0f} samples/s")

                scores = self._evaluate()
                if logged or scores or not outcome.applied:
                    figures = collapse.figures(outcome.statistics)
                    self._collapse.see(figures, step)
                    self._log(outcome, figures | speed.report() | scores)
                self._refuse_divergence()
                stop = outcome.tallies["stop"] and state.step < job.steps
                if stop or outcome.tallies["save"] or self._due(settings.checkpoint_every):
                    self._save()
                if stop:
                    raise Interrupted(
                        f"Stopped on request at step {state.step:,} of {job.steps:,}, and saved. "
                        "The same command resumes."
                    )
                speed.restart()

    def _due(self, every: int | None) -> bool:
        return self.state.step == self.job.steps or bool(every and self.state.step % every == 0)

    def _tallies(self, batches: list[Batch], stop: bool) -> dict[str, int]:
        minutes = self.settings.checkpoint_minutes or math.inf
        return {
            "damaged": sum(len(batch.damage) for batch in batches),
            "cut": sum(batch.cut for batch in batches),
            "stop": stop,
            "save": time.monotonic() - self._saved_at > 60 * minutes,
        }

    def _count(self, outcome: Outcome, batches: list[Batch]) -> None:
        state = self.state
        state.step += 1
        state.damaged += outcome.tallies["damaged"]
        state.captions_cut += outcome.tallies["cut"]
        scale_was_too_high = state.loss_scale.update(outcome.applied)
        if outcome.applied:
            state.updates, state.skipped_in_a_row, state.loss = state.updates + 1, 0, outcome.loss
        elif not scale_was_too_high:
            state.skipped_in_a_row += 1
            console.warn(f"Step {state.step:,} is skipped: its loss or gradient is not finite.")
        if outcome.tallies["damaged"]:
            own = [damage for batch in batches for damage in batch.damage]
            self.damage.report(own, state.damaged, state.step * self.settings.batch_size)

    def _refuse_divergence(self) -> None:
        # At the end no later step can show that the weights are sound, so two are enough.
        most = self.settings.max_skipped
        if self.state.skipped_in_a_row >= (min(2, most) if self._due(None) else most):
            raise VlpError(
                f"The loss or its gradient was not finite for {self.state.skipped_in_a_row} steps "
                f"in a row, up to step {self.state.step:,}. Lower optimizer.lr or set "
                "optimizer.clip_norm, in a new run_dir."
            )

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
        if ranks.rank() == 0:
            self.folder.log(line | extra)

    def _save(self) -> None:
        engine, spec = self.job.engine, self.job.objective.network.spec
        weights, optimizer = engine.weights(), engine.optimizer_state()
        ranks.on_leader(lambda: self.folder.save(self.state, spec, weights, optimizer))
        self._saved_at = time.monotonic()

    def _evaluate(self) -> dict[str, Any]:
        """When it is due. It works on a copy of the weights, so that it cannot touch the run."""
        settings = self.job.recipe.eval
        if not (settings and (self._due(settings.every) if self.state.step else settings.at_start)):
            return {}
        objective, weights = self.job.objective, self.job.engine.weights()

        def score() -> dict[str, float] | str:
            assert self.evaluation is not None
            try:
                spec, sized = objective.network.spec, ImageSettings(size=settings.image_size)
                network = Network.from_weights(spec, network_weights(weights), sized)
                model = Model(network, objective.context.device, str(self.folder.path))
                result = self.evaluation.run(model)
                results.keep_with_run(self.folder.path, result | {"step": self.state.step})
                if settings.keep_best and settings.keep_best not in result["metrics"]:
                    return f"its data gives no {settings.keep_best}"
                return result["metrics"]
            except (VlpError, OSError, torch.OutOfMemoryError) as error:
                return first_line(error)

        found = ranks.on_leader(score)
        self.scores = {} if isinstance(found, str) else found
        if isinstance(found, str):
            console.warn(f"Training goes on, but its evaluation failed: {found}.")
            return {"eval_error": found}
        if settings.keep_best:
            score_now, spec = found[settings.keep_best], objective.network.spec
            ranks.on_leader(lambda: self.folder.offer_best(self.state, spec, weights, score_now))
        listed = ", ".join(f"{name} {value:.1%}" for name, value in found.items())
        console.note(f"Step {self.state.step:,}: {listed}")
        return {f"eval/{name}": value for name, value in found.items()}
