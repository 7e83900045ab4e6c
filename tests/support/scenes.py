"""Pictures of coloured blocks, their masks, and a model that sees exactly their colours."""

import numpy as np
import torch
from PIL import Image

from tests.support.data import encoded, write
from vlp.models.heads.contrastive import JointSpec
from vlp.models.image.encoder import ImageSettings, from_library
from vlp.models.io.model_folder import save_folder
from vlp.models.io.weights import named_tensors
from vlp.models.network import Network
from vlp.models.text.encoder import TextSettings

COLOURS = {
    "red": (230, 20, 20),
    "green": (20, 230, 20),
    "blue": (20, 20, 230),
    "grey": (90, 90, 90),
}
NAMES = list(COLOURS)
BLOCK = 8


def picture(blocks):
    """From a grid of colour numbers."""
    pixels = np.array(list(COLOURS.values()), np.uint8)[blocks]
    return Image.fromarray(pixels.repeat(BLOCK, 0).repeat(BLOCK, 1))


def mask(blocks):
    return Image.fromarray(np.asarray(blocks, np.uint8).repeat(BLOCK, 0).repeat(BLOCK, 1))


def scenes(folder, count, seed=0, shape=(4, 4), values=lambda blocks: blocks):
    """`images/` and `masks/`. Returns each picture's grid."""
    grids = np.random.default_rng(seed).integers(len(COLOURS), size=(count, *shape))
    for number, blocks in enumerate(grids):
        write(folder / f"images/{number:03d}.png", encoded(picture(blocks), "PNG"))
        write(folder / f"masks/{number:03d}.png", encoded(mask(values(blocks)), "PNG"))
    return grids


def colour_model(folder):
    """A ViT whose blocks do nothing, and a text tower whose vector for a colour is its patch."""
    torch.manual_seed(0)
    args = {"layers": 1, "width": 64, "patch_size": BLOCK}
    encoder = from_library(
        "open_clip:ViT-B-16", ImageSettings(args=args, size=32, pooling="mean"), False
    )
    text = TextSettings(width=64, heads=1, layers=1)
    network = Network(encoder, joint=JointSpec(text=text, embed_dim=64, projection=False))
    network.eval().requires_grad_(False)
    for name, parameter in network.named_parameters():
        if "positional" in name or "out_proj" in name or "c_proj" in name:
            parameter.zero_()
    plain = torch.stack([torch.from_numpy(np.array(picture(np.full((4, 4), c)))) for c in range(4)])
    tower, form = network.joint.text, network.joint.spec.text_form()
    # Its attention takes the mean of the tokens, of which the colours alone are not 0.
    attention = tower.transformer.resblocks[0].attn
    attention.in_proj_weight.zero_()[128:] = attention.out_proj.weight[:] = torch.eye(64)
    tower.token_embedding.weight.zero_()[form(NAMES).ids[1::3]] = encoder(plain)
    tower.text_projection.copy_(torch.eye(64))
    save_folder(folder, network.spec, named_tensors(network), {})
    return folder
