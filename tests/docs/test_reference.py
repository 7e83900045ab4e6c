"""The generated reference describes everything, and a class's name has one meaning."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

from docs import make_reference

PACKAGE = Path(__file__).parents[2] / "vlp"


@pytest.fixture(scope="module")
def page():
    return make_reference.reference()


def test_no_row_is_empty(page):
    rows = [line for line in page.splitlines() if line.startswith("| `")]
    assert "| `eval.k` † |  | For knn, the number of neighbours that vote (default: 20). |" in rows
    assert [row for row in rows if re.search(r"\|\s*\|$", row)] == []


def test_each_function_has_its_signature_and_a_first_sentence(page):
    described = dict(re.findall(r"^- `(\w+)\(.*`\\\n  (.*)$", page, re.MULTILINE))
    expected = "load build_shards train evaluate export embed write_report sweep suite compare plan"
    assert described.keys() >= set(expected.split())
    assert [name for name, sentence in described.items() if not sentence.endswith(".")] == []
    assert "`evaluate(task, model, data, *, out=None, no_cache=False, **options)`" in page
    assert all(f"### `vlp {name}`" in page for name in ("sweep", "suite", "compare"))


def test_no_two_public_classes_have_one_name():
    modules = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                modules[node.name].append(str(path.relative_to(PACKAGE)))
    assert modules["Job"] == ["train/setup.py"]
    assert {name: paths for name, paths in modules.items() if len(paths) > 1} == {}
