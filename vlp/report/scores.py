"""The runs' stored results, side by side where they share a task and its data."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from vlp.data.sources.eval_dataset import EvalDataset, benchmark_split
from vlp.errors import VlpError
from vlp.evaluate import results
from vlp.evaluate.results import Result
from vlp.evaluate.settings import EvalSettings
from vlp.report import charts, page
from vlp.report.runs import Run

_CLASSES, _CONFUSIONS = 24, 8


def sections(runs: list[Run], pictures: bool) -> list[dict[str, Any]]:
    alike: dict[str, list[tuple[int, Result]]] = defaultdict(list)
    for number, run in enumerate(runs):
        for result in run.results:
            alike[results.data_of(result)].append((number, result))
    return [_section(found, runs, pictures) for found in alike.values()]


def _by_class(found: list[tuple[int, Result]]) -> dict[int, Result]:
    """One result of each run, with the flags that most runs share, so that like meets like."""
    found = [(number, result) for number, result in found if result.get("per_class")]
    uses = Counter(results.setting_of(result) for _, result in found)
    chosen: dict[int, Result] = {}
    for number, result in sorted(found, key=lambda pair: -uses[results.setting_of(pair[1])]):
        chosen.setdefault(number, result)
    return dict(sorted(chosen.items()))


def _section(found: list[tuple[int, Result]], runs: list[Run], pictures: bool) -> dict[str, Any]:
    first, by_class = found[0][1], _by_class(found)
    section = {
        "task": first["task"],
        "data": "/".join(Path(first["data"]).parts[-2:]),
        "metrics": list(dict.fromkeys(name for _, result in found for name in result["metrics"])),
        "rows": [
            {"run": number, "result": result, "flags": _flags(result)} for number, result in found
        ],
        "confusions": {
            n: r["confusions"][:_CONFUSIONS] for n, r in by_class.items() if r.get("confusions")
        },
        "examples": {n: _examples(r, runs[n]) for n, r in found if pictures and r.get("examples")},
        "comparisons": [],
        "chart": None,
    }
    if by_class:
        (base, own), *others = by_class.items()
        shared = [(n, r) for n, r in others if r["per_class"].keys() & own["per_class"].keys()]
        section["comparisons"] = [
            {"run": n, "base": base, **results.compare(r, own)} for n, r in shared
        ]
        names = sorted(own["per_class"], key=own["per_class"].get, reverse=True)
        section["chart_is_cut"] = len(names) > _CLASSES
        names = names[: _CLASSES // 2] + names[-_CLASSES // 2 :] if len(names) > _CLASSES else names
        # A missing bar would read as a score of 0.
        whole = {n: r["per_class"] for n, r in by_class.items() if {*names} <= {*r["per_class"]}}
        for number in by_class.keys() - whole.keys():
            note = f"Its {first['task']} classes have other names, and are not in that chart."
            runs[number].notes.append(note)
        scores = {number: [each[name] for name in names] for number, each in whole.items()}
        section["chart"] = charts.bars(names, scores)
    return section


def _flags(result: Result) -> str:
    sizes = {
        "samples": "images",
        "shots": "shots",
        "templates": "templates",
        "rejected": "rejected",
    }
    told = [result["protocol"].partition("/")[2], f"{result['image_size']} px"]
    told += [
        f"{result[k]:,} {noun[:-1] if result[k] == 1 and k != 'rejected' else noun}"
        for k, noun in sizes.items()
        if result.get(k)
    ]
    told += [f"{key} {result[key]}" for key in ("features", "k", "step") if key in result]
    told += ["bf16"] if result["provenance"].get("precision") == "bf16" else []
    return ", ".join(told)


def _examples(result: Result, run: Run) -> list[dict[str, Any]]:
    try:
        settings = EvalSettings(**result["provenance"]["settings"])
        source = benchmark_split(settings.data, "test", "val") or settings.data
        examples = EvalDataset(
            source, settings.reading()
        )  # embedded images last as long as it does
        entries = {entry.name: entry for entry in examples.entries}
    except (VlpError, OSError, ValueError) as error:
        run.notes.append(f"The retrieval examples have no pictures: {error}")
        entries = {}

    def shown(name: str) -> dict[str, Any]:
        return {"name": name, "url": page.thumbnail(entries[name]) if name in entries else None}

    return [
        e | {"own": shown(e["image"]), "best": [*map(shown, e["best"])]} for e in result["examples"]
    ]
