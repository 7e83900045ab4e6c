"""Tiny models with random weights, saved as their libraries publish them."""

import io
import json
import string

import open_clip
import sentencepiece
import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.data import write
from vlp.text import tokenizer as bpe

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
CHARACTERS = [*string.ascii_lowercase, *string.punctuation]


def _ids(tokens):
    return {token: index for index, token in enumerate(tokens)}


def _saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return f"hf:{folder}"


def wordpiece():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = ["dog", "red", "blue", "green", "picture", "of"]
    pieces = [*special, *CHARACTERS, *(f"##{each}" for each in CHARACTERS), *words]
    return hf.BertTokenizer(vocab=_ids(pieces))


def clip(folder):
    torch.manual_seed(0)
    ends = [f"{each}</w>" for each in CHARACTERS]
    ids = _ids([*CHARACTERS, *ends, "<|startoftext|>", "<|endoftext|>"])
    text = SIZES | {"vocab_size": len(ids), "max_position_embeddings": 24}
    text |= {"bos_token_id": len(ids) - 2, "eos_token_id": len(ids) - 1}
    config = hf.CLIPConfig(
        text_config=text, vision_config=VISION, projection_dim=16, logit_scale_init_value=3.5
    )
    square = {"height": 32, "width": 32}
    processor = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=square)
    return _saved(folder, hf.CLIPModel(config), hf.CLIPTokenizer(vocab=ids, merges=[]), processor)


def siglip(folder):
    """Its scale is above 100, as that of the released ones is."""
    torch.manual_seed(0)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(string.ascii_lowercase)]),
        model_writer=(trained := io.BytesIO()),
        model_type="char",
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    pieces = write(folder / "spiece.model", trained.getvalue())
    tokenizer = hf.SiglipTokenizer(str(pieces), model_input_names=["input_ids"])
    text = SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 24}
    net = hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=VISION))
    net.logit_scale.data.fill_(4.75)
    net.logit_bias.data.fill_(-12.9)
    processor = hf.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    return _saved(folder, net, tokenizer, processor)


def _open_clip(folder, kind, config):
    torch.manual_seed(0)
    vision = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8}
    config = {"embed_dim": 16, "vision_cfg": vision, **config}
    described = {"model_cfg": config, "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    write(folder / "open_clip_config.json", json.dumps(described))
    net = kind(**{key: value for key, value in config.items() if key != "custom_text"})
    save_file(net.state_dict(), folder / "open_clip_model.safetensors")
    return f"open_clip:local-dir:{folder}"


def open_clip_clip(folder):
    text = {"width": 8, "heads": 1, "layers": 2, "context_length": 24}
    return _open_clip(folder, open_clip.CLIP, {"quick_gelu": True, "text_cfg": text})


def open_clip_siglip(folder):
    """Laid out as open_clip's SigLIPs are: a timm tower, and a tokenizer of transformers."""
    (tokenizer := wordpiece()).save_pretrained(folder)
    text = {"width": 16, "heads": 1, "layers": 2, "context_length": 24, "no_causal_mask": True}
    text |= {"vocab_size": len(tokenizer), "pool_type": "last", "proj_bias": True}
    text |= {"hf_tokenizer_name": str(folder), "tokenizer_kwargs": {"clean": "canonicalize"}}
    vision = {"image_size": 32, "timm_model_name": "test_vit", "timm_model_pretrained": False}
    vision |= {"timm_pool": "map", "timm_proj": "none"}
    config = {"embed_dim": 64, "init_logit_bias": -10, "custom_text": True}
    config |= {"text_cfg": text, "vision_cfg": vision}
    return _open_clip(folder, open_clip.CustomTextCLIP, config)


def text_encoder(folder, family):
    torch.manual_seed(0)
    tokenizer = wordpiece()
    sizes = SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 80}
    if family == "t5":
        config = hf.T5Config(vocab_size=len(tokenizer), d_model=32, d_kv=8, d_ff=48, num_layers=2)
    else:
        config = hf.AutoConfig.for_model(family, **sizes)
    return _saved(folder, hf.AutoModel.from_config(config), tokenizer)


def transformers_folder(kind, folder):
    torch.manual_seed(0)
    processor = hf.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE)
    if kind == "dinov2":  # its positions are those of another size
        net = hf.Dinov2Model(hf.Dinov2Config(**VISION | {"image_size": 64}))
    elif kind == "resnet":
        net = hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
    elif kind == "dual":
        (tokenizer := wordpiece()).save_pretrained(folder)
        text = hf.BertConfig(**SIZES, vocab_size=len(tokenizer), max_position_embeddings=80)
        halves = {"vision_config": hf.CLIPVisionConfig(**VISION), "text_config": text}
        configs = {name: half.to_dict() for name, half in halves.items()}
        config = hf.VisionTextDualEncoderConfig(**configs, projection_dim=16)
        net = hf.VisionTextDualEncoderModel(config)
    elif kind == "vit":
        net = hf.ViTModel(hf.ViTConfig(**VISION))
    else:
        config, model = (
            (hf.CLIPConfig, hf.CLIPModel) if kind == "clip" else (hf.SiglipConfig, hf.SiglipModel)
        )
        net = model(config(vision_config=VISION, text_config=SIZES | {"vocab_size": 49_408}))
        ids, merges = bpe.tables()
        markers = {"bos_token": "<start_of_text>"} | dict.fromkeys(
            ("eos_token", "pad_token", "unk_token"), "<end_of_text>"
        )
        hf.CLIPTokenizer(vocab=ids, merges=merges, **markers).save_pretrained(folder)
    return _saved(folder, net, processor)
