"""From any form of MODEL to a network."""

from pathlib import Path

import torch

from vlp import console
from vlp.errors import InputError
from vlp.models import image, pairs
from vlp.models.folder import read_folder
from vlp.models.image import ImageSettings
from vlp.models.network import Network
from vlp.models.weights import load_exactly


def open_network(
    name: str | Path, settings: ImageSettings | None = None, text: bool = True
) -> Network:
    """From a run folder, a model folder, or a library's published weights.

    Without `text`, a published pair's text tower is not built.
    """
    path = Path(name).expanduser()
    with torch.random.fork_rng(devices=[]):
        if image.is_library_name(str(name)) and not path.exists():
            torch.manual_seed(0)  # a tower without published weights is at least the same each time
            return _published(str(name), settings or ImageSettings(), text)
        return Network.from_weights(*read_folder(path), settings)


def _published(name: str, settings: ImageSettings, text: bool) -> Network:
    published = image.describe(name, pretrained=True)
    if published.weights is None:
        console.warn(f"{name} names no weights, so they are random. Add /TAG for published ones.")
    encoder = image.built(published, settings)
    if not (text and published.pair and encoder.spec.pooling == "own"):
        return Network(encoder)
    try:
        spec, weights = pairs.joint_of(published)
    except InputError as error:
        console.warn(f"{name} is loaded without its text tower: {error}")
        return Network(encoder)
    network = Network(encoder, joint=spec)
    assert network.joint is not None
    load_exactly(network.joint, weights, f"the text tower of {name}")
    return network
