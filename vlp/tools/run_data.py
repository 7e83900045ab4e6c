"""What a run's folder tells of its training: the recipe, and the data that it names."""

from pathlib import Path
from typing import Any

from vlp.config import recipe_files
from vlp.config.settings import validated
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.shards import storage
from vlp.models.io.model_folder import RECIPE_FILE


def recipe_of(run: Path) -> dict[str, Any]:
    """Read the recipe that a run stored, without checking it."""
    return recipe_files.read_yaml(run / RECIPE_FILE)


def local_corpus(run: Path, needs_captions: bool) -> Corpus | None:
    """Open a run's training data, or return None if any of it would have to be fetched."""
    settings = validated(DataSettings, recipe_of(run).get("data", {}), "")
    if any(map(storage.is_remote, settings.sources)):
        return None
    return Corpus.open(settings, needs_captions)
