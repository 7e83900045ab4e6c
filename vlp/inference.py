"""`vlp.load`, and the `Model` that it returns for encoding, scoring and prediction."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack

import torch
from PIL import Image
from torch import Tensor

from vlp import distributed, prediction
from vlp.data.annotators.conversations import Conversations
from vlp.data.captions import CaptionChoice
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.views import CentreView
from vlp.errors import InputError, option, refuse_unknown_options
from vlp.models.heads.contrastive import JointSpace
from vlp.models.heads.llava import patch_features
from vlp.models.heads.token_head import TokenHead
from vlp.models.heads.word_scorer import WordScorer
from vlp.models.image import kernels
from vlp.models.image.encoder import ImageSettings
from vlp.models.imports import module_names
from vlp.models.io.load import open_network
from vlp.models.network import Network
from vlp.text.tokens import TextForm, Tokens
from vlp.utils import console, devices, host

T = TypeVar("T")
ImageLike = str | os.PathLike[str] | bytes | Image.Image
Images = ImageLike | Iterable[ImageLike]

_MOST_DECODERS = 16
_IMAGE_BATCH = 64
_TEXT_BATCH = 512


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of `load`, which every function that takes a model takes too."""

    device: str | torch.device
    image_size: int | None
    arch: str | None
    allow_import: str | Iterable[str]


@host.library_call()
def load(
    model: str | os.PathLike[str],
    device: str | torch.device = "auto",
    image_size: int | None = None,
    arch: str | None = None,
    allow_import: str | Iterable[str] = (),
) -> "Model":
    """Open a run, a model folder, a checkpoint file, or a `timm:`, `open_clip:` or `hf:` name.

    `device` is `auto`, a name such as `cuda:1`, or a `torch.device`. `arch` describes a checkpoint
    file that has no config beside it. `image_size` replaces the side in pixels that the model was
    trained at. `allow_import` names the Python modules that may be imported to rebuild a tower or a
    head of one's own.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"A model is a path or a published name, not a {type(model).__name__}.")
    if image_size is not None and image_size < 8:
        raise InputError(f"An image size of {image_size} is too small. Give 8 or more.")
    chosen = distributed.pick_device(device)  # A wrong device is refused before any download.
    distributed.limit_threads()
    settings = ImageSettings(size=image_size, arch=arch, allow_import=module_names(allow_import))
    network = open_network(os.fspath(model), settings)
    return Model(network, chosen, os.fspath(model))


class Model:
    """A trained network on a device, ready to encode and score images and texts.

    An image is a path, the bytes of a file or a PIL image. Results are float32 tensors on the CPU,
    with a row for each input.
    """

    def __init__(self, network: Network, device: torch.device, name: str = "The model") -> None:
        self.network = network.eval().requires_grad_(False).to(device)
        self.device = device
        self.name = name
        self.view = CentreView.of(network.spec.image)
        self.precision: devices.Precision = "fp32"

    @contextmanager
    def in_precision(self, precision: devices.Precision) -> Iterator[None]:
        """Run the towers and decoders at `precision` within the block. Results stay float32."""
        before = self.precision
        self.precision = precision
        try:
            yield
        finally:
            self.precision = before

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run one pass through a tower or a decoder at the model's precision, on fast kernels."""
        with devices.autocast(self.device, self.precision), kernels.fastest_linear(self.device):
            yield

    def encode_images(self, images: Images) -> Tensor:
        """Embed images as unit vectors in the space of `encode_texts`.

        A model with no text encoder gives its pooled features, which are not normalised.
        """
        features = self.image_features(images)
        return self.embeddings(features) if self.network.joint else features

    def encode_texts(self, texts: Iterable[str]) -> Tensor:
        """Embed texts as unit vectors, whose dot product with `encode_images` is a cosine."""
        if not self.network.joint and (self.network.head or self.network.captioner):
            raise InputError(
                f"{self.name} has no text encoder. `model.score(images, texts)` works from its "
                f"head, and `vlp train cpu/lit init_from={self.name}` gives it one."
            )
        return self.vectors_of(self.matcher, texts)

    def score(self, images: Images, texts: Iterable[str]) -> Tensor:
        """Score every text against every image, as an (images, texts) tensor.

        The scores are cosines, a SuperClass head's scores, a captioner's log-likelihoods, or for a
        frozen pair the cosines plus its head's weighted scores.
        """
        if self.scores_by_likelihood:
            texts = [texts] if isinstance(texts, str) else list(texts)
            scores = map(self.likelihoods(texts), map(self._patches, self.decoded(images)))
            return torch.cat([torch.empty(0, len(texts)), *scores])
        by_text = self.text_vectors(texts)
        return self.image_vectors(self.image_features(images)) @ by_text.T

    def tag(self, images: Images, words: Iterable[str]) -> Tensor:
        """Return (images, words) probabilities that one of an image's captions would use a word.

        A word that the head was not trained on gets 0, with a warning.
        """
        words = [words] if isinstance(words, str) else list(words)
        scorer = WordScorer(self.tagging_head(), words)
        scorer.warn_of_unknown()
        features = map(self.head_features, self.decoded(images))
        return torch.cat(
            [torch.empty(0, len(words)), *(scorer.probabilities(f).cpu() for f in features)]
        )

    def tagging_head(self) -> TokenHead:
        """Return the SuperClass head, with a warning if its probabilities are not calibrated."""
        head = needed_head(self.network, self.name)
        if head.calibration is None:
            console.warn(
                f"{self.name} has no calibration, so its probabilities are rough. Train with "
                "objective.held_out=0.1 for one."
            )
        return head

    def head_features(self, pixels: Tensor) -> Tensor:
        """Return what the SuperClass head reads of a batch of pixels, on the device."""
        with self.autocast():
            readout = needed_head(self.network, self.name).spec.readout
            return readout(self.network.image, pixels.to(self.device))[0].float()

    def image_features(self, images: Images) -> Tensor:
        """Return the tower's pooled features, before any head or projection."""
        return self.encode_pixels(self.decoded(images))

    def decoded(self, images: Images) -> Iterator[Tensor]:
        """Decode and crop images, and yield batches of the uint8 pixels that the tower takes."""
        if isinstance(images, str | os.PathLike | bytes | Image.Image):
            images = [images]
        return self.decode(images, self._pixels)

    @property
    def scores_by_likelihood(self) -> bool:
        """Whether a captioner is the model's only way to score a text."""
        network = self.network
        return bool(network.captioner) and not (network.joint or network.head)

    def likelihoods(self, texts: Sequence[str]) -> Callable[[Tensor], Tensor]:
        """Return a function from patch tokens to the (images, texts) log-likelihoods."""
        captioner = self.network.captioner
        assert captioner is not None
        batches = self._tokens(captioner.spec.text_form(), texts)

        def score(patches: Tensor) -> Tensor:
            patches = patches.to(self.device)
            with self.autocast():
                scores = [captioner.log_likelihoods(patches, t.to(self.device)) for t in batches]
            return torch.cat(scores, 1)[:, : len(texts)].cpu()

        return score

    def decode(
        self, items: Iterable[T], to_pixels: Callable[[T], Tensor | None]
    ) -> Iterator[Tensor]:
        """Yield batches of pixels, which threads decode. An item that gives None is left out."""
        cores = distributed.RankInfo.from_environment().cores
        threads = torch.get_num_threads() if self.device.type == "cpu" else cores
        with ThreadPoolExecutor(min(_MOST_DECODERS, threads)) as pool:
            # A PIL image that is not loaded yet is not safe in two threads, so load it here.
            ready = (_loaded(item) for item in items)
            pending = [pool.submit(to_pixels, item) for item in islice(ready, _IMAGE_BATCH)]
            while pending:
                batch = [pixels for future in pending if (pixels := future.result()) is not None]
                pending = [pool.submit(to_pixels, item) for item in islice(ready, _IMAGE_BATCH)]
                if batch:
                    yield torch.stack(batch)

    def encode_pixels(self, batches: Iterable[Tensor]) -> Tensor:
        """Return the pooled features of batches of (batch, size, size, 3) uint8 pixels."""
        empty = torch.empty(0, self.network.image.width)
        with self.autocast():
            infer = self.network.image.infer
            pooled = [infer(batch.to(self.device)).float().cpu() for batch in batches]
        return torch.cat([empty, *pooled])

    def _patches(self, pixels: Tensor) -> Tensor:
        with self.autocast():
            return self.network.image.encode(pixels.to(self.device)).patches.float()

    @property
    def matcher(self) -> JointSpace | TokenHead:
        """The head that scores a text against an image by a dot product."""
        head = self.network.joint or self.network.head
        if head is None:
            raise no_text_error(self.name)
        return head

    @property
    def head_weight(self) -> float | None:
        """The factor with which a score adds the head's to the cosine, or None if it does not."""
        joint = self.network.joint
        return None if joint is None or joint.head_weight is None else joint.head_weight.item()

    @property
    def _matchers(self) -> list[JointSpace | TokenHead]:
        head = None if self.head_weight is None else self.network.head
        return [self.matcher, head] if head else [self.matcher]

    def embeddings(self, features: Tensor) -> Tensor:
        """Map pooled features to the `matcher`'s vectors, which are unit vectors in a pair."""
        return self._image_vectors([self.matcher], features)

    def image_vectors(self, features: Tensor) -> Tensor:
        """Map pooled features to vectors whose dot product with `text_vectors` is the score."""
        return self._image_vectors(self._matchers, features)

    def _image_vectors(self, matchers: list[JointSpace | TokenHead], features: Tensor) -> Tensor:
        parts = (part.to(self.device) for part in features.split(_TEXT_BATCH))
        return torch.cat(
            [torch.cat([m.image_vectors(p) for m in matchers], 1).cpu() for p in parts]
        )

    def text_vectors(self, texts: Iterable[str]) -> Tensor:
        """Map texts to vectors whose dot product with `image_vectors` is the score."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        first, *added = (self.vectors_of(matcher, texts) for matcher in self._matchers)
        return torch.cat([first, *((self.head_weight or 0) * each for each in added)], 1)

    def vectors_of(self, matcher: JointSpace | TokenHead, texts: Iterable[str]) -> Tensor:
        """Return the vectors that one of the model's heads gives to texts."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        batches = self._tokens(matcher.spec.text_form(), texts)
        with self.autocast():
            vectors = [matcher.text_vectors(tokens.to(self.device)).cpu() for tokens in batches]
        return torch.cat(vectors)[: len(texts)]

    @staticmethod
    def _tokens(form: TextForm, texts: Sequence[str]) -> list[Tokens]:
        batches = [form(part) for part in _batches(texts or [""], _TEXT_BATCH)]
        if cut := sum(tokens.cut for tokens in batches):
            console.warn(
                f"{cut:,} of {len(texts):,} texts were cut to {form.context_length} tokens."
            )
        return batches

    def segment(self, image: ImageLike) -> Tensor:
        """Predict a (height, width) mask, with the class values of the training masks."""
        values = torch.tensor(self._part("segmenter", "upernet").spec.values)
        with _opened(image) as picture, self.autocast():
            shape = picture.height, picture.width
            return values[prediction.segment(self.network, picture, shape, self.device)]

    def detect(self, image: ImageLike) -> prediction.Detections:
        """Detect the objects in an image, with their boxes and masks."""
        self._part("detector", "maskrcnn")
        with _opened(image) as picture, self.autocast():
            frame = picture.height, picture.width
            return prediction.detect(self.network, picture, frame, self.device)

    def answer(self, image: ImageLike, question: str | None = None, tokens: int = 128) -> str:
        """Answer a question greedily, in at most `tokens` tokens. None asks for a caption."""
        assistant = self._part("assistant", "llava")
        with _opened(image) as picture:
            pixels = self.conversations.view(picture)[None].to(self.device)
        with self.autocast():
            patches = patch_features(self.network.image, pixels)
            ((text, has_ended),) = assistant.generate(patches, [question], tokens)
        if not has_ended:
            console.warn(f"The answer was cut at {tokens} tokens.")
        return text

    @cached_property
    def conversations(self) -> Conversations:
        """The preprocessing of images and texts for the model's LLaVA assistant."""
        encoder = self.network.image
        spec = self._part("assistant", "llava").spec
        return Conversations.of(spec, encoder.spec, encoder.cells, CaptionChoice())

    def _part(self, name: str, recipe: str) -> Any:
        return needed_part(self.network, self.name, name, recipe)

    def _pixels(self, image: ImageLike) -> Tensor:
        with _opened(image) as picture:
            return self.view(picture)


ModelLike = Model | str | os.PathLike[str]


def as_model(model: ModelLike, **options: Unpack[LoadOptions]) -> Model:
    """Return a loaded model as it is, or `load` it. Options that would be ignored are refused."""
    refuse_unknown_options(options, LoadOptions.__annotations__)
    if not isinstance(model, Model):
        return load(model, **options)
    device = options.get("device", "auto")
    is_ignored = {
        "device": device != "auto" and distributed.pick_device(device) != model.device,
        "image_size": options.get("image_size") not in (None, model.network.image.spec.size),
        "arch": options.get("arch") is not None,
        "allow_import": bool(options.get("allow_import")),
    }
    if name := next(filter(is_ignored.get, is_ignored), None):
        raise InputError(
            f"The model is loaded already, so {option(name)} would have no effect. Give it to "
            "vlp.load instead."
        )
    return model


@contextmanager
def _opened(image: ImageLike) -> Iterator[Picture]:
    name = "An image"
    try:
        if not isinstance(image, bytes | Image.Image):
            name = os.fspath(image)
            image = Path(image).read_bytes()
        yield Picture(image)
    except BadSample as problem:
        raise InputError(f"{name} cannot be used: {problem}.") from problem


def needed_part(network: Network, name: str, part: str, recipe: str) -> Any:
    """Return a network's head, or raise an error that names the recipe which trains one."""
    if (head := getattr(network, part)) is None:
        raise InputError(
            f"{name} has no {part}. Train one with `vlp train cpu/{recipe} init_from=MODEL`."
        )
    return head


def needed_head(network: Network, name: str) -> TokenHead:
    """Return a network's SuperClass head, or refuse a network that has none."""
    if network.head is None:
        raise InputError(
            f"{name} has no SuperClass head. Name the run that trained the tower, train one with "
            "`vlp train cpu/head init_from=MODEL`, or use `vlp eval zeroshot` with class names."
        )
    return network.head


def no_text_error(name: str) -> InputError:
    """Return the error for a model that is asked to score texts and has no head for them."""
    return InputError(
        f"{name} is loaded as an image encoder alone, and cannot score texts. Give it a text "
        "encoder with `vlp train cpu/lit init_from=MODEL`, or use `vlp eval fewshot`."
    )


def _loaded(item: T) -> T:
    if isinstance(item, Image.Image):
        item.load()
    return item


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
