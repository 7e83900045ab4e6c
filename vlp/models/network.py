"""The parts of a model that outlive its training, and the folder that stores them."""

import errno
import math
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from vlp import console, files
from vlp.errors import InputError, first_line
from vlp.models import image
from vlp.models.image import ImageEncoder, ImageSettings
from vlp.models.text import TextEncoder, TextSettings
from vlp.models.token_head import HeadSpec, TokenHead
from vlp.models.towers.base import ImageSpec
from vlp.settings import Settings
from vlp.text.tokens import TextForm, Tokens

VERSION = 1
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


class JointSpec(Settings):
    text: TextSettings
    embed_dim: int
    rows: int | None = None  # where only the tokens that occur have an embedding

    def text_form(self) -> TextForm:
        return TextForm("sequence", self.text.context_length)


class NetworkSpec(Settings):
    image: ImageSpec
    tokenizer: Literal["clip"] = "clip"
    head: HeadSpec | None = None
    joint: JointSpec | None = None


class Temperature(nn.Module):
    """A module of its own, so that ZeRO-3 gathers the parameter when it is called."""

    def __init__(self, start: float = 0.07) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor([-math.log(start)]))

    def forward(self) -> Tensor:
        return self.log_scale.exp()


class JointSpace(nn.Module):
    """A text encoder, and the projection that takes image features to its unit sphere."""

    def __init__(self, spec: JointSpec, image_width: int) -> None:
        super().__init__()
        self.spec = spec
        self.projection = nn.Linear(image_width, spec.embed_dim, bias=False)
        nn.init.normal_(self.projection.weight, std=image_width**-0.5)
        self.text = TextEncoder(spec.text, spec.embed_dim, spec.rows)
        self.temperature = Temperature()

    def image_vectors(self, features: Tensor) -> Tensor:
        return F.normalize(self.projection(features).float(), dim=1)

    def text_vectors(self, tokens: Tokens) -> Tensor:
        return F.normalize(self.text(tokens).float(), dim=1)


class Network(nn.Module):
    def __init__(
        self, encoder: ImageEncoder, head: HeadSpec | None = None, joint: JointSpec | None = None
    ) -> None:
        super().__init__()
        self.spec = NetworkSpec(image=encoder.spec, head=head, joint=joint)
        self.image = encoder
        self.head = TokenHead(head, encoder.width) if head else None
        self.joint = JointSpace(joint, encoder.width) if joint else None

    @classmethod
    def from_weights(
        cls, spec: NetworkSpec, weights: dict[str, Tensor], settings: ImageSettings | None = None
    ) -> "Network":
        """`settings` may change the image's size, pooling and crop."""
        wanted = settings.applied_to(spec.image) if settings else spec.image
        network = cls(ImageEncoder(spec.image), spec.head, spec.joint)
        image.load_exactly(network, weights, "the model's config.json")
        if wanted != spec.image:
            stored, network.image = network.image, ImageEncoder(wanted)
            network.image.load_tower(stored.tower.state_dict())
            network.spec.image = wanted
        return network


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(weights, path)
    except SafetensorError as error:
        code = errno.ENOSPC if "No space" in str(error) else errno.EIO
        raise OSError(code, first_line(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private to its owner


def save_folder(
    folder: Path, spec: NetworkSpec, weights: dict[str, Tensor], training: dict[str, Any]
) -> None:
    with files.atomic(folder) as scratch:
        scratch.mkdir()
        save_weights(weights, scratch / WEIGHTS_FILE)
        config = spec.model_dump(mode="json") | {"training": training}
        files.write_json(scratch / CONFIG_FILE, "vlp-model", VERSION, config)


def open_network(name: str | Path, settings: ImageSettings | None = None) -> Network:
    """From a run folder, a model folder, or a library's published weights."""
    path = Path(name).expanduser()
    with torch.random.fork_rng(devices=[]):
        if image.is_library_name(str(name)) and not path.exists():
            torch.manual_seed(0)  # a tower without published weights is at least the same each time
            return Network(image.from_library(str(name), settings or ImageSettings(), True))
        return Network.from_weights(*_read_folder(path), settings)


def _read_folder(path: Path) -> tuple[NetworkSpec, dict[str, Tensor]]:
    folder = path / "model" if (path / "model" / CONFIG_FILE).exists() else path
    if not (folder / CONFIG_FILE).is_file():
        if (path / "config.yaml").exists():
            raise InputError(f"The run in {path} has saved no model yet. Resume its training.")
        problem = "is not a run folder or a model folder" if path.exists() else "does not exist"
        raise InputError(
            f"{path} {problem}. A published model is timm:NAME, hf:NAME or open_clip:NAME/TAG."
        )
    if (
        '"model_type"' in (text := (folder / CONFIG_FILE).read_text("utf-8"))
        and "vlp-model" not in text
    ):
        raise InputError(f"{path} is a transformers folder. Write hf:{path}.")
    config = files.parse_json(text, folder / CONFIG_FILE, "vlp-model", VERSION)
    training = config.pop("training", {})
    if training.get("step", 0) < training.get("steps", 0):
        console.warn(f"{path} is unfinished: step {training['step']:,} of {training['steps']:,}.")
    try:
        return NetworkSpec.model_validate(config), load_file(folder / WEIGHTS_FILE)
    except (ValidationError, SafetensorError, FileNotFoundError) as error:
        raise InputError(
            f"The model in {folder} is damaged: {first_line(error)}. Restore it from a copy, or "
            "run its training command again to rewrite it."
        ) from None
