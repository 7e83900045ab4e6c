"""A text tower that is CLIP's, whoever built it, and its tokenizer as files."""

from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

from vlp.export.base import Inexpressible, Weights
from vlp.models.heads.contrastive import JointSpace
from vlp.models.text.encoder import TextEncoder
from vlp.text import tokenizer as bpe
from vlp.text.tokenizers import open_tokenizer


class OpenClipText(NamedTuple):
    config: dict[str, Any]  # open_clip's `text_cfg`
    weights: Weights  # by its names
    quick_gelu: bool = False


def is_plain(config: dict[str, Any]) -> bool:
    return config.keys() <= {"width", "heads", "layers", "context_length", "vocab_size"}


def as_open_clip(joint: JointSpace) -> OpenClipText:
    spec, text, tokenizer = joint.spec, joint.text, open_tokenizer(joint.spec.tokenizer)
    if not isinstance(text, TextEncoder):
        if text.spec.library != "open_clip":
            raise Inexpressible(
                f"its text tower is a {text.spec.args['model_type']} of transformers"
            )
        config = dict(text.spec.args)
        return OpenClipText(config, text.net.state_dict(), config.pop("quick_gelu"))
    config = spec.text.model_dump(include={"width", "heads", "layers", "context_length"})
    config["vocab_size"], weights = tokenizer.size, text.state_dict()
    if spec.tokenizer.kind != "clip":
        if not tokenizer.end or tokenizer.end[-1] in tokenizer.start:
            raise Inexpressible(f"{spec.tokenizer.name} has no end token of its own to pool at")
        config |= {"pool_type": "eos", "eos_id": tokenizer.end[-1], "pad_id": tokenizer.pad}
    if (ids := weights.pop("vocabulary.ids", None)) is not None:  # the others embed as 0
        rows = weights["token_embedding.weight"]
        weights["token_embedding.weight"] = rows.new_zeros(
            tokenizer.size, rows.shape[1]
        ).index_copy(0, ids, rows)
    return OpenClipText(config, weights)


def write_tokenizer(joint: JointSpace, folder: Path) -> None:
    """In transformers' files, cutting at the tower's context."""
    import transformers

    if joint.spec.tokenizer.kind == "clip":
        ids, merges = bpe.tables()
        ids = {k: v for k, v in ids.items() if v < bpe.START}
        ids |= {"<|startoftext|>": bpe.START, "<|endoftext|>": bpe.END}
        tokenizer = transformers.CLIPTokenizer(vocab=ids, merges=merges)
    else:
        tokenizer = copy(open_tokenizer(joint.spec.tokenizer).inner)  # type: ignore[attr-defined]
    tokenizer.model_max_length = joint.spec.text.context_length
    tokenizer.save_pretrained(folder)
