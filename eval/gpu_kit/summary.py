"""Sum up the tests and the rows, for summary.json and for the terminal."""

from collections import Counter
from typing import Any

from eval.gpu_kit import journal
from eval.gpu_kit.output import Output, read_lines

REHEARSAL = (
    "There is no GPU, so this is a rehearsal on the CPU at small sizes. It shows that the kit "
    "runs, and its figures say nothing of a GPU."
)


def results(output: Output) -> dict[str, Any]:
    outcomes = {test: line["outcome"] for test, line in journal.outcomes(output.tests).items()}
    return {
        "tests": Counter(outcomes.values()),
        "failed_tests": {t: o for t, o in outcomes.items() if o not in ("passed", "skipped")},
        "rows": [line for line in read_lines(output.speed) if "name" in line],
    }


def as_text(summary: dict[str, Any]) -> str:
    lines = [REHEARSAL] if summary["rehearsal"] else []
    lines += [f"missing: {each}" for each in summary["missing"]]
    for name, stage in summary["stages"].items():
        lines.append(f"{name}: {stage['status']}, {stage['seconds']} s")
    if summary["tests"]:
        lines.append(", ".join(f"{count} {outcome}" for outcome, count in summary["tests"].items()))
    lines += [f"  {outcome}: {test}" for test, outcome in summary["failed_tests"].items()]
    for row in summary["rows"]:
        figures = f"{row['ours']:,.5g} against {row['peer']:,.5g} {row['unit']}"
        lines.append(f"{row['name']}: {row['ratio']:.3g} of {row['against']} ({figures})")
    return "\n".join(lines)
