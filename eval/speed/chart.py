"""Draw the README's chart: python eval/speed/chart.py docs/speed/*.json docs/speed.png

Each file is the benchmark's JSON on one processor. A bar ends at the lowest ratio among them.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from vlp.utils import files

SHOWN = {
    "lit": "LiT for 10 epochs, against open_clip --lock-image",
    "time_to_accuracy": "Time to a score with fast/, against the published settings",
    "loader_256": "Loader on 256 px JPEGs, against open_clip's",
    "loader_640": "Loader on 640 px photos, against open_clip's",
    "accumulated": "SuperClass with accumulation, against open_clip's CLIP",
    "accumulated_own": "SuperClass with accumulation, against vlp's CLIP",
    "superclass_vs_clip": "SuperClass, against open_clip's CLIP",
    "b16_cpu": "SuperClass on ViT-B/16, against open_clip's CLIP",
    "clip": "CLIP, against open_clip's CLIP",
    "superclass": "SuperClass, against a dense SuperClass",
    "embed": "Embedding photos, against transformers",
    "zeroshot": "Zero-shot evaluation, against CLIP_benchmark",
}


def ranges(results: list[Path]) -> dict[str, tuple[float, float]]:
    """Return the lowest and the highest ratio of each row that the chart shows."""
    ratios = defaultdict(list)
    for path in results:
        for row in json.loads(path.read_text())["rows"]:
            ratios[row["name"]].append(row["ratio"])
    return {name: (min(ratios[name]), max(ratios[name])) for name in SHOWN if name in ratios}


def _label(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys([f"{low:.1f}", f"{high:.1f}"])) + "×"


def draw(*paths: Path) -> None:
    """Draw the results in all paths but the last, which names the picture."""
    *results, out = paths
    rows = sorted(ranges(results).items(), key=lambda row: row[1])
    names = [SHOWN[name] for name, _ in rows]
    figure = Figure((8, 0.9 + 0.33 * len(rows)), dpi=130, layout="constrained")
    axes = figure.subplots()
    highest = axes.barh(names, [high for _, (_, high) in rows], height=0.62, color="#bfdbfe")
    axes.barh(names, [low for _, (low, _) in rows], height=0.62, color="#2563eb")
    axes.bar_label(highest, [_label(*span) for _, span in rows], padding=4, fontweight="bold")
    axes.axvline(1, color="#111827", linewidth=1, linestyle=":")
    about = "Times the peer's speed on two CPU cores: the lowest measured, and in pale the highest"
    axes.set_xlabel(about, fontsize=8, loc="right")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.3)
    with files.atomic(out) as scratch:
        figure.savefig(scratch, format=out.suffix[1:])


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
