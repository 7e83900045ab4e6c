"""A run's training data: its settings, and the shards that they name."""

import gc
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, model_validator

from vlp.config.settings import Settings
from vlp.data.build.label_tables import count_words, write_words
from vlp.data.build.statistics import count_tokens, representatives
from vlp.data.captions import ORIGINAL, REWRITES, CaptionChoice
from vlp.data.changed_order import ChangedOrder, Places
from vlp.data.images.colour import Colour
from vlp.data.labels.legend import Legend
from vlp.data.limits import BadSample
from vlp.data.order import Mixture
from vlp.data.shards import storage
from vlp.data.shards.index import Shard, open_shards, require_captions
from vlp.data.shards.reader import ShardReader
from vlp.data.shards.sample import Sample
from vlp.data.shards.selection import selected
from vlp.data.shards.side_files import LEGEND_FILE, group_column
from vlp.data.sources.from_shards import class_names, legend_text
from vlp.data.sources.groups import group_in
from vlp.data.views import RandomView
from vlp.errors import InputError, abbreviated, did_you_mean
from vlp.text.tokenizers import wordnet
from vlp.text.tokenizers.wordnet import CATLIP_SIZE
from vlp.text.tokens import TextForm
from vlp.utils import checksums, console, files

Share = Annotated[float, Field(gt=0, le=1)]
Chance = Annotated[float, Field(ge=0, le=1)]
Strength = Annotated[float, Field(ge=0)]

_COUNTS_VERSION = 3
_SAMPLES_TO_FIND_A_KIND = 2000
_SAMPLES_FOR_AN_ESTIMATE = 64
_SAMPLES_FOR_WORDS = 2_000_000


class DataSettings(Settings):
    """The `data` section: the shards, their captions, the augmentation and the loader."""

    train: str | list[str] | None = None
    """Shards: a folder, a tar, a glob, a brace pattern or a URL; or a list of those."""
    weights: list[Annotated[float, Field(gt=0)]] | None = None
    """Each source's share of the samples. Without it, the sources are one data set."""
    leave_out: str | list[str] | None = None
    """Shards that are not read, each by its name or the end of its address. A run that has begun
    records the change, and keeps its place in the others."""
    selection: str | None = None
    """A file that lists the samples to train on, as `vlp shards filter --selection` writes it. It
    may also be lines of keys, or DataComp's `.npy` of uids."""
    add_shards: bool = False
    """Allow further shards on resume. A new epoch over all shards then begins."""
    caption_field: str | None = None
    """The field of each sample's JSON that holds its caption or captions."""
    caption_weights: dict[str, Annotated[float, Field(ge=0)]] | None = None
    """The chance of each kind: `original`, `rewrites`, or a JSON field. By default, even."""
    group_field: str | None = None
    """The JSON field that is equal for samples which show one thing. A contrastive loss counts
    them as matches. By default, the build's `--group-column`."""
    negatives_field: str | None = None
    """The JSON field with one or several wrong captions, for a contrastive loss to push away."""
    crop_area: tuple[Share, Share] | None = None
    """The least and the most of an image's area that a crop keeps. This key and the next six are
    by default the objective's published ones."""
    flip: bool | None = None
    """Mirror half of the training crops."""
    jitter: tuple[Strength, Strength, Strength, Annotated[float, Field(ge=0, le=0.5)]] | None = None
    """How far brightness, contrast, saturation and hue change."""
    jitter_share: Chance | None = None
    """The share of views that get that jitter."""
    grey_share: Chance | None = None
    """The share of views that are turned grey."""
    blur_share: Chance | None = None
    """The share of views that get a Gaussian blur."""
    solarise_share: Chance | None = None
    """The share of views that are solarised: their bright values are inverted."""
    workers: int | None = Field(default=None, ge=0)
    """Loader processes for each rank. By default none on a CPU, and the rank's cores on a GPU."""
    decode: Literal["workers", "device"] = "workers"
    """`device` leaves plain JPEGs to the GPU's nvJPEG, whose pixels differ slightly."""
    lanes: int = Field(default=8, ge=1)
    """Up to this many machines read remote shards without fetching the same one."""
    open_shards: int = Field(default=64, ge=2)
    """How many shards the shuffle draws from at a time."""
    max_damaged: float = Field(default=0.01, ge=0, le=1)
    """The share of damaged samples above which the run stops."""

    @property
    def sources(self) -> list[str]:
        """The patterns of `train`, always as a list."""
        return [self.train] if isinstance(self.train, str) else self.train or []

    @property
    def left_out(self) -> list[str]:
        """The entries of `leave_out`, always as a list."""
        return [self.leave_out] if isinstance(self.leave_out, str) else self.leave_out or []

    @model_validator(mode="after")
    def _consistent(self) -> "DataSettings":
        if self.weights and len(self.weights) != len(self.sources):
            raise ValueError(f"{len(self.weights)} weights for {len(self.sources)} sources")
        if self.caption_weights is not None and not any(self.caption_weights.values()):
            raise ValueError("caption_weights needs a weight above 0")
        if self.crop_area and self.crop_area[0] > self.crop_area[1]:
            raise ValueError("crop_area must give the smaller share first")
        return self

    @property
    def caption_choice(self) -> CaptionChoice:
        """The rule that picks a sample's caption."""
        return CaptionChoice(self.caption_field, self.caption_weights)

    def training_view(self, size: int) -> RandomView:
        """Return CLIP's light random crop, with the recipe's changes."""
        return self.adjusted(RandomView(size))

    def adjusted(self, view: RandomView, area: bool = True) -> RandomView:
        """Return a method's published view, with the keys that the recipe sets changed."""
        colour = self.model_dump(include={f.name for f in fields(Colour)}, exclude_none=True)
        return replace(
            view,
            area=self.crop_area if area and self.crop_area else view.area,
            flip=view.flip if self.flip is None else self.flip,
            colour=replace(view.colour, **colour),
        )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause garbage collection, which would repeatedly walk a large index's many objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _open_sources(settings: DataSettings, section: str) -> list[list[Shard]]:
    """Open each source's shards, but for those of `leave_out`."""
    named: dict[str, set[str]] = {entry: set() for entry in settings.left_out}

    def is_left_out(url: str) -> bool:
        name = storage.split(url)[1]
        entries = [each for each in named if each in (name, url) or url.endswith(f"/{each}")]
        for entry in entries:
            named[entry].add(url)
        return bool(entries)

    sources = [open_shards(each, is_left_out if named else None) for each in settings.sources]
    for entry, urls in named.items():
        if len(urls) > 1:
            raise InputError(
                f"{section}leave_out={entry} fits {abbreviated(sorted(urls))}. Add its folder."
            )
        if not urls:
            console.warn(f"{section}leave_out={entry} fits none of the shards that are there.")
    return (
        selected(sources, Path(settings.selection).expanduser()) if settings.selection else sources
    )


def _holds_at_first(shards: list[Shard], holds: Callable[[Sample], object]) -> bool:
    reader = ShardReader(shards)
    for place in islice(reader.places(), _SAMPLES_TO_FIND_A_KIND):
        with suppress(BadSample):
            if holds(reader.read(*place)):
                return True
    return False


@dataclass
class Corpus:
    """The indexed shards of a run, as one list for each source."""

    settings: DataSettings
    sources: list[list[Shard]]
    places: Places | None = None
    """The order's places, in a run whose shards have changed since its first step."""

    @classmethod
    def open(cls, settings: DataSettings, needs_captions: bool, section: str = "data.") -> "Corpus":
        """Open and check the shards. Messages put `section` before the settings' keys."""
        if not all(settings.sources or [""]):
            raise InputError("The recipe names no data. Add data.train=SHARDS.")
        with _collector_paused():
            sources = _open_sources(settings, section)
        corpus = cls(settings, sources)
        if needs_captions:
            corpus.check_captions(section)
        return corpus

    def check_captions(self, section: str = "data.") -> None:
        """Refuse shards that lack captions, or a kind of them that the settings name."""
        settings = self.settings
        for pattern, shards in zip(settings.sources, self.sources, strict=True):
            require_captions(shards, pattern, settings.caption_field, f"{section}caption_field")
        if settings.caption_weights:
            self._check_caption_kinds(settings.caption_weights, section)

    def _check_caption_kinds(self, weights: dict[str, float], section: str) -> None:
        wanted = {kind for kind, weight in weights.items() if weight}
        for shards in self.sources:
            reader = ShardReader(shards)
            for place in islice(reader.places(), _SAMPLES_TO_FIND_A_KIND):
                with suppress(BadSample):
                    wanted -= self.settings.caption_choice.kinds(reader.read(*place)).keys()
                if not wanted:
                    return
        named = {name for shard in self.shards for name in shard.contents.text_fields} - {"source"}
        kinds = ", ".join(
            [ORIGINAL, f"{REWRITES} (from `vlp shards build --rewrites`)", *sorted(named)]
        )
        raise InputError(
            f"{section}caption_weights names '{min(wanted)}', and the first samples have no such "
            f"captions. The kinds are: {kinds}."
        )

    @property
    def shards(self) -> list[Shard]:
        """The shards of all sources, in order."""
        return [shard for source in self.sources for shard in source]

    @property
    def samples(self) -> int:
        """The length of an epoch, which a shard that a run has since left out still adds to."""
        if self.places:
            return sum(map(sum, self.places.sizes))
        return sum(shard.contents.samples for shard in self.shards)

    def require_labels(self) -> None:
        """Refuse a shard that has no class label at all."""
        for shard in self.shards:
            if shard.contents.samples and not shard.contents.labelled:
                raise InputError(
                    f"{shard} has no labels, and this job needs them. Build shards from class "
                    "folders, or with `vlp shards build --label-column NAME`."
                )

    def classes(self, count: int | None) -> list[str]:
        """Return the class names beside the shards, or else `count` numbers as names."""
        self.require_labels()
        if not ((names := self.class_names()) or count):
            raise InputError(
                f"{abbreviated(self._folders())} has no classnames.txt. Add objective.classes=N."
            )
        if names and count and count != len(names):
            raise InputError(
                f"The shards name {len(names):,} classes. Leave out objective.classes."
            )
        return names or [str(number) for number in range(count or 0)]

    def _folders(self) -> dict[str, storage.File]:
        return {storage.split(shard.file.url)[0]: shard.file for shard in self.shards}

    def class_names(self) -> list[str] | None:
        """Return the names in the shards' `classnames.txt`, on which all folders must agree."""
        names, *others = map(class_names, self._folders().values())
        if any(each != names for each in others):
            raise InputError(
                f"{abbreviated(self._folders())} name different classes. Build them as one."
            )
        return names

    def group_field(self) -> str | None:
        """Return the recipe's field of groups, or else the one that the shards were built with."""
        if field := self.settings.group_field:
            self._require_anywhere(lambda sample: group_in(sample.metadata(), field), "group_field")
            return field
        fields = sorted({field for folder in self._folders() if (field := group_column(folder))})
        if len(fields) > 1:
            raise InputError(
                f"The shards are grouped by {abbreviated(fields)}. Choose with data.group_field."
            )
        return next(iter(fields), None)

    def require_negatives(self) -> None:
        """Refuse a `negatives_field` that none of the first samples has."""
        field = self.settings.negatives_field
        self._require_anywhere(lambda sample: sample.captions(field), "negatives_field")

    def _require_anywhere(self, holds: Callable[[Sample], object], key: str) -> None:
        if not any(_holds_at_first(shards, holds) for shards in self.sources):
            field = getattr(self.settings, key)
            known = {name for shard in self.shards for name in shard.contents.text_fields}
            hint = did_you_mean(field, known) if known else "They have no JSON, or no text in it."
            raise InputError(f"The first samples have no '{field}' for data.{key}. {hint}")

    def legend(self) -> Legend | None:
        """Return the masks' legend, if the build stored one."""
        text = legend_text(self._folders())
        return Legend.parse(text, f"{min(self._folders())}/{LEGEND_FILE}") if text else None

    def require(self, holds: Callable[[Sample], object], what: str, mend: str) -> None:
        """Refuse a source if `holds` is false for all of its first samples.

        The message says that the source has no `what`, and ends with the hint `mend`.
        """
        for pattern, shards in zip(self.settings.sources, self.sources, strict=True):
            if not _holds_at_first(shards, holds):
                raise InputError(f"{pattern} has no {what}, and this job needs them. {mend}.")

    def order(self, seed: int) -> Mixture:
        """Return the order in which a run with this seed reads the samples."""
        settings = self.settings
        places = self.places
        sizes = places.sizes if places else [[s.contents.samples for s in g] for g in self.sources]
        groups = sizes if settings.weights else [[size for source in sizes for size in source]]
        shuffle = settings.weights or [1.0], settings.lanes, settings.open_shards
        if places:
            return ChangedOrder(places, groups, seed, *shuffle)
        return Mixture(groups, seed, *shuffle)

    def token_counts(self, form: TextForm, complete: bool) -> tuple[int, np.ndarray]:
        """Return the number of captions, and how many hold each token. The result is cached.

        Unless the count must be `complete`, evenly spaced shards stand for a large data set.
        """
        shards = self.shards if complete else representatives(self.shards)
        choice = self.settings.caption_choice
        path = self._cache_path("token-counts", shards, form.identity()).with_suffix(".npy")
        if checksums.keep_if_intact(path):
            stored = np.load(path)
        else:
            console.note("Counting the tokens of the captions")
            counts = count_tokens(shards, form, choice)
            stored = np.append(counts.frequency, counts.captions)
            if not counts.changed:  # A damaged shard has the same key as its healthy self.
                np.save(content := io.BytesIO(), stored)
                checksums.write(path, content.getvalue())
        if not stored[:-1].any():
            raise InputError(f"The captions of {self.settings.train} hold no tokens.")
        return int(stored[-1]), stored[:-1]

    def word_vocabulary(self, most: int = CATLIP_SIZE) -> Path:
        """Return a cached file of the commonest WordNet nouns."""
        path = self._cache_path("words", self.shards, most).with_suffix(".json")
        try:
            files.read_json(path, "vlp-words", wordnet.VERSION)
        except (FileNotFoundError, InputError):
            console.note("Counting the nouns of the captions")
            write_words(self.shards, path, self.settings.caption_choice, most)
        return path

    def common_words(self, least: int, most: int) -> list[str]:
        """List up to `most` words that `least` captions hold, with the commonest first.

        Evenly spaced shards stand for a data set of millions.
        """
        shards = representatives(self.shards, _SAMPLES_FOR_WORDS)
        counts = count_words(shards, self.settings.caption_choice)
        ranked = sorted(counts, key=lambda word: (-counts[word], word))[:most]
        return [word for word in ranked if counts[word] >= least]

    @property
    def captioned(self) -> int:
        """How many samples have a caption."""
        field = self.settings.caption_field
        return sum(shard.contents.captioned_in(field) for shard in self.shards)

    def estimate_captions(self) -> int:
        """Return about how many captions there are, going by the first samples."""
        reader, counts = ShardReader(self.shards), []
        for place in islice(reader.places(), _SAMPLES_FOR_AN_ESTIMATE):
            with suppress(BadSample):
                counts.append(len(self.settings.caption_choice.every(reader.read(*place))))
        return self.samples * sum(counts) // max(1, len(counts))

    def _cache_path(self, folder: str, shards: Sequence[Shard], how: object) -> Path:
        identities = [shard.identity + "/lines" * shard.caption_lines for shard in shards]
        choice = self.settings.caption_choice
        return files.cache_dir(folder) / files.digest(_COUNTS_VERSION, identities, choice, how)
