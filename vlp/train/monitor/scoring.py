"""Evaluation during training: all ranks score a copy of the weights, and a failure is no error."""

import gc
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from vlp import distributed
from vlp.errors import VlpError, first_line
from vlp.evaluate import results
from vlp.evaluate.features.distributed import leading, portable, serve
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.features.locked_tokens import reusing_tokens
from vlp.evaluate.panel import PeriodicEval
from vlp.evaluate.runner import Evaluation
from vlp.inference import Model
from vlp.models.image.encoder import ImageSettings
from vlp.models.io.model_folder import network_weights
from vlp.models.network import Network, NetworkSpec
from vlp.utils import devices


@dataclass(frozen=True)
class Verdict:
    """An evaluation's metrics, which every rank gets, or why there are none."""

    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


@dataclass
class Scorer:
    """The evaluation of a run's weights. Rank 0 has the `evaluations`, and deals out the images."""

    settings: PeriodicEval
    evaluations: Mapping[str, Evaluation]
    """Each set's evaluation, by the prefix of its metrics."""
    device: torch.device
    run_dir: Path
    caches: bool = False
    """Whether the image features are kept, as is worth it for a frozen tower."""
    locked: Collection[str] = ()
    """The tower's locked parameters, if what its first blocks give is worth keeping."""

    def score(self, spec: NetworkSpec, weights: dict[str, Tensor], step: int) -> Verdict:
        """Evaluate a copy of the weights. Every rank calls this with the whole weights."""
        scores: dict[str, float] = {}
        for prefix, settings in self.settings.by_prefix().items():
            with devices.kept_generators():
                verdict = self._score(spec, weights, step, prefix, settings.image_size)
            if verdict.failure:
                # A traceback's cycles would keep the copy's device memory from the next step.
                gc.collect()
                return verdict
            scores |= {prefix + name: score for name, score in verdict.metrics.items()}
        for needed in filter(None, [self.settings.keep_best, *self.settings.margins()]):
            if needed not in scores:
                return Verdict(failure=f"its data gives no {needed}")
        return Verdict(scores)

    def _score(
        self,
        spec: NetworkSpec,
        weights: dict[str, Tensor],
        step: int,
        prefix: str,
        size: int | None,
    ) -> Verdict:
        try:
            with distributed.together():
                model = self._model(spec, weights, size)
        except (VlpError, OSError) as error:
            return Verdict(failure=first_line(error))
        with reusing_tokens(model, self.locked):
            if distributed.rank():
                serve(model)
            return distributed.on_leader(lambda: self._lead(model, self.evaluations[prefix], step))

    def _model(self, spec: NetworkSpec, weights: dict[str, Tensor], size: int | None) -> Model:
        try:
            network = Network.from_weights(
                spec, network_weights(weights), ImageSettings(size=size), spec.tower_modules
            )
            return Model(network, self.device, str(self.run_dir))
        except Exception as error:  # Memory runs out in several ways, and on any rank.
            raise portable(error) from error

    def _lead(self, model: Model, evaluation: Evaluation, step: int) -> Verdict:
        with leading(model) as helpers:
            try:
                result = evaluation.run(Extractor(helpers, cached=self.caches))
                results.keep_with_run(self.run_dir, result | {"step": step})
            except Exception as error:
                if helpers.is_mid_round:  # A rank is lost, so training cannot go on either.
                    raise
                return Verdict(failure=first_line(portable(error)))
        return Verdict(result["metrics"])
