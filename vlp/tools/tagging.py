"""`tag`: list the whole words that a SuperClass head sees in images, with their probabilities."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, Unpack

from PIL import Image

from vlp.data.labels.class_names import read_text_list
from vlp.data.shards.locate import looks_like_shards
from vlp.data.sources import SourceOptions
from vlp.data.sources.repositories import is_table_name
from vlp.errors import InputError, option
from vlp.evaluate.runner import model_identity
from vlp.inference import ImageLike, Images, Model, ModelLike, as_model
from vlp.tools import tag_files
from vlp.tools.scan import Scan, SourceKeywords, predicting, split_options, with_scan
from vlp.tools.tagger import Tag, Tagger, head_of
from vlp.utils import console, host
from vlp.utils.arguments import as_strings, check_count, check_share
from vlp.utils.typed_result import TypedResult

_USUAL_TOP = 10
_ROWS = 256


class TaggedImage(TypedResult):
    """An image with its tags, from the best down."""

    image: str | None
    """The image's path or its name in its source, or None for an image in memory."""
    tags: list[Tag]


class TagResult(TypedResult):
    """The tags of some images, in the order of the images."""

    images: list[TaggedImage]
    """It is empty where the tags went to `out`."""
    words_from: Literal["given", "captions", "tokens"]
    """Where the candidates came from: `words`, the training captions, or the head's tokens."""
    calibrated: bool
    threshold: float | None
    samples: int
    """How many images were tagged."""
    out: Path | None = None
    rejected: int
    """How many of a source's rows could not be used."""


@host.library_call()
def tag(
    model: ModelLike,
    images: Images,
    *,
    top: int | None = None,
    words: str | os.PathLike[str] | Iterable[str] | None = None,
    threshold: float | None = None,
    precision: float | None = None,
    function_words: bool = False,
    out: str | os.PathLike[str] | None = None,
    folder: str | os.PathLike[str] | None = None,
    **options: Unpack[SourceKeywords],
) -> TagResult:
    """List the words that a model's SuperClass head sees in each image.

    Args:
        model: A loaded model, or anything that `vlp.load` takes.
        images: One image or several, each a path, bytes or a PIL image. Or shards, a folder, or any
            other source that `build_shards` reads.
        top: The most words to list for an image. By default 10, or with a threshold all.
        words: The candidates, as a list or as a file with one on each line. By default they are
            the words of the run's training captions.
        threshold: List the words whose probability is this or more.
        precision: Take the lowest threshold at which this share of the held-out tags was right.
        function_words: Also list words such as "the" and "with".
        out: A `.csv` or `.parquet` file, which gets a row for each tag.
        folder: The folder that a source's image names refer to, which is `--images` in the command.
        options: The keywords of `vlp.load`, and those that say how to read a source.
    """
    loading, reading = split_options({**options, "images": folder})
    _check_numbers(top, threshold, precision)
    candidates = _candidates(words)
    if out_file := Path(out).expanduser() if out else None:
        tag_files.check_out(out_file)
    if not (source := _source(images)) and reading != SourceOptions():
        raise InputError("Image files are read as they are. Leave out the options for a source.")
    if isinstance(images, list) and (sources := [*filter(None, map(_source, images))]):
        raise InputError(f"{sources[0]} is no image file. Give image files, or one source alone.")
    loaded = as_model(model, **loading)
    with predicting(loaded):
        tagger = Tagger(loaded, candidates, function_words)
        threshold = _threshold(loaded, threshold, precision)
    if tagger.source == "tokens":
        console.note(
            "The training captions are not at hand, so only words of one token are scored."
        )
    top = top or (None if threshold is not None else _USUAL_TOP)

    def finish(parts: Iterable[list[TaggedImage]]) -> TagResult:
        calibrated = tagger.head.calibration is not None
        about = {"words_from": tagger.source, "calibrated": calibrated, "threshold": threshold}
        result = TagResult(about, rejected=0)
        if out_file is None:
            tagged = [image for part in parts for image in part]
            return TagResult(result, images=tagged, samples=len(tagged))
        sizes: list[int] = []
        record = about | {"model": model_identity(loaded)}
        tag_files.write(out_file, (_rows(part, sizes) for part in parts), record)
        return TagResult(result, images=[], samples=sum(sizes), out=str(out_file))

    def of_source(scan: Scan) -> TagResult:
        scan.readout = tagger.head.spec.readout
        return TagResult(finish(_of_scan(scan, tagger, top, threshold)) | scan.counts())

    if source:
        return with_scan(loaded, source, reading, of_source)
    with predicting(loaded):
        return finish(_of_images(images, tagger, top, threshold))


def _check_numbers(top: int | None, threshold: float | None, precision: float | None) -> None:
    if top is not None:
        check_count("top", top)
    for name, share in (("threshold", threshold), ("precision", precision)):
        if share is not None:
            check_share(name, share)
    if threshold and precision:
        raise InputError(f"Give {option('threshold')} or {option('precision')}, not both.")


def _candidates(words: str | os.PathLike[str] | Iterable[str] | None) -> list[str] | None:
    if isinstance(words, str | os.PathLike):
        return read_text_list(os.fspath(words), option("words"))
    if words is None:
        return None
    if not (candidates := as_strings("words", words)):
        raise InputError(f"{option('words')} is empty. Give some words, or leave it out.")
    return candidates


def _source(images: Images) -> str | None:
    """Return the name of the one source that `images` is, or None if they are images."""
    if not isinstance(images, str | os.PathLike):
        return None
    name = os.fspath(images)
    is_source = Path(name).expanduser().is_dir() or is_table_name(name) or looks_like_shards(name)
    return name if is_source else None


def _threshold(model: Model, threshold: float | None, precision: float | None) -> float | None:
    if precision is None:
        if threshold is not None:
            model.tagging_head()  # It warns of rough probabilities.
        return threshold
    if (calibration := head_of(model).calibration) is None:
        raise InputError(
            f"{model.name} has no calibration, so {option('precision')} has nothing to go by. "
            "Train with objective.held_out=0.1."
        )
    if (lowest := calibration.threshold(precision)) is None:
        raise InputError(
            f"No threshold gave {model.name} a precision of {precision:g} on its held-out images. "
            f"The most was {calibration.precisions.max():.2f}."
        )
    console.note(
        f"From a probability of {lowest:g} up, {precision:.0%} of held-out tags were right."
    )
    return lowest


def _of_images(
    images: Images, tagger: Tagger, top: int | None, threshold: float | None
) -> Iterator[list[TaggedImage]]:
    each_image = [images] if isinstance(images, str | os.PathLike | bytes | Image.Image) else images
    paths: deque[str | None] = deque()

    def noting_paths() -> Iterator[ImageLike]:
        # The images may come from a generator, and need not all fit in memory.
        for image in each_image:
            paths.append(os.fspath(image) if isinstance(image, str | os.PathLike) else None)
            yield image

    for pixels in tagger.model.decoded(noting_paths()):
        chosen = tagger.choose(tagger.model.head_features(pixels), top, threshold)
        yield [TaggedImage(image=paths.popleft(), tags=tags) for tags in chosen]


def _of_scan(
    scan: Scan, tagger: Tagger, top: int | None, threshold: float | None
) -> Iterator[list[TaggedImage]]:
    for entries, features in scan:
        for start in range(0, len(entries), _ROWS):
            chosen = tagger.choose(features[start : start + _ROWS], top, threshold)
            names = (entry.name for entry in entries[start : start + _ROWS])
            yield [TaggedImage(image=n, tags=tags) for n, tags in zip(names, chosen, strict=True)]


def _rows(part: list[TaggedImage], sizes: list[int]) -> list[tag_files.Row]:
    """Return a row for each tag, and count the images. One with no tag gets an empty row."""
    sizes.append(len(part))
    rows: list[tag_files.Row] = []
    for tagged in part:
        tags = [(tagged.image, each.word, each.probability, each.score) for each in tagged.tags]
        rows += tags or [(tagged.image, None, None, None)]
    return rows
