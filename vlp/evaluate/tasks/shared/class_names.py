"""Turn a data set's labels, which may be numbers or WordNet ids, into class names."""

import re
import unicodedata
from contextlib import suppress

from vlp.data.labels import name_lines
from vlp.data.labels.class_names import (
    IMAGENET,
    imagenet_names,
    name_readings,
    plain_class_name,
    spoken_names,
)
from vlp.data.labels.name_lines import Names
from vlp.data.shards.side_files import CLASS_NAMES_FILE
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import InputError, abbreviated, option
from vlp.utils import console

_WORDNET_ID = re.compile(r"n\d{8}")


def _spoken(names: dict[str, str]) -> dict[str, str]:
    return dict(zip(names, spoken_names(names.values()), strict=True))


def _key(label: str) -> int | str:
    return int(label) if label.isdecimal() else unicodedata.normalize("NFC", label)


def class_names(examples: EvalDataset, file: str | None) -> dict[str, str] | None:
    """Return each label's class name, in order, or None if the labels are unnamed numbers."""
    return names_of(examples.classes, examples.used_classes, examples, file)


def names_of(
    labels: list[str], present: set[str], examples: EvalDataset, file: str | None
) -> dict[str, str] | None:
    """Return the class name of each of `labels`, or None if they are unnamed numbers.

    `present` holds the labels that some image has, and `file` is a file of class names.
    """
    numbered = all(label.isdecimal() for label in labels)
    if numbered:
        labels = sorted(labels, key=int)
    # The classnames.txt of shards has already given the labels, even where those are numbers.
    are_listed = bool(examples.shard_urls and examples.listed_classes)
    nearby = None if are_listed else examples.beside(CLASS_NAMES_FILE)
    if file is None and numbered and nearby:
        console.note(f"The class names come from {nearby}.")
        file = str(nearby)
    spans_imagenet = numbered and (int(labels[0]), int(labels[-1])) == (0, 999)
    if file is None and spans_imagenet and labels[0] in present:
        console.warn(
            f"Classes 0 to 999 are taken to be ImageNet's. {option('classnames')} gives other "
            "names."
        )
        file = IMAGENET
    if all(map(_WORDNET_ID.fullmatch, labels)) and file in (None, IMAGENET):
        return _of_wordnet_ids(labels, examples.source)
    if file is not None:
        used = [label for label in labels if label in present] if numbered else labels
        return _from_file(labels, used, examples, file)
    if numbered and not are_listed:
        return None
    names = _without_columns(labels) if are_listed and not numbered else labels
    return _spoken(dict(zip(labels, names, strict=True)))


def _without_columns(lines: list[str]) -> list[str]:
    """Return the names in the lines of shards' classnames.txt, which may hold numbers too."""
    with suppress(InputError):
        names, *_ = name_lines.readings([*map(plain_class_name, lines)], CLASS_NAMES_FILE)
        if len(names) == len(lines):
            return list(names.values()) if isinstance(names, dict) else names
    return lines


def _from_file(
    labels: list[str], used: list[str], examples: EvalDataset, file: str
) -> dict[str, str]:
    """Name the labels by the reading of `file` that fits them."""
    readings = name_readings(file, examples.encoding)
    keyed = [
        {_key(label): name for label, name in _spoken(names).items()}
        for names in readings
        if isinstance(names, dict)
    ]
    fitting = [
        {label: names[_key(label)] for label in used}
        for names in keyed
        if all(_key(label) in names for label in used)
    ]
    if any(names != fitting[0] for names in fitting):
        raise InputError(
            f"{file} has several columns that could hold the labels of {examples.source}. "
            "Keep one of them."
        )
    if fitting:
        return fitting[0]
    if by_spelling := _by_spelling(labels, readings[0]):
        return by_spelling
    unnamed = [label for label in used if keyed and _key(label) not in keyed[0]]
    # Numbers that are none of the labels are counts, and the names then go by their order.
    if isinstance(readings[0], list) or unnamed == used:
        for names in readings:
            if isinstance(names, list) and (
                by_label := _in_order(labels, used, spoken_names(names), file == IMAGENET)
            ):
                _check_order(by_label, file)
                return by_label
    if isinstance(readings[0], dict):
        raise InputError(
            f"{file} has no name for the classes {abbreviated(unnamed)}. Its labels are "
            f"{abbreviated(readings[0])}. Mend those, or give just the names, in the labels' order."
        )
    raise InputError(
        f"{file} has {len(readings[0]):,} names, and {examples.source} has {len(used):,} classes. "
        f"Give one for each: {abbreviated(used)}."
    )


def _by_spelling(labels: list[str], names: Names) -> dict[str, str] | None:
    """Pair labels with the names that spell them, if every label is such a name."""
    is_keyed = isinstance(names, dict)
    texts = list(names.values()) if isinstance(names, dict) else names
    if all(label.isdecimal() for label in labels) or not (is_keyed or len(texts) == len(labels)):
        return None
    spoken = spoken_names(texts)
    by_spelling = {
        spelling.casefold(): text
        for text, name in zip(texts, spoken, strict=True)
        for spelling in (text, name)
    }
    paired = {
        label: by_spelling.get(label.casefold(), by_spelling.get(words.casefold()))
        for label, words in zip(labels, spoken_names(labels), strict=True)
    }
    named = {label: name for label, name in paired.items() if name is not None}
    return _spoken(named) if len(named) == len(labels) else None


def _in_order(
    labels: list[str], used: list[str], names: list[str], may_be_subset: bool
) -> dict[str, str] | None:
    """Pair a plain list of names with the labels, or return None if their counts do not fit."""
    if all(label.isdecimal() for label in labels):
        if may_be_subset and int(used[-1]) < len(names):
            if int(used[-1]) <= len(used) < len(names):
                console.warn(
                    f"The {len(used)} classes are taken to be ImageNet's first. A subset that is "
                    "numbered anew, as ImageNet-A may be, needs its own "
                    f"{option('classnames', 'FILE')}."
                )
            return {label: names[int(label)] for label in used}
        # The list may name every number up to the last label, from 0 or from 1.
        first = int(labels[-1]) + 1 - len(names)
        if first in (0, 1) and first <= int(used[0]):
            spelled = {int(label): label for label in labels}
            return {spelled.get(n, str(n)): name for n, name in enumerate(names, first)}
        fitting = [each for each in (labels, used) if len(each) == len(names)]
        return dict(zip(fitting[0], names, strict=True)) if fitting else None
    if len(labels) < len(names) == 1000 and set(labels) <= imagenet_names().keys():
        by_id = dict(zip(imagenet_names(), names, strict=True))
        return {label: by_id[label] for label in labels}
    if may_be_subset or len(labels) != len(names):
        return None
    return dict(zip(labels, names, strict=True))


def _check_order(names: dict[str, str], file: str) -> None:
    """Show how a plain list of names was paired with the labels, and refuse a clear mismatch."""
    spoken = {k: name.casefold() for k, name in zip(names, spoken_names(names), strict=True)}
    words = {word for word in spoken.values() if word and not word.isdecimal()}
    for label, name in names.items():
        synonyms = {part.strip() for part in re.split("[,;:]", name.casefold())}
        if synonyms & words and spoken[label] not in synonyms:
            raise InputError(
                f"By its order, {file} names the class {label} '{name}', which is another class. "
                "Sort it as the labels are, or begin each line with its label and a tab."
            )
    changed = {label: name for label, name in names.items() if name.casefold() != spoken[label]}
    if pairs := [f"{label} is '{name[:60]}'" for label, name in changed.items()]:
        console.note(f"By the order of {file}, {abbreviated(pairs)}.")


def _of_wordnet_ids(labels: list[str], source: str) -> dict[str, str]:
    from timm.data import ImageNetInfo

    names = {}
    others = ImageNetInfo("imagenet-21k").label_descriptions(as_dict=True)
    for label in labels:
        if label not in imagenet_names() and label not in others:
            raise InputError(
                f"{source} has the unknown WordNet id {label}. Give {option('classnames')}."
            )
        names[label] = imagenet_names().get(label) or others[label].partition(",")[0]
    return names
