"""Text towers that transformers and open_clip build. They compute on padded captions."""

import math
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.errors import InputError, first_line
from vlp.models import hf_configs
from vlp.text.tokens import Tokens
from vlp.utils.quiet import quiet_transformers


class LibraryTextSpec(Settings):
    """The architecture of a text tower that transformers or open_clip builds."""

    library: Literal["hf", "open_clip"]
    args: dict[str, Any]
    """The library's config."""
    half_of_pair: str | None = Field(
        default=None, pattern=r"^((CLIP|Siglip)Text[A-Za-z]+|AutoModel)$"
    )
    """The class in transformers of a dual encoder's text tower, which pools in its own way."""
    reads_padding: bool = False
    """Whether it was trained on rows padded to the context length, with no mask."""
    projection: bool = True


def _transformers_class(config: Any) -> Any:
    import transformers

    # Of an encoder-decoder such as T5, this gives the encoder alone.
    encodes = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    return transformers.AutoModelForTextEncoding if encodes else transformers.AutoModel


def _without_pooler(net: Any) -> Any:
    if getattr(net, "pooler", None) is not None:
        net.pooler = None  # The mean of the tokens is used instead.
    return net.float()


def positions(net: Any) -> float:
    """Return the most tokens that a transformers encoder can read."""
    table = getattr(getattr(net, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)  # RoBERTa and MPNet count from after it.
    most = getattr(net.config, "max_position_embeddings", math.inf)
    return most if padding is None else most - padding - 1


def with_dropout(args: dict[str, Any], dropout: float) -> dict[str, Any]:
    """Return a config of transformers with all of its dropout rates set to `dropout`."""
    rates = [
        k for k, v in args.items() if "drop" in k and "layer" not in k and isinstance(v, float)
    ]
    return args | dict.fromkeys(rates, dropout)


@quiet_transformers()
def published_encoder(name: str, dropout: float) -> tuple[LibraryTextSpec, dict[str, Tensor]]:
    """Download a text encoder of transformers, and set all of its dropout rates to `dropout`."""
    try:
        config = hf_configs.published_config(name)
        if hasattr(config, "vision_config") or not hasattr(config, "vocab_size"):
            raise ValueError(f"it is a {config.model_type} model; a pair goes in init_from")
        net, report = _transformers_class(config).from_pretrained(
            name, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # Hubs and their HTTP clients raise many kinds of error.
        raise InputError(
            f"Cannot load hf:{name} as a text encoder: {first_line(error)}."
        ) from error
    if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
        raise InputError(f"hf:{name} has no weights for {min(missing)}.")
    spec = LibraryTextSpec(library="hf", args=with_dropout(hf_configs.stored(config), dropout))
    return spec, _without_pooler(net).state_dict()


class LibraryText(nn.Module):
    """A text tower of transformers or open_clip, with its pooling and projection."""

    def __init__(self, spec: LibraryTextSpec, embed_dim: int, context: int, pad: int) -> None:
        super().__init__()
        self.spec = spec
        self.context = context
        self.pad = pad
        self.net: Any
        self.text_projection: nn.Module = nn.Identity()
        if spec.library == "open_clip":
            from open_clip.model import _build_text_tower

            config = spec.args | {"hf_model_pretrained": False, "output_tokens": False}
            quick_gelu = config.pop("quick_gelu")
            hf_configs.check_open_clip_text(config)
            self.net = _build_text_tower(embed_dim, config, quick_gelu)
            return
        import transformers

        described = hf_configs.rebuild_config(spec.args)
        if spec.half_of_pair == "AutoModel":
            net = transformers.AutoModel.from_config(described, trust_remote_code=False)
            self.net = net.float()
        elif spec.half_of_pair:
            self.net = getattr(transformers, spec.half_of_pair)(described).float()
        else:
            net = _transformers_class(described).from_config(described, trust_remote_code=False)
            self.net = _without_pooler(net)
        if spec.projection:
            self.text_projection = nn.Linear(described.hidden_size, embed_dim, bias=False)

    def checkpoint_activations(self) -> None:
        """Turn on the library's activation checkpointing."""
        if self.spec.library == "hf":
            self.net.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            self.net.set_grad_checkpointing(True)

    def _stops_at_end_token(self) -> bool:
        """Whether this is CLIP's causal tower, on whose features the padding has no effect."""
        net = self.net
        is_causal = getattr(net, "attn_mask", None) is not None and net.cls_emb is None
        return is_causal and net.pool_type == "argmax" and self.pad == 0

    def forward(self, tokens: Tokens) -> Tensor:
        """Return (captions, embed_dim) features."""
        return self.text_projection(self.pooled(tokens))

    def pooled(self, tokens: Tokens) -> Tensor:
        """Return the features of the library's own network, before vlp's projection."""
        return self.pooled_rows(*tokens.padded(self.pad, self.padded_length(tokens)))

    @property
    def needs_full_rows(self) -> bool:
        """Whether every caption must be padded to the context length."""
        return self.spec.reads_padding and not self._stops_at_end_token()

    def padded_length(self, tokens: Tokens) -> int:
        """Return the length of the rows in which the network gets these captions."""
        return self.context if self.needs_full_rows else max(tokens.sizes, default=0)

    def blocks(self) -> list[nn.Module]:
        """Return the network's transformer blocks."""
        return list(next((m for m in self.net.modules() if isinstance(m, nn.ModuleList)), []))

    def pooled_rows(self, ids: Tensor, real: Tensor) -> Tensor:
        """Do what `pooled` does, for (captions, length) ids and the mask of those that are real."""
        spec = self.spec
        if spec.library == "open_clip":
            return self.net(ids)
        output = self.net(input_ids=ids, attention_mask=None if spec.reads_padding else real.long())
        if spec.half_of_pair:
            return output.pooler_output
        total = torch.where(real[..., None], output.last_hidden_state, 0).sum(1)
        return total / real.sum(1, keepdim=True)
