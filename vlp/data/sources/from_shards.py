"""Existing shards as a source. Members are paired by name, so they need not be neighbours."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import is_image_name
from vlp.data.labels.class_names import decoded, distinct_classes
from vlp.data.limits import BadSample
from vlp.data.shards import benchmark, completeness, index_files, side_files, storage, tar
from vlp.data.shards.index import NotAsIndexed, naming
from vlp.data.shards.intact import checked_tar
from vlp.data.shards.locate import find_shards
from vlp.data.shards.reader import CHANGED
from vlp.data.shards.sample import Sample
from vlp.data.shards.scan import Contents
from vlp.data.shards.side_files import CLASS_NAMES_FILE, LEGEND_FILE
from vlp.data.shards.storage import File
from vlp.data.sources.cells import json_safe
from vlp.data.sources.records import (
    Origin,
    Record,
    Rejected,
    Rows,
    Source,
    SourceOptions,
    tidy_captions,
)
from vlp.errors import InputError, abbreviated
from vlp.utils import console


def read_shards(pattern: str, options: SourceOptions) -> Source:
    """Read existing shards as a source, with their class names, templates and masks' legend."""
    shard_files = find_shards(pattern)
    completeness.warn_about(pattern, shard_files)
    by_folder = {storage.split(file.url)[0]: file for file in shard_files}
    lines = {folder: _class_lines(folder, options.encoding) for folder in by_folder}
    with_lines = set(filter(benchmark.has_caption_lines, by_folder))
    field = options.caption_column
    manifests = {folder: index_files.read_manifest(folder) for folder in by_folder}

    def rows() -> Rows:
        for file in shard_files:
            folder = storage.split(file.url)[0]
            classes = distinct_classes(lines[folder])
            indexed = manifests[folder].get(file.name)
            with naming(file):
                path, damaged = _checked(file, indexed, options.skip_damaged)
                for each in damaged:
                    yield Rejected(None, f"{file.name} at byte {each.start:,}", *CHANGED.args)
                with tar.mapped(path) as buffer:
                    sound = [
                        m for m in tar.members(buffer) if not any(m.header in r for r in damaged)
                    ]
                    for group in _pair(sound):
                        sample = Sample(buffer, group, folder in with_lines)
                        yield _record(file, path, sample, group, classes, field)

    every = list(dict.fromkeys(n for folder in lines for n in _classes(lines[folder], folder)))
    if "" in every:
        console.note(f'Line {every.index("") + 1} of {CLASS_NAMES_FILE} names a class "".')
    urls = tuple(file.url for file in shard_files)
    source = Source("webdataset shards", rows(), every or None, urls, legend_text(by_folder))
    source.templates = _templates(by_folder, options.encoding)
    return source


def _checked(file: File, indexed: Contents | None, skip_damaged: bool) -> tuple[Path, list[range]]:
    """Return a shard's plain tar and the bytes to skip. Damage is refused unless it is skipped."""
    path, damaged = checked_tar(file, indexed)
    if damaged is None:
        console.warn(f"{file.url} is not the shard that was indexed, and is read as it is now.")
    elif damaged and not skip_damaged:
        raise NotAsIndexed(
            f"is damaged: {len(damaged):,} of its samples fail their checksum. "
            "`vlp shards build --skip-damaged` copies the others"
        )
    return path, damaged or []


def _templates(folders: Iterable[str], encoding: str | None) -> str | None:
    """Return the text of CLIP_benchmark's templates, if all these folders have the same."""
    found = [side_files.read(folder, benchmark.TEMPLATES_FILE) for folder in folders]
    texts = {decoded(each[1], storage.shown(each[0]), encoding) if each else None for each in found}
    if len(texts) > 1:
        console.warn(f"{abbreviated(folders)} have different templates, so none of them are used.")
        return None
    return texts.pop()


def legend_text(folders: Iterable[str]) -> str | None:
    """Return the stored legend of the masks in these folders of shards, which must agree."""
    found = (side_files.read(folder, LEGEND_FILE, above=False) for folder in folders)
    text, *others = (each[1] if each else None for each in found)
    if any(each != text for each in others):
        raise InputError(
            f"The masks of {abbreviated(folders)} have other classes. Build them as one."
        )
    return text.decode("utf-8", "replace") if text else None


def class_names(file: File) -> list[str] | None:
    """Read the `classnames.txt` beside a shard, or one folder up as in CLIP_benchmark."""
    folder = storage.split(file.url)[0]
    return _classes(_class_lines(folder, None), folder) or None


def _class_lines(folder: str, encoding: str | None) -> list[str]:
    """Return every line of the shards' class names, since an empty one is a class too."""
    if not (found := side_files.read(folder, CLASS_NAMES_FILE)):
        return []
    text = decoded(found[1], storage.shown(found[0]), encoding, has_option=False)
    return [line.strip() for line in text.splitlines()] if text.strip() else []


def _classes(lines: list[str], folder: str) -> list[str]:
    """Return the classes of these lines. Empty last lines count only if a build wrote them."""
    count = max((number for number, line in enumerate(lines, 1) if line), default=0)
    if count < len(lines):
        count = max(count, len(side_files.build_record(folder).get("plan", {}).get("classes", [])))
    return distinct_classes(lines[:count])


def _pair(members: list[tar.Member]) -> list[list[tar.Member]]:
    """Group members into samples. Each joins the image whose stem its name starts with."""
    names = {member.name for member in members}
    if len(names) < len(members):  # Keys that repeat can be told apart only by their place.
        return list(tar.groups(members))
    samples: dict[str, list[tar.Member]] = {}
    others = []
    for member in sorted(members, key=lambda member: member.name.count(".")):
        stem = member.name.rpartition(".")[0]
        # `a.mask.png` belongs to `a.jpg`, but `a.v2.jpg` with its own `a.v2.txt` does not.
        has_owner = any(each in samples for each in _stems(member.name))
        if (
            is_image_name(member.name)
            and stem not in samples
            and (not has_owner or f"{stem}.txt" in names)
        ):
            samples[stem] = [member]
        else:
            others.append(member)
    # `images/1.jpg` and `captions/1.txt`: join where the last part names one image only.
    by_base = defaultdict(list)
    for stem in samples:
        by_base[stem.rpartition("/")[2]].append(stem)
    for member in others:
        elsewhere = (by_base[base] for base in _stems(member.name.rpartition("/")[2]))
        owners = [stem for stem in _stems(member.name) if stem in samples]
        owners += [stems[0] for stems in elsewhere if len(stems) == 1]
        samples.setdefault(owners[0] if owners else member.key, []).append(member)
    return sorted(samples.values(), key=lambda group: group[0].start)


def _stems(name: str) -> list[str]:
    """List a name's stems, longest first: `a.b.c` gives `a.b`, then `a`."""
    return [name[:at] for at in range(len(name) - 1, name.rfind("/"), -1) if name[at] == "."]


def _record(
    file: File,
    path: Path,
    sample: Sample,
    group: list[tar.Member],
    classes: list[str] | None,
    caption_field: str | None,
) -> Record | Rejected:
    def content(member: tar.Member) -> FileSlice | bytes:
        # A local copy of a remote shard may be evicted before the shuffle comes back to it.
        if str(path) == file.url:
            return FileSlice(file.url, member.start, member.size)
        return member.read(sample.buffer)

    name = f"{file.name}/{sample.roles.get('image', group[0]).name}"
    try:
        if "image" not in sample.roles:
            raise BadSample("no image")
        image = sample.roles["image"]
        metadata = sample.metadata()
        number = sample.label()
        record = Record(name, content(image), tidy_captions(sample.captions(caption_field)))
        record.identity = f"{file.url}/{image.start}"
        record.is_from_shard = True
        record.origin = Origin(file.url, file.name, image.key, image.start)
        if caption_field and not record.captions:
            raise BadSample("no caption", f"its JSON has no text in '{caption_field}'")
        record.name = sample.name_in(file.name)
        built_by_vlp = sample.built_from() is not None
        rewritten = (
            ["captions", "source", *(["label"] if number is not None else [])]
            if built_by_vlp
            else []
        )
        if caption_field and isinstance(metadata.get("rewrites"), int):
            rewritten.append("rewrites")  # It counts among the captions that the field displaces.
        record.extras = {k: json_safe(v) for k, v in metadata.items() if k not in rewritten}
        if caption_field and (displaced := sample.captions()):
            record.extras["earlier_captions"] = displaced
        if number is not None:
            if classes and not 0 <= number < len(classes):
                raise BadSample("bad label", f"{number} is not a line of {CLASS_NAMES_FILE}")
            named = metadata.get("label") if built_by_vlp else None
            record.label = classes[number] if classes else named or str(number)
        read = [sample.roles.get(role) for role in ("image", "json", "txt", "cls")]
        record.members = {
            member.name.rpartition("/")[2].partition(".")[2]: content(member)
            for member in group
            if member not in read
        }
        return record
    except BadSample as problem:
        return Rejected(None, name, problem.reason, problem.detail)
