"""Tables of any file type, as records."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlp.data.images.picture import is_image_name
from vlp.data.limits import BadSample
from vlp.data.sources import cells, columns
from vlp.data.sources.cells import Repeated, Row, at_path, cell_texts, json_safe, plain_text
from vlp.data.sources.columns import Columns, ColumnSurvey
from vlp.data.sources.formats import Replay, Table, replayable
from vlp.data.sources.image_finder import ImageFinder
from vlp.data.sources.records import Record, Rejected, Rows, Source, SourceOptions, tidy_captions
from vlp.data.sources.row_filter import RowFilter, may_hold_splits
from vlp.errors import InputError, abbreviated, option
from vlp.utils import console

_SAMPLE_VALUES = 200


def read_table(
    path: Path | str, table: Table, options: SourceOptions, also: tuple[Path, ...] = ()
) -> Source:
    """Choose a table's columns, and return its rows as a source.

    `also` holds more folders in which its images may be.
    """
    table = replace(table, rows=replayable(table.rows))
    light = Replay(lambda: (r for _, r in table.light_rows or table.rows if isinstance(r, dict)))
    names, samples = _sampled(light, table.names)
    if not samples:
        why = next((f" Line {n}: {row}." for n, row in table.rows if not isinstance(row, dict)), "")
        raise InputError(f"{path} has no rows to read.{why} Check the export that made it.")
    survey = ColumnSurvey(
        path, names, samples, light, ImageFinder(path, options.images, also).finds
    )
    class_names = _by_path(table.class_names or {}, survey)
    try:
        chosen = columns.choose_in(survey, options, class_names)
    except columns.ListsUrls as error:
        raise img2dataset_advice(path, table.img2dataset_format, error) from None
    images = [chosen.image, *chosen.more_images]
    if not options.image_column:
        _note_other_images(survey, chosen)

    row_filter = RowFilter(path, options, lambda name: survey.named(name, "where"), class_names)
    is_filtered = bool(options.split or options.where)
    left_out = row_filter.check(light if is_filtered or any(map(may_hold_splits, names)) else ())
    classes = class_names.get(chosen.label or "")
    reader = _RowReader(chosen, ImageFinder(path, options.images, also), classes, survey, options)

    def records() -> Rows:
        for line, row in table.rows:
            if isinstance(row, BadSample):
                yield Rejected(line, "", row.reason, row.detail)
            elif not is_filtered or row_filter.keeps(row):
                yield from reader.records(row, line)

    source = Source(f"{table.kind}: {chosen.describe()}", records(), classes, left_out=left_out)
    if not (chosen.captions or chosen.template or options.caption_column):
        source.caption_hint = columns.caption_hint(survey, [*images, chosen.label])
    return source


def img2dataset_advice(
    path: Path | str, file_format: str | None, urls: columns.ListsUrls | None = None
) -> InputError:
    """Make the error for a list of URLs, with the command that downloads them."""
    names = [urls.column, urls.caption] if urls else []
    file = str(path)
    first = ""
    if file_format and file.lower().endswith(".gz"):
        file_format += ".gz"
    if any(re.fullmatch(r"column \d+", name or "") for name in names):
        first = "Add a header line that names `url` and `caption`. "
        names = ["url", names[1] and "caption"]
    if not (file_format and Path(path).is_file()):
        first += "Save it as urls.csv, with commas. "
        file = "urls.csv"
        file_format = "csv"
    command = ["img2dataset", "--url_list", file, "--input_format", file_format]
    for flag, name in zip(("--url_col", "--caption_col"), names, strict=False):
        command += [flag, name] if name else []
    # Its default pads each image to a square with a white border.
    command += ["--resize_mode", "keep_ratio"]
    command += ["--output_format", "webdataset", "--output_folder", "shards"]
    return InputError(
        f"{path} lists URLs, and downloading them is img2dataset's job; vlp trains on its output "
        f"as it is. {first}Run:\n{shlex.join(command)}"
    )


def _sampled(rows: Iterable[Row], known: list[str] | None) -> tuple[list[str], list[Row]]:
    """Return all names, and the rows that hold the first values of each, however late they come."""
    names = dict.fromkeys(known or [])
    counts: Counter[str] = Counter()
    full: set[str] = set()
    samples = []
    for row in rows:
        if fresh := row.keys() - full:
            names |= dict.fromkeys(row) if not fresh <= names.keys() else {}
            if filled := [name for name in fresh if cells.is_filled(row[name])]:
                samples.append(row)
                counts.update(filled)
                full.update(name for name in filled if counts[name] >= _SAMPLE_VALUES)
        if known and len(full) == len(names):
            break
    return list(names), samples


def _by_path(class_names: dict[str, list[str]], survey: ColumnSurvey) -> dict[str, list[str]]:
    """Key nested columns' class names by the paths with `*` that the survey gives them."""
    starred = {leaf.replace(".*", ""): leaf for leaf in survey.nested}
    return {starred.get(name, name): classes for name, classes in class_names.items()}


def _note_other_images(survey: ColumnSurvey, chosen: Columns) -> None:
    used = [chosen.image, *chosen.more_images, *chosen.captions]
    others = survey.mostly((name for name in survey.names if name not in used), cells.holds_image)
    if others := survey.finding_images(others):
        console.warn(
            f"The images in {abbreviated(others)} are not read. To add them, list the columns in "
            f"{option('image_column')}, with commas."
        )


class _RowReader:
    """Turns each row into a record, or a rejection, for each of its images."""

    def __init__(
        self,
        chosen: Columns,
        finder: ImageFinder,
        classes: list[str] | None,
        survey: ColumnSurvey,
        options: SourceOptions,
    ) -> None:
        self.chosen = chosen
        self.finder = finder
        self.classes = classes
        self.image_columns = [chosen.image, *chosen.more_images]
        self.used = {*self.image_columns, chosen.label, *chosen.captions} - {chosen.group}
        # The bytes at the end of a path must not be stored again with the cell around them.
        embedded = survey.mostly(self.image_columns, cells.is_embedded)
        self.used |= {column.partition(".")[0] for column in embedded}
        self.has_captions = bool(chosen.captions or chosen.template)
        self.needs_label = bool(options.label_column) or not self.has_captions
        lists = [cells.cell_labels(value) or [] for value in survey.values[chosen.label or ""]]
        self.is_multi_hot = (
            not classes
            and len({*map(len, lists)}) == 1
            and len(lists[0]) > 2
            and all(mark in (0, 1) for marks in lists for mark in marks)
        )

    def records(self, row: Row, line: int) -> Iterator[Record | Rejected]:
        typed = []
        try:
            typed = self._images(row)
            captions = self._captions(row)
            label, labels = self._labels(row) if self.chosen.label else (None, None)
        except BadSample as problem:
            name = next((each for each in typed if isinstance(each, str)), "")
            yield Rejected(line, name, problem.reason, problem.detail)
            return
        extras = {name: json_safe(value) for name, value in row.items() if name not in self.used}
        if group := self.chosen.group:
            extras[group] = json_safe(at_path(row, group))
        if labels is not None:
            extras["labels"] = labels
        for each in typed:
            try:
                name, image = self.finder.find(each) if isinstance(each, str) else each
            except BadSample as problem:
                yield Rejected(line, each, problem.reason, problem.detail)
            else:
                name = name or f"row {line}"
                yield Record(name, image, [*captions], label, {**extras}, line, labels=labels or ())

    def _images(self, row: Row) -> list[Any]:
        """Return each image's name as it was typed, or its name and its bytes."""
        cell = row.get(self.chosen.image)
        is_one_name = type(cell) is str and cell.count(".") == 1 and is_image_name(cell)
        if is_one_name and not self.chosen.more_images:  # Nearly every row is like this.
            return [cell]
        images: list[Any] = []
        for column in self.image_columns:
            cell = at_path(row, column)
            if isinstance(cell, Repeated):
                raise BadSample("repeated key", f"'{column}' is there twice; give each its own row")
            for item in cells.flattened(cell):
                item = cells.parsed(item)
                data, name = (
                    (item.get("bytes"), item.get("path")) if type(item) is dict else [item] * 2
                )
                if isinstance(data, bytes):
                    images.append((name if isinstance(name, str) else "", data))
                else:
                    images += self._names_in(plain_text(name))
        return images or [""] if len(images) < 2 else list(dict.fromkeys(images))

    def _names_in(self, text: str) -> list[str]:
        names = cells.split_image_names(text)
        if len(names) == 1 and ("|" in text or ";" in text) and not cells.holds_image(text):
            names = [part for part in re.split("[|;]", text) if part.strip()]  # These are ids.
        # One file may have the whole name. An absolute path must not be found by its last part.
        if len(names) > 1 and (os.path.isfile(text) or not re.match(r"[/\\]|\w+:", text)):
            with suppress(BadSample):
                self.finder.find(text)
                return [text]
        return names

    def _captions(self, row: Row) -> list[str]:
        if template := self.chosen.template:
            texts = (cell_texts(at_path(row, column)) if column else [] for _, column in template)
            values = [", ".join(filter(None, each)).strip() for each in texts]
            joined = "".join(text + v for (text, _), v in zip(template, values, strict=True))
            captions = tidy_captions([re.sub(" +", " ", joined)] if any(values) else [])
        else:
            columns = self.chosen.captions
            captions = tidy_captions(t for name in columns for t in cell_texts(at_path(row, name)))
        if self.has_captions and not captions:
            raise BadSample("no caption")
        return captions

    def _labels(self, row: Row) -> tuple[str | None, list[str] | None]:
        """Return a row's label if it has just one, and its labels if its cell is a list."""
        cell = at_path(row, self.chosen.label or "")
        if (values := cells.cell_labels(cell)) is None:
            label = self._label(cell)
            if label is None and self.needs_label:
                raise BadSample("no label")
            return label, None
        if self.is_multi_hot:
            values = [number for number, mark in enumerate(values) if mark]
        labels = list(dict.fromkeys(x for x in map(self._label, values) if x is not None))
        return (labels[0] if len(labels) == 1 else None), labels

    def _label(self, value: object) -> str | None:
        if self.classes and isinstance(value, int):
            return self.classes[value] if 0 <= value < len(self.classes) else None
        return next(iter(tidy_captions([plain_text(value)])), None)
