"""Run an evaluation: open and check the data once, then score any number of models on it."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, TypeVar

import torch

from vlp import __version__, distributed
from vlp.data.labels.segmentation_maps import MaskFolder
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import VlpError, option, redacted
from vlp.evaluate.features.distributed import DistributedExtractor, leading, portable, serve
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.metrics.paired import Outcomes
from vlp.evaluate.results import EvalResult
from vlp.evaluate.settings import TASKS, EvalSettings
from vlp.evaluate.tasks.shared.base import Opener, Task
from vlp.inference import Model
from vlp.models.network import Network
from vlp.utils import devices, files

T = TypeVar("T")

_JOIN_SECONDS = 1800
_LEADING_KEYS = ("task", "protocol", "metrics", "intervals", "samples", "rejected")


def _task_class(settings: EvalSettings) -> type[Task]:
    module, _, name = TASKS[settings.task].path.partition(":")
    return getattr(importlib.import_module(f"vlp.evaluate.tasks.{module}"), name)


@contextmanager
def _in_eval_mode(network: Network) -> Iterator[None]:
    """Switch off dropout and BatchNorm's updates in the block, and restore each module's mode."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def check_model(settings: EvalSettings, network: Network, name: str) -> None:
    """Refuse a model that cannot do the task. This is quick, so call it before opening the data."""
    with _in_eval_mode(network):
        _task_class(settings).check(settings, network, name)


def model_identity(model: Model) -> dict[str, Any]:
    """Describe a model's tower, preprocessing and weights, for a result's provenance."""
    spec = model.network.spec
    return {
        "tower": f"{spec.image.library}:{spec.image.name}",
        "pooling": spec.image.pooling,
        "preprocessing": asdict(model.view) | {"mean": spec.image.mean, "std": spec.image.std},
        "digest": model.network.digest(),
    }


class Evaluation:
    """A task with its data opened and checked, ready to score models."""

    def __init__(self, settings: EvalSettings, opener: Opener = EvalDataset) -> None:
        self.settings = settings
        self.task = _task_class(settings)(settings, opener)

    def data_identity(self) -> dict[str, Any]:
        """Describe the test and training sets, for a result's provenance.

        A set's digest depends on its names, labels, captions and file sizes, and not on its folder.
        """
        sets = {"data": self.task.test, "train": self.task.train}
        return {
            role: {"source": each.source, "images": each.available, "digest": each.fingerprint}
            for role, each in sets.items()
            if each
        }

    def inputs_digest(self) -> str:
        """Return a digest of all that the task reads: images, labels, masks, names and prompts."""
        task = self.task
        masks = [
            (str(path), path.stat().st_mtime_ns, path.stat().st_ctime_ns)
            for name in ("masks", "train_masks", "instance_masks")
            if (folder := getattr(self.settings, name))
            for path in MaskFolder(folder, option(name)).paths()
        ]
        sets = [(s.fingerprint, int(s.keys.sum())) for s in (task.test, task.train) if s]
        return files.digest(sets, masks, task.classes_as_read(), task.templates)

    def settings_on(self, device: torch.device) -> dict[str, object]:
        """Return the settings that were given, with the precision if `auto` is bf16 there."""
        precision = devices.pick_precision(self.settings.precision, device)
        return self.settings.given() | ({} if precision == "fp32" else {"precision": precision})

    def run(self, model: Model | Extractor) -> EvalResult:
        """Score a model, or the model of an extractor.

        A bare model is scored in this process alone, and its features are not cached.
        """
        return self.run_by_query(model)[0]

    def run_by_query(self, model: Model | Extractor) -> tuple[EvalResult, dict[str, Outcomes]]:
        """Do what `run` does, and also return what each query scored, for the metrics that tell."""
        if isinstance(model, Extractor):
            extractor = model
        else:
            extractor = Extractor(DistributedExtractor(model), cached=False)
        model = extractor.model
        encoded_before = extractor.encoded
        precision = devices.pick_precision(self.settings.precision, model.device)
        with (
            torch.inference_mode(False),  # The attentive probe needs gradients.
            torch.no_grad(),
            # A caller's autocast would reach the scores, and the features that are cached as fp32.
            torch.autocast(model.device.type, enabled=False),
            model.in_precision(precision),
            _in_eval_mode(model.network),
        ):
            scores: dict[str, Any] = {"image_size": model.view.size} | self.task.run(extractor)
        task, outcomes = self.settings.task, scores.pop("outcomes", {})
        scores |= {"task": task, "protocol": f"{task}/{scores['protocol']}"}
        provenance = {
            "settings": self.settings_on(model.device),
            "model": model_identity(model),
            **self.data_identity(),
            "vlp": __version__,
            "torch": str(torch.__version__),
            "device": model.device.type,
            "precision": precision,
            "ranks": extractor.team.size,
        }
        result = EvalResult(
            {key: scores[key] for key in _LEADING_KEYS} | scores,
            model=model.name,
            data=redacted(self.settings.data),
            encoded_images=extractor.encoded - encoded_before,
            provenance=redacted(provenance),
        )
        return result, outcomes


def join_launcher(device: torch.device) -> None:
    """Join the launcher's job, if there is one, and use this rank's share of the cores."""
    distributed.limit_threads()
    if distributed.RankInfo.from_environment().world > 1:
        distributed.join(device, _JOIN_SECONDS)


@contextmanager
def extracting(model: Model, cached: bool = True) -> Iterator[Extractor | None]:
    """Yield an extractor on rank 0. The other ranks encode for it, and get None when it is done."""
    join_launcher(model.device)
    if distributed.RankInfo.from_environment().rank:
        serve(model)
        yield None
    else:
        with leading(model) as team:
            yield Extractor(team, cached)


def on_all_ranks(model: Model, work: Callable[[Extractor], T], cached: bool = True) -> T:
    """Run `work` on rank 0 while the others encode for it. All get its result or its error."""

    def lead() -> T:
        with leading(model) as team:
            try:
                return work(Extractor(team, cached))
            except (VlpError, OSError):
                raise
            except Exception as error:
                if team.size == 1 or team.is_mid_round:
                    raise
                raise portable(error) from error  # Otherwise the other ranks would wait for ever.

    join_launcher(model.device)
    if distributed.rank():
        serve(model)
    return distributed.on_leader(lead)
