"""The other side of the rows that use a model. This file imports nothing of vlp.

python peer_use.py embed MODEL PHOTOS OUT.npy
python peer_use.py zeroshot MODEL CLASS_FOLDERS OUT.npy
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# These are the peers' fastest settings on two cores. Larger batches fall out of a CPU's cache.
BATCH, WORKERS = (256, min(12, os.cpu_count() or 1)) if DEVICE == "cuda" else (8, 0)


def embed(name: str, photos: str) -> torch.Tensor:
    """Return the pooled features of a folder's photos, in the order of their names."""
    from transformers import AutoImageProcessor, AutoModel

    # The torchvision backend rounds its resize in another way, and so gives other features.
    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    model = AutoModel.from_pretrained(name).to(DEVICE).eval()

    def preprocess(paths: list[Path]) -> torch.Tensor:
        images = [Image.open(path).convert("RGB") for path in paths]
        return processor(images, return_tensors="pt").pixel_values

    paths: Any = sorted(Path(photos).iterdir())
    loader = DataLoader(paths, BATCH, collate_fn=preprocess, num_workers=WORKERS)
    with torch.inference_mode():
        return torch.cat([model(pixels.to(DEVICE)).pooler_output.cpu() for pixels in loader])


def zeroshot(name: str, folders: str) -> torch.Tensor:
    """Return the cosine of each image with each class, from CLIP's 80 prompts."""
    import open_clip
    from clip_benchmark.metrics import zeroshot_classification as benchmark
    from torchvision.datasets import ImageFolder

    model, _, preprocess = open_clip.create_model_and_transforms(name, device=DEVICE)
    data, tokenizer = ImageFolder(folders, preprocess), open_clip.get_tokenizer(name)
    templates = [template("{c}") for template in open_clip.OPENAI_IMAGENET_TEMPLATES]
    columns = benchmark.zero_shot_classifier(
        model.eval(), tokenizer, data.classes, templates, DEVICE, False
    )
    loader = DataLoader(data, 4 * BATCH, num_workers=WORKERS)
    # Its `evaluate` does just this, but fails on NumPy 2.4.
    return benchmark.run_classification(model, columns, loader, DEVICE, False)[0] / 100


if __name__ == "__main__":
    task, name, data, out = sys.argv[1:]
    np.save(out, {"embed": embed, "zeroshot": zeroshot}[task](name, data).numpy())
