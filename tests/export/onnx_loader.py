"""Run each ONNX export's `encode.py` in a process that can import neither torch nor vlp."""

import importlib.util
import json
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

sys.modules.update(dict.fromkeys(["torch", "vlp", "transformers", "ftfy", "regex", "onnx"]))

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    images, texts = job["images"], job["texts"]
    for folder in job["exports"]:
        spec = importlib.util.spec_from_file_location("encode", f"{folder}/encode.py")
        spec.loader.exec_module(encode := importlib.util.module_from_spec(spec))
        outputs = {"images": encode.encode_images(images), "none": encode.encode_images([])}
        outputs["bytes"] = encode.encode_images(Path(images[0]).read_bytes())
        with suppress(ValueError):
            outputs["texts"] = encode.encode_texts(texts)
            outputs["one_by_one"] = np.vstack([*map(encode.encode_texts, texts)])
        with suppress(ValueError):
            outputs["scores"] = np.hstack([encode.score(images, text) for text in texts])
        with suppress(ValueError):
            outputs["tags"] = encode.tag(images, job["words"])
        np.savez(f"{folder}.npz", **outputs)
