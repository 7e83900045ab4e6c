"""Visual Genome's 500 commonest objects. ROOT holds objects.json, VG_100K/ and VG_100K_2/.

An image's labels are in its JSON, as `objects`. The data set has no splits, so an image whose id
ends in 0 is for testing. Published VG-500 scores use another tenth.
"""

import json
from argparse import Namespace
from collections import Counter

from common import Splits, file_record, parser, run

from vlp.data.sources import Source

CLASSES = 500


def splits(options: Namespace) -> Splits:
    """Yield the training and test images."""
    labels = {
        image["image_id"]: {name.lower() for each in image["objects"] for name in each["names"][:1]}
        for image in json.loads((options.root / "objects.json").read_bytes())
    }
    counts = Counter(name for names in labels.values() for name in sorted(names))
    common = {name for name, _ in counts.most_common(CLASSES)}
    paths = {path.name: path for path in options.root.glob("VG_100K*/*.jpg")}
    for split in ("train", "test"):
        rows = [
            file_record(
                paths.get(f"{number}.jpg", options.root / f"{number}.jpg"),
                objects=sorted(names & common),
            )
            for number, names in labels.items()
            if (number % 10 == 0) == (split == "test")
        ]
        yield split, Source("Visual Genome", iter(rows))


if __name__ == "__main__":
    run(parser(__doc__), splits)
