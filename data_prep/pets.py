"""Oxford-IIIT Pets. ROOT holds images/ and annotations/ with trainval.txt and test.txt."""

from argparse import Namespace

from common import Splits, file_record, parser, run

from vlp.data.sources import Source


def splits(options: Namespace) -> Splits:
    """Yield the training and test images, labelled with their breeds."""
    for split, listing in (("train", "trainval.txt"), ("test", "test.txt")):
        lines = (options.root / "annotations" / listing).read_text().splitlines()
        numbers = {line.split()[0]: int(line.split()[1]) for line in lines if line.strip()}
        breeds = {stem: stem.rpartition("_")[0].replace("_", " ") for stem in numbers}
        classes = list(
            dict.fromkeys(breeds[stem] for stem in sorted(numbers, key=numbers.__getitem__))
        )
        rows = [file_record(options.root / f"images/{s}.jpg", breed) for s, breed in breeds.items()]
        yield split, Source("Oxford-IIIT Pets", iter(rows), classes)


if __name__ == "__main__":
    run(parser(__doc__), splits)
