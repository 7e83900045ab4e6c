"""Print `reference.md` from the commands' parsers and the recipe schema: `make reference`."""

import argparse
import json
from collections.abc import Iterator

from pydantic import BaseModel

from vlp.cli import build_parser
from vlp.config.settings import documented_keys
from vlp.objectives import OBJECTIVES, objective_class
from vlp.train.recipe import FREE_KEYS, Recipe


def commands(parser: argparse.ArgumentParser) -> Iterator[str]:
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
                yield f"| `{spelled}` | {(action.help or '') % {'choices': choices}} |"


def keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    yield "\n| key | default | meaning |\n| --- | --- | --- |"
    fields = dict(documented_keys(model, prefix))
    for key, field in fields.items():
        is_section = any(other.startswith(f"{key}.") for other in fields)
        if not is_section and not (prefix and key == "objective.name"):
            default = field.get_default(call_default_factory=True)
            shown = "" if field.is_required() or default is None else f"`{json.dumps(default)}`"
            free = " †" if {key, key.partition(".")[0]} & set(FREE_KEYS) else ""
            yield f"| `{key}`{free} | {shown} | {' '.join((field.description or '').split())} |"


def main() -> None:
    lines = ["# Reference\n\nMade from the code by `make reference`.\n\n## Commands\n"]
    lines += ["Each takes `--json`, and then prints one JSON object. Progress goes to stderr."]
    lines += commands(build_parser())
    lines += ["\n## Recipe keys\n\nA key marked † may change when a run resumes.", *keys(Recipe)]
    for name in OBJECTIVES:
        lines += [f"\n### Objective `{name}`", *keys(objective_class(name).Settings, "objective.")]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
