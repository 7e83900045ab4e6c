"""Every kind of model, and the formats that docs/using.md promises for it."""

from pathlib import Path
from typing import NamedTuple

ALL = ("open_clip", "timm", "transformers")
RESNET = "model.image=timm:resnet10t", "model.image.args={channels: [8, 16, 16, 32], stem_width: 8}"
CLIP_RESNET = "model.image=open_clip:RN50", "model.image.args={layers: [1, 1, 1, 1], width: 8}"
TIMM_VIT = (
    "model.image=timm:vit_tiny_patch16_224",
    "model.image.args={depth: 2, embed_dim: 24, patch_size: 8}",
)
OWN = "model.image.pooling=own"
OWN_CLASS = "model.image=tests.models.own_classes:Vector", "model.image.size=16", OWN
ADAPTED = "init_from=@spiece-siglip", "model.image={size: null, pooling: null}"


class Kind(NamedTuple):
    words: list[str] | None  # a recipe and its overrides, in which @NAME is another model
    formats: tuple[str, ...]  # the libraries whose output is compared in a process of its own
    row: str | None = None  # how its row of the docs' table begins


MODELS = {
    "tower": Kind(None, ("timm", "transformers"), "An image tower alone"),
    "lit": Kind(None, ALL, "A dual encoder with mean pooling"),
    "class-token": Kind(
        ["tiny/siglip", "model.image.pooling=class", "objective.vocabulary=seen"],
        ALL,
        "A dual encoder that pools CLIP's class token",
    ),
    "timm-vit": Kind(["tiny/clip", *TIMM_VIT], ALL),
    "resnet": Kind(["tiny/clip", *RESNET, OWN], ALL),
    "convnext": Kind(["tiny/dcl", "model.image=timm:test_convnext", OWN], ("timm", "transformers")),
    "clip-resnet": Kind(
        ["tiny/clip", *CLIP_RESNET, OWN], ("open_clip",), "A dual encoder with CLIP's ResNet"
    ),
    "dinov2-lit": Kind(["tiny/lit", "init_from=@dinov2"], ALL),
    "class+mean": Kind(
        ["tiny/lit", "init_from=@dinov2", "model.image.pooling=class+mean"],
        ("transformers",),
        "DINOv2 with `class+mean`",
    ),
    "quick-gelu": Kind(["tiny/lit", "init_from=@clip"], ("open_clip",)),
    "minilm": Kind(
        ["tiny/lit", "init_from=@tower", "model.text=hf:sentence-transformers/all-MiniLM-L6-v2"],
        ("open_clip",),
        "A dual encoder with a pretrained text encoder",
    ),
    "clip": Kind(None, ("timm", "transformers")),
    "siglip": Kind(None, ("transformers",)),
    "lora-siglip": Kind(
        ["tiny/siglip", *ADAPTED, "objective={lora_rank: 2, text_lora_rank: 2}"],
        ("transformers",),
        "transformers' SigLIP",
    ),
    "dual": Kind(None, (), "transformers' `VisionTextDualEncoderModel`"),
    "llava": Kind(["tiny/llava", "init_from=@tower"], (), "[LLaVA]"),
    "frozen-pair": Kind(None, (), "A frozen pair"),
    "own-class": Kind(["tiny/clip", *OWN_CLASS], (), "An image tower of your own class"),
    "markers": Kind(
        ["tiny/superclass", "objective={markers: true, context_length: 8, vocabulary: seen}"], ()
    ),
    "superclip": Kind(["tiny/superclip", "objective.vocabulary=seen"], ()),
    "vit": Kind(None, ("timm", "transformers")),
    "hf-resnet": Kind(None, ("transformers",)),
    "dinov2": Kind(None, ()),
}


def promises():
    """The docs' table, as each row's cells by format."""
    lines = (Path(__file__).parents[2] / "docs/using.md").read_text().splitlines()
    start = next(n for n, line in enumerate(lines) if line.startswith("| model | onnx |"))
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in lines[start : lines.index("", start)]
    )
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}
