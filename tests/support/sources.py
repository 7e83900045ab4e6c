"""Write small tables, and read any source back as evaluation does."""

import csv
import io
import json

import pytest

from vlp import InputError
from vlp.data.sources import SourceOptions
from vlp.data.sources.eval_dataset import EvalDataset


def csv_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(path, **options):
    return EvalDataset(str(path), SourceOptions(**options))


def captions(path, **options):
    examples = read(path, **options)
    assert examples.rejections == []
    return {entry.name: entry.captions for entry in examples.entries}


def rejected(path, **options):
    return [(row.line, row.reason) for row in read(path, **options).rejections]


def refusal(path, **options):
    with pytest.raises(InputError) as error:
        read(path, **options)
    return str(error.value)
