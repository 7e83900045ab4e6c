"""Arrange the runs' stored results by task and data set, so that the runs stand side by side."""

from collections import Counter, defaultdict
from typing import Any

from vlp.data.sources.eval_dataset import EvalDataset, with_split
from vlp.errors import VlpError
from vlp.evaluate import results
from vlp.evaluate.results import EvalResult
from vlp.evaluate.settings import TASKS, EvalSettings
from vlp.report import charts, names
from vlp.report.runs import Run
from vlp.tools import page

_CLASSES = 24
_CONFUSIONS = 8

_Results = list[tuple[int, EvalResult]]
"""Results, each with the number of its run."""


def sections(runs: list[Run], pictures: bool) -> list[dict[str, Any]]:
    """Return the page's values for each task on each data set."""
    alike: dict[str, _Results] = defaultdict(list)
    for number, run in enumerate(runs):
        for result in run.results:
            alike[results.data_of(result)].append((number, result))
    data_names = names.data_names(group[0][1].data for group in alike.values())
    uses: Counter[tuple[str, str]] = Counter()
    described = []
    for group in alike.values():
        first = group[0][1]
        name = data_names[first.data]
        if limit := first.provenance["settings"].get("limit"):
            name += f", limit {limit:,}"
        # One path may have held other images, or given other splits, for different results.
        uses[first.task, name] += 1
        if (count := uses[first.task, name]) > 1:
            name += f" ({count})"
        described.append({"task": first.task, "data": name} | _section(group, runs, pictures))
    return sorted(described, key=lambda section: section["data"])


def by_task(data_sections: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Group the sections by task, and draw each task's one chart over all of its data sets."""
    groups: dict[str, list[dict[str, Any]]] = {task: [] for task in TASKS}
    for section in data_sections:
        groups.setdefault(section["task"], []).append(section)
    return [_task(task, group) for task, group in groups.items() if group]


def _task(task: str, group: list[dict[str, Any]]) -> dict[str, Any]:
    # A task's data sets may have different metrics, as open and multiple-choice questions do.
    metrics = [names.main_metric(task, section["metrics"]) or "" for section in group]
    titles = list(dict.fromkeys(map(names.metric_title, metrics)))
    bars = {}
    for section, metric in zip(group, metrics, strict=True):
        label = section["data"] + (f": {names.metric_title(metric)}" if len(titles) > 1 else "")
        bars[label] = [
            charts.Bar(row["run"], result.metrics[metric], result.intervals.get(metric))
            for row in section["rows"]
            if row["is_charted"] and metric in (result := row["result"]).metrics
        ]
    return {
        "title": names.task_title(task),
        "metric": " or ".join(titles),
        "chart": charts.score_bars(bars),
        "sections": group,
    }


def _one_for_each_run(group: _Results) -> dict[int, EvalResult]:
    """Choose each run's result with the options that most runs share, for a fair comparison."""

    def setting(result: EvalResult) -> tuple[str, int]:
        return results.setting_of(result), result.image_size

    by_options = Counter(key for _, key in {(n, results.setting_of(r)) for n, r in group})
    by_setting = Counter(setting(result) for _, result in group)

    def rarity(pair: tuple[int, EvalResult]) -> tuple[int, int]:
        return -by_options[results.setting_of(pair[1])], -by_setting[setting(pair[1])]

    chosen: dict[int, EvalResult] = {}
    for number, result in sorted(group, key=rarity):
        chosen.setdefault(number, result)
    return dict(sorted(chosen.items()))


def _section(group: _Results, runs: list[Run], pictures: bool) -> dict[str, Any]:
    chosen = _one_for_each_run(group)
    return {
        "metrics": {
            name: names.metric_title(name) for _, result in group for name in result.metrics
        },
        "rows": [
            {
                "run": number,
                "result": result,
                "settings": _settings(result),
                "is_charted": result is chosen[number],
            }
            for number, result in group
        ],
        "calibration": charts.reliability(
            {n: r["calibration"]["bins"] for n, r in chosen.items() if r.get("calibration")}
        ),
        "confusions": {n: r.confusions[:_CONFUSIONS] for n, r in chosen.items() if r.confusions},
        "examples": {
            n: _examples(r, runs[n]) for n, r in chosen.items() if pictures and r.get("examples")
        },
        **_classes({n: r for n, r in chosen.items() if r.per_class}, runs),
    }


def _classes(by_run: dict[int, EvalResult], runs: list[Run]) -> dict[str, Any]:
    """Compare each run with the first one class by class, and chart the classes' scores."""
    if not by_run:
        return {"comparisons": [], "chart": None}
    (base_number, base), *others = by_run.items()
    base_scores = base["per_class"]
    comparisons = [
        {"run": number, "base": base_number, **results.compare(result, base)}
        for number, result in others
        if result["per_class"].keys() & base_scores.keys()
    ]
    classes = sorted(base_scores, key=base_scores.get, reverse=True)
    if is_cut := len(classes) > _CLASSES:
        classes = classes[: _CLASSES // 2] + classes[-_CLASSES // 2 :]
    scores = {}
    for number, result in by_run.items():
        if set(classes) <= result["per_class"].keys():
            scores[number] = [result["per_class"][name] for name in classes]
        else:  # A missing bar would read as a score of 0.
            note = f"Its {base.task} classes have other names, and are not in that chart."
            runs[number].notes.append(note)
    chart = charts.bars(classes, scores)
    return {"comparisons": comparisons, "chart": chart, "chart_is_cut": is_cut}


def _settings(result: EvalResult) -> str:
    """Describe how a result was measured, as in "ridge, 48 px, 240 images, 10 shots"."""
    nouns = {"samples": "image", "shots": "shot", "templates": "template"}
    parts = [result.protocol.partition("/")[2], f"{result.image_size} px"]
    parts += [
        f"{count:,} {noun}{'s' * (count != 1)}"
        for key, noun in nouns.items()
        if (count := result.get(key))
    ]
    parts += [f"{result.rejected:,} rejected"] if result.rejected else []
    parts += [f"{key} {result[key]}" for key in ("features", "k", "step") if key in result]
    parts += ["bf16"] if result.provenance.get("precision") == "bf16" else []
    return ", ".join(parts)


def _examples(result: EvalResult, run: Run) -> list[dict[str, Any]]:
    """Add thumbnails to a retrieval result's hits and misses, if its data is still there."""
    try:
        settings = EvalSettings(**result.provenance["settings"])
        source, reading = with_split(settings.data, settings.reading(), "test", "val")
        # The name keeps the data set alive, and with it any images that its source embeds.
        dataset = EvalDataset(source, reading)
        entries = {entry.name: entry for entry in dataset.entries}
    except (VlpError, OSError, ValueError) as error:
        run.notes.append(f"The retrieval examples have no pictures: {error}")
        entries = {}

    def shown(name: str) -> dict[str, Any]:
        return {"name": name, "url": page.thumbnail(entries[name]) if name in entries else None}

    return [
        example | {"image": shown(example["image"]), "best": [*map(shown, example["best"])]}
        for example in result["examples"]
    ]
