"""Write `stored/`, the files that `test_stored_files.py` opens. Only the last release runs this:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/make_stored.py tests/released/stored
"""

import csv
import json
import os
import random
import shutil
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import vlp
from vlp import cli
from vlp.data import synthetic

TOWER = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 8}
COMMON = ["data.train=shards", "engine.device=cpu", "train.steps=4", "train.batch_size=8"]
COMMON += ["train.checkpoint_every=2", "train.log_every=1"]
SMALL = ["model.image=timm:vit_tiny_patch16_224", "model.image.size=16"]
SMALL += [f"model.image.args.{key}={value}" for key, value in TOWER.items()]
TEXT = ["model.text.layers=1", "model.text.width=16", "model.text.heads=2"]
RUNS = {
    "superclass": [*SMALL, "objective.vocabulary=seen"],
    "barlow": [*SMALL, "objective.projector=[16,16,16]"],
    "lit": [*TEXT, "init_from=superclass", "objective.vocabulary=seen", "objective.embed_dim=16"],
}


def command(*words):
    return cli.run(words).data


def write_pairs():
    generator, rows = random.Random(0), [("image", "caption")]
    Path("photos").mkdir()
    for number, (colour, shape) in enumerate(synthetic.SEEN[:12]):
        synthetic.draw(colour, shape, generator).resize((20, 20)).save(f"photos/{number}.png")
        rows.append((f"photos/{number}.png", f"a {colour} {shape}"))
    with open("pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    write_pairs()
    command("shards", "build", "pairs.csv", "--out", "shards", "--shard-samples", "8")
    features = {}
    for name, overrides in RUNS.items():
        command("train", f"tiny/{name}", f"run_dir={name}", *COMMON, *overrides)
        if name != "barlow":  # That release cannot load it.
            features[name] = vlp.load(name, "cpu").encode_images("photos/0.png")[0].tolist()
    command("eval", "retrieval", "lit", "shards")
    Path("expected.json").write_text(json.dumps({"features": features, "overrides": RUNS}))
    for name in RUNS:
        shutil.rmtree(f"{name}/checkpoints/step-00000004")
    shutil.rmtree("photos")
    os.remove("pairs.csv")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
