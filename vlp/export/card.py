"""An export's model card, written from what the model's run recorded. It holds no path."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from vlp import __version__
from vlp.errors import InputError
from vlp.evaluate import results
from vlp.export.base import Export
from vlp.inference import Model
from vlp.models.io.model_folder import run_of, training_of
from vlp.models.network import Network
from vlp.tools.run_data import recipe_of
from vlp.utils import tables

_SECTIONS = ("init_from", "model", "objective", "optimizer", "train")
_PLACES = ("mirror", "idf_table", "arch")


def _shareable(value: Any) -> Any:
    """Drop the keys that are unset or name a place, and cut each path to its last name."""
    if isinstance(value, dict):
        return {
            k: _shareable(v) for k, v in value.items() if v not in (None, {}) and k not in _PLACES
        }
    if isinstance(value, list):
        return [_shareable(each) for each in value]
    is_path = isinstance(value, str) and re.search(r"(^|:)[/~.]", value)
    return Path(value).name if is_path else value


def _before_and_after(training: dict[str, Any]) -> str:
    before, after = training.get("start_scores", {}), training.get("scores", {})
    rows = [[name, f"{before[name]:.1%}", f"{after[name]:.1%}"] for name in after if name in before]
    return tables.markdown([["metric", "before", "after"], *rows]) if rows else ""


def text(
    model: Model,
    network: Network,
    plan: Export,
    kind: str,
    cosines: dict[str, float],
    int8: bool = False,
) -> str:
    """Return the model card as Markdown, with the run's scores and recipe where it has them."""
    path = Path(model.name).expanduser()
    run = run_of(path)
    recipe = {}
    scores = []
    if run:
        with suppress(InputError):
            full_recipe = recipe_of(run)
            recipe = {
                key: _shareable(full_recipe[key]) for key in _SECTIONS if full_recipe.get(key)
            }
        for result in results.of_model(run, model.network):
            for name, value in result["metrics"].items():
                bounds = result["intervals"].get(name)
                interval = "{:.1%} to {:.1%}".format(*bounds) if bounds else ""
                data = f"{Path(result['data']).name} ({result['samples']:,} images)"
                scores.append([result["protocol"], data, name, f"{value:.1%}", interval])
    loader = PackageLoader("vlp.export", ".")
    templates = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["plain"] = tables.plain
    header = ["protocol", "data", "metric", "score", "95% interval"]
    return templates.get_template("card.md.jinja").render(
        name=(run or path.resolve()).name if path.exists() else _shareable(model.name),
        tower=_shareable(f"{network.image.spec.library}:{network.image.spec.name}"),
        library=kind,
        plan=plan,
        image=network.image.spec,
        joint=network.joint and network.joint.spec,
        parameters=sum(parameter.numel() for parameter in network.image.parameters()),
        training=(training := training_of(path)),
        before_and_after=_before_and_after(training),
        int8=int8,
        recipe=recipe
        and yaml.safe_dump(recipe, sort_keys=False, default_flow_style=None).replace("`", "'"),
        scores=scores and tables.markdown([header, *scores]),
        shifts_crop=plan.shifts_crop(model.view),
        cosine=min(cosines.values()),
        version=__version__,
    )
