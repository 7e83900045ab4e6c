"""`audit`: look a data set over, and write what is wrong with it as a page and a table."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from vlp.data.shards.side_files import SPLIT_FOLDERS
from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import InputError, option, redacted
from vlp.evaluate.features.extractor import Extractor, account
from vlp.inference import LoadOptions, Model, ModelLike
from vlp.models.imports import module_names
from vlp.tools import page, parquet
from vlp.tools.curation import audit_page, findings, near_copies
from vlp.tools.curation.findings import Finding
from vlp.tools.curation.judge import LEAST_CAPTIONS_FOR_FOLDS, Judge, Judgement
from vlp.tools.curation.survey import Survey
from vlp.tools.scan import Scan, ScanOptions, ScanResult, split_options, with_source
from vlp.utils import console, host, scratch
from vlp.utils.arguments import check_share

KIND, VERSION = "vlp-audit", 1
PAGE_FILE, TABLE_FILE = "audit.html", "audit.parquet"
_WORST_SHARE = 0.1
_ROWS = 8192
_Path = str | os.PathLike[str]


class AuditResult(ScanResult):
    """What an audit found, and where it wrote the details."""

    page: Path
    table: Path
    captions: int
    findings: list[dict[str, Any]]
    """Each has a `name`, a `title`, the `count` of what it is `of`, and the filter's `flag`."""
    similar_above: float | None = None
    """The cosine from which two images were taken for near copies."""
    folds: int = 0
    """How many heads were fitted to score the captions, in the model's place."""


@host.library_call()
def audit(
    shards: _Path,
    out: _Path,
    *,
    model: ModelLike | None = None,
    against: _Path | None = None,
    folds: int | None = None,
    similar_above: float | None = None,
    **options: Unpack[ScanOptions],
) -> AuditResult:
    """Find the faults of a data set, and write `audit.html` and `audit.parquet`.

    Args:
        shards: Shards, or any source that `build_shards` reads. They are never changed.
        out: The folder for the page and the table.
        model: Any model finds near copies, and judges how well the captions and their words fit.
        against: Another set, to find what the two share. By default, the other half of a split.
        folds: Judge by so many heads on the model's tower, each fitted without its own fold.
        similar_above: The cosine of near copies. By default it is found from altered copies.
        options: The keywords of `vlp.load`, and those that say how to read `shards`.
    """
    loading, reading = split_options(options)
    if similar_above is not None:
        check_share("similar_above", similar_above)
    for name, value in {"folds": folds, "similar_above": similar_above}.items():
        if value and model is None:
            raise InputError(f"{option(name)} needs a model. Add {option('model', 'MODEL')}.")
    folder = Path(out).expanduser()
    _check_out(folder)
    source, other = os.fspath(shards), against and os.fspath(against)
    if not reading.split:
        source, other = _splits(source, against)
    if other:
        console.note(f"Auditing {source}, beside {other}")

    def work(extractor: Extractor | None, blocks: Blocks) -> AuditResult:
        with ExitStack() as stack:
            second = Survey(stack.enter_context(Blocks(other))) if other else None
            spool = stack.enter_context(scratch.Folder()).path / "judgements"
            checked = Audit(Survey(blocks), second, spool)
            if extractor:
                checked.by_model(
                    extractor, _model_flags(extractor.model, loading), folds, similar_above
                )
            return checked.write(folder)

    return with_source(model, loading, source, reading, work)


def _model_flags(model: Model, loading: LoadOptions) -> str:
    """Return the flags with which the filter loads this very model."""
    words = ["--model", model.name]
    for name in ("image_size", "arch"):
        words += [f"--{name.replace('_', '-')}", str(value)] if (value := loading.get(name)) else []
    for module in module_names(loading.get("allow_import", ())):
        words += ["--allow-import", module]
    return shlex.join(words)


def _check_out(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{option('out', folder)} is a file. Name a folder.")
    page.check_out(folder / PAGE_FILE)
    if (table := folder / TABLE_FILE).exists() and not parquet.is_of_kind(table, KIND):
        raise InputError(f"{table} exists, and is no earlier audit. Name another folder.")


def _splits(source: str, against: _Path | None) -> tuple[str, str | None]:
    """Return what to audit, and what to hold it against. A split build's root gives both."""
    path = Path(source).expanduser()
    train, val = (path / name for name in SPLIT_FOLDERS)
    if all(any(each.glob("*.tar")) for each in (train, val)):
        return str(train), os.fspath(against or val)
    sibling = path.with_name(SPLIT_FOLDERS[1]) if path.name == SPLIT_FOLDERS[0] else None
    if against is None and sibling and any(sibling.glob("*.tar")):
        return source, str(sibling)
    return source, os.fspath(against) if against else None


class Audit:
    """The findings on one source. A model's judgements wait in the file `spool`."""

    def __init__(self, survey: Survey, other: Survey | None, spool: Path) -> None:
        self.survey, self.other, self._spool = survey, other, spool
        self.findings, self.scripts = findings.of_captions(survey)
        self.findings += findings.of_images(survey)
        self.findings += findings.shared_with(survey, other) if other else []
        self.facts: dict[str, Any] = {"encoded_images": 0}
        self.notes: list[str] = []
        self.groups: np.ndarray | None = None
        self.scores = np.full(len(survey.owners), np.nan)
        spool.touch()
        if not len(survey.owners):
            self._note(f"{survey.blocks.source} has no captions, so only its images are audited.")

    def _note(self, text: str) -> None:
        console.note(text)
        self.notes.append(text)

    def by_model(
        self, extractor: Extractor, named: str, folds: int | None, threshold: float | None
    ) -> None:
        """Add the near copies, and how well the captions fit. `named` is the model's flags."""
        survey, model = self.survey, extractor.model
        scans = [Scan(extractor, each.blocks) for each in (survey, self.other) if each]
        given = f" --similar-above {threshold:g}" if threshold else ""
        groups, threshold = near_copies.find(scans, threshold)
        self.groups = groups[: len(survey)]
        flag = f"{named} --drop-similar{given}"
        self.findings.append(
            findings.of_groups("near copy", "Near copies of another image", flag, self.groups)
        )
        if other := self.other:
            source = other.blocks.source
            flag = f"{named} --drop-near {shlex.quote(source)} --near-above auto{given}"
            crosses = np.isin(self.groups, groups[len(survey) :])
            firsts = np.unique(self.groups[crosses])[: findings.SHOWN]
            rows = [[int(first), int(np.flatnonzero(groups == first)[-1])] for first in firsts]
            title = f"Near copies of an image of {source}"
            self.findings.append(
                Finding("near copy in the other set", title, flag, crosses, rows=rows)
            )
        self.facts["similar_above"] = threshold
        reads_texts = model.network.head or model.network.joint or folds
        if len(survey.owners) >= (1 if reads_texts else LEAST_CAPTIONS_FOR_FOLDS):
            if reads_texts or folds is None:
                self._judge(Judge(scans[0], survey, folds, self.groups), named)
        elif len(survey.owners):
            self._note(
                "The captions are too few to fit a head on. A pair or a head can judge them."
            )
        self.facts["encoded_images"] = extractor.encoded

    def _judge(self, judge: Judge, named: str) -> None:
        survey = self.survey
        lowest, omits = np.zeros(len(self.scores)), np.zeros(len(survey), bool)
        with self._spool.open("w") as spool:
            for each in judge(by_word=True):
                at = survey.captions_of(each.number)
                self.scores[at], omits[each.number] = each.scores, bool(each.omitted)
                lowest[at] = [min(own.values(), default=0) for own in each.doubts()] or 0
                print(json.dumps([each.number, each.word_scores, each.omitted]), file=spool)
        # A head's score is below 0 where a caption fits worse than one of the prior's words would.
        is_head = judge.folds or not judge.scan.extractor.model.network.joint
        is_poor = self.scores <= (0 if is_head else np.nanquantile(self.scores, _WORST_SHARE))
        title = (
            "Captions that do not fit their image"
            if is_head
            else "The tenth of captions that fit worst"
        )
        several = " --by-caption" if len(self.scores) > len(survey) else ""
        folds = f" --folds {judge.folds}" if judge.folds else ""
        flag = f"{named}{folds} --keep {max(0.01, 1 - is_poor.mean()):.2f}{several}"
        self.findings.append(Finding("poor fit", title, flag, is_poor, True, badness=-self.scores))
        if judge.head:
            advice = "The marked words are far less likely for this image than for others."
            title = "Other captions with a word that the image does not support"
            is_odd = (lowest < 0) & ~is_poor
            self.findings.append(
                Finding("unsupported word", title, "", is_odd, True, advice, -lowest)
            )
            advice = "The head expects these words, and none of the captions has them."
            self.findings.append(
                Finding("omitted word", "Captions that omit a word", "", omits, False, advice)
            )
        self.facts["folds"] = judge.folds
        self.notes += [judge.caveat] if judge.caveat else []

    def judged(self) -> Iterator[Judgement]:
        """Yield every sample, with what the model made of it if anything."""
        with self._spool.open() as spool:
            lines = map(json.loads, spool)
            waiting = next(lines, None)
            for number, entry in enumerate(self.survey.entries()):
                details: list[Any] = [[], []]
                if waiting and waiting[0] == number:
                    details, waiting = waiting[1:], next(lines, None)
                scores = self.scores[self.survey.captions_of(number)].tolist()
                yield Judgement(number, entry, scores, *details)

    def write(self, folder: Path) -> AuditResult:
        """Write the table and the page."""
        survey = self.survey
        listed = [
            {"name": f.name, "title": f.title, "count": f.count, "flag": f.flag or None}
            | {"of": "captions" if f.of_captions else "samples"}
            for f in self.findings
        ]
        self._write_table(folder / TABLE_FILE)
        audit_page.write(folder / PAGE_FILE, self)
        return AuditResult(
            **account(survey.blocks.source, len(survey), survey.blocks.rejections),
            **self.facts,
            page=str(folder / PAGE_FILE),
            table=str(folder / TABLE_FILE),
            captions=len(survey.owners),
            findings=redacted(listed),
        )

    def _write_table(self, path: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        texts = pa.list_(pa.string())
        columns = {"key": pa.string(), "width": pa.int32(), "height": pa.int32(), "findings": texts}
        columns |= {
            "copy_group": pa.int64(),
            "captions": texts,
            "caption_findings": pa.list_(texts),
        }
        columns |= {"caption_scores": pa.list_(pa.float32())}
        columns |= {"word_scores": pa.list_(pa.map_(pa.string(), pa.float32()))}
        columns |= {"unsupported_words": pa.list_(texts), "omitted_words": texts}
        schema = pa.schema(columns, {KIND: json.dumps({"version": VERSION, **self.facts})})
        sizes = None if self.groups is None else np.bincount(self.groups)
        rows = (self._row(each, sizes) for each in self.judged())
        with scratch.output(path) as partial, pq.ParquetWriter(partial, schema) as writer:
            while part := list(islice(rows, _ROWS)):
                writer.write_table(pa.Table.from_pylist(part, schema))

    def _row(self, each: Judgement, sizes: np.ndarray | None) -> dict[str, Any]:
        number, survey = each.number, self.survey
        at = range(survey.starts[number], survey.starts[number + 1])
        by_caption = [[f.name for f in self.findings if f.of_captions and f.flags[n]] for n in at]
        own = [f.name for f in self.findings if not f.of_captions and f.flags[number]]
        group = None if self.groups is None else int(self.groups[number])
        return {
            "key": parquet.utf8(each.entry.name),
            "width": survey.images["width"][number] or None,
            "height": survey.images["height"][number] or None,
            "findings": list(
                dict.fromkeys([*own, *(name for names in by_caption for name in names)])
            ),
            "copy_group": group if sizes is not None and sizes[group] > 1 else None,
            "captions": [*map(parquet.utf8, each.entry.captions)],
            "caption_findings": by_caption,
            "caption_scores": None if np.isnan(each.scores).all() else each.scores,
            "word_scores": [list(own.items()) for own in each.word_scores] or None,
            "unsupported_words": [*map(list, each.doubts())] or None,
            "omitted_words": each.omitted if each.word_scores else None,
        }
