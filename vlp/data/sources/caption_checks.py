"""Notice captions that are no sentences, but the names of files or raw JSON."""

from collections import Counter

from vlp.data.sources.cells import holds_image, parsed
from vlp.data.sources.records import Record, Rows
from vlp.errors import clipped, option
from vlp.utils import console

_MOST_WORDS_IN_A_NAME = 2


def fault_of(caption: str, image_name: str) -> str | None:
    """Return what a caption is if it is a file name or raw JSON, or else None."""
    if caption[-1] in "]}":
        return "raw JSON" if parsed(caption) is not caption else None
    if "." in caption[-5:-3] and holds_image(caption):
        is_short = len(caption.split()) <= _MOST_WORDS_IN_A_NAME
        return "file name" if is_short or image_name.endswith(caption) else None
    return None


def checked(rows: Rows, source: object, faults: Counter[str]) -> Rows:
    """Pass the rows on and count their doubtful captions in `faults`. Warn of those at the end."""
    examples: dict[str, str] = {}
    try:
        for row in rows:
            if isinstance(row, Record):
                for caption in row.captions:
                    if fault := fault_of(caption, row.name):
                        faults[fault] += 1
                        examples.setdefault(fault, caption)
            yield row
    except GeneratorExit:  # A preview stops early.
        pass
    for fault, count in faults.items():
        what = "raw JSON" if fault == "raw JSON" else "only a file name"
        console.warn(
            f"Captions of {source} that are {what}: {count:,}, such as "
            f"'{clipped(examples[fault])}'. They are kept. In a table, {option('caption_column')} "
            "chooses another column, or by a path such as COLUMN.0 a part of one."
        )
