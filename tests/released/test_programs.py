"""Programs that were written against the last release still run.

`names.txt` is what `list_names.py` prints for that release, `imports.txt` is what its scripts and
docs import, and `vicreg.py` is its example objective, unchanged.
"""

import importlib
import inspect
import pickle
import sys
from pathlib import Path

import pytest

from tests.support.running import logged, quick, run
from vlp.moved.table import MOVED

HERE = Path(__file__).parent
RELEASED = {
    module: names
    for module, *names in map(str.split, (HERE / "names.txt").read_text().splitlines())
}
# These were insides of the packed attention and of the engine, which no caller could use.
REMOVED = ["vlp.models.text:Groups", "vlp.train.engine.reducer"]


@pytest.mark.slow
def test_every_import_of_its_scripts_and_docs_works_in_a_new_process():
    run([sys.executable, HERE / "imports.txt"])


def test_its_example_objective_trains(shards, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.delitem(sys.modules, "vicreg", raising=False)
    quick("tiny/dcl", shards, tmp_path, "objective.name=vicreg:VicReg", "objective.width=16")
    assert Path(sys.modules.pop("vicreg").__file__).parent == HERE
    first = logged(tmp_path)[0]
    parts = [first[f"loss/{name}"] for name in ("invariance", "variance", "covariance")]
    assert first["loss"] == pytest.approx(sum(parts)) and min(parts) > 0


def _takes_old_calls(function, parameters, is_method):
    """Whether calls with the fewest arguments, all by position, and all by name still bind."""
    positional, _, keywords = parameters.partition("*")
    positional, keywords = ([*filter(None, p.split(","))] for p in (positional, keywords))
    signature, receiver = inspect.signature(function), [None] * is_method
    required = {name: None for name in positional + keywords if not name.endswith("=")}
    by_name = {name.rstrip("="): None for name in positional + keywords}
    try:
        signature.bind(*receiver, **required)
        signature.bind(*receiver, **by_name)
    except TypeError:
        return False
    in_order = list(signature.parameters)[is_method:][: len(positional)]
    return in_order == [name.rstrip("=") for name in positional]


def _still_works(module, entry):
    path, has_parameters, parameters = entry.removesuffix(")").partition("(")
    owner, _, name = path.rpartition(".")
    try:
        holder = module
        for part in filter(None, owner.split(".")):
            holder = getattr(holder, part)
        if owner and any(name in vars(c).get("__annotations__", {}) for c in holder.__mro__):
            return True  # A field has no value on its class.
        value = getattr(holder, name)
    except AttributeError:
        return False
    is_static = isinstance(inspect.getattr_static(holder, name, None), staticmethod)
    is_method = bool(owner) and not (inspect.ismethod(value) or is_static)
    return not has_parameters or _takes_old_calls(value, parameters, is_method)


def test_every_public_name_is_there_and_takes_its_old_arguments():
    broken = []
    for name, entries in RELEASED.items():
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError:
            broken.append(name)
        else:
            broken += [f"{name}:{entry}" for entry in entries if not _still_works(module, entry)]
    assert broken == REMOVED


def test_the_table_holds_only_what_was_released():
    names = {f"{m}:{e.partition('(')[0]}" for m, entries in RELEASED.items() for e in entries}
    modules = {old for old in MOVED if ":" not in old}
    members = {old for old in MOVED if "." in old.partition(":")[2]}
    assert {f"vlp.{old}" for old in modules} <= RELEASED.keys()
    assert {f"vlp.{old}" for old in MOVED.keys() - modules - members} <= names


def test_an_old_name_is_the_very_object_that_has_the_new_one():
    from vlp.models.towers.from_timm import TimmTower

    from vlp import distributed, ranks
    from vlp.data.images import Picture, picture
    from vlp.data.limits import BadSample

    assert ranks.add_up is distributed.all_reduce_sum and Picture is picture.Picture
    assert TimmTower.describe == TimmTower.load_published
    assert pickle.loads(b"cvlp.data.limits\nUnusable\n.") is BadSample
    starred = {}
    exec("from vlp.ranks import *", starred)
    assert starred["Place"] is distributed.RankInfo and starred["share"] is distributed.share
    with pytest.raises(ImportError, match="no_such_name"):
        from vlp.ranks import no_such_name  # noqa: F401
