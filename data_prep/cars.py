"""Stanford Cars. ROOT holds cars_train/, cars_test/, devkit/ and cars_test_annos_withlabels.mat."""

from argparse import Namespace

from common import Splits, file_record, parser, run
from scipy.io import loadmat

from vlp.data.sources import Source

LABELS = {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}


def splits(options: Namespace) -> Splits:
    """Yield the training and test images, labelled from the devkit's MATLAB files."""

    def read(name: str, variable: str) -> list:
        with (options.root / name).open("rb") as file:
            return list(loadmat(file, simplify_cells=True)[variable])

    classes = [str(name) for name in read("devkit/cars_meta.mat", "class_names")]
    for split, labels in LABELS.items():
        rows = [
            file_record(options.root / f"cars_{split}" / car["fname"], classes[car["class"] - 1])
            for car in read(labels, "annotations")
        ]
        yield split, Source("Stanford Cars", iter(rows), classes)


if __name__ == "__main__":
    run(parser(__doc__), splits)
