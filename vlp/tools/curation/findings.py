"""An audit's findings, each with its count, some examples and the filter's flag for it."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from vlp.tools.curation import caption_kinds
from vlp.tools.curation.survey import Survey
from vlp.utils import rng

SHOWN = 12
TINY_SIDE = 64
EXTREME_ASPECT = 3
_LEAST_REPEATS, _REPEATED_SHARE = 10, 0.001
_JUNK_TITLES = {
    "file-name": "Captions that are file names",
    "url": "Captions with a URL",
    "markup": "Captions with markup",
    "boilerplate": "Captions that are boilerplate",
}


@dataclass
class Finding:
    """One kind of fault, with a flag on each sample or each caption that has it."""

    name: str
    title: str
    flag: str
    flags: np.ndarray
    of_captions: bool = False
    advice: str = ""
    badness: np.ndarray | None = None
    """With this, the examples are the worst, and otherwise a seeded choice."""
    rows: list[list[int]] = field(default_factory=list)
    """Examples that stand together, as the samples of a group do."""

    @property
    def count(self) -> int:
        """How many samples or captions have the fault."""
        return int(self.flags.sum())

    def examples(self) -> list[int]:
        """Return the numbers of a few of them."""
        numbers = np.flatnonzero(self.flags)
        if self.badness is not None:
            return numbers[np.argsort(-self.badness[numbers], kind="stable")[:SHOWN]].tolist()
        return numbers[rng.permutation(rng.key(0, self.name), len(numbers))[:SHOWN]].tolist()


def of_captions(survey: Survey) -> tuple[list[Finding], Counter[str]]:
    """Return the findings on the captions' texts, and how many captions are in each script."""
    kinds, scripts = (None, *caption_kinds.JUNK_KINDS), caption_kinds.SCRIPTS
    junk = np.fromiter(
        (kinds.index(caption_kinds.junk_kind(t)) for t in survey.captions()), np.uint8
    )
    script = np.fromiter(
        (scripts.index(caption_kinds.script_of(t)) for t in survey.captions()), np.uint8
    )
    by_script = Counter(
        {name: int(n) for name, n in zip(scripts, np.bincount(script), strict=False) if n}
    )
    findings = [
        Finding(kind, title, f"--drop-junk {kind}", junk == kinds.index(kind), True)
        for kind, title in _JUNK_TITLES.items()
    ]
    most = max(_LEAST_REPEATS, round(_REPEATED_SHARE * len(junk)))
    advice = "In a catalogue, a product's photos rightly share their caption."
    title = f"Captions that occur more than {most:,} times"
    findings.append(
        Finding("repeated", title, f"--max-repeats {most}", survey.repeats > most, True, advice)
    )
    if by_script:
        main = by_script.most_common(1)[0][0]
        is_other = script != scripts.index(main)
        title = f"Captions in another script than {main}"
        findings.append(Finding("other script", title, f"--scripts {main}", is_other, True))
    return findings, by_script


def of_images(survey: Survey) -> list[Finding]:
    """Return the findings on the images' files and pixels."""
    images = survey.images
    is_read = images["width"] > 0
    # A data set of thumbnails is not all faulty.
    side = (
        min(TINY_SIDE, int(np.median(survey.shorter_sides[is_read])) // 2) if is_read.any() else 1
    )
    is_tiny, is_extreme = survey.shorter_sides < side, survey.aspects > EXTREME_ASPECT
    _, firsts, places = np.unique(images["key"], return_index=True, return_inverse=True)
    groups = np.where(is_read, firsts[places], np.arange(len(survey)))
    return [
        Finding("unreadable", "Images that do not decode", "--drop-unreadable", ~is_read),
        Finding(
            "tiny", f"Images with a side under {side} px", f"--min-side {side}", is_tiny & is_read
        ),
        Finding("blank", "Images of one colour", "--drop-blank", images["blank"]),
        Finding(
            "extreme shape",
            f"Images over {EXTREME_ASPECT} times as long as wide",
            f"--max-aspect {EXTREME_ASPECT}",
            is_extreme,
            badness=survey.aspects,
        ),
        of_groups("identical", "Further copies of the same file", "--drop-identical", groups),
    ]


def of_groups(name: str, title: str, flag: str, groups: np.ndarray) -> Finding:
    """Flag all but the first of each group. The examples are the largest groups and some others."""
    sizes = np.bincount(groups)
    firsts = np.flatnonzero(sizes > 1)
    firsts = firsts[rng.permutation(rng.key(0, name), len(firsts))]
    largest = firsts[np.argsort(-sizes[firsts], kind="stable")[: SHOWN // 4]]
    shown = list(dict.fromkeys([*largest, *firsts[:SHOWN]]))[:SHOWN]
    rows = [np.flatnonzero(groups == first)[:4].tolist() for first in shown]
    return Finding(name, title, flag, groups != np.arange(len(groups)), rows=rows)


def shared_with(survey: Survey, other: Survey) -> Iterator[Finding]:
    """Yield what a source has in common with another set, such as its validation split."""
    name = other.blocks.source
    is_shared = np.isin(survey.images["key"], other.images["key"]) & (survey.images["width"] > 0)
    flag = f"--drop-shared {shlex.quote(name)}"
    yield Finding("shared image", f"Files that {name} has too", flag, is_shared)
    advice = "These do no harm where many images rightly have one caption."
    is_same = np.isin(survey.caption_keys, other.caption_keys)
    yield Finding("shared caption", f"Captions that {name} has too", "", is_same, True, advice)
