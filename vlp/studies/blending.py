"""`blend`: interpolate between a model and its fine-tuned self (WiSE-FT), and score the mixes.

Paper: Robust fine-tuning of zero-shot models, https://arxiv.org/abs/2109.01903.
"""

import os
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from vlp import __version__, distributed
from vlp.config import recipe_files
from vlp.config.settings import validated
from vlp.errors import InputError, abbreviated, option
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.features.locked_tokens import equal_parameters, reusing_tokens
from vlp.evaluate.panel import PeriodicEval, named_scores, open_sets
from vlp.evaluate.runner import join_launcher, on_all_ranks
from vlp.inference import LoadOptions, Model, ModelLike, as_model
from vlp.models.io.model_folder import run_of, save_folder, training_record
from vlp.models.io.weights import named_tensors
from vlp.studies.results import BlendResult
from vlp.tools.run_data import recipe_of
from vlp.utils import console, host
from vlp.utils.arguments import check_share

MIXES = (0.25, 0.5, 0.75)
_USUAL_MIX = 0.5
_TOWERS = ("image.", "joint.text.", "joint.projection.")


@host.library_call()
def blend(
    start: ModelLike,
    tuned: ModelLike,
    overrides: recipe_files.Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    mixes: float | Sequence[float] | None = None,
    **load_options: Unpack[LoadOptions],
) -> BlendResult:
    """Score mixes of two models' weights on the sets of the tuned run, and keep the best.

    Args:
        start: The model that the run began from.
        tuned: The run, or its model. Its `eval` section names the sets and chooses the mix.
        overrides: Changes to that section, as in `{"eval.data": "shards/val"}`.
        out: The folder for the chosen mix. Without it, the mixes are only scored.
        mixes: The tuned model's shares. By default 0.25, 0.5 and 0.75 are tried beside both ends.
            A single share is the one that is kept.
        load_options: The keywords of `vlp.load`.
    """
    shares = sorted({*([mixes] if isinstance(mixes, float | int) else mixes or ())})
    for share in shares:
        check_share("mixes", share)
    folder = Path(out).expanduser() if out else None
    settings = _evaluation_of(tuned, overrides)
    _check_out(folder, settings, shares)
    end = as_model(tuned, **load_options)
    size: Any = {} if isinstance(start, Model) else {"image_size": end.network.image.spec.size}
    begin = as_model(start, **load_options | size)
    mixer = _Mixer(begin, end)
    _warn_unless_its_start(begin.name, end.name)
    join_launcher(end.device)
    scores = _scored(mixer, sorted({0, *(shares or MIXES), 1}), settings) if settings else {}
    if len(shares) != 1 and not (settings and settings.keep_best):
        console.note("No eval.keep_best chooses a mix, so it is the one nearest to a half.")
    chosen = shares[0] if len(shares) == 1 else _best(scores, settings)
    if folder:
        record = {"objective": "blend", "mix": chosen, "vlp": __version__}
        kept = {"start_scores": scores.get(0, {}), "scores": scores.get(chosen, {})}
        weights = {name: t.cpu().contiguous() for name, t in mixer.weights(chosen).items()}
        distributed.on_leader(lambda: save_folder(folder, end.network.spec, weights, record | kept))
    rows = [
        {
            "mix": share,
            "metrics": each,
            "fallen": settings.fallen(each, scores[0]) if settings else [],
        }
        for share, each in scores.items()
    ]
    best_by = settings and settings.keep_best
    return BlendResult(mix=chosen, mixes=rows, best_by=best_by, out=folder and str(folder))


def _evaluation_of(tuned: ModelLike, overrides: recipe_files.Overrides) -> PeriodicEval | None:
    run = run_of(Path(tuned.name if isinstance(tuned, Model) else tuned))
    section = run and recipe_of(run).get("eval")
    tree = recipe_files.override({"eval": section} if section else {}, overrides)
    if others := sorted(tree.keys() - {"eval"}):
        raise InputError(f"A blend takes only keys of `eval`, and not {others[0]}. Leave it out.")
    if not tree.get("eval"):
        return None
    settings = validated(PeriodicEval, tree["eval"], "eval.")
    if any(each.image_size for each in settings.by_prefix().values()):
        raise InputError("A blend is scored at the model's own size. Set image_size to null.")
    return settings


def _warn_unless_its_start(start: str, tuned: str) -> None:
    def origin(name: str) -> Any:
        run = run_of(Path(name))
        return run and recipe_of(run).get("init_from")

    def is_same(first: str | None, second: str) -> bool:
        places = (run_of(Path(name)) or Path(name).resolve() for name in (first or "", second))
        return bool(first) and len({*places}) == 1

    if is_same(origin(start), tuned):
        console.warn(f"{start} was trained from {tuned}. Name the start first.")
    elif (its := origin(tuned)) and not is_same(its, start):
        console.warn(
            f"{tuned} was trained from {its}. Only if {start} is that model is a mix sound."
        )


def _check_out(folder: Path | None, settings: PeriodicEval | None, shares: list[float]) -> None:
    if not settings and (len(shares) > 1 or not folder):
        raise InputError(
            "The tuned model has no `eval` section to score mixes by. Add eval.data=DATA, or "
            f"{option('out', 'DIR')} with one mix."
        )
    is_taken = folder and folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if folder and is_taken:
        own = {"config.json", "model.safetensors", "joint-tokenizer", "head-tokenizer"}
        is_earlier = folder.is_dir() and "mix" in training_record(folder)
        if not (is_earlier and own.issuperset(os.listdir(folder))):
            raise InputError(
                f"{option('out', folder)} exists, and is no earlier blend. Name another."
            )


class _Mixer:
    """Two models of one architecture, and a third that holds one mix of them at a time."""

    def __init__(self, start: Model, tuned: Model) -> None:
        self.start, self.tuned = named_tensors(start.network), named_tensors(tuned.network)
        shapes = {name: tensor.shape for name, tensor in self.start.items()}
        unlike = [name for name, tensor in self.tuned.items() if shapes.get(name) != tensor.shape]
        if towers := [name for name in unlike if name.startswith(_TOWERS)]:
            raise InputError(
                f"{tuned.name} is no fine-tuned {start.name}: they differ in the shape of "
                f"{abbreviated(towers)}. Name the model of its init_from."
            )
        if unlike:
            console.note(f"Only {tuned.name} has, and every mix keeps: {abbreviated(unlike)}.")
        self.start = {name: self.start[name] for name in self.tuned if name not in unlike}
        self.shared = equal_parameters(tuned.network.image, start.network.image)
        self.model = Model(deepcopy(tuned.network), tuned.device, tuned.name)

    def weights(self, share: float) -> dict[str, Tensor]:
        """Return (1 - share) x start + share x tuned. Counts and ids are the tuned model's."""
        return {
            name: torch.lerp(self.start[name].to(end.device), end, share)
            if name in self.start and end.is_floating_point()
            else end
            for name, end in self.tuned.items()
        }

    def at(self, share: float) -> Model:
        """Return the model with this mix in it."""
        self.model.network.load_state_dict(self.weights(share), strict=False)
        return self.model


def _scored(
    mixer: _Mixer, shares: list[float], settings: PeriodicEval
) -> dict[float, dict[str, float]]:
    opened = cache(lambda: open_sets(settings, mixer.model.network, mixer.model.name))

    def score(extractor: Extractor) -> dict[str, float]:
        return named_scores({prefix: each.run(extractor) for prefix, each in opened().items()})

    scores = {}
    with reusing_tokens(mixer.model, mixer.shared):
        for share in shares:
            console.note(f"Scoring the mix {share:g}")
            scores[share] = on_all_ranks(mixer.at(share), score, cached=False)
    return scores


def _best(scores: dict[float, dict[str, float]], settings: PeriodicEval | None) -> float:
    """Choose as a run would among its steps. A tie goes to the mix that is nearer the start."""
    if not (settings and (metric := settings.keep_best)):
        return min(scores or [_USUAL_MIX], key=lambda share: abs(share - _USUAL_MIX))
    allowed = [share for share, each in scores.items() if not settings.fallen(each, scores[0])]
    return max(allowed, key=lambda share: scores[share][metric])
