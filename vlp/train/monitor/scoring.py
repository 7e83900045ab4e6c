"""Evaluation during training: all ranks score a copy of the weights, and a failure is no error."""

import gc
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from vlp import distributed
from vlp.errors import VlpError, first_line
from vlp.evaluate import results
from vlp.evaluate.features.distributed import leading, portable, serve
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.runner import Evaluation
from vlp.inference import Model
from vlp.models.image.encoder import ImageSettings
from vlp.models.io.model_folder import network_weights
from vlp.models.network import Network, NetworkSpec
from vlp.train.recipe import PeriodicEval
from vlp.utils import devices


@dataclass(frozen=True)
class Verdict:
    """An evaluation's metrics, which every rank gets, or why there are none."""

    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


@dataclass
class Scorer:
    """The evaluation of a run's weights. Rank 0 has the `evaluation`, and deals out its images."""

    settings: PeriodicEval
    evaluation: Evaluation | None
    device: torch.device
    run_dir: Path
    caches: bool = False
    """Whether the image features are kept, as is worth it for a frozen tower."""

    def score(self, spec: NetworkSpec, weights: dict[str, Tensor], step: int) -> Verdict:
        """Evaluate a copy of the weights. Every rank calls this with the whole weights."""
        with devices.kept_generators():
            verdict = self._score(spec, weights, step)
        if verdict.failure:
            # A traceback's cycles would keep the copy's device memory from the next step.
            gc.collect()
        return verdict

    def _score(self, spec: NetworkSpec, weights: dict[str, Tensor], step: int) -> Verdict:
        try:
            with distributed.together():
                model = self._model(spec, weights)
        except (VlpError, OSError) as error:
            return Verdict(failure=first_line(error))
        if distributed.rank():
            serve(model)
        return distributed.on_leader(lambda: self._lead(model, step))

    def _model(self, spec: NetworkSpec, weights: dict[str, Tensor]) -> Model:
        try:
            sized = ImageSettings(size=self.settings.image_size)
            network = Network.from_weights(
                spec, network_weights(weights), sized, spec.tower_modules
            )
            return Model(network, self.device, str(self.run_dir))
        except Exception as error:  # Memory runs out in several ways, and on any rank.
            raise portable(error) from error

    def _lead(self, model: Model, step: int) -> Verdict:
        assert self.evaluation is not None
        with leading(model) as helpers:
            try:
                result = self.evaluation.run(Extractor(helpers, cached=self.caches))
                results.keep_with_run(self.run_dir, result | {"step": step})
            except Exception as error:
                if helpers.is_mid_round:  # A rank is lost, so training cannot go on either.
                    raise
                return Verdict(failure=first_line(portable(error)))
        keep_best = self.settings.keep_best
        if keep_best and keep_best not in result["metrics"]:
            return Verdict(failure=f"its data gives no {keep_best}")
        return Verdict(result["metrics"])
