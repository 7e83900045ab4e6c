"""Convert the text half of a published dual encoder to a `JointSpace`."""

from typing import Any

import torch
from torch import Tensor

from vlp.errors import InputError, first_line
from vlp.models.heads.contrastive import JointSpec
from vlp.models.hf_configs import stored
from vlp.models.image.towers.base import Published
from vlp.models.text.encoder import TextSettings
from vlp.models.text.pretrained import LibraryTextSpec, positions, with_dropout
from vlp.text import tokenizers

Weights = dict[str, Tensor]

_LONGEST_CONTEXT = 8192  # It bounds an encoder whose config and tokenizer give no limit.


def joint_of(published: Published) -> tuple[JointSpec, Weights]:
    """Return the spec and the weights of the `JointSpace` that a published pair amounts to."""
    if published.spec.library != "open_clip":
        spec, weights = _from_transformers(published)
        state = published.pair.state_dict()
    else:
        spec, weights = _from_open_clip(published)
        state = published.pair.weights
    weights["temperature.log_scale"] = state["logit_scale"].flatten()
    if "logit_bias" in state:
        spec.sigmoid = True
        weights["temperature.bias"] = state["logit_bias"].flatten()
    return spec, weights


def _prefixed(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: tensor for name, tensor in weights.items()}


def _from_transformers(published: Published) -> tuple[JointSpec, Weights]:
    pair = published.pair
    name = f"hf:{pair.name_or_path}"
    config = pair.config.text_config
    projects = hasattr(pair, "text_projection")
    weights = _prefixed("text.net.", pair.text_model.state_dict())
    if projects:
        weights["text.text_projection.weight"] = pair.text_projection.weight.detach()
        weights["projection.weight"] = pair.visual_projection.weight.detach()
    tokenizer = tokenizers.describe(name)
    is_siglip = pair.config.model_type == "siglip"
    library = LibraryTextSpec(
        library="hf", args=stored(config), reads_padding=is_siglip, projection=projects
    )
    if config.model_type in ("clip_text_model", "siglip_text_model"):
        library.half_of_pair = type(pair.text_model).__name__
        context = config.max_position_embeddings
    else:
        _check_pooler(pair.text_model)
        library.half_of_pair = "AutoModel"
        library.args = with_dropout(library.args, 0.0)
        longest = _opened(tokenizer).model_max_length
        context = int(min(positions(pair.text_model), longest, _LONGEST_CONTEXT))
    if is_siglip and _misses_lower_casing(tokenizer):
        tokenizer = tokenizer.model_copy(update={"clean": "lower_only"})
    spec = JointSpec(
        text=TextSettings(name=name, context_length=context),
        embed_dim=pair.config.projection_dim if projects else config.projection_size,
        tokenizer=tokenizer,
        library=library,
        projection=projects,
    )
    return spec, weights


def _opened(tokenizer: tokenizers.TokenizerSpec) -> Any:
    return tokenizers.open_tokenizer(tokenizer).inner  # type: ignore[attr-defined]


def _misses_lower_casing(tokenizer: tokenizers.TokenizerSpec) -> bool:
    """SigLIP 2 was trained on lower-cased text, but is published with Gemma's cased tokenizer."""
    upper, lower = tokenizers.open_tokenizer(tokenizer).encode(["A Dog B", "a dog b"])
    return upper != lower and _opened(tokenizer).init_kwargs.get("do_lower_case", True)


@torch.no_grad()
def _check_pooler(net: Any) -> None:
    """Refuse a text encoder that `VisionTextDualEncoderModel` can hold, but cannot run."""
    kind = net.config.model_type
    try:
        output = net(input_ids=torch.zeros(1, 2, dtype=torch.long))
    except (ValueError, TypeError) as error:
        raise InputError(f"its {kind} encodes no text by itself: {first_line(error)}") from error
    if getattr(output, "pooler_output", None) is None:
        raise InputError(f"its {kind} has no pooler, so transformers cannot run the pair either")


def _from_open_clip(published: Published) -> tuple[JointSpec, Weights]:
    config, state = published.pair
    name = published.spec.name
    if "text_cfg" not in config:
        raise InputError("its config has no text_cfg, and vlp supports no other text tower")
    tokenizer = _open_clip_tokenizer(config["text_cfg"], name)
    # A model such as CoCa also has a caption decoder, which is no part of the pair.
    others = ("visual.", "logit_", *(["text_decoder."] if "multimodal_cfg" in config else []))
    text = {k.removeprefix("text."): v for k, v in state.items() if not k.startswith(others)}
    weights = _prefixed("text.net.", text)
    projection = state.get("visual.proj")
    if projection is not None:
        weights["projection.weight"] = projection.T.contiguous()
    args = config["text_cfg"] | {"quick_gelu": published.spec.args["quick_gelu"]}
    # open_clip's ViT has a projection, unless it has an attention pooler for the shared space.
    has_pooler = any(key.startswith("visual.attn_pool_contrastive.") for key in state)
    needs_projection = "visual.class_embedding" in state and not has_pooler
    spec = JointSpec(
        text=TextSettings(context_length=args.get("context_length") or 77),
        embed_dim=config["embed_dim"],
        tokenizer=tokenizer,
        library=LibraryTextSpec(library="open_clip", args=args, reads_padding=True),
        projection=projection is not None or needs_projection,
    )
    return spec, weights


def _open_clip_tokenizer(config: dict[str, Any], name: str) -> tokenizers.TokenizerSpec:
    options = config.get("tokenizer_kwargs") or {}
    source = config.get("hf_tokenizer_name")
    is_unusual = config.get("tokenizer_type") or config.get("tokenizer_mode")
    if is_unusual or options.keys() - ({"clean"} if source else set()):
        raise InputError("its tokenizer has settings that vlp cannot repeat")
    if not source:
        return tokenizers.CLIP
    spec = tokenizers.describe(f"hf:{name[10:] if name.startswith('local-dir:') else source}")
    return spec.model_copy(update={"clean": options.get("clean", "whitespace")})
