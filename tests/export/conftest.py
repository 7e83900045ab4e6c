from functools import cache

import pytest

from tests.export.kinds import MODELS
from tests.support import pretrained
from tests.support.running import quick


@pytest.fixture(scope="session")
def models(shards_for, tower, lit, head, frozen_pair, siglip, text_encoder, tmp_path_factory):
    """A function that gives each of `MODELS` by its name, and makes it on first use."""
    root = tmp_path_factory.mktemp("models")
    ready = {"tower": tower, "lit": lit, "head": head, "frozen-pair": frozen_pair}
    ready |= {"spiece-siglip": siglip, "bert": text_encoder}

    @cache
    def made(name):
        if name in ready:
            return ready[name]
        if not (words := MODELS[name].words):
            return pretrained.transformers_folder(name.removeprefix("hf-"), root / name)
        recipe, *keys = (
            f"{word.partition('=')[0]}={made(word.partition('=@')[2])}" if "=@" in word else word
            for word in words
        )
        quick(recipe, shards_for(recipe.removeprefix("tiny/")), root / name, *keys)
        return root / name

    return made
