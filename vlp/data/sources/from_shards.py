"""Existing shards as a source. Members are paired by name, so they need not be neighbours."""

from collections import defaultdict
from pathlib import Path

from vlp.data.images import is_image_name
from vlp.data.limits import Unusable
from vlp.data.shards import storage, tar
from vlp.data.shards.index import naming, plain_tar
from vlp.data.shards.locate import find_shards
from vlp.data.shards.storage import File
from vlp.data.sources.records import (
    FileSlice,
    Record,
    Rejected,
    Rows,
    Source,
    SourceOptions,
    distinct_classes,
    tidy_captions,
)
from vlp.data.sources.tables import json_safe

CLASS_NAMES_FILE = "classnames.txt"
_OWN_FIELDS = ("captions", "source", "label")


def read_shards(pattern: str, options: SourceOptions) -> Source:
    found = find_shards(pattern)
    classes = _class_names(found[0]) if found else None

    def rows() -> Rows:
        for file in found:
            path = plain_tar(file)
            with naming(file), tar.mapped(path) as buffer:
                for group in _pair(list(tar.members(buffer))):
                    yield _record(file, path, buffer, group, classes, options.caption_column)

    return Source("webdataset shards", rows(), classes, tuple(file.url for file in found))


def _class_names(file: File) -> list[str] | None:
    """Beside the shards, or one folder up as CLIP_benchmark has it."""
    folder = storage.split(file.url)[0]
    for place in (folder, storage.split(folder)[0]):
        exists = "://" in place or not file.is_remote
        if exists and (text := storage.read_small(f"{place}/{CLASS_NAMES_FILE}")):
            return distinct_classes(text.decode("utf-8-sig", "replace").strip().splitlines())
    return None


def _pair(members: list[tar.Member]) -> list[list[tar.Member]]:
    runs = list(tar.groups(iter(members)))
    pictures = [[member for member in run if is_image_name(member.name)] for run in runs]
    plain = [any(m.name == f"{m.key}.{m.name.rpartition('.')[2]}" for m in run) for run in pictures]
    if all(len(run) == 1 or is_plain for run, is_plain in zip(pictures, plain, strict=True)):
        return runs
    by_stem = defaultdict(list)
    for member in members:
        by_stem[member.name.rpartition(".")[0]].append(member)
    # `images/1.jpg` and `captions/1.txt`: join where the last part names one image only.
    by_base = defaultdict(list)
    for stem, group in by_stem.items():
        if any(is_image_name(member.name) for member in group):
            by_base[stem.rpartition("/")[2]].append(stem)
    for stem in list(by_stem):
        owners = by_base[stem.rpartition("/")[2]]
        if len(owners) == 1 and owners[0] != stem:
            by_stem[owners[0]] += by_stem.pop(stem)
    return list(by_stem.values())


def _record(
    file: File,
    path: Path,
    buffer: tar.Buffer,
    group: list[tar.Member],
    classes: list[str] | None,
    caption_field: str | None,
) -> Record | Rejected:
    def content(member: tar.Member) -> FileSlice | bytes:
        # A local copy of a remote shard may be evicted before the shuffle comes back to it.
        in_place = str(path) == file.url
        return FileSlice(file.url, member.start, member.size) if in_place else member.read(buffer)

    sample = tar.Sample(buffer, group)
    name = f"{file.name}/{sample.roles.get('image', group[0]).name}"
    try:
        if "image" not in sample.roles:
            raise Unusable("no image")
        image, metadata, number = sample.roles["image"], sample.metadata(), sample.label()
        record = Record(name, content(image), tidy_captions(sample.captions(caption_field)))
        record.identity = f"{file.url}/{image.start}"
        if caption_field and not record.captions:
            raise Unusable("no caption", f"its JSON has no text in '{caption_field}'")
        ours = isinstance(metadata.get("source"), str) and "captions" in metadata
        if ours:
            record.name = metadata["source"]
        record.extras = {
            k: json_safe(v) for k, v in metadata.items() if not (ours and k in _OWN_FIELDS)
        }
        if number is not None:
            if classes and not 0 <= number < len(classes):
                raise Unusable("bad label", f"{number} is not a line of {CLASS_NAMES_FILE}")
            named = metadata.get("label") if ours else None
            record.label = classes[number] if classes else named or str(number)
        read = [sample.roles.get(role) for role in ("image", "json", "txt", "cls")]
        record.members = {
            member.name.rpartition("/")[2].partition(".")[2]: content(member)
            for member in group
            if member not in read
        }
        return record
    except Unusable as problem:
        return Rejected(None, name, problem.reason, problem.detail)
