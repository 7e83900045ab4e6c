"""Draw what a run's model sees: training views, their words, heat maps, groups and matches."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
import regex
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from vlp.data.batch import Inputs
from vlp.data.stream import Stream
from vlp.data.views import RandomView
from vlp.errors import abbreviated
from vlp.inference import Model, load
from vlp.models.heads.token_head import TokenHead
from vlp.models.image import readout
from vlp.report import charts, predictions
from vlp.report.runs import Run
from vlp.text.tokenizers import open_tokenizer
from vlp.tools.page import GAP, SIDE, pair, pair_url, picture_url
from vlp.tools.tagger import Tagger
from vlp.train import setup
from vlp.train.storage import checkpoints
from vlp.train.storage.stored_recipe import refuse_commands, stored_recipe

_SAMPLES = 8
_MAPS = 6
_VIEWS = 4
_TAGS = 5
_MATCHES = 12
_LEAST_SIDE = 6  # A ConvNet's map gets at least this many cells on a side.
_LONGEST_CAPTION = 400
_WORDS = regex.compile(r"[\p{L}\p{M}]{3,}")
_CPU = torch.device("cpu")


@torch.no_grad()
def of_run(
    run: Run, words: list[str], data: str | None, allow_import: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the page's values for a run's pictures, which show its first training samples.

    `words` are those of the heat maps, and `data` replaces the recipe's training shards.
    """
    model = load(run.path, "cpu", allow_import=allow_import)
    moved = {"data": run.recipe["data"] | {"train": data, "weights": None}} if data else {}
    recipe = stored_recipe(run.recipe | moved, allow_import)
    if not data:
        refuse_commands(recipe)
    corpus = setup.open_corpus(recipe)
    checkpoint = checkpoints.newest_whole(run.path / "checkpoints")
    inputs = setup.build_objective(recipe, corpus, _CPU, checkpoint, taught=False).inputs
    stream = Stream(corpus, inputs, recipe.train.seed)
    positions = stream.order.batch(0, _SAMPLES)
    batch = stream.batch(positions).to(_CPU)
    captions = stream.captions(batch)
    network = model.network
    pictures: dict[str, Any] = {
        "samples": _samples(model, batch.views, captions),
        "heat": [],
        "groups": [],
        "grouping": None,
        "matches": [],
        "predictions": predictions.of_model(model, corpus),
    }
    has_square_map = math.isqrt(network.image.cells) ** 2 == network.image.cells
    if pictures["predictions"] or not has_square_map:
        return pictures

    size = _map_size(model)
    views = replace(model.view, size=size), RandomView(size, (0.4, 0.6), flip=True)
    whole, cropped = Stream(corpus, Inputs(views), recipe.train.seed).batch(positions[:_MAPS]).views
    patches = network.image.encode(whole).patches
    if network.joint or network.head:
        pictures["heat"] = _heat_maps(model, whole, _heat_words(run, model, words, captions))
    if grouping := network.slots or network.concepts:
        pictures["grouping"] = "Slots" if network.slots else "Concepts"
        pictures["groups"] = [
            _regions(*each) for each in zip(whole, grouping.assignments(patches), strict=True)
        ]
    crop_patches = network.image.encode(cropped).patches
    vectors = F.normalize(patches.mean(1) - patches.mean((0, 1)))
    first, second = divmod(int((vectors @ vectors.T).fill_diagonal_(-2).argmax()), _MAPS)
    pictures["matches"] = [
        ("An image and a crop of it", _matches(whole[0], cropped[0], patches[0], crop_patches[0])),
        ("Another, and its crop", _matches(whole[1], cropped[1], patches[1], crop_patches[1])),
        (
            "The two most alike",
            _matches(whole[first], whole[second], patches[first], patches[second]),
        ),
    ]
    return pictures


def _samples(model: Model, views: Sequence[Tensor], captions: list[str]) -> list[dict[str, Any]]:
    """Describe each sample's views and caption, with a SuperClass head's weights and tags."""
    head = model.network.head
    tags = Tagger(model).tags(views[0], _TAGS) if head and head.idf.captions else None
    return [
        {
            "views": [picture_url(_image(view[index])) for view in views[:_VIEWS]],
            "caption": caption[:_LONGEST_CAPTION] + "…" * (len(caption) > _LONGEST_CAPTION),
            "tokens": _shaded(head, caption) if head else None,
            "tags": tags[index] if tags else None,
        }
        for index, caption in enumerate(captions)
    ]


def _heat_words(run: Run, model: Model, words: list[str], captions: list[str]) -> list[list[str]]:
    """Return each heat map's candidates: one of the given words, or else its caption's words."""
    if unknown := [word for word in words if not model.text_vectors(word).any()]:
        run.notes.append(
            f"Its head does not know, and gives no heat map of: {abbreviated(unknown)}."
        )
    if known := [word for word in words if word not in unknown]:
        return [[known[index % len(known)]] for index in range(max(_MAPS, len(known)))]
    return [_WORDS.findall(caption.lower())[:60] for caption in captions[:_MAPS]]


def _map_size(model: Model) -> int:
    """Return the image size for the maps, which is enlarged if a ConvNet's would be too coarse."""
    encoder = model.network.image
    size = model.view.size
    larger = size * math.ceil(_LEAST_SIDE / math.isqrt(encoder.cells))
    return larger if encoder.tower.trunk() is None and encoder.grid(larger, larger) else size


def _image(pixels: Tensor) -> Image.Image:
    """Enlarge a view without smoothing, so that it shows how little the model sees."""
    image = Image.fromarray(pixels.numpy())
    return image.resize((SIDE, SIDE), Image.Resampling.NEAREST if image.width < SIDE else None)


def _shaded(head: TokenHead, caption: str) -> list[tuple[str, float]]:
    """Return a caption's tokens in order, each with its weight as a share of the largest."""
    form = head.spec.text_form()
    ids = form.content([caption])[0][: form.room][:100]
    weights = (
        head.idf.weights(torch.tensor(ids, dtype=torch.int64))
        if head.spec.weighted
        else torch.ones(len(ids))
    )
    top = max([1e-9, *weights.tolist()])
    spelled = open_tokenizer(form.tokenizer).decode
    return [
        (spelled([each]), weight / top) for each, weight in zip(ids, weights.tolist(), strict=True)
    ]


def _heat_maps(model: Model, images: Tensor, candidates: list[list[str]]) -> list[tuple[str, str]]:
    """Draw a map for each list of words, of the word that best fits the next image in turn."""
    try:
        cells = readout.maskclip_features(model.network.image, images)
    except (RuntimeError, ValueError, IndexError):
        return []  # Blocks with rotary or relative positions have no such features.
    pooled = model.image_vectors(model.network.image(images))
    side = math.isqrt(cells.shape[1])
    maps = []
    for index, words in zip(cycle(range(len(images))), candidates):
        if not words:
            continue
        pixels = images[index]
        vectors = model.text_vectors(words)
        scores = pooled @ vectors.T
        best = int((scores[index] - scores.mean(0)).argmax())
        heat = _heat(model, cells[index], vectors[best])
        heat = F.interpolate(heat.view(1, 1, side, side), SIDE, mode="bilinear")[0, 0]
        shades = ((heat - heat.min()) / (heat.max() - heat.min()).clamp_min(1e-9)).numpy()
        colours = Image.fromarray(
            np.array(matplotlib.colormaps["inferno"](shades, bytes=True))[..., :3]
        )
        maps.append(
            (words[best], pair_url(_image(pixels), Image.blend(_grey(pixels), colours, 0.65)))
        )
    return maps


def _heat(model: Model, cells: Tensor, word: Tensor) -> Tensor:
    """Return each cell's score, or its part in the image's score if the tower averages cells."""
    encoder = model.network.image
    if encoder.tower.trunk() and encoder.spec.pooling != "mean":
        return model.image_vectors(cells) @ word
    with torch.enable_grad():
        mean = cells.mean(0, keepdim=True).requires_grad_()
        (slope,) = torch.autograd.grad((model.image_vectors(mean) @ word).sum(), mean)
    return cells @ slope[0]


def _grey(pixels: Tensor) -> Image.Image:
    return _image(pixels).convert("L").convert("RGB")


def _regions(pixels: Tensor, shares: Tensor) -> str:
    """Colour each patch by its slot or concept, which has the same colour in every image."""
    side = math.isqrt(len(shares))
    palette = matplotlib.colormaps["tab10" if shares.shape[1] <= 10 else "tab20"]
    colours = palette(shares.argmax(1).view(side, side).numpy() % palette.N, bytes=True)[..., :3]
    blocks = Image.fromarray(np.ascontiguousarray(colours)).resize(
        (SIDE, SIDE), Image.Resampling.NEAREST
    )
    return pair_url(_image(pixels), Image.blend(_grey(pixels), blocks, 0.6))


def _matches(left: Tensor, right: Tensor, left_patches: Tensor, right_patches: Tensor) -> str:
    """Draw lines between the patches of two images that are each other's nearest neighbour."""
    cosines = F.normalize(left_patches) @ F.normalize(right_patches).T
    side = math.isqrt(len(left_patches))
    best, partners = cosines.max(1)
    mutual = cosines.argmax(0)[partners] == torch.arange(len(left_patches))
    canvas = ImageDraw.Draw(both := pair(_image(left), _image(right)))
    closest = [cell for cell in best.argsort(descending=True).tolist() if mutual[cell]]
    for number, cell in enumerate(closest[:_MATCHES]):
        ends = [
            (shift + (each % side + 0.5) * SIDE / side, (each // side + 0.5) * SIDE / side)
            for each, shift in ((cell, 0), (int(partners[cell]), SIDE + GAP))
        ]
        canvas.line(ends, charts.colour(number), 2)
        for x, y in ends:
            canvas.ellipse((x - 5, y - 5, x + 5, y + 5), charts.colour(number), "white")
    return picture_url(both)
