"""`vlp eval`: open and check the data once, then score any number of models on it."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from vlp import __version__, distributed
from vlp.data.labels.segmentation_maps import MaskFolder
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.evaluate.features.distributed import DistributedExtractor, leading, serve
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.settings import TASKS, EvalSettings
from vlp.evaluate.tasks.shared.base import Opener, Task
from vlp.inference import Model
from vlp.models.network import Network
from vlp.utils import devices, files

_JOIN_SECONDS = 1800
_FIRST = ("task", "protocol", "metrics", "intervals", "samples", "rejected")


def _task_class(settings: EvalSettings) -> type[Task]:
    module, _, name = TASKS[settings.task].path.partition(":")
    return getattr(importlib.import_module(f"vlp.evaluate.tasks.{module}"), name)


def check_model(settings: EvalSettings, network: Network, name: str) -> None:
    """Quick, and so done before the data is opened."""
    was_training = [module.training for module in network.modules()]
    try:
        _task_class(settings).check(settings, network.eval(), name)
    finally:
        for module, mode in zip(network.modules(), was_training, strict=True):
            module.training = mode


def model_identity(model: Model) -> dict[str, Any]:
    spec = model.network.spec
    return {
        "tower": f"{spec.image.library}:{spec.image.name}",
        "pooling": spec.image.pooling,
        "preprocessing": asdict(model.view) | {"mean": spec.image.mean, "std": spec.image.std},
        "digest": model.network.digest(),
    }


class Evaluation:
    def __init__(self, settings: EvalSettings, opener: Opener = EvalDataset) -> None:
        self.settings, self.task = settings, _task_class(settings)(settings, opener)

    def data_identity(self) -> dict[str, Any]:
        """The same for the same names, labels, captions and file sizes, wherever they are."""
        sets = {"data": self.task.test, "train": self.task.train}
        return {
            role: {"source": each.source, "images": each.available, "digest": each.fingerprint}
            for role, each in sets.items()
            if each
        }

    def inputs_digest(self) -> str:
        """Changes with all that is read: images, labels, masks, names and templates."""
        settings, task = self.settings, self.task
        folders = filter(None, (settings.masks, settings.train_masks, settings.instance_masks))
        masks = [
            (str(path), path.stat().st_mtime_ns, path.stat().st_ctime_ns)
            for folder in folders
            for path in MaskFolder(folder, "--masks").paths()
        ]
        sets = [(s.fingerprint, int(s.keys.sum())) for s in (task.test, task.train) if s]
        return files.digest(sets, masks, task.classes_as_read(), task.templates)

    def settings_on(self, device: torch.device) -> dict[str, object]:
        """The settings that were given, and the precision too where `auto` is bf16 there."""
        precision = devices.pick_precision(self.settings.precision, device)
        return self.settings.given() | ({} if precision == "fp32" else {"precision": precision})

    def run(self, model: Model | Extractor) -> dict[str, Any]:
        """A bare model is scored in this process alone, and its features are not kept."""
        extractor = (
            model
            if isinstance(model, Extractor)
            else Extractor(DistributedExtractor(model), cached=False)
        )
        model, encoded_before, task = extractor.model, extractor.encoded, self.settings.task
        precision = devices.pick_precision(self.settings.precision, model.device)
        # A caller's own autocast would reach the scores, and the cached features of fp32.
        uncast = torch.autocast(model.device.type, enabled=False)
        with torch.no_grad(), uncast, model.in_precision(precision):
            found = {"image_size": model.view.size} | self.task.run(extractor)
        found |= {"task": task, "protocol": f"{task}/{found['protocol']}"}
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
        return (
            {name: found[name] for name in _FIRST}
            | found
            | {
                "model": model.name,
                "data": self.settings.data,
                "encoded_images": extractor.encoded - encoded_before,
                "provenance": provenance,
            }
        )


@contextmanager
def extracting(model: Model, cached: bool = True) -> Iterator[Extractor | None]:
    """Rank 0 gets the extractor. The other ranks work for it, and get None once it has done."""
    place = distributed.RankInfo.from_environment()
    if place.local_world > 1:
        torch.set_num_threads(place.cores)
    if place.world > 1:
        distributed.join(model.device, _JOIN_SECONDS)
    if place.rank:
        serve(model)
        yield None
    else:
        with leading(model) as team:
            yield Extractor(team, cached)
