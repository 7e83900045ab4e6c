"""Draw the README's chart: python eval/speed/chart.py docs/speed.json docs/speed.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from vlp.utils import files

SHOWN = {
    "lit": "LiT, 10 epochs / open_clip --lock-image",
    "time_to_accuracy": "Time to a score, fast/ / published settings",
    "loader_256": "Loader, 256 px JPEGs / open_clip's",
    "loader_640": "Loader, 640 px photos / open_clip's",
    "superclass_vs_clip": "SuperClass / open_clip training CLIP",
    "clip": "CLIP / open_clip training CLIP",
    "superclass": "SuperClass / a dense SuperClass",
}


def draw(result: Path, out: Path) -> None:
    measured = json.loads(result.read_text())
    ratios = {SHOWN[row["name"]]: row["ratio"] for row in measured["rows"] if row["name"] in SHOWN}
    names = sorted(ratios, key=ratios.__getitem__)
    figure = Figure((8, 0.9 + 0.36 * len(names)), dpi=130, layout="constrained")
    axes = figure.subplots()
    labels = [name.replace(" / ", ", against ") for name in names]
    bars = axes.barh(labels, [ratios[name] for name in names], height=0.62, color="#2563eb")
    axes.bar_label(bars, fmt="%.1f×", padding=4, fontweight="bold")
    axes.axvline(1, color="#111827", linewidth=1, linestyle=":")
    machine = ", ".join(f"{name}: {value}" for name, value in measured["machine"].items())
    axes.set_xlabel(f"times the peer's speed ({machine})", fontsize=8, loc="right")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    with files.atomic(out) as scratch:
        figure.savefig(scratch, format=out.suffix[1:])


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
