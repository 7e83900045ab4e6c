"""Small random models, saved as their libraries publish them."""

import torch
import transformers as hf

from vlp.text import tokenizer as bpe

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
VISION = SMALL | {"patch_size": 8, "image_size": 32}
SQUARE = {"height": 32, "width": 32}


def transformers_folder(kind, folder):
    torch.manual_seed(0)
    processor = hf.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE)
    if kind == "dinov2":  # its positions are those of another size
        net = hf.Dinov2Model(hf.Dinov2Config(**VISION | {"image_size": 64}))
    elif kind == "resnet":
        net = hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
    elif kind == "vit":
        net = hf.ViTModel(hf.ViTConfig(**VISION))
    else:
        config, model = (
            (hf.CLIPConfig, hf.CLIPModel) if kind == "clip" else (hf.SiglipConfig, hf.SiglipModel)
        )
        net = model(config(vision_config=VISION, text_config=SMALL | {"vocab_size": 49_408}))
        ids, merges = bpe.tables()
        markers = {"bos_token": "<start_of_text>"} | dict.fromkeys(
            ("eos_token", "pad_token", "unk_token"), "<end_of_text>"
        )
        hf.CLIPTokenizer(vocab=ids, merges=merges, **markers).save_pretrained(folder)
    net.save_pretrained(folder)
    processor.save_pretrained(folder)
    return f"hf:{folder}"
