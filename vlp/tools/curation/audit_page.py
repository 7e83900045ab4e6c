"""The page of an audit: its findings with their pictures, and the counts of captions and words."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import regex

from vlp.errors import clipped, redacted
from vlp.tools import page
from vlp.tools.curation.findings import Finding
from vlp.tools.curation.judge import Judgement
from vlp.tools.curation.survey import Survey, count_words
from vlp.utils import rng

if TYPE_CHECKING:
    from vlp.tools.auditing import Audit

_LISTED = 15
_RARE_WORDS = 60
_LONGEST_CAPTION = 240
_PICTURE_SIDE = 192


def write(path: Path, audit: "Audit") -> None:
    """Write the page. It shows only the findings that occur, and names the others."""
    survey = audit.survey
    present = [finding for finding in audit.findings if finding.count]
    places = [_places(finding, survey) for finding in present]
    wanted = {sample for rows in places for row in rows for sample, _ in row}
    judged = {each.number: each for each in audit.judged() if each.number in wanted}
    others = (
        audit.other.at(n - len(survey) for n in wanted if n >= len(survey)) if audit.other else {}
    )
    judged |= {len(survey) + n: Judgement(n, entry, [], [], []) for n, entry in others.items()}
    pictures = {n: page.thumbnail(each.entry, _PICTURE_SIDE) for n, each in judged.items()}
    sections = [
        {
            "finding": finding,
            "share": finding.count / len(finding.flags),
            "rows": [
                [_shown(finding, judged[n], at) | {"url": pictures[n]} for n, at in row]
                for row in rows
            ],
        }
        for finding, rows in zip(present, places, strict=True)
    ]
    counts = count_words(survey.captions())
    once = sorted(word for word, count in counts.items() if count == 1)
    page.write(
        path,
        "audit.html",
        source=redacted(survey.blocks.source),
        samples=len(survey),
        captions=len(survey.owners),
        rejected=len(survey.blocks.rejections),
        sections=sections,
        absent=[finding.title for finding in audit.findings if not finding.count],
        notes=audit.notes,
        facts=audit.facts,
        commonest=_commonest(survey),
        scripts=audit.scripts.most_common(),
        words=counts.most_common(_LISTED),
        distinct=len(counts),
        once=len(once),
        rare=[
            clipped(once[n], 30)
            for n in rng.permutation(rng.key(0, "rare"), len(once))[:_RARE_WORDS]
        ],
    )


def _places(finding: Finding, survey: Survey) -> list[list[tuple[int, int]]]:
    """Return the examples in rows, each as a sample and the place of one of its captions."""
    if finding.rows:
        return [[(sample, 0) for sample in row] for row in finding.rows]
    if not finding.of_captions:
        return [[(sample, 0)] for sample in finding.examples()]
    owners = survey.owners
    return [[(int(owners[n]), n - int(survey.starts[owners[n]]))] for n in finding.examples()]


def _shown(finding: Finding, sample: Judgement, at: int) -> dict[str, Any]:
    caption = clipped(sample.entry.captions[at], _LONGEST_CAPTION) if sample.entry.captions else ""
    is_about_fit = finding.name in ("poor fit", "unsupported word")
    odd = [*sample.doubts()[at]] if is_about_fit and sample.word_scores else []
    whole_word = r"(?i)(?<![\p{Latin}\p{Cyrillic}])(\L<odd>)(?![\p{Latin}\p{Cyrillic}])"
    pieces = regex.split(whole_word, caption, odd=odd) if odd else [caption]
    return {
        "name": clipped(sample.entry.name, 24),
        "pieces": [(piece, bool(number % 2)) for number, piece in enumerate(pieces)],
        "score": sample.scores[at] if is_about_fit else None,
        "omitted": sample.omitted if finding.name == "omitted word" else [],
    }


def _commonest(survey: Survey) -> list[tuple[str, int]]:
    _, firsts, counts = np.unique(survey.caption_keys, return_index=True, return_counts=True)
    order = np.lexsort([firsts, -counts])[:_LISTED]
    wanted = {int(firsts[n]): int(counts[n]) for n in order if counts[n] > 1}
    texts = {n: text for n, text in enumerate(survey.captions()) if n in wanted}
    return [(clipped(texts[number], 120), count) for number, count in wanted.items()]
