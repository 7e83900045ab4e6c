"""ImageNet-1K, or its 100-class subset, with open_clip's class names.

ROOT/train/WNID/*.JPEG, and ROOT/val either sorted into WNID folders or flat. Flat images get their
labels from ROOT/ILSVRC2012_devkit_t12/ or from Kaggle's ROOT/LOC_val_solution.csv. In Kaggle's
layout the images are below ROOT/ILSVRC/Data/CLS-LOC/.
"""

import csv
from argparse import Namespace
from pathlib import Path

from common import Splits, file_record, parser, run

from vlp.data.labels.class_names import distinct_classes, imagenet_names
from vlp.data.sources import Source

# The subset of Tian, Krishnan and Isola, "Contrastive Multiview Coding".
IMAGENET_100 = Path(__file__).with_name("imagenet100.txt")


def flat_labels(root: Path) -> dict[str, str]:
    """Map each validation image's stem to its WordNet id."""
    if (root / "LOC_val_solution.csv").exists():
        with (root / "LOC_val_solution.csv").open() as file:
            return {r["ImageId"]: r["PredictionString"].split()[0] for r in csv.DictReader(file)}
    from scipy.io import loadmat

    data = root / "ILSVRC2012_devkit_t12/data"
    truth = (data / "ILSVRC2012_validation_ground_truth.txt").read_text().split()
    synsets = loadmat(data / "meta.mat", simplify_cells=True)["synsets"]
    wnids = {int(synset["ILSVRC2012_ID"]): synset["WNID"] for synset in synsets}
    return {f"ILSVRC2012_val_{n:08d}": wnids[int(label)] for n, label in enumerate(truth, 1)}


def splits(options: Namespace) -> Splits:
    """Yield the training and validation images of all classes, or of the subset."""
    names = imagenet_names()
    wanted = IMAGENET_100.read_text().split() if options.subset_100 else list(names)
    classes = dict(zip(wanted, distinct_classes(names[wnid] for wnid in wanted), strict=True))
    kaggle = options.root / "ILSVRC/Data/CLS-LOC"
    for split in ("train", "val"):
        folder = (kaggle if kaggle.is_dir() else options.root) / split
        images = [(path, path.parent.name) for path in sorted(folder.glob("n*/*.JPEG"))]
        if not images and any(folder.glob("*.JPEG")):
            images = [(folder / f"{s}.JPEG", wnid) for s, wnid in flat_labels(options.root).items()]
        rows = (file_record(p, classes[wnid], wnid=wnid) for p, wnid in images if wnid in classes)
        if images:
            yield split, Source("ImageNet", rows, list(classes.values()))


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--subset-100", action="store_true", help="ImageNet-100 only")
    run(arguments, splits)
