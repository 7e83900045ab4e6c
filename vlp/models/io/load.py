"""Open a network from any of the forms in which a user can name a model."""

from pathlib import Path

import torch

from vlp.errors import InputError, first_line
from vlp.models.image.encoder import ImageSettings, build_encoder, is_library_name, load_published
from vlp.models.image.towers.base import Published
from vlp.models.io import pairs
from vlp.models.io.model_folder import read_folder
from vlp.models.io.weights import load_exactly
from vlp.models.network import Network
from vlp.utils import console, devices


def open_network(
    name: str | Path, settings: ImageSettings | None = None, text: bool = True
) -> Network:
    """Open a run's folder, a model folder, a checkpoint or a library's published weights.

    Without `text`, a published pair's text tower is not built. A stored class of one's own is
    imported only if `settings` allows its module.
    """
    path = Path(name).expanduser()
    settings = settings or ImageSettings()
    with devices.kept_generators():
        if path.is_file():
            return _from_file(path, settings, text)
        if settings.arch and (path.exists() or is_library_name(str(name))):
            raise InputError(f"{name} is no bare checkpoint file, and needs no arch. Leave it out.")
        if is_library_name(str(name)) and not path.exists():
            # A tower without published weights is at least the same each time.
            torch.default_generator.manual_seed(0)
            return _built(str(name), load_published(str(name), pretrained=True), settings, text)
        return Network.from_weights(*read_folder(path), settings)


def _from_file(path: Path, settings: ImageSettings, text: bool) -> Network:
    from vlp.models.io import open_clip_file

    published, head = open_clip_file.read(path, settings.arch)
    network = _built(str(path), published, settings, text)
    if head and settings.pooling in (None, "own", "mean"):
        network.head = head.built(network.image.width, f"SuperClass's head, from {path}")
    return network


def _built(name: str, published: Published, settings: ImageSettings, text: bool) -> Network:
    if published.weights is None:
        console.warn(f"{name} names no weights, so they are random. Add /TAG for published ones.")
    encoder = build_encoder(published, settings)
    if not (text and published.pair and encoder.spec.pooling == "own"):
        return Network(encoder)
    try:
        spec, weights = pairs.joint_of(published)
    except InputError as error:
        console.warn(f"{name} is loaded without its text tower: {error}")
        return Network(encoder)
    try:
        network = Network(encoder, joint=spec)
    except (TypeError, ValueError, AssertionError, RuntimeError, OSError) as error:
        raise InputError(f"Cannot build the text tower of {name}: {first_line(error)}.") from error
    assert network.joint is not None
    load_exactly(network.joint, weights, f"the text tower of {name}", _as_published)
    return network


def _as_published(name: str) -> str:
    others = {
        "projection.weight": "visual.proj",
        "temperature.log_scale": "logit_scale",
        "temperature.bias": "logit_bias",
    }
    return others.get(name, name.removeprefix("text.net."))
