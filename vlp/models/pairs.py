"""The text half of a published pair of towers, in this project's terms."""

from typing import Any

from torch import Tensor

from vlp.errors import InputError
from vlp.models.joint import JointSpec
from vlp.models.library_text import LibraryTextSpec
from vlp.models.text import TextSettings
from vlp.models.towers.base import Published
from vlp.text import tokenizers

Weights = dict[str, Tensor]


def joint_of(published: Published) -> tuple[JointSpec, Weights]:
    pair = published.pair
    read = _from_transformers if published.spec.library == "hf" else _from_open_clip
    spec, weights = read(published)
    weights["temperature.log_scale"] = pair.logit_scale.detach().view(1)
    if (bias := getattr(pair, "logit_bias", None)) is not None:
        spec.sigmoid, weights["temperature.bias"] = True, bias.detach().view(1)
    return spec, weights


def _prefixed(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: tensor for name, tensor in weights.items()}


def _from_transformers(published: Published) -> tuple[JointSpec, Weights]:
    from vlp.models.towers.from_transformers import stored

    pair, name = published.pair, published.spec.name
    config, projects = pair.config.text_config, hasattr(pair, "text_projection")
    weights = _prefixed("text.net.", pair.text_model.state_dict())
    if projects:
        weights["text.text_projection.weight"] = pair.text_projection.weight.detach()
        weights["projection.weight"] = pair.visual_projection.weight.detach()
    tokenizer, is_siglip = tokenizers.describe(f"hf:{name}"), pair.config.model_type == "siglip"
    library = LibraryTextSpec(
        library="hf",
        args=stored(config),
        half_of_pair=type(pair.text_model).__name__,
        reads_padding=is_siglip,
        projection=projects,
    )
    spec = JointSpec(
        text=TextSettings(name=f"hf:{name}", context_length=config.max_position_embeddings),
        embed_dim=pair.config.projection_dim if projects else config.projection_size,
        tokenizer=tokenizer,
        library=library,
        projection=projects,
    )
    return spec, weights


def _from_open_clip(published: Published) -> tuple[JointSpec, Weights]:
    import open_clip

    pair, name = published.pair, published.spec.name
    architecture = name if name.startswith(("hf-hub:", "local-dir:")) else name.partition("/")[0]
    config = open_clip.get_model_config(architecture)
    tokenizer = _open_clip_tokenizer(open_clip.get_tokenizer(architecture), config["text_cfg"])
    if hasattr(pair, "text"):
        text = pair.text.state_dict()
    else:
        text = {
            k: v for k, v in pair.state_dict().items() if not k.startswith(("visual.", "logit_"))
        }
    weights, projection = _prefixed("text.net.", text), getattr(pair.visual, "proj", None)
    if projection is not None:
        weights["projection.weight"] = projection.detach().T.contiguous()
    args = config["text_cfg"] | {"quick_gelu": published.spec.args["quick_gelu"]}
    spec = JointSpec(
        text=TextSettings(context_length=args.get("context_length", 77)),
        embed_dim=config["embed_dim"],
        tokenizer=tokenizer,
        library=LibraryTextSpec(library="open_clip", args=args, reads_padding=True),
        projection=projection is not None,
    )
    return spec, weights


def _open_clip_tokenizer(theirs: Any, config: dict[str, Any]) -> tokenizers.TokenizerSpec:
    options = config.get("tokenizer_kwargs") or {}
    if type(theirs).__name__ == "SimpleTokenizer" and not options:
        return tokenizers.CLIP
    plain = options.keys() <= {"clean"} and not config.get("tokenizer_mode")
    if type(theirs).__name__ != "HFTokenizer" or not plain:
        raise InputError("its tokenizer has settings that vlp cannot repeat")
    spec = tokenizers.describe(f"hf:{theirs.tokenizer.name_or_path}")
    return spec.model_copy(update={"clean": options.get("clean", "whitespace")})
