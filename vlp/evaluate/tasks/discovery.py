"""Unsupervised object discovery, from slots, concepts, or k-means on an image's patches."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vlp.data.labels import segmentation_maps
from vlp.data.labels.legend import VOID
from vlp.data.labels.segmentation_maps import CLASS_MEMBER, CROWD, INSTANCE_MEMBER
from vlp.data.limits import BadSample
from vlp.data.sources.catalog import Entry
from vlp.data.sources.entry_masks import from_outlines, read_mask
from vlp.errors import InputError, option
from vlp.evaluate.features.extractor import Extractor, Selection
from vlp.evaluate.metrics import intervals
from vlp.evaluate.metrics.paired import Outcomes
from vlp.evaluate.settings import METRICS, EvalSettings
from vlp.evaluate.tasks.shared import masks
from vlp.evaluate.tasks.shared.base import Opener, PatchTask
from vlp.models.network import Network
from vlp.prediction import upsampled_best
from vlp.utils import console
from vlp.utils.arithmetic import ceil_div

CLUSTERS = 6
_ROUNDS = 50
_MASS = 0.99
_NO_OBJECT = BadSample("no object", "its mask holds nothing but background and void")


def k_means(patches: Tensor, clusters: int) -> Tensor:
    """Cluster patches by spherical k-means from a seeded k-means++ start, as one-hot rows."""
    x = F.normalize(patches, dim=1)
    generator = torch.Generator().manual_seed(0)
    centres = x[torch.randint(len(x), (1,), generator=generator)]
    for _ in range(clusters - 1):
        far = (1 - x @ centres.T).amin(1).clamp_min(1e-12)
        centres = torch.cat([centres, x[torch.multinomial(far, 1, generator=generator)]])
    members = torch.zeros(len(x), clusters)
    for _ in range(_ROUNDS):
        before = members
        members = F.one_hot((x @ centres.T).argmax(1), clusters).float()
        if torch.equal(before, members):
            break
        centres = F.normalize(members.T @ x, dim=1)
    return members


def fixed_grid(cells: int, side: int) -> Tensor:
    """Return one-hot rows that part a square of `side` x `side` into `cells` x `cells`."""
    bands = torch.arange(side) * cells // side
    return F.one_hot((bands[:, None] * cells + bands).flatten()).float()


def _table(truth: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the true values, and the contingency table of true against predicted values."""
    (values, rows), (others, columns) = (
        np.unique(e, return_inverse=True) for e in (truth, predicted)
    )
    shared = np.bincount(rows * len(others) + columns, minlength=len(values) * len(others))
    return values, shared.reshape(len(values), -1).astype(float)


def object_ious(truth: np.ndarray, predicted: np.ndarray, background: int | None) -> np.ndarray:
    """Return the IoU of each true object with each predicted mask. Pass no void pixels."""
    values, shared = _table(truth, predicted)
    ious = shared / (shared.sum(1, keepdims=True) + shared.sum(0) - shared)
    return ious[values != background]


def matched_iou(ious: np.ndarray) -> float:
    """Return the mean IoU under a one-to-one matching. An object that is left over scores 0."""
    return float(ious[linear_sum_assignment(ious, maximize=True)].sum() / len(ious))


def adjusted_rand_index(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Return the adjusted Rand index (ARI) of two labellings of the same pixels."""
    shared = _table(truth, predicted)[1]
    both, rows, columns, every = (
        (each * (each - 1) / 2).sum()
        for each in (shared, shared.sum(1), shared.sum(0), shared.sum())
    )
    expected = rows * columns / max(1.0, every)
    denominator = (rows + columns) / 2 - expected
    return float((both - expected) / denominator) if abs(denominator) > 1e-9 * every else 1.0


def jaccard(shares: Tensor, objects: np.ndarray) -> float:
    """Return SlotMIM's Jaccard index of (cells, masks) shares and (objects, H, W) booleans."""
    side = round(len(shares) ** 0.5)
    shares = shares[:, shares.sum(0) > 1].T
    if not len(shares):
        return 0.0
    rising, order = (shares / shares.sum(1, keepdim=True)).sort(1)
    kept = torch.zeros_like(shares).scatter_(1, order, (rising.cumsum(1) > 1 - _MASS).float())
    cells = segmentation_maps.resized(
        np.arange(side * side).reshape(side, side), objects.shape[1]
    ).ravel()
    inside = np.stack([np.bincount(cells, each.ravel(), side * side) for each in objects])
    shared = inside @ kept.double().numpy().T
    sizes = kept.double().numpy() @ np.bincount(cells, minlength=side * side)
    return float((shared / (inside.sum(1, keepdims=True) + sizes - shared)).max(1).mean())


def score_image(
    shares: Tensor,
    classes: np.ndarray,
    instances: np.ndarray,
    void: set[int],
    background: int | None,
) -> list[float]:
    """Return one image's scores, in the order of the task's metrics."""
    valid = ~np.isin(classes, list(void)) & ~np.isin(instances, [VOID, CROWD])
    inside = valid & (classes != background) & (instances != background)
    if not inside.any():
        raise _NO_OBJECT
    side = round(len(shares) ** 0.5)
    predicted = upsampled_best(shares.T.unflatten(1, (side, side)), classes.shape)
    ious, class_ious = (
        object_ious(e[valid], predicted[valid], background) for e in (instances, classes)
    )
    return [
        matched_iou(ious),
        float(ious.max(1).mean()),
        float(class_ious.max(1).mean()),
        adjusted_rand_index(instances[inside], predicted[inside]),
        jaccard(shares, classes == np.unique(classes[inside])[:, None, None]),
    ]


class Discovery(PatchTask):
    """The `discovery` task, which scores how well groups of patches match the true objects."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        entries = masks.with_masks(self.test.entries, settings.masks, option("masks"), CLASS_MEMBER)
        self.entries = masks.with_masks(
            entries, settings.instance_masks, option("instance_masks"), INSTANCE_MEMBER
        )
        has_files = settings.masks or settings.instance_masks
        self.outlined = not has_files and all("instances" in e.extras for e in self.entries)
        if not self.outlined:
            masks.need_masks(self.entries, self.test.source, settings.masks, option("masks"))
        self.has_instances = self.outlined or any(
            INSTANCE_MEMBER in e.members for e in self.entries
        )
        if settings.instance_masks and not self.has_instances:
            raise InputError(f"No file in {settings.instance_masks} has the name of an image.")
        self.background = None if settings.background == "none" else settings.background or 0

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse `last_blocks` for slots or concepts, which read one block."""
        super().check(settings, network, name)
        if settings.last_blocks and not settings.clusters and (network.slots or network.concepts):
            raise InputError(
                f"The slots or concepts of {name} read one block. Add {option('clusters', 'N')}."
            )

    def _truth(self, entry: Entry, size: int) -> list[np.ndarray]:
        if self.outlined:
            maps = from_outlines(entry)
        else:
            classes = read_mask(entry)
            maps = (
                classes,
                read_mask(entry, INSTANCE_MEMBER) if self.has_instances else classes,
            )
        return [segmentation_maps.resized(each, size) for each in maps]

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Group each image's patches, and return the mean of the images' scores."""
        model = extractor.model
        clusters, grid = self.settings.clusters, self.settings.grid
        learned_groups = None if clusters else model.network.slots or model.network.concepts
        view, side = self.square_view(model)
        clusters = min(clusters or CLUSTERS, side * side)
        test = extractor.encode(Selection(self.test), self.readout(self.settings), view)
        void = masks.ignored_values(self.settings)
        # The Jaccard index leaves out a mask of one patch, so a cell gets at least four.
        fixed = fixed_grid(grid, grid * max(2, ceil_div(side, grid))) if grid else None
        by_image = []
        problems = {}
        with console.progress("scoring images", len(test.rows)) as bar:
            for place, index in enumerate(test.selection.indices):
                patches = test.rows[place : place + 1]
                if fixed is not None:
                    shares = fixed
                elif learned_groups:
                    shares = learned_groups.assignments(patches.to(model.device))[0].cpu()
                else:
                    shares = k_means(patches[0], clusters)
                try:
                    classes, instances = self._truth(self.entries[index], view.size)
                    by_image.append(score_image(shares, classes, instances, void, self.background))
                except BadSample as problem:
                    problems[place] = problem
                bar.advance()
        selection = test.selection.without(problems)
        by_metric = dict(zip(METRICS["discovery"], np.transpose(by_image), strict=True))
        learned = "slots" if model.network.slots else "concepts"
        protocol = "grid" if grid else learned if learned_groups else "k-means"
        return {
            "protocol": protocol,
            "metrics": {name: float(values.mean()) for name, values in by_metric.items()},
            "intervals": {name: intervals.of_mean(values) for name, values in by_metric.items()},
            "outcomes": {name: Outcomes.of_mean(values) for name, values in by_metric.items()},
            **selection.counts(),
            **({"clusters": clusters} if protocol == "k-means" else {}),
            "objects": "instances" if self.has_instances else "classes",
            "background": self.background,
            "ignored_values": sorted(void),
            "image_size": view.size,
        }
