"""Find recipes, and apply `key=value` overrides to their YAML. Imports no torch."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import yaml

from vlp.errors import InputError, did_you_mean

MAX_VALUES = 200_000
LENGTH_KEYS = ("steps", "samples", "epochs")
_NAMED = ("model.image", "model.text", "objective")  # Each may be given as its name alone.

Overrides = Mapping[str, Any] | Sequence[str]
"""Changes to a recipe: a dict from dotted keys to values, or `key=value` texts."""


def _built_in_folder() -> Path:
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def built_in() -> dict[str, Path]:
    """Return the file of each built-in recipe, by its name."""
    folder = _built_in_folder()
    paths = sorted(folder.glob("*/*.yaml"))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def is_recipe(name: str) -> bool:
    """Whether a name that could be a model's is that of a built-in recipe or of a YAML file."""
    return (name in built_in() and not Path(name).is_dir()) or name.endswith((".yaml", ".yml"))


def summary(path: Path) -> str:
    """Return a recipe's first comment line."""
    return path.read_text("utf-8").partition("\n")[0].removeprefix("# ")


def header(name: str) -> str:
    """Return the comment at the top of a recipe, which gives its purpose, command and score."""
    lines = _find(name, Path()).read_text("utf-8-sig", "replace").splitlines()
    return "\n".join(takewhile(lambda line: line.startswith("#"), lines))


class _StrictLoader(yaml.SafeLoader):
    """A loader that refuses a repeated key, and anchors that expand without bound."""

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > MAX_VALUES:
            problem = f"with its anchors expanded, it passes the limit of {MAX_VALUES:,} values"
            raise yaml.MarkedYAMLError(None, None, problem)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, _ in node.value:
            if (name := str(key.value)) in names:
                raise yaml.MarkedYAMLError(None, None, f"'{name}' stands twice", key.start_mark)
            names.add(name)
        return super().construct_mapping(node, deep)


# No key takes a date, so one is text, such as the name of a run's folder.
_StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _expanded_size(node: yaml.Node, sizes: dict[yaml.Node, float]) -> float:
    """Count a node's values, with each alias as a copy. A loop has infinitely many."""
    if node not in sizes:
        sizes[node] = math.inf
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = chain.from_iterable(children)
        sizes[node] = 1.0 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[node]


def read_yaml(path: Path, expected: str = "keys") -> dict[str, Any]:
    """Read a YAML file that holds a mapping. `expected` says in an error what it should hold."""
    try:
        tree = yaml.load(path.read_bytes(), _StrictLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f" at line {mark.line + 1}" if mark else ""
        reason = problem or (error if isinstance(error, ValueError) else "save it as UTF-8 text")
        raise InputError(f"{path} is not valid YAML{where}: {reason}.") from error
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no {expected}.")
    return tree


def read(name: str, beside: Path = Path(), above: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a built-in recipe or a YAML file, with the keys of its bases."""
    path = _find(name, beside)
    if path.resolve() in above:
        raise InputError(f"{path} is its own base. Remove the loop of `base` keys.")
    tree = read_yaml(path, "recipe keys. `vlp recipes tiny/superclass` shows some")
    return on_base(tree, path.parent, (*above, path.resolve()))


def on_base(
    tree: Mapping[str, Any], beside: Path = Path(), above: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """Lay a recipe's keys over those of the recipe that its `base` key names, if it has one."""
    changes = _plain(tree)
    base = changes.pop("base", None)
    result = read(str(base), beside, above) if base else {}
    _lay_over(result, changes)
    return result


def bases(name: str) -> Iterator[dict[str, Any]]:
    """Yield the recipes that this one is laid over, the nearest first. `read` refuses loops."""
    path = _find(name, Path())
    while base := read_yaml(path).get("base"):
        path = _find(str(base), path.parent)
        yield read(str(path))


def _find(name: str, beside: Path) -> Path:
    known = built_in()
    if (path := beside / Path(name).expanduser()).is_file():
        return path
    if name.removesuffix(".yaml") not in known:
        raise InputError(f"'{name}' is no file and no built-in recipe. {did_you_mean(name, known)}")
    return known[name.removesuffix(".yaml")]


def override(tree: dict[str, Any], assignments: Overrides) -> dict[str, Any]:
    """Apply overrides to a recipe's keys in place, and return them."""
    if isinstance(assignments, str):
        assignments = [assignments]
    pairs = (
        _plain(assignments).items()
        if isinstance(assignments, Mapping)
        else map(_parse_assignment, assignments)
    )
    changes: dict[str, Any] = {}
    for key, value in pairs:
        _put(changes, key, value)
    _lay_over(tree, changes)
    return tree


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not (key and equals):
        raise InputError(f"'{assignment}' is not an override. Write key=value.")
    return key, _value(key, text)


def _plain(value: Any) -> Any:
    """Copy a Python value as YAML would hold it: a path as text, and a class as `module:Class`."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _value(key: str, text: str) -> Any:
    """Scalars stay text for the schema to convert, so that `run_dir=007` keeps its zeros."""
    if text in ("null", "None"):
        return None
    is_structure = text[:1] + text[-1:] == "[]" or (
        text[:1] + text[-1:] == "{}" and ".." not in text
    )
    if not (is_structure or ".args." in key):
        return text
    try:
        value = yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(
            f"Cannot read the value of {key}. Write a list as [a,b], with quotes round an item "
            "that holds braces or commas."
        ) from error
    # `{a,b}` is a brace pattern and not a mapping.
    return text if isinstance(value, dict) and value and ":" not in text else value


def _put(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    if key in _NAMED and isinstance(value, str):
        sections, name = key.split("."), "name"
    for section in sections:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    if isinstance(value, dict) and isinstance(tree.get(name), dict):
        value = tree[name] | value  # `data={flip: true}` must not undo an earlier `data.train=`
    tree[name] = value


def _lay_over(tree: dict[str, Any], changes: dict[str, Any], path: str = "") -> None:
    """Merge, dropping what a change makes meaningless."""
    if path == "train" and any(changes.get(key) for key in LENGTH_KEYS):
        for key in LENGTH_KEYS:
            tree.pop(key, None)
    if "name" in changes and changes["name"] != tree.get("name"):
        if path == "model.image":
            tree.pop("args", None)
        elif path == "model.text":
            tree.pop("tokenizer", None)
        elif path == "objective":
            tree.clear()
    for key, value in changes.items():
        here = f"{path}.{key}".lstrip(".")
        if here in _NAMED and isinstance(value, str):
            value = {"name": value}
        if isinstance(value, dict):
            if not isinstance(tree.get(key), dict):
                tree[key] = {}
            _lay_over(tree[key], value, here)
        else:
            tree[key] = value
