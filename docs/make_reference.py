"""Print `reference.md` from the parsers, the API and the settings. `make reference` runs this."""

import argparse
import importlib
import inspect
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any, Unpack, get_args, get_origin

from pydantic import BaseModel

from vlp.cli import build_parser
from vlp.config.settings import documented_keys
from vlp.objectives import OBJECTIVES, objective_class
from vlp.objectives.shared.distillation import StudentSettings
from vlp.studies.study_file import Study
from vlp.studies.suite_file import ModelEntry, Suite
from vlp.train.recipe import FREE_KEYS, Recipe
from vlp.utils.typed_result import TypedResult

API = ["vlp"] + [
    f"vlp.{name}"
    for name in ("data", "train", "evaluate", "export", "tools", "report", "studies", "plan")
]
# These are exported only because the last release had them.
HELPERS = ("check_folder", "planned")
# The settings inherit these keys, and their validators refuse them.
REFUSED = ("objective.distil.image.name", "objective.distil.image.args")
WITHOUT_TEACHER = ("frozen_pair",)
# These have one table for all objectives.
TEACHER_KEYS = ("objective.teacher", "objective.distil")


def commands(parser: argparse.ArgumentParser) -> Iterator[str]:
    """Yield a section for each command below `parser`, with a row for each argument."""
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    for group in groups:
        for child in group.choices.values():
            yield from commands(child)
    if not groups:
        yield f"\n### `{parser.prog}`\n\n{parser.description}\n"
        yield "| argument | meaning |\n| --- | --- |"
        for action in parser._actions:
            if action.dest not in ("help", "json") and action.help != argparse.SUPPRESS:
                spelled = " ".join([*action.option_strings[:1], str(action.metavar or "")]).strip()
                choices = ", ".join(map(str, action.choices or []))
                yield _row(
                    f"`{spelled or action.dest}`", (action.help or "") % {"choices": choices}
                )


def keys(model: type[BaseModel], prefix: str = "", without: Collection[str] = ()) -> Iterator[str]:
    """Yield a table with a row for each key of these settings, but those at or below `without`."""
    yield "\n| key | default | meaning |\n| --- | --- | --- |"
    fields = dict(documented_keys(model, prefix))
    is_of_recipe = model is Recipe or bool(prefix)
    for key, field in fields.items():
        is_section = any(other.startswith(f"{key}.") for other in fields)
        if not is_section and not any(f"{key}.".startswith(f"{each}.") for each in without):
            default = field.get_default(call_default_factory=True)
            section, _, name = key.rpartition(".")
            if section in fields:  # A section's own default may differ from its class's.
                default = getattr(fields[section].default, name, default)
            shown = "" if field.is_required() or default is None else f"`{json.dumps(default)}`"
            is_free = is_of_recipe and {key, key.partition(".")[0]} & set(FREE_KEYS)
            yield _row(f"`{key}`{' †' if is_free else ''}", shown, field.description or "")


def objectives() -> Iterator[str]:
    """Yield a section for each objective, and one for the keys of a teacher."""
    students = []
    for name in OBJECTIVES:
        settings = objective_class(name).Settings
        yield f"\n### Objective `{name}`"
        if issubclass(settings, StudentSettings) and name not in WITHOUT_TEACHER:
            students.append(f"`{name}`")
            yield "\nIt takes [a teacher's keys](#a-teacher)."
        if settings is not StudentSettings:
            yield from keys(settings, "objective.", ("objective.name", *TEACHER_KEYS))
    yield f"\n### A teacher\n\nThese are keys of {', '.join(students)}."
    yield "A student needs SuperClass's softmax loss for `words`, and a text tower for `pairs`."
    yield from keys(StudentSettings, "objective.", ("objective.name", *REFUSED))


def functions(package: str) -> Iterator[str]:
    """Yield a section with the signature and the first sentence of each exported function."""
    module = importlib.import_module(package)
    yield f"\n### `{package}`\n"
    for name in module.__all__:
        value = getattr(module, name)
        is_class_to_build = inspect.isclass(value) and not issubclass(value, dict | Exception)
        if (inspect.isfunction(value) or is_class_to_build) and name not in HELPERS:
            yield f"- `{name}{_signature(value)}`\\\n  {first_sentence(value)}"
            yield from _details(value)


def first_sentence(value: object) -> str:
    """Return the first paragraph of a docstring on one line, or "" if there is none."""
    return " ".join(inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0].split())


def _signature(function: Callable[..., Any]) -> str:
    """Write a signature without its type annotations, which would hide the names."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare))


def _details(function: Callable[..., Any]) -> Iterator[str]:
    """Yield the names that `**options` stands for, and the fields of the typed result."""
    signature = inspect.signature(function)
    for parameter in signature.parameters.values():
        if get_origin(parameter.annotation) is Unpack:
            (options,) = get_args(parameter.annotation)
            names = ", ".join(f"`{name}`" for name in options.__annotations__)
            yield f"  `**{parameter.name}` takes {names}."
    result = signature.return_annotation
    if inspect.isclass(result) and issubclass(result, TypedResult):
        fields = dict.fromkeys(
            name
            for owner in reversed(result.__mro__)
            for name in (*inspect.get_annotations(owner), *vars(owner))
            if isinstance(getattr(result, name, None), property)
        )
        yield f"  Its `{result.__name__}` has {', '.join(f'`{name}`' for name in fields)}."


def _row(*cells: str) -> str:
    escaped = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"


def reference() -> str:
    """Return the whole page."""
    lines = ["# Reference\n\n`make reference` generates this page from the code.\n\n## Commands\n"]
    lines += ["Each takes `--json`, and then prints one JSON object. Progress goes to stderr."]
    lines += commands(build_parser())
    lines += ["\n## Python API\n\nEach command calls one of these. `help` gives its arguments."]
    for package in API:
        lines += functions(package)
    lines += ["\n## Study and suite keys\n\n### Study", *keys(Study)]
    lines += ["\n### Suite\n\n| key | meaning |\n| --- | --- |"]
    lines += [
        _row(f"`{key}`", field.description or "") for key, field in Suite.model_fields.items()
    ]
    lines += ["\nA model is either a text for `vlp.load`, or has these keys.", *keys(ModelEntry)]
    lines += ["\n## Recipe keys\n\nA key marked † may change when a run resumes.", *keys(Recipe)]
    return "\n".join([*lines, *objectives()])


def main() -> None:
    """Print the page."""
    print(reference())


if __name__ == "__main__":
    main()
