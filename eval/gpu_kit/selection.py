"""Choose the wheels that a machine needs, and find what neither it nor the kit has.

pip's resolver would stop at the first gap. This names every gap, and installs the rest.
"""

import tomllib
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import Distribution, PathDistribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

from eval.gpu_kit import ROOT

_EXTRAS = ("coco", "test")


@dataclass
class Selection:
    wheels: dict[str, Path] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)  # The machine's own copies, with versions.
    missing: dict[str, str] = field(default_factory=dict)  # Each with the reason.


def project_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    return project["dependencies"] + [line for name in _EXTRAS for line in extras[name]]


def installed(paths: Sequence[str]) -> dict[str, Distribution]:
    """The distributions on those paths by name. As in an import, the first one wins."""
    named = [(each.metadata["Name"], each) for each in distributions(path=list(paths))]
    return {canonicalize_name(name): each for name, each in reversed(named) if name}


def select(requirements: Iterable[str], own: dict[str, Distribution], *folders: Path) -> Selection:
    """Keep the machine's copy of a package unless a requirement rules it out.

    Where two folders hold a package, the later one wins.
    """
    wheels, tags = {}, set(sys_tags())
    foreign: dict[str, Path] = {}
    for path in (path for folder in folders for path in folder.glob("*.whl")):
        name, _, _, wheel_tags = parse_wheel_filename(path.name)
        if wheel_tags & tags:
            wheels[name] = path
        else:
            foreign[name] = path

    selection, todo = Selection(), _applicable(requirements, {""})
    seen: set[Requirement] = set()
    while todo:
        requirement = todo.pop()
        if requirement in seen:
            continue
        seen.add(requirement)
        name = canonicalize_name(requirement.name)
        if name not in selection.wheels and _satisfies(own.get(name), requirement):
            selection.kept[name] = own[name].version
            # An installed package is trusted to have its dependencies, but not those of its extras.
            lines = own[name].requires or []
            todo += set(_applicable(lines, requirement.extras)) - set(_applicable(lines, {""}))
        elif name in wheels and _satisfies(carried := _metadata(wheels[name]), requirement):
            selection.wheels[name] = wheels[name]
            selection.kept.pop(name, None)
            todo += _applicable(carried.requires or [], requirement.extras | {""})
        else:
            reason = f"this machine has {own[name].version if name in own else 'none'}"
            if name in foreign:
                reason += f", and {foreign[name].name} is for another Python or processor"
            selection.missing.setdefault(name, f"{name}{requirement.specifier}: {reason}")
    return selection


def _applicable(lines: Iterable[str], extras: set[str]) -> list[Requirement]:
    return [
        each
        for each in map(Requirement, lines)
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras)
    ]


def _satisfies(distribution: Distribution | None, requirement: Requirement) -> bool:
    # NVIDIA's images hold pre-releases of torch.
    return distribution is not None and requirement.specifier.contains(distribution.version, True)


def _metadata(wheel: Path) -> Distribution:
    folder = next(p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info"))
    return PathDistribution(folder)
