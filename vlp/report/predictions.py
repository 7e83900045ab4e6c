"""Draw a fine-tuned run's predictions for a few of its training images, beside the truth."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw

from vlp import prediction
from vlp.data.corpus import Corpus
from vlp.data.images.picture import Picture
from vlp.data.labels import segmentation_maps
from vlp.data.limits import BadSample
from vlp.data.shards.reader import ShardReader
from vlp.data.shards.sample import Sample
from vlp.data.sources import dialogues
from vlp.data.sources.annotations import has_instances
from vlp.evaluate.tasks.segment import own_legend
from vlp.evaluate.tasks.shared.writing import patches_of
from vlp.inference import Model
from vlp.tools import page

_IMAGES = 6
_LEAST_OBJECTS = 3
_MOST_OBJECTS = 20
_LEAST_CONFIDENCE = 0.5
_ANSWER_TOKENS = 32
_PALETTE = np.array(matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2], bytes=True))[:, :3]

Drawn = tuple[str, str, list[float], np.ndarray]
"""An object to draw: its class, its label, its box's corners and its mask."""


def of_model(model: Model, corpus: Corpus) -> dict[str, list[dict[str, Any]]]:
    """Return the page's values for the masks, boxes and answers that the model can predict."""
    network = model.network
    kinds = {"segments": _segments} if network.segmenter else {}
    kinds |= {"objects": _objects} if network.detector else {}
    kinds |= {"answers": _answers} if network.assistant else {}
    examples: dict[str, list[dict[str, Any]]] = {kind: [] for kind in kinds}
    for kind, show in kinds.items():
        for sample in _samples(corpus):
            with suppress(BadSample):  # The run has counted this sample as damaged.
                examples[kind].append(show(model, sample))
    return examples


def _samples(corpus: Corpus) -> Iterator[Sample]:
    reader = ShardReader(corpus.shards)
    shards, rows = corpus.order(0).locate(np.arange(min(_IMAGES, corpus.samples)))
    for place in zip(shards.tolist(), rows.tolist(), strict=True):
        with suppress(BadSample):
            yield reader.read(*place)


def _small(sample: Sample) -> Image.Image:
    image = Picture(sample.image).decode()
    width, height = (max(1, round(n * 1.25 * page.SIDE / max(image.size))) for n in image.size)
    return image.resize((width, height))


def _colour(number: int) -> tuple[int, ...]:
    return tuple(_PALETTE[number % len(_PALETTE)].tolist())


def _segments(model: Model, sample: Sample) -> dict[str, Any]:
    image = _small(sample)
    legend = own_legend(model)
    picture = Picture(sample.image)
    shape = image.height, image.width
    truth = segmentation_maps.decode_for(
        picture, sample.member(segmentation_maps.CLASS_MEMBER) or b""
    )
    predicted = prediction.segment(model.network, picture, shape, model.device)

    def painted(numbers: np.ndarray) -> Image.Image:
        colours = _PALETTE[numbers % len(_PALETTE)] * (numbers < len(legend))[..., None]
        return Image.blend(image.convert("L").convert("RGB"), Image.fromarray(colours), 0.6)

    counts = np.bincount(predicted.ravel())
    largest = [number for number in counts.argsort()[::-1][:8].tolist() if counts[number]]
    return {
        "url": page.pair_url(
            painted(predicted), painted(legend.numbers(segmentation_maps.resized(truth, *shape)))
        ),
        "key": [(legend.labels[number], _colour(number)) for number in largest],
    }


def _objects(model: Model, sample: Sample) -> dict[str, Any]:
    assert model.network.detector is not None
    image = _small(sample)
    picture = Picture(sample.image)
    metadata = sample.metadata()
    shape = image.height, image.width
    classes = model.network.detector.spec.classes
    detections = prediction.detect(model.network, picture, shape, model.device)
    confident = int((detections.scores >= _LEAST_CONFIDENCE).sum())
    count = min(max(confident, _LEAST_OBJECTS), _MOST_OBJECTS, len(detections.names))
    predicted = [
        (
            detections.names[i],
            f"{detections.scores[i]:.2f}",
            detections.boxes[i].tolist(),
            detections.mask(i).numpy(),
        )
        for i in range(count)
    ]
    frame = segmentation_maps.frame(metadata, picture)
    truth = []
    for each in metadata["instances"] if has_instances(metadata) else []:
        left, top, across, down = (
            n * shape[0] / frame[0] for n in segmentation_maps.box(each, *frame)
        )
        inside = segmentation_maps.resized(segmentation_maps.outline(each, *frame), *shape)
        truth.append((each["category"], "", [left, top, left + across, top + down], inside))
    names = dict.fromkeys(name for name, *_ in (*predicted, *truth))
    colours = {name: _colour(number) for number, name in enumerate(names) if name in classes}
    url = page.pair_url(*(_outlined(image, each, colours) for each in (predicted, truth)))
    return {"url": url, "key": list(colours.items())}


def _outlined(image: Image.Image, objects: list[Drawn], colours: dict[str, Any]) -> Image.Image:
    pixels = np.array(image)
    for name, _, _, inside in objects:
        pixels[inside] = pixels[inside] // 2 + np.uint8(colours.get(name, 0)) // 2
    canvas = ImageDraw.Draw(drawn := Image.fromarray(pixels))
    for name, label, box, _ in objects:
        canvas.rectangle(box, outline=colours.get(name, "black"), width=2)
        canvas.text((box[0] + 3, box[1] + 1), label, "white", stroke_width=1, stroke_fill="black")
    return drawn


def _answers(model: Model, sample: Sample) -> dict[str, Any]:
    assert model.network.assistant is not None
    question = None
    references = sample.captions()[:1]
    if dialogues.is_dialogue(sample.metadata()):
        question, references, _ = dialogues.question(sample.metadata())
    patches = patches_of(model, [model.conversations.view(Picture(sample.image))])
    ((answer, has_ended),) = model.network.assistant.generate(patches, [question], _ANSWER_TOKENS)
    return {
        "url": page.thumbnail(sample.image),
        "question": question,
        "answer": answer if has_ended else f"{answer}…",
        "references": references,
    }
