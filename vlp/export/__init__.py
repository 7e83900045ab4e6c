"""`vlp export`: a folder that stock open_clip, timm or transformers loads."""

import importlib
import re
from pathlib import Path
from typing import Any

from vlp.errors import InputError, abbreviated
from vlp.export import card, check
from vlp.export.base import Export, Inexpressible
from vlp.inference import Model
from vlp.models.network import Network
from vlp.utils import console, devices, files

FORMATS = ("open_clip", "timm", "transformers")
KIND, VERSION = "vlp-export", 1
RECORD_FILE = "vlp-export.json"


def check_folder(out: Path, model: str) -> None:
    """An earlier export is replaced whole, but never a file that it did not write."""
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Name a folder.")
    if out.resolve() == Path.cwd():
        raise InputError(f"--out {out} is the current folder. Name a new one, such as export.")
    source = Path(re.sub(r"^(hf|open_clip:local-dir):", "", model)).expanduser().resolve()
    if source.exists() and source.is_relative_to(out.resolve()):
        raise InputError(f"--out {out} holds the model itself. Name a new folder.")
    record = out / RECORD_FILE
    written = files.read_json(record, KIND, VERSION).get("sha256", {}) if record.exists() else {}
    for name in _listed(out):
        if name not in written:
            raise InputError(f"--out {out} holds {name}. Name a new folder.")
        if written[name] != files.file_digest(out / name):
            raise InputError(f"{out / name} was changed after its export. Name a new folder.")


def _listed(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(p.relative_to(folder).as_posix() for p in paths if p != folder / RECORD_FILE)


def planned(network: Network, kind: str) -> Export:
    return importlib.import_module(f"vlp.export.to_{kind}").plan(network)


@devices.kept_generators()  # The libraries' models draw weights before they load ours.
def export(
    model: Model, kind: str, out: Path, image_only: bool = False, crop_fraction: float | None = None
) -> dict[str, Any]:
    check_folder(out, model.name)
    network = model.network
    if image_only:
        network = Network(network.image)
    if crop_fraction:
        network.image.spec = network.image.spec.model_copy(update={"crop_fraction": crop_fraction})
    try:
        plan = planned(network, kind)
    except Inexpressible as lack:
        raise InputError(
            f"{kind} cannot hold {model.name}: {lack}. {_mend(network, kind)}"
        ) from None
    parts = {name for name, _ in model.network.named_children()} - {"image", "joint", *plan.holds}
    left_out = sorted(parts) + (["text tower"] if model.network.joint and not plan.has_text else [])
    left_out += plan.lacks
    if left_out:
        console.note(f"Not in the export: the model's {abbreviated(left_out, 9)}.")
    if shifts := plan.shifts_crop(model.view):
        console.note(f"{kind} may place an image's centre crop one pixel from where vlp does.")
    with files.atomic(out.resolve()) as scratch:
        scratch.mkdir()
        plan.write(scratch)
        cosines = check.compare(plan, scratch, Model(network, model.device, model.name))
        files.write_text(scratch / "README.md", card.text(model, network, plan, kind, cosines))
        for path in scratch.rglob("*.safetensors"):
            path.chmod(scratch.stat().st_mode & 0o666)
        summary: dict[str, Any] = {
            "library": kind,
            "loads_as": plan.loads_as,
            "least_cosine": cosines,
        }
        summary |= {"crop_may_shift": shifts, "left_out": left_out, "files": _listed(scratch)}
        digests = {name: files.file_digest(scratch / name) for name in _listed(scratch)}
        files.write_json(scratch / RECORD_FILE, KIND, VERSION, summary | {"sha256": digests})
    return {"out": str(out), **summary}


def _mend(network: Network, refused: str) -> str:
    def holds(candidate: Network, kind: str) -> bool:
        try:
            return bool(planned(candidate, kind))
        except Inexpressible:
            return False

    ways = [f"--format {kind}" for kind in FORMATS if kind != refused and holds(network, kind)]
    if network.joint or network.assistant:
        alone = [kind for kind in FORMATS if holds(Network(network.image), kind)]
        ways += [f"--format {k} --image-only" for k in alone if f"--format {k}" not in ways]
    return f"These work: {'; '.join(ways)}." if ways else "No format can; vlp.load opens it."
