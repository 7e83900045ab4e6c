"""Encode files and strings with each export, as a user without vlp would."""

import json
import sys

import open_clip
import timm
import torch
import transformers
from PIL import Image

sys.modules["vlp"] = None  # an import of it would now fail


def with_open_clip(folder, images, texts):
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(texts)
    return model.eval().encode_image(torch.stack([*map(transform, images)])), model.encode_text(
        tokens
    )


def with_timm(folder, images, texts):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    return (model(torch.stack([*map(transform, images)])),)


def with_transformers(folder, images, texts):
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    if hasattr(model, "classifier"):
        return (model(**pixels).logits,)
    if not hasattr(model, "text_model"):
        output = model(**pixels)
        return (output.pooler_output.flatten(1),)
    padding = "max_length" if config.model_type == "siglip" else True
    inputs = transformers.AutoProcessor.from_pretrained(folder)(
        text=texts, images=images, padding=padding, truncation=True, return_tensors="pt"
    )
    if config.model_type == "siglip":
        inputs.pop("attention_mask", None)
    output = model(**inputs)
    return output.image_embeds, output.text_embeds


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    features = {}
    pictures = [Image.open(path).convert("RGB") for path in job["images"]]
    for path, kind in job["exports"].items():
        with torch.no_grad():
            features[path] = globals()[f"with_{kind}"](path, pictures, job["texts"])
    torch.save(features, job["out"])
