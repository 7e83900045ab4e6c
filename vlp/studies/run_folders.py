"""The folder of a sweep's run, which is another one whenever its recipe or its shards are."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from vlp.config import recipe_files
from vlp.data.corpus import Corpus
from vlp.errors import InputError, redacted
from vlp.evaluate.runner import Evaluation
from vlp.models.io import checkpoint
from vlp.train.recipe import Recipe
from vlp.train.storage import shard_record
from vlp.train.storage.run_folder import CONFIG_FILE
from vlp.train.storage.stored_recipe import earlier_recipe
from vlp.utils import files

# A run stores what `auto` became in place of these keys.
_RESOLVED: Any = {"run_dir": True, "engine": {"precision", "zero_stage"}}


class RunPlace(NamedTuple):
    """Where a run is kept, and a digest of the data that it is to be scored on."""

    folder: Path
    scored_on: str | None


class RunPlaces:
    """The places of one sweep's runs. Each data set is opened once."""

    def __init__(self, out: Path) -> None:
        self._runs = out / "runs"
        self._shards: dict[str, list[Any] | None] = {}
        self._digests: dict[str, str | None] = {}

    def of(self, name: str, recipe: Recipe) -> RunPlace:
        """Return the place of a row's run, which an earlier sweep may have begun."""
        stem = f"{re.sub(r'[^a-z0-9]+', '-', name.lower())[:60]}-{recipe.train.seed}"
        shards = self._shards_of(recipe)
        contents = [each[1:] for each in shards or []]
        folder = self._runs / f"{stem}-{files.digest(recipe.as_stored(), contents)[:8]}"
        if shards and not folder.exists():
            # A new key with a default changes the digest, and must not orphan a run.
            earlier = sorted(self._runs.glob(f"{stem}-????????"))
            folder = next((each for each in earlier if _holds(each, recipe, shards)), folder)
        return RunPlace(folder, self._scored_on(recipe))

    def _shards_of(self, recipe: Recipe) -> list[Any] | None:
        key = files.digest(recipe.data.sources, recipe.data.left_out)
        if key not in self._shards:
            self._shards[key] = None
            with suppress(InputError, OSError):  # The run itself will say what is wrong.
                corpus = Corpus.open(recipe.data, needs_captions=False)
                self._shards[key] = shard_record.record_of(corpus)["shards"]
        return self._shards[key]

    def _scored_on(self, recipe: Recipe) -> str | None:
        if recipe.eval is None:
            return None
        if (key := recipe.eval.model_dump_json()) not in self._digests:
            self._digests[key] = None
            with suppress(InputError, OSError):
                sets = Evaluation(recipe.eval).data_identity().values()
                self._digests[key] = files.digest([each["digest"] for each in sets])
        return self._digests[key]


def _holds(folder: Path, recipe: Recipe, shards: list[Any]) -> bool:
    """Return whether a folder holds a run of this very recipe on these shards."""
    try:
        stored = earlier_recipe(recipe_files.read_yaml(folder / CONFIG_FILE), recipe)
    except (InputError, OSError):
        return False
    first, second = (
        redacted(each.model_dump(mode="json", exclude=_RESOLVED)) for each in (stored, recipe)
    )
    asked, used = recipe.engine, stored.engine
    is_alike = asked.precision in ("auto", used.precision) and asked.zero_stage in (
        "auto",
        used.zero_stage,
    )
    if first != second or not is_alike:
        return False
    newest = checkpoint.newest_whole(folder / "checkpoints", needed=())
    return newest is not None and shard_record.are_same(newest.run["shards"], shards)
