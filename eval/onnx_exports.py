"""Export models to ONNX, run them in another environment, and compare them with `vlp.load`.

    python -m venv bare && bare/bin/pip install onnxruntime tokenizers pillow numpy
    python eval/onnx_exports.py DATA MODEL ... --python bare/bin/python --out DIR [--int8]

DATA is a table of captioned image files. The images are also reshaped, and the texts get accents
and emoji. `--int8` adds the speed and the image-to-text R@1 of both forms, on all of DATA.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import vlp
from vlp.cli.scripts import run_script, script_parser
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.export import export
from vlp.utils import tables

SHAPES = [(501, 97), (61, 333), (224, 225), (17, 19), (1024, 767), (2000, 15)]
FORMS = ["{}", "Crème brûlée à la {} 🍮", "“{}” ÄPFEL, naïve &amp; 👩‍🍳 1,5 l"]
_RUNNER = """
import json, runpy, sys, time
import numpy as np

folder, job = sys.argv[1], json.load(sys.stdin)
encode = runpy.run_path(f"{folder}/encode.py")
graphs = encode["SETTINGS"]["text_graphs"]
wanted = {"encode_images": "images", "encode_texts": "texts"} if "text" in graphs else {}
wanted = {"encode_images": "images"} | wanted
wanted |= {"image_vectors": "images", "text_vectors": "texts"} if graphs else {}
outputs = {}
for name in job.get("only", wanted):
    inputs = job[wanted[name]]
    encode[name](inputs[:1])
    started = time.perf_counter()
    parts = [[text] for text in inputs] if wanted[name] == "texts" and "only" in job else [inputs]
    outputs[name] = np.vstack([encode[name](part) for part in parts])
    outputs[f"{name}_ms"] = 1000 * (time.perf_counter() - started) / len(inputs)
assert not {"torch", "vlp"} & sys.modules.keys()
np.savez(f"{folder}.npz", **outputs)
"""


def run(python: str, folder: Path, **job: list[str]) -> dict[str, np.ndarray]:
    subprocess.run(
        [python, "-I", "-c", _RUNNER, folder], input=json.dumps(job).encode(), check=True
    )
    return dict(np.load(f"{folder}.npz"))


def least_cosine(
    model: vlp.Model, outputs: dict[str, np.ndarray], images: list[str], texts: list[str]
) -> float:
    features = model.image_features(images)
    expected = {
        "encode_images": lambda: model.embeddings(features) if model.network.joint else features,
        "encode_texts": lambda: model.encode_texts(texts),
        "image_vectors": lambda: model.image_vectors(features),
        "text_vectors": lambda: model.text_vectors(texts),
    }
    pairs = [
        (own(), torch.from_numpy(outputs[name]))
        for name, own in expected.items()
        if name in outputs
    ]
    # A head gives 0 to a text of unknown words, and one more column makes those compare as equal.
    padded = ([F.pad(each, (0, 1), value=1e-6) for each in pair] for pair in pairs)
    return min(F.cosine_similarity(ours, theirs).min().item() for ours, theirs in padded)


def measure(options: argparse.Namespace) -> None:
    entries = EvalDataset(options.data).entries
    paths = [entry.image.path for entry in entries]
    captions = list(dict.fromkeys(entry.captions[0] for entry in entries))
    options.out.mkdir(parents=True, exist_ok=True)
    odd = [str(options.out / f"{number}.jpg") for number in range(len(SHAPES))]
    for source, shape, path in zip(paths[:: len(paths) // len(SHAPES)], SHAPES, odd, strict=False):
        Image.open(source).resize(shape).save(path)
    texts = [form.format(caption) for caption in captions[:4] for form in FORMS]
    rows = [
        ["model", "least cosine", "MB", "ms for an image", "ms for a query", "image to text R@1"]
    ]
    for name in options.models:
        model = vlp.load(name, "cpu")
        for int8 in (False, True) if options.int8 else (False,):
            folder = options.out / (re.sub(r"\W+", "-", name) + "-int8" * int8)
            export(model, "onnx", folder, int8=int8)
            cosine = least_cosine(
                model, run(options.python, folder, images=odd, texts=texts), odd, texts
            )
            size = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
            rows.append([name + ", int8" * int8, f"{cosine:.6f}", f"{size:.0f}", "", "", ""])
            if options.int8:
                names = ["image_vectors", "text_vectors"]
                found = run(options.python, folder, images=paths, texts=captions, only=names)
                best = (found["image_vectors"] @ found["text_vectors"].T).argmax(1)
                recall = np.mean(
                    [captions[n] in e.captions for n, e in zip(best, entries, strict=True)]
                )
                rows[-1][3:] = [*(f"{found[f'{each}_ms']:.1f}" for each in names), f"{recall:.1%}"]
            print(*rows[-1], file=sys.stderr)
    print(tables.markdown(rows), end="")


if __name__ == "__main__":
    parser = script_parser(__doc__)
    add = parser.add_argument
    add("data", metavar="DATA")
    add("models", nargs="+", metavar="MODEL")
    add("--python", default=sys.executable, help="the Python of an environment without torch")
    add("--out", type=Path, required=True, metavar="DIR", help="a folder for the exports")
    add("--int8", action="store_true", help="also quantise, and measure speed and recall")
    sys.exit(run_script(parser, measure))
