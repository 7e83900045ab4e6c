"""Warnings about a recipe that would run, and that the user would regret."""

from contextlib import suppress
from pathlib import Path

from vlp.data.corpus import Corpus
from vlp.data.shards import storage
from vlp.data.shards.locate import find_shards
from vlp.errors import InputError
from vlp.objectives.base import Objective
from vlp.objectives.clip import Clip
from vlp.objectives.shared.bag_settings import SuperClassSettings
from vlp.train.recipe import Recipe
from vlp.train.storage.mirror import Mirror
from vlp.utils import files

_MOST_EPOCHS = 5000  # The longest published schedules, on the smallest data sets, have 3,200.
_MOST_EPOCHS_BY_SAMPLES = 500


def warnings_for(
    recipe: Recipe, corpus: Corpus | None, samples: int | None, machines: int
) -> list[str]:
    """Return all warnings for a run on so many machines and, where known, so many `samples`."""
    warnings = (
        samples and many_epochs(recipe, samples),
        evaluates_on_training_data(recipe),
        *of_every_run(recipe, corpus, machines),
        unwritable_mirror(recipe),
    )
    return [each for each in warnings if each]


def of_every_run(recipe: Recipe, corpus: Corpus | None, machines: int) -> list[str]:
    """Return the warnings that a run gives too, and not only its plan or its dry run."""
    return [*filter(None, (unweighted_markers(recipe), too_few_lanes(recipe, corpus, machines)))]


def many_epochs(recipe: Recipe, samples: int) -> str | None:
    """Warn of a run that is far too long for its data."""
    train = recipe.train
    epochs = train.total_steps(samples) * train.batch_size / samples
    # Whoever wrote a number of epochs meant it. A length in samples was chosen for some data set.
    if epochs <= (_MOST_EPOCHS if train.epochs else _MOST_EPOCHS_BY_SAMPLES):
        return None
    return (
        f"The run makes {epochs:,.0f} epochs over its {samples:,} samples, and would learn them by "
        "heart. Set train.epochs, or name more shards in data.train."
    )


def evaluates_on_training_data(recipe: Recipe) -> str | None:
    """Warn of an evaluation that reads training shards."""
    if recipe.eval is None:
        return None
    scored = _places(str(recipe.eval.data))
    if not any(scored & _places(source) for source in recipe.data.sources):
        return None
    return (
        f"eval.data={recipe.eval.data} holds training data, so its scores will flatter the model. "
        "Hold some out with `vlp shards build --val-fraction`."
    )


def unweighted_markers(recipe: Recipe) -> str | None:
    """Warn if no IDF takes the weight off the tokens that every caption has."""
    settings = recipe.objective
    if not (isinstance(settings, SuperClassSettings) and settings.markers):
        return None
    if settings.loss != "softmax" or settings.idf != "off":
        return None
    return (
        "With objective.idf=off, the start, end and padding tokens each take a full share of every "
        "target. Add objective.markers=false to test the IDF alone."
    )


def unwatched(recipe: Recipe, objective: Objective) -> str | None:
    """Say if a trained pair is adapted with no second set to show what it forgets."""
    if not (isinstance(objective, Clip) and objective.adapts_a_pair):
        return None
    if recipe.eval and recipe.eval.sets:
        return None
    return (
        "No score will show what this pair forgets. Add a set of general images, as in "
        "'eval.sets.general={task: zeroshot, data: DATA}' eval.keep_within.general=0.02."
    )


def _places(pattern: str) -> set[str]:
    """Return the pattern and any shards that it names, in one spelling."""
    urls = [pattern]
    with suppress(InputError, OSError):  # It may be a table, or a folder of images.
        urls += [file.url for file in find_shards(pattern)]
    return {u if storage.is_remote(u) else str(Path(u).expanduser().resolve()) for u in urls}


def too_few_lanes(recipe: Recipe, corpus: Corpus | None, machines: int) -> str | None:
    """Warn where machines would fetch the same shards. Without a corpus, they count as remote."""
    if corpus and not any(shard.file.is_remote for shard in corpus.shards):
        return None
    lanes = corpus.order(0).orders[0].lanes if corpus else recipe.data.lanes
    if machines <= lanes:
        return None
    return (
        f"{machines} machines share {lanes} lanes, so each shard is fetched more than once from a "
        f"remote store. Raise data.lanes to {machines}; a lane needs 8 shards."
    )


def unwritable_mirror(recipe: Recipe) -> str | None:
    """Warn of a mirror that cannot be written."""
    if not (url := recipe.train.mirror):
        return None
    if not storage.is_remote(url):  # Asking must not make the folder.
        path = Path(url).expanduser().absolute()
        nearest = next(each for each in (path, *path.parents) if each.exists())
        if nearest.is_dir() and files.is_writable(nearest):
            return None
        return f"Cannot write to train.mirror={url}: {nearest} is no writable folder."
    try:
        Mirror(url).check_writable()
    except InputError as error:
        return str(error)
    return None
