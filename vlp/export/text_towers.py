"""Describe a CLIP-style text tower in open_clip's terms, and write its tokenizer's files."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from vlp.export.base import Inexpressible, Weights
from vlp.models.heads.contrastive import JointSpace
from vlp.models.text.encoder import TextEncoder
from vlp.text import tokenizer as bpe
from vlp.text.tokenizers import open_tokenizer
from vlp.text.tokenizers.from_transformers import rebuilt


class OpenClipText(NamedTuple):
    """A text tower as open_clip's `text_cfg`, with its weights under open_clip's names."""

    config: dict[str, Any]
    weights: Weights
    quick_gelu: bool = False


def is_plain(config: dict[str, Any]) -> bool:
    """Whether a `text_cfg` sets only sizes, and so describes CLIP's own text tower."""
    return config.keys() <= {"width", "heads", "layers", "context_length", "vocab_size"}


def as_open_clip(joint: JointSpace) -> OpenClipText:
    """Describe the text tower in open_clip's terms, or raise `Inexpressible`."""
    spec = joint.spec
    text = joint.text
    tokenizer = open_tokenizer(spec.tokenizer)
    if not isinstance(text, TextEncoder):
        if text.spec.library != "open_clip":
            raise Inexpressible(
                f"its text tower is a {text.spec.args['model_type']} of transformers"
            )
        config = dict(text.spec.args)
        return OpenClipText(config, text.net.state_dict(), config.pop("quick_gelu"))
    config = spec.text.model_dump(include={"width", "heads", "layers", "context_length"})
    config["vocab_size"] = tokenizer.size
    weights = text.state_dict()
    if spec.tokenizer.kind != "clip":
        if not tokenizer.end or tokenizer.end[-1] in tokenizer.start:
            raise Inexpressible(f"{spec.tokenizer.name} has no end token of its own to pool at")
        config |= {"pool_type": "eos", "eos_id": tokenizer.end[-1], "pad_id": tokenizer.pad}
    if (ids := weights.pop("vocabulary.ids", None)) is not None:  # Other tokens embed as 0.
        rows = weights["token_embedding.weight"]
        weights["token_embedding.weight"] = rows.new_zeros(
            tokenizer.size, rows.shape[1]
        ).index_copy(0, ids, rows)
    return OpenClipText(config, weights)


def write_tokenizer(joint: JointSpace, folder: Path) -> None:
    """Write the tokenizer in transformers' files, with the tower's context as its length limit."""
    import transformers

    opened: AbstractContextManager[Any]
    if joint.spec.tokenizer.kind == "clip":
        ids, merges = bpe.tables()
        ids = {k: v for k, v in ids.items() if v < bpe.START}
        ids |= {"<|startoftext|>": bpe.START, "<|endoftext|>": bpe.END}
        opened = nullcontext(transformers.CLIPTokenizer(vocab=ids, merges=merges))
    else:
        opened = rebuilt(joint.spec.tokenizer)
    with opened as tokenizer:
        tokenizer.model_max_length = joint.spec.text.context_length
        tokenizer.save_pretrained(folder)
