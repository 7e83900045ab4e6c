"""Plant faults in a captioned data set, and measure what `audit` and `filter` make of them.

    python eval/curation.py copies DATA --out DIR
    python eval/curation.py nouns DATA --out DIR
    python eval/curation.py noise DATA --dev DATA --out DIR

`copies` adds altered copies of a fifth of the images, and removes near copies with ResNet-18.
`nouns` swaps one noun in a tenth of the captions, trains `cpu/head-dinov2` on them, and audits.
`noise` swaps and spoils captions, and trains that head on the clean, noisy and filtered shards,
and on what a perfect filter would leave.
"""

import argparse
import csv
import io
import random
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import pyarrow.parquet as pq
from PIL import Image, ImageEnhance
from scipy.stats import mannwhitneyu

from vlp import cli
from vlp.cli.scripts import run_script, script_parser
from vlp.data.build.build import build_shards
from vlp.data.sources import Record, Source
from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import InputError
from vlp.text import nltk_data, words
from vlp.tools import audit, filter_shards
from vlp.train import train
from vlp.utils import tables

HEAD = "cpu/head-dinov2"
CHANGES = ("resized", "cropped", "brightened", "recompressed")
JUNK = (
    "IMG_{:04d}.JPG",
    "DSC{:05d}",
    "https://example.com/photos/{}",
    "<p>photo&nbsp;{}</p>",
    "Click here to enlarge",
    "Image {}",
    "Best deals of the week, only {} left in stock",
)


def built(records: Iterable[Record], out: Path) -> Path:
    build_shards(Source("planted faults", iter(list(records))), out, overwrite=True)
    return out


def altered(entry: Entry, change: str) -> bytes:
    image = Image.open(io.BytesIO(entry.image.read())).convert("RGB")
    width, height = image.size
    if change == "resized":
        image = image.resize((width * 3 // 4, height * 3 // 4))
    elif change == "cropped":
        x, y = round(0.03 * width), round(0.03 * height)
        image = image.crop((x, y, width - x, height - y))
    elif change == "brightened":
        image = ImageEnhance.Brightness(image).enhance(1.15)
    image.save(buffer := io.BytesIO(), "JPEG", quality=40 if change == "recompressed" else 85)
    return buffer.getvalue()


def copies(entries: list[Entry], options: argparse.Namespace) -> list[list[str]]:
    chosen = random.Random(0).sample(entries, len(entries) // 5)
    change_of = {entry.name: CHANGES[n % len(CHANGES)] for n, entry in enumerate(chosen)}
    records = [Record(e.name, e.image, e.captions) for e in entries]
    records += [
        Record(f"copy of {e.name}", altered(e, change_of[e.name]), e.captions) for e in chosen
    ]
    shards = built(records, options.out / "copies")
    model = options.model or "timm:resnet18.a1_in1k"
    result = filter_shards(
        shards, selection=options.out / "kept.txt", model=model, drop_similar=True
    )
    with result.scores.open(encoding="utf-8", newline="") as file:
        kept = {row["source"] for row in csv.DictReader(file) if row["decision"] == "kept"}
    # Either of a pair may go. A pair of which both go has lost a photo, as the rest have.
    left = {
        name: (name in kept) + (f"copy of {name}" in kept) for name in (e.name for e in entries)
    }
    rows = [[f"removed at a cosine of {result.similar_above}", "share"]]
    for change in (*CHANGES, None):
        gone = [left[name] < 2 for name, its in change_of.items() if change in (its, None)]
        rows.append([f"{change or 'all'} copies", f"{mean(gone):.1%}"])
    return [*rows, ["the rest", f"{mean(count == 0 for count in left.values()):.2%}"]]


def common_nouns(captions: Sequence[str]) -> Counter[str]:
    """Count the words that WordNet's tagged texts use mostly as nouns."""
    wordnet = nltk_data.corpus("wordnet")

    def uses(word: str, kind: str) -> int:
        return sum(
            lemma.count() for lemma in wordnet.lemmas(wordnet.morphy(word, kind) or word, kind)
        )

    counts = Counter(w for text in captions for w in words.split(text) if words.is_content_word(w))
    common = (word for word, count in counts.items() if count >= 10)
    return Counter({w: counts[w] for w in common if uses(w, "n") > uses(w, "v") + uses(w, "a")})


def nouns(entries: list[Entry], options: argparse.Namespace) -> list[list[str]]:
    generator, counts = random.Random(0), common_nouns([c for e in entries for c in e.captions])
    names, planted, records = [*counts], {}, []
    for entry in entries:
        captions = [words.split(caption) for caption in entry.captions]
        absent = [name for name in names if not any(name in each for each in captions)]
        for number, caption in enumerate(captions):
            places = [at for at, word in enumerate(caption) if word in counts]
            if places and generator.random() < 0.1:
                # Drawn as often as true nouns occur, a planted one does not stand out as rare.
                (noun,) = generator.choices(absent, [counts[name] for name in absent])
                caption[generator.choice(places)] = planted[entry.name, number] = noun
        records.append(Record(entry.name, entry.image, [" ".join(each) for each in captions]))
    shards = built(records, options.out / "nouns")
    run = (
        options.model
        or train(HEAD, {"data.train": shards, "run_dir": options.out / "head"}).run_dir
    )
    rows = [["judged by", "AUROC"]]
    judges: dict[str, int | None] = {"the audit's own folds": None}
    judges |= {} if options.model else {"the head that trained on them": 0}
    for name, folds in judges.items():
        table = audit(shards, options.out / f"audit-{folds}", model=run, folds=folds).table
        scores: dict[bool, list[float]] = {True: [], False: []}
        for row in pq.read_table(table, columns=["key", "word_scores"]).to_pylist():
            for number, pairs in enumerate(row["word_scores"]):
                for word, score in (pair for pair in pairs if pair[0] in counts):
                    scores[planted.get((row["key"], number)) == word].append(score)
        true, false = scores[False], scores[True]
        rows.append([name, f"{mannwhitneyu(true, false).statistic / (len(true) * len(false)):.3f}"])
    return rows


def noise(entries: list[Entry], options: argparse.Namespace) -> list[list[str]]:
    generator = random.Random(0)

    def spoiled(caption: str) -> str:
        if (draw := generator.random()) < options.junk:
            return generator.choice(JUNK).format(generator.randrange(10_000))
        is_swapped = draw < options.junk + options.swapped
        return generator.choice(generator.choice(entries).captions) if is_swapped else caption

    clean = built((Record(e.name, e.image, e.captions) for e in entries), options.out / "clean")
    drawn = [(entry, [*map(spoiled, entry.captions)]) for entry in entries]
    noisy = built((Record(e.name, e.image, texts) for e, texts in drawn), options.out / "noisy")
    true = ((e, [text for text in texts if text in e.captions]) for e, texts in drawn)
    perfect = built((Record(e.name, e.image, t) for e, t in true if t), options.out / "perfect")
    filtered = options.out / "filtered"

    def recalls(shards: Path) -> list[str]:
        keys: dict[str, Any] = {"data.train": shards, "eval.data": options.dev}
        runs = {seed: options.out / f"{shards.name}-{seed}" for seed in (0, 1)}
        results = (train(HEAD, keys | {"run_dir": run, "train.seed": s}) for s, run in runs.items())
        scores = [result.history[-1]["eval/text_to_image_r10"] for result in results]
        return [shards.name, *(f"{score:.1%}" for score in (*scores, mean(scores)))]

    rows = [["shards", "seed 0", "seed 1", "mean R@10"], recalls(clean), recalls(noisy)]
    found = audit(noisy, options.out / "audit", model=options.out / "noisy-0").findings
    wanted = ("file-name", "url", "markup", "boilerplate", "poor fit")
    flags = " ".join(each["flag"] for each in found if each["name"] in wanted and each["count"])
    print(f"The audit suggests: {flags}", file=sys.stderr)
    cli.run(
        ["shards", "filter", str(noisy), "--out", str(filtered), "--overwrite", *shlex.split(flags)]
    )
    return [*rows, recalls(filtered), recalls(perfect)]


def measure(options: argparse.Namespace) -> None:
    if options.trial == "noise" and not options.dev:
        raise InputError("noise needs --dev DATA, the clean data to score on.")
    entries = [entry for entry in EvalDataset(options.data).entries if entry.captions]
    trial = {"copies": copies, "nouns": nouns, "noise": noise}[options.trial]
    print(tables.markdown(trial(entries, options)), end="")


if __name__ == "__main__":
    parser = script_parser(__doc__)
    add = parser.add_argument
    add("trial", choices=("copies", "nouns", "noise"))
    add("data", metavar="DATA", help="captioned shards")
    add("--out", type=Path, required=True, metavar="DIR", help="a folder for the shards and runs")
    add("--dev", metavar="DATA", help="for noise, the clean data to score on")
    add("--model", metavar="MODEL", help="for copies and nouns, another model")
    add("--swapped", type=float, default=0.3, metavar="SHARE", help="for noise (default: 0.3)")
    add("--junk", type=float, default=0.1, metavar="SHARE", help="for noise (default: 0.1)")
    sys.exit(run_script(parser, measure))
