"""docs/architecture.md lists the private names of other libraries that vlp uses."""

import ast
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
# Python documents these, in spite of the underscore.
PUBLIC = {"_asdict", "_replace", "_fields", "_exit"}


def private(names):
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}


def used_and_defined(source):
    used, defined = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                defined.add(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.ImportFrom(module=module, names=aliases):
                used.update(module.split("."), [alias.name for alias in aliases])
            case ast.Import(names=aliases):
                used.update(*[alias.name.split(".") for alias in aliases])
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr")
                | ast.Attribute(attr="replaced"),
                args=[_, ast.Constant(value=str(name)), *_],
            ):
                used.add(name)
    return private(used), private(defined)


def table():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Private names")[2]
    rows = re.findall(r"^\| `([\w-]+)` \| (.+?) \|", section.partition("\n## ")[0], re.MULTILINE)
    return [(library, private(re.findall(r"\w+", names))) for library, names in rows]


def test_the_search_on_a_worked_example():
    source = "from a._b import _c\nx._d = getattr(y, '_e')\nself._f, x.__class__\ndef _g(): ..."
    assert used_and_defined(source) == ({"_b", "_c", "_d", "_e"}, {"_f", "_g"})


def test_the_table_has_every_such_name_and_no_other():
    files = [used_and_defined(path.read_text()) for path in ROOT.glob("vlp/**/*.py")]
    used, defined = (set().union(*each) for each in zip(*files, strict=True))
    listed = set().union(*(names for _, names in table()))
    assert used - defined - PUBLIC - listed == set()
    assert listed - used == set()


def test_each_of_those_libraries_ends_at_the_minor_version_that_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    for library, _ in table():
        tested = Version(version(library))
        assert f"{tested.major}.{tested.minor + 1}" not in allowed[library], library
