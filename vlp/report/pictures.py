"""What a run's model sees: its training views, their words, heat maps, groupings and matches."""

import math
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
from vlp.report.page import GAP, SIDE, pair, pair_url, picture_url
from vlp.report.runs import Run
from vlp.text.tokenizers import open_tokenizer
from vlp.tools.tagging import Tagger
from vlp.train import setup
from vlp.train.resolve import from_tree
from vlp.train.storage import checkpoints

_SAMPLES, _MAPS, _VIEWS, _TAGS, _MATCHES = 8, 6, 4, 5, 12
_LEAST_SIDE = 6  # of a ConvNet's map
_LONGEST_CAPTION = 400
_WORDS = regex.compile(r"[\p{L}\p{M}]{3,}")
_CPU = torch.device("cpu")


@torch.no_grad()
def of_run(run: Run, words: list[str], data: str | None) -> dict[str, Any]:
    moved = {"data": run.recipe["data"] | {"train": data, "weights": None}} if data else {}
    recipe, model = from_tree(run.recipe | moved), load(run.path, "cpu")
    corpus, checkpoint = (
        setup.open_corpus(recipe),
        checkpoints.newest_whole(run.path / "checkpoints"),
    )
    inputs = setup.build_objective(recipe, corpus, _CPU, checkpoint).inputs
    stream = Stream(corpus, inputs, recipe.train.seed)
    batch = stream.batch(positions := stream.order.batch(0, _SAMPLES)).to(_CPU)
    captions = stream.captions(batch)
    head = model.network.head
    tags = Tagger(model).tags(batch.views[0], _TAGS) if head and head.idf.captions else None
    samples = [
        {
            "views": [picture_url(_image(view[index])) for view in batch.views[:_VIEWS]],
            "caption": caption[:_LONGEST_CAPTION] + "…" * (len(caption) > _LONGEST_CAPTION),
            "tokens": _shaded(head, caption) if head else None,
            "tags": tags[index] if tags else None,
        }
        for index, caption in enumerate(captions)
    ]

    found: dict[str, Any] = {
        "samples": samples,
        "heat": [],
        "groups": [],
        "grouping": None,
        "matches": [],
        "predictions": predictions.of_model(model, corpus),
    }
    if found["predictions"] or math.isqrt(cells := model.network.image.cells) ** 2 != cells:
        return found
    size = _map_size(model)
    views = replace(model.view, size=size), RandomView(size, (0.4, 0.6), flip=True)
    whole, cropped = Stream(corpus, Inputs(views), recipe.train.seed).batch(positions[:_MAPS]).views
    patches = model.network.image.encode(whole).patches
    if model.network.joint or head:
        if unknown := [word for word in words if not model.text_vectors(word).any()]:
            run.notes.append(
                f"Its head does not know, and gives no heat map of: {abbreviated(unknown)}."
            )
        known = [word for word in words if word not in unknown]
        given = [[known[i % len(known)]] for i in range(max(_MAPS, len(known)))] if known else []
        own = [_WORDS.findall(caption.lower())[:60] for caption in captions[:_MAPS]]
        found["heat"] = _heat_maps(model, whole, given or own)
    if grouping := model.network.slots or model.network.concepts:
        found["grouping"] = "Slots" if model.network.slots else "Concepts"
        found["groups"] = [
            _regions(*each) for each in zip(whole, grouping.assignments(patches), strict=True)
        ]
    others = model.network.image.encode(cropped).patches
    vectors = F.normalize(patches.mean(1) - patches.mean((0, 1)))
    first, second = divmod(int((vectors @ vectors.T).fill_diagonal_(-2).argmax()), _MAPS)
    found["matches"] = [
        ("An image and a crop of it", _matches(whole[0], cropped[0], patches[0], others[0])),
        ("Another, and its crop", _matches(whole[1], cropped[1], patches[1], others[1])),
        (
            "The two most alike",
            _matches(whole[first], whole[second], patches[first], patches[second]),
        ),
    ]
    return found


def _map_size(model: Model) -> int:
    """A ConvNet sees a larger image, where its own gives a map too coarse to show anything."""
    encoder, size = model.network.image, model.view.size
    larger = size * math.ceil(_LEAST_SIDE / math.isqrt(encoder.cells))
    return larger if encoder.tower.trunk() is None and encoder.grid(larger, larger) else size


def _image(pixels: Tensor) -> Image.Image:
    """Enlarged without smoothing, so that it shows how little the model sees."""
    image = Image.fromarray(pixels.numpy())
    return image.resize((SIDE, SIDE), Image.Resampling.NEAREST if image.width < SIDE else None)


def _shaded(head: TokenHead, caption: str) -> list[tuple[str, float]]:
    """The labels in the caption's order, each with its weight as a share of the largest."""
    form = head.spec.text_form()
    ids = form.content([caption])[0][: form.room][:100]
    weights = (
        head.idf.weights(torch.tensor(ids, dtype=torch.int64))
        if head.spec.weighted
        else torch.ones(len(ids))
    )
    top, spelled = max([1e-9, *weights.tolist()]), open_tokenizer(form.tokenizer).decode
    return [
        (spelled([each]), weight / top) for each, weight in zip(ids, weights.tolist(), strict=True)
    ]


def _heat_maps(model: Model, images: Tensor, candidates: list[list[str]]) -> list[tuple[str, str]]:
    """A map for each list of words, of the one that best fits its image. The images take turns."""
    try:
        cells = readout.maskclip_features(model.network.image, images)
    except (RuntimeError, ValueError, IndexError):
        return []  # as for blocks with rotary or relative positions
    pooled, found = model.image_vectors(model.network.image(images)), []
    for index, words in zip(cycle(range(len(images))), candidates):
        if not words:
            continue
        pixels, vectors = images[index], model.text_vectors(words)
        scores = pooled @ vectors.T
        best = int((scores[index] - scores.mean(0)).argmax())
        heat, side = _heat(model, cells[index], vectors[best]), math.isqrt(cells.shape[1])
        heat = F.interpolate(heat.view(1, 1, side, side), SIDE, mode="bilinear")[0, 0]
        shades = ((heat - heat.min()) / (heat.max() - heat.min()).clamp_min(1e-9)).numpy()
        colours = Image.fromarray(
            np.array(matplotlib.colormaps["inferno"](shades, bytes=True))[..., :3]
        )
        found.append(
            (words[best], pair_url(_image(pixels), Image.blend(_grey(pixels), colours, 0.65)))
        )
    return found


def _heat(model: Model, cells: Tensor, word: Tensor) -> Tensor:
    """Each cell's own score; or where the tower averages them, its part in the image's score."""
    encoder = model.network.image
    if encoder.tower.trunk() and encoder.spec.pooling != "mean":
        return model.image_vectors(cells) @ word
    with torch.enable_grad():
        mean = cells.mean(0, keepdim=True).requires_grad_()
        (slope,) = torch.autograd.grad((model.matcher.image_vectors(mean) @ word).sum(), mean)
    return cells @ slope[0]


def _grey(pixels: Tensor) -> Image.Image:
    return _image(pixels).convert("L").convert("RGB")


def _regions(pixels: Tensor, shares: Tensor) -> str:
    """A colour is one slot or concept in all the images."""
    side, palette = (
        math.isqrt(len(shares)),
        matplotlib.colormaps["tab10" if shares.shape[1] <= 10 else "tab20"],
    )
    colours = palette(shares.argmax(1).view(side, side).numpy() % palette.N, bytes=True)[..., :3]
    blocks = Image.fromarray(np.ascontiguousarray(colours)).resize(
        (SIDE, SIDE), Image.Resampling.NEAREST
    )
    return pair_url(_image(pixels), Image.blend(_grey(pixels), blocks, 0.6))


def _matches(left: Tensor, right: Tensor, ours: Tensor, theirs: Tensor) -> str:
    """Lines between the patches that are each other's nearest."""
    cosines, side = F.normalize(ours) @ F.normalize(theirs).T, math.isqrt(len(ours))
    best, partners = cosines.max(1)
    mutual = cosines.argmax(0)[partners] == torch.arange(len(ours))
    canvas = ImageDraw.Draw(both := pair(_image(left), _image(right)))
    for number, cell in enumerate(
        [c for c in best.argsort(descending=True).tolist() if mutual[c]][:_MATCHES]
    ):
        ends = [
            (shift + (each % side + 0.5) * SIDE / side, (each // side + 0.5) * SIDE / side)
            for each, shift in ((cell, 0), (int(partners[cell]), SIDE + GAP))
        ]
        canvas.line(ends, charts.colour(number), 2)
        for x, y in ends:
            canvas.ellipse((x - 5, y - 5, x + 5, y + 5), charts.colour(number), "white")
    return picture_url(both)
