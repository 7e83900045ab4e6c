"""Turn a data set's labels, which may be numbers or WordNet ids, into class names."""

import re
import unicodedata

from vlp.data.labels.class_names import IMAGENET, imagenet_names, plain_class_name, read_names
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import InputError, abbreviated, option
from vlp.utils import console

_WORDNET_ID = re.compile(r"n\d{8}")


def _spoken(label: str) -> str:
    return plain_class_name(label).replace("_", " ")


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
    if file is None and numbered and (nearby := examples.beside("classnames.txt")):
        console.note(f"The class names come from {nearby}.")
        file = str(nearby)
    if file is None and numbered and [*map(int, labels)] == [*range(1000)] and labels[0] in present:
        console.warn(
            f"Classes 0 to 999 are taken to be ImageNet's. {option('classnames')} gives other "
            "names."
        )
        file = IMAGENET
    if all(map(_WORDNET_ID.fullmatch, labels)) and file in (None, IMAGENET):
        return _of_wordnet_ids(labels, examples.source)
    if file is None:
        return None if numbered else {label: _spoken(label) for label in labels}

    names = read_names(file)
    used = [label for label in labels if label in present] if numbered else labels
    if isinstance(names, dict):
        by_key = {_key(label): name for label, name in names.items()}
        if unnamed := [label for label in used if _key(label) not in by_key]:
            raise InputError(
                f"{file} has no name for the classes {abbreviated(unnamed)}. Add them."
            )
        return {label: _spoken(by_key[_key(label)]) for label in used}
    if by_label := _in_order(labels, used, [_spoken(name) for name in names], file == IMAGENET):
        _check_order(by_label, file)
        return by_label
    raise InputError(
        f"{file} has {len(names):,} names, and {examples.source} has {len(used):,} classes. Give "
        f"one for each: {abbreviated(used)}."
    )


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
        from_one = labels[1:] if int(labels[0]) == 0 and labels[0] not in used else labels
        fitting = [each for each in (labels, from_one, used) if len(each) == len(names)]
        return dict(zip(fitting[0], names, strict=True)) if fitting else None
    if len(labels) < len(names) == 1000 and set(labels) <= imagenet_names().keys():
        by_id = dict(zip(imagenet_names(), names, strict=True))
        return {label: by_id[label] for label in labels}
    if may_be_subset or len(labels) != len(names):
        return None
    by_spelling = {name.casefold(): name for name in names}
    if sorted(by_spelling) == sorted(_spoken(label).casefold() for label in labels):
        return {label: by_spelling[_spoken(label).casefold()] for label in labels}
    return dict(zip(labels, names, strict=True))


def _check_order(names: dict[str, str], file: str) -> None:
    """Show how a plain list of names was paired with the labels, and refuse a clear mismatch."""
    spoken = {label: _spoken(label).casefold() for label in names}
    words = {word for word in spoken.values() if not word.isdecimal()}
    for label, name in names.items():
        synonyms = {part.strip() for part in re.split("[,;:]", name.casefold())}
        if synonyms & words and spoken[label] not in synonyms:
            raise InputError(
                f"By its order, {file} names the class {label} '{name}', which is another class. "
                "Sort it as the labels are, or begin each line with its label and a tab."
            )
    if pairs := [f"{k} is '{name}'" for k, name in names.items() if name.casefold() != spoken[k]]:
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
