"""Encode images and texts with the ONNX graphs beside this file.

It needs onnxruntime, tokenizers, Pillow and NumPy. An image is a path, a file's bytes or a PIL
image. Every function takes one or several, and returns a float32 array with a row for each.
"""

import html
import io
import json
import math
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from tokenizers import Tokenizer

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "settings.json").read_text("utf-8"))
PROVIDERS = ["CPUExecutionProvider"]  # With onnxruntime-gpu, put CUDAExecutionProvider first.
BATCH_SIZE = 16


def encode_images(paths: Any) -> np.ndarray:
    """Return unit vectors in the space of the texts, or with no text tower the pooled features."""
    return _of_images(paths, ["embeddings"])


def encode_texts(strings: str | Iterable[str]) -> np.ndarray:
    """Return unit vectors, whose dot product with `encode_images` is a cosine."""
    if "text" not in SETTINGS["text_graphs"]:
        raise ValueError("This model has no text tower. If it has a head, use score or tag.")
    return _of_texts(strings, "text")


def image_vectors(paths: Any) -> np.ndarray:
    """Return the vectors to store for search. Their product with `text_vectors` is the score."""
    outputs = {"text": "embeddings", "head": "head_vectors"}
    return _of_images(paths, [outputs[graph] for graph in _scoring_graphs()])


def text_vectors(strings: str | Iterable[str]) -> np.ndarray:
    """Return the vectors of queries. They are those of `encode_texts`, with any head's added."""
    strings = [strings] if isinstance(strings, str) else list(strings)
    return np.hstack([_of_texts(strings, graph) for graph in _scoring_graphs()])


def score(paths: Any, strings: str | Iterable[str]) -> np.ndarray:
    """Score every text against every image, as an (images, texts) array."""
    return image_vectors(paths) @ text_vectors(strings).T


def tag(paths: Any, words: str | Iterable[str] | None = None) -> np.ndarray:
    """Return (images, words) probabilities that one of an image's captions would use a word.

    The words are by default all of `SETTINGS["words"]`. Any other word gets 0, with a warning.
    """
    if not (columns := {word: column for column, word in enumerate(SETTINGS["words"])}):
        raise ValueError("This model has no head that tags.")
    words = [words] if isinstance(words, str) else list(columns if words is None else words)
    if unknown := [word for word in words if word.lower() not in columns]:
        warnings.warn(f"Words that the head does not know get 0: {unknown}", stacklevel=2)
    (tags,) = _graph("tags").run(None, {"head_vectors": _of_images(paths, ["head_vectors"])})
    return np.pad(tags, [(0, 0), (0, 1)])[:, [columns.get(word.lower(), -1) for word in words]]


def pixels(path: Any) -> np.ndarray:
    """Return an image's upright centre crop, as the (size, size, 3) uint8 that the graph takes."""
    source = io.BytesIO(path) if isinstance(path, bytes) else path
    image = source if isinstance(source, Image.Image) else Image.open(source)
    image = _rgb(ImageOps.exif_transpose(image))
    size, method = SETTINGS["size"], Image.Resampling[SETTINGS["interpolation"].upper()]
    side = math.floor(size / SETTINGS["crop_fraction"] + 1e-6)
    squashes, shorter = SETTINGS["resize"] == "squash", min(image.size)
    width, height = (side if squashes else int(side * length / shorter) for length in image.size)
    whole: Any = math.floor if SETTINGS["rounds_down"] else round
    left, top = (whole((length - size) / 2) for length in (width, height))
    if max(width, height) > 64 * side:  # Resizing all of a thin strip could take gigabytes.
        x, y = image.width / width, image.height / height
        box = left * x, top * y, (left + size) * x, (top + size) * y
        return np.asarray(image.resize((size, size), method, box))
    return np.asarray(image.resize((width, height), method))[top : top + size, left : left + size]


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _of_images(paths: Any, outputs: list[str]) -> np.ndarray:
    graph, is_one = _graph("image"), isinstance(paths, str | Path | bytes | Image.Image)
    batches = (np.stack([*map(pixels, part)]) for part in _batches([paths] if is_one else paths))
    rows = [np.hstack(graph.run(outputs, {"pixels": batch})) for batch in batches]
    return _stacked(rows, graph, outputs)


def _of_texts(strings: str | Iterable[str], name: str) -> np.ndarray:
    graph, settings, rows, full = _graph(name), SETTINGS["text_graphs"][name], [], 0
    for part in _batches([strings] if isinstance(strings, str) else strings):
        if settings["repairs"]:
            part = [html.unescape(html.unescape(text)).translate(_repairs()) for text in part]
        encodings = _tokenizer(name).encode_batch(part)
        # A graph takes no rows that are empty.
        ids = np.array([each.ids or [0] for each in encodings], np.int64)
        mask = np.array([each.attention_mask or [0] for each in encodings], np.int64)
        full += int((mask.sum(1) == settings["limit"]).sum())
        rows += graph.run(None, {"ids": ids, "mask": mask})
    if full:
        warnings.warn(f"Texts that fill the context, and lose any more: {full:,}", stacklevel=3)
    return _stacked(rows, graph, ["vectors"])


def _scoring_graphs() -> list[str]:
    if not SETTINGS["text_graphs"]:
        raise ValueError("This model cannot score texts. Use encode_images.")
    return list(SETTINGS["text_graphs"])


def _batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, BATCH_SIZE)), [])


def _stacked(rows: list[np.ndarray], graph: Any, outputs: list[str]) -> np.ndarray:
    width = sum(each.shape[1] for each in graph.get_outputs() if each.name in outputs)
    return np.vstack(rows) if rows else np.empty((0, width), np.float32)


@cache
def _graph(name: str) -> Any:
    return onnxruntime.InferenceSession(FOLDER / f"{name}.onnx", providers=PROVIDERS)


@cache
def _tokenizer(name: str) -> Any:
    tokenizer = Tokenizer.from_file(str(FOLDER / SETTINGS["text_graphs"][name]["tokenizer"]))
    # From its version 1 on, tokenizers encodes only with a compiled one.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@cache
def _repairs() -> dict[int, Any]:
    return str.maketrans(SETTINGS["repairs"])
