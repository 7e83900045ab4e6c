"""Find recipes, and apply `key=value` overrides to their YAML. Imports no torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from vlp.errors import InputError, did_you_mean

LENGTH_KEYS = ("steps", "samples", "epochs")
_TOWERS = ("model.image", "model.text")  # sections that may be given as a name alone


def _built_in_folder() -> Path:
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def built_in() -> dict[str, Path]:
    folder = _built_in_folder()
    paths = sorted(folder.glob("*/*.yaml"))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def summary(path: Path) -> str:
    """A recipe's first comment line."""
    return path.read_text("utf-8").partition("\n")[0].removeprefix("# ")


class _StrictLoader(yaml.SafeLoader):
    """YAML would let the second of two equal keys win without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' stands twice", key.start_mark
                )
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, expected: str = "keys") -> dict[str, Any]:
    try:
        tree = yaml.load(path.read_bytes(), _StrictLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f" at line {mark.line + 1}" if mark else ""
        reason = problem or "save it as UTF-8 text"
        raise InputError(f"{path} is not valid YAML{where}: {reason}.") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no {expected}.")
    return tree


def read(name: str, beside: Path = Path(), above: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A built-in recipe or a YAML file, laid over the recipe that its `base` key names."""
    path = _find(name, beside)
    if path.resolve() in above:
        raise InputError(f"{path} is its own base. Remove the loop of `base` keys.")
    tree = read_yaml(path, "recipe keys. `vlp recipes tiny/superclass` shows some")
    base = tree.pop("base", None)
    result = read(str(base), path.parent, (*above, path.resolve())) if base else {}
    _lay_over(result, tree)
    return result


def bases(name: str) -> Iterator[dict[str, Any]]:
    """The recipes that this one is laid over, the nearest first. `read` has refused any loop."""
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


def override(tree: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise InputError(f"'{assignment}' is not an override. Write key=value.")
        _put(changes, key, _value(key, text))
    _lay_over(tree, changes)
    return tree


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
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        raise InputError(
            f"Cannot read the value of {key}. Write a list as [a,b], with quotes round an item "
            "that holds braces or commas."
        ) from None
    # `{a,b}` is a brace pattern and not a mapping.
    return text if isinstance(value, dict) and value and ":" not in text else value


def _put(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    if key in _TOWERS and isinstance(value, str):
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
        if here in _TOWERS and isinstance(value, str):
            value = {"name": value}
        if isinstance(value, dict):
            if not isinstance(tree.get(key), dict):
                tree[key] = {}
            _lay_over(tree[key], value, here)
        else:
            tree[key] = value
