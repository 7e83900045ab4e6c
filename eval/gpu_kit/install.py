"""Install what the machine lacks into an overlay, after naming all that the kit lacks too."""

import sys
from pathlib import Path
from zipfile import BadZipFile

from eval.gpu_kit import PEER_REQUIREMENTS, KitError
from eval.gpu_kit.output import Output
from eval.gpu_kit.overlay import Overlay
from eval.gpu_kit.selection import installed, project_requirements, select


def install(kit: Path, machine_paths: list[str], work: Path, output: Output) -> Overlay:
    own = installed(machine_paths)
    if "torch" not in own:
        raise KitError(f"{sys.executable} has no torch. Run the kit with the Python that has it.")
    try:
        ours = select(project_requirements(), own, kit)
        peers = select(PEER_REQUIREMENTS.read_text().split(), own, kit, kit / "peer")
    except BadZipFile as error:
        raise KitError(f"A wheel in {kit} is damaged. Copy the folder again.") from error
    missing = sorted((peers.missing | ours.missing).values())
    output.record(missing=missing, installed=sorted(ours.wheels), kept=ours.kept)
    for reason in missing:
        output.say(f"missing: {reason}")

    overlay = Overlay(work, machine_paths)
    overlay.install(ours.wheels.values(), overlay.site)
    overlay.add_commands()
    # The peer needs an older webdataset, and eval/speed looks for its packages here.
    overlay.install(
        {*peers.wheels.values()} - {*ours.wheels.values()}, overlay.prefix / "speed-peer"
    )
    output.say(f"Installed {len(ours.wheels)} packages. The machine has {len(ours.kept)} others.")
    return overlay
