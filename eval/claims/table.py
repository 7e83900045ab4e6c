"""The table of claims, from `claims.yaml` and the experiments that have run."""

from collections.abc import Sequence
from pathlib import Path

from eval.claims.estimates import Estimate
from eval.claims.lab import Findings
from vlp.config.recipe_files import read_yaml
from vlp.utils import files, tables

CLAIMS = Path(__file__).with_name("claims.yaml")
_KIND, _VERSION = "vlp-experiment", 1


def keep(out: Path, name: str, findings: Findings, changes: Sequence[str] = ()) -> str:
    """Store an experiment's findings, and return its table. `changes` are the user's own keys."""
    files.write_json(out / f"{name}.json", _KIND, _VERSION, findings._asdict() | {"set": changes})
    files.write_text(out / f"{name}.md", markdown := tables.markdown(findings.table))
    return markdown


def write(out: Path) -> str:
    """Write a table for each paper, with a row for each gap that tests one of its claims."""
    sections = []
    for paper, claims in read_yaml(CLAIMS).items():
        rows = [["claim", "published", "here", "gap in points", "verdict"]]
        for claim in claims:
            stated = [claim["claim"], claim["published"]]
            path = out / f"{claim.get('experiment')}.json"
            if not path.exists():
                rows.append([*stated, "", "", "not run"])
                continue
            stored = files.read_json(path, _KIND, _VERSION)
            changed = "".join(f", with {each}" for each in stored.get("set", ()))
            for name, test in claim["here"].items():
                gap = Estimate(*stored["gaps"][name])
                rows.append([*stated, test + changed, str(gap), gap.verdict()])
                stated = ["", ""]
        sections.append(f"## {paper}\n\n{tables.markdown(rows)}")
    files.write_text(out / "claims.md", text := "\n".join(sections))
    return text
