"""What a plan uses in place of the shards and the first-stage model that do not exist yet."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from vlp.config import recipe_files
from vlp.errors import InputError
from vlp.models.image import encoder
from vlp.models.image.encoder import ImageSettings
from vlp.train.recipe import Recipe
from vlp.utils import console

_SAMPLES = 64
_WORDS = ["a", "red", "photo", "of", "dog", "with", "house", "in", "the", "blue", "city", "table"]


def write_web_shard(folder: Path) -> Path:
    """Write a shard like a web crawl's: JPEGs of 256 px and 40 kB, and captions of uneven length.

    Half of the captions have under 20 tokens, and a few fill CLIP's context.
    """
    generator, path = np.random.default_rng(0), folder / "stand-in.tar"
    lengths = np.exp(np.linspace(np.log(4), np.log(90), _SAMPLES)).astype(int)
    with tarfile.open(path, "w") as shard:
        for number, length in enumerate(lengths):
            coarse = Image.fromarray(generator.integers(0, 256, (64, 86, 3), np.uint8))
            coarse.resize((341, 256)).save(jpeg := io.BytesIO(), "JPEG", quality=85)
            caption = " ".join(generator.choice(_WORDS, length)).encode()
            for suffix, content in (("jpg", jpeg.getvalue()), ("txt", caption)):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    return path


def without_counted_vocabulary(recipe: Recipe) -> Recipe:
    """Replace a vocabulary that would be counted from the captions by CLIP's whole one."""
    settings = recipe.objective
    counted = [
        ("vocabulary", "seen", "full"),
        ("tokenizer", "wordnet", "clip"),
        ("tokenizer", "words", "clip"),
    ]
    changes = {key: new for key, old, new in counted if getattr(settings, key, 0) == old}
    if changes:
        console.note("Without data.train, every token counts as part of the vocabulary.")
    return recipe.model_copy(update={"objective": settings.model_copy(update=changes)})


def first_stage_tower(name: str, recipe: Recipe) -> ImageSettings | None:
    """Find the tower to build in place of `init_from`, or None where no stand-in is needed.

    `init_from` may name the first stage's recipe. Without it, a recipe that has no tower of its own
    gets that of its nearest base, as `paper/lit-b16-512m` gets SuperClass's.
    """
    image = recipe.model.image
    start = recipe.init_from
    if start and not recipe_files.is_recipe(start) and _exists(start):
        return None
    if image.name and not (start and recipe_files.is_recipe(start)):
        return image
    sources = (
        [recipe_files.read(start)]
        if start and recipe_files.is_recipe(start)
        else recipe_files.bases(name)
    )
    for tree in sources:
        earlier = ImageSettings.model_validate(tree.get("model", {}).get("image", {}))
        if earlier.name:
            console.note(f"The plan takes {earlier.name} for the tower of init_from.")
            changes = image.model_dump(exclude={"name", "args"}, exclude_none=True)
            return earlier.model_copy(update=changes)
    raise InputError(
        "The plan needs a tower. Add model.image=NAME, or init_from= with a model or with the "
        "recipe that will train it."
    )


def _exists(start: str) -> bool:
    return encoder.is_library_name(start) or Path(start).expanduser().exists()
