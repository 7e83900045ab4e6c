"""ADE20K's scene parsing set. ROOT is ADEChallengeData2016/, with images/ and annotations/.

Each mask is stored unchanged as KEY.mask.png: 1 to 150 are classes, and 0 is void. The classes'
names come from ROOT/objectInfo150.txt.
"""

from argparse import Namespace
from pathlib import Path

from common import Splits, file_record, parser, run

from vlp.data.labels.class_names import distinct_classes, read_names
from vlp.data.labels.legend import VOID, Legend
from vlp.data.sources import Source
from vlp.errors import InputError
from vlp.utils import console

VALUES = tuple(range(1, 151))


def class_names(root: Path) -> tuple[str, ...] | None:
    """Read the first synonym of each class from the data set's own table."""
    tables = [root / f"objectInfo150.{ending}" for ending in ("txt", "csv")]
    if not (table := next(filter(Path.is_file, tables), None)):
        console.warn(f"{tables[0]} is missing, so the classes get no names.")
        return None
    names = read_names(table)
    if not isinstance(names, dict) or names.keys() != set(map(str, VALUES)):
        raise InputError(f"{table} does not name the classes 1 to 150. Unpack it again.")
    synonyms = (names[str(value)].replace(";", ",") for value in VALUES)
    return tuple(distinct_classes(each.partition(",")[0].strip() for each in synonyms))


def splits(options: Namespace) -> Splits:
    """Yield the training and validation images, each with its mask."""
    legend = Legend(VALUES, class_names(options.root), (0, VOID))
    for split, folder in (("train", "training"), ("val", "validation")):
        masks = options.root / "annotations" / folder
        images = sorted((options.root / "images" / folder).glob("*.jpg"))
        if rows := [
            file_record(path, masks={"mask": masks / f"{path.stem}.png"}) for path in images
        ]:
            yield split, Source("ADE20K", iter(rows), legend=legend.text())


if __name__ == "__main__":
    run(parser(__doc__, resizes=False), splits)
