"""`export`: plan a format's folder, write it, and keep it only if it matches the model."""

import importlib
import os
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import nn

from vlp.errors import InputError, abbreviated, did_you_mean, option
from vlp.export import card, check, folder, to_onnx
from vlp.export.base import Export, Inexpressible
from vlp.inference import LoadOptions, Model, ModelLike, as_model
from vlp.models.network import Network
from vlp.utils import console, files, host
from vlp.utils.arguments import check_share
from vlp.utils.quiet import quiet_transformers
from vlp.utils.scratch import output
from vlp.utils.typed_result import TypedResult

FORMATS = ("onnx", "open_clip", "timm", "transformers")
_TOWER_LIBRARIES = ("open_clip", "timm", "hf")


class ExportResult(TypedResult):
    """What an export wrote, and how closely it matches the model."""

    out: Path
    library: str
    loads_as: str
    """The library's class, or timm's architecture, that the folder loads as."""
    least_cosine: dict[str, float]
    """The lowest cosine between the export's features and the model's, by kind of input."""
    crop_may_shift: bool
    """Whether the library may place the centre crop one pixel from where vlp does."""
    left_out: list[str]
    """The parts of the model, such as heads, for which the format has no place."""
    files: list[str]
    int8: bool = False


@host.library_call()
def export(
    model: ModelLike,
    kind: str,
    out: str | os.PathLike[str],
    image_only: bool = False,
    crop_fraction: float | None = None,
    *,
    int8: bool = False,
    **load_options: Unpack[LoadOptions],
) -> ExportResult:
    """Write a model into the folder `out`, as "onnx", "open_clip", "timm" or "transformers".

    The folder gets a model card with code that loads it. That code is run, and the folder is kept
    only if it gives the model's features. `image_only` exports the tower alone, with its pooled
    features, and `crop_fraction` replaces the model's own. `int8` quantises an ONNX export once it
    has matched. A loaded model is not changed.
    """
    if kind not in FORMATS:
        raise InputError(f"There is no export format '{kind}'. {did_you_mean(str(kind), FORMATS)}")
    if crop_fraction is not None:
        check_share("crop_fraction", crop_fraction)
    if kind == "onnx":
        to_onnx.check_installed()
    elif int8:
        raise InputError(f"{option('int8')} is for {option('kind', 'onnx', '--format')}.")
    out = Path(out).expanduser()
    folder.check_folder(out, model.name if isinstance(model, Model) else str(model))
    if not isinstance(model, Model):
        load_options.setdefault("device", "cpu")
    loaded = as_model(model, **load_options)
    model = Model(working_copy(loaded.network, crop_fraction), torch.device("cpu"), loaded.name)
    network = Network(model.network.image) if image_only else model.network
    with nullcontext() if kind == "timm" else quiet_transformers():
        return ExportResult(out=str(out), **_write(model, network, kind, out, int8))


def planned(network: Network, kind: str, name: str = "") -> Export:
    """Plan the export of a network in one format, or raise `Inexpressible`."""
    if kind == "onnx":
        return to_onnx.plan(network, name)
    if network.image.spec.library not in _TOWER_LIBRARIES:
        raise Inexpressible(
            f"its image tower is your own class {network.image.spec.name}, and only ONNX "
            "holds its code"
        )
    if network.joint and network.joint.spec.adapter:
        raise Inexpressible("its projections are linear, and this pair has an MLP on each side")
    return importlib.import_module(f"vlp.export.to_{kind}").plan(network)


def working_copy(network: Network, crop_fraction: float | None = None) -> Network:
    """Copy the modules and their settings to the CPU. Weights that are there already are shared."""
    tensors: dict[int, Any] = {id(buffer): buffer.cpu() for buffer in network.buffers()}
    tensors |= {id(p): nn.Parameter(p.detach().cpu(), False) for p in network.parameters()}
    network = deepcopy(network, tensors)
    if crop_fraction:
        network.image.spec = network.image.spec.model_copy(update={"crop_fraction": crop_fraction})
    return network.eval()


def _write(model: Model, network: Network, kind: str, out: Path, int8: bool) -> dict[str, Any]:
    try:
        plan = planned(network, kind, model.name)
    except Inexpressible as reason:
        raise InputError(
            f"{kind} cannot hold {model.name}: {reason}. {_alternatives(network, kind)}"
        ) from reason
    if left_out := _left_out(model.network, plan):
        console.note(f"These parts of the model are not in the export: {abbreviated(left_out, 9)}.")
    if crop_may_shift := plan.shifts_crop(model.view):
        console.note(f"{kind} may place an image's centre crop one pixel from where vlp does.")
    with output(out.resolve()) as scratch:
        scratch.mkdir()
        plan.write(scratch)
        source = Model(network, model.device, model.name)
        cosines = check.compare(plan, scratch, source)
        if int8 and plan.quantise:
            plan.quantise(scratch)
            cosines = check.compare(plan, scratch, source, is_lossy=True)
        text = card.text(model, network, plan, kind, cosines, int8)
        files.write_text(scratch / "README.md", text)
        for path in scratch.rglob("*.safetensors"):
            path.chmod(scratch.stat().st_mode & 0o666)  # safetensors lets only the owner read.
        summary = {
            "library": kind,
            "loads_as": plan.loads_as,
            "least_cosine": cosines,
            "crop_may_shift": crop_may_shift,
            "left_out": left_out,
            **({"int8": True} if int8 else {}),
            "files": folder.file_names(scratch),
        }
        folder.write_record(scratch, summary)
    return summary


def _left_out(network: Network, plan: Export) -> list[str]:
    heads = {name for name, _ in network.named_children()} - {"image", "joint", *plan.holds}
    text_tower = ["text tower"] if network.joint and not plan.has_text else []
    return [*sorted(heads), *text_tower, *plan.lacks]


def _alternatives(network: Network, refused: str) -> str:
    """Name the other formats that can hold the network, or its image tower alone."""

    def holds(candidate: Network, kind: str) -> bool:
        try:
            return bool(planned(candidate, kind))
        except Inexpressible:
            return False

    whole = [kind for kind in FORMATS if kind != refused and holds(network, kind)]
    choices = [option("kind", kind, "--format") for kind in whole]
    if network.joint or network.assistant:
        choices += [
            f"{option('kind', kind, '--format')} {option('image_only', True)}"
            for kind in FORMATS
            if kind not in whole and holds(Network(network.image), kind)
        ]
    return f"These work: {'; '.join(choices)}." if choices else "No format can; vlp.load opens it."
