"""A selection: the list of the samples to train on, in shards that stay as they are."""

import io
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from vlp.data.limits import BadSample
from vlp.data.shards.index import Shard
from vlp.data.shards.reader import ShardReader
from vlp.errors import InputError, abbreviated, first_line
from vlp.utils import checksums, console, files, text_io

KIND, VERSION = "vlp-selection", 1
UID = np.dtype("u8,u8")  # This is how DataComp stores a uid's 32 hexadecimal digits.
_ROW = np.dtype("<u4")
_LINES = 65_536


def names_of(
    name: str, fields: Mapping[str, Any], shard: str | None = None, key: str | None = None
) -> list[str]:
    """List a sample's names: its image's, any uid, and its key with and without its shard."""
    uid = fields.get("uid")
    names = [name, uid] if isinstance(uid, str) else [name]
    return [*names, key, f"{shard}/{key}", placed(name, shard, key)] if shard and key else names


def placed(name: str, shard: str, key: str) -> str:
    """Return a name for one of several samples that have the same. It fits no other shards."""
    return f"{shard}/{key}:{name}"


def _hash(name: str) -> int:
    return checksums.content_key(name.encode(errors="backslashreplace"))


def _names_in(path: Path) -> Iterator[str]:
    if path.suffix == ".npy":
        uids = np.load(path, mmap_mode="r")
        if uids.dtype != UID:
            raise ValueError("it holds no uids in DataComp's form, which is pairs of uint64")
        yield from (f"{high:016x}{low:016x}" for high, low in uids.tolist())
    elif path.suffix == ".parquet":
        import pyarrow.parquet as pq

        file = pq.ParquetFile(path)
        if not (column := next((n for n in ("uid", "key") if n in file.schema_arrow.names), None)):
            raise ValueError("it has no column named key or uid")
        for batch in file.iter_batches(_LINES, columns=[column]):
            yield from (str(name) for name in batch[column].to_pylist() if name is not None)
    else:
        lines = (line.strip() for line in text_io.read_lines(path))
        yield from (line for line in lines if line and not line.startswith(f"# {KIND}"))


class KeyList:
    """A file of keys or uids, held as nine bytes for each."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._hashes = np.unique(np.fromiter(map(_hash, _names_in(path)), np.int64))
        except InputError:
            raise
        except (ValueError, OSError, EOFError) as error:
            raise InputError(f"Cannot read the keys in {path}: {first_line(error)}.") from error
        if not len(self._hashes):
            raise InputError(f"{path} lists no key. Give one on each line.")
        self._is_used = np.zeros(len(self._hashes), bool)

    def has_any(self, names: Iterable[str]) -> bool:
        """Whether the list holds one of a sample's names."""
        hashes = [*map(_hash, names)]
        places = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        self._is_used[found := places[self._hashes[places] == hashes]] = True
        return bool(len(found))

    def report_unused(self, data: object, example: str = "") -> None:
        """Say how many keys no sample had, and refuse a list that fitted none."""
        if not self._is_used.any():
            first = abbreviated(islice(_names_in(self.path), 2))
            raise InputError(
                f"No sample of {data} has a key of {self.path}, such as {first}. Give its images' "
                f"names{f', such as {example}' if example else ''}."
            )
        if unused := int((~self._is_used).sum()):
            console.warn(f"Keys of {self.path} that fit no sample of {data}: {unused:,}.")


def record_of(shard: Shard) -> list[Any]:
    """Return what a selection stores to know its shard again, wherever that has moved."""
    return [shard.file.name, shard.file.size, shard.contents.samples, shard.contents.checksum]


def selected(sources: list[list[Shard]], path: Path) -> list[list[Shard]]:
    """Return the shards with only their selected rows. An unrelated source stays whole."""
    if not path.is_file():
        raise InputError(f"The selection {path} does not exist. `vlp shards filter` writes one.")
    chosen = _by_rows(sources, path) if _about(path) else _by_keys(sources, path)
    narrowed = []
    for shards, rows in zip(sources, chosen, strict=True):
        if rows is None:
            console.note(f"{path} is not about {shards[0]} and its source, which is used whole.")
        narrowed.append(shards if rows is None else [*map(Shard.only, shards, rows)])
        if not any(shard.contents.samples for shard in narrowed[-1]):
            raise InputError(f"{path} selects no sample of {shards[0]} and its source.")
    return narrowed


_Rows = list[list[bytes] | None]


def _about(path: Path) -> dict[str, Any] | None:
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_schema(path).metadata if path.suffix == ".parquet" else None
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Filter again.") from error
    text = (metadata or {}).get(KIND.encode())
    return text and files.parse_json(text, path, KIND, VERSION)


def _by_rows(sources: list[list[Shard]], path: Path) -> _Rows:
    import pyarrow.parquet as pq

    known = (_about(path) or {})["shards"]
    rows = [array("I") for _ in known]
    try:
        file = pq.ParquetFile(path, page_checksum_verification=True)
        for batch in file.iter_batches(_LINES, columns=["shard", "row"]):
            shards, numbers = (batch[name].to_numpy() for name in ("shard", "row"))
            for shard in np.unique(shards):
                rows[shard].extend(numbers[shards == shard].tolist())
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Filter again.") from error
    by_name: dict[tuple[str, int], list[int]] = {}
    for number, (name, _, samples, _) in enumerate(known):
        by_name.setdefault((name, samples), []).append(number)

    def rows_of(shard: Shard) -> bytes | None:
        name, size, samples, checksum = record_of(shard)
        for number in by_name.get((name, samples), []):
            _, its_size, _, its_checksum = known[number]
            if checksum == its_checksum if checksum and its_checksum else size == its_size:
                return np.unique(rows[number]).astype(_ROW).tobytes()
        return None

    chosen: list[list[Any]] = [[*map(rows_of, shards)] for shards in sources]
    covered = [any(each is not None for each in source) for source in chosen]
    for shards, source, is_covered in zip(sources, chosen, covered, strict=True):
        if None in source and (is_covered or not any(covered)):
            raise InputError(
                f"{path} was not made from {shards[source.index(None)]} as it is now. Filter these "
                "shards again, or name those that it was made from."
            )
    return [rows if is_covered else None for rows, is_covered in zip(chosen, covered, strict=True)]


def _by_keys(sources: list[list[Shard]], path: Path) -> _Rows:
    """Look every sample up in a plain list. That reads all shards, so the answer is cached."""
    shards = [shard for source in sources for shard in source]
    names = [(shard.identity, shard.file.name) for shard in shards]
    cached = files.cache_dir("selections") / files.digest(files.file_digest(path), names)
    if checksums.keep_if_intact(cached):
        flags = np.load(cached)
    else:
        listed, parts = KeyList(path), []
        with console.progress("looking up the selection", len(shards)) as bar:
            for shard in shards:
                parts.append(
                    np.isin(np.arange(shard.contents.samples), _listed_rows(shard, listed))
                )
                bar.advance()
        listed.report_unused("data.train")
        np.save(content := io.BytesIO(), flags := np.concatenate(parts))
        checksums.write(cached, content.getvalue())
    each = iter(np.split(flags, np.cumsum([shard.contents.samples for shard in shards])))
    chosen = [[np.flatnonzero(next(each)).astype(_ROW).tobytes() for _ in s] for s in sources]
    return [source if any(source) else None for source in chosen]


def _listed_rows(shard: Shard, listed: KeyList) -> list[int]:
    reader, rows = ShardReader([shard]), []
    for row, sample in enumerate(reader.read_each(reader.places())):
        try:
            if isinstance(sample, BadSample):
                raise sample
            fields = sample.metadata()
        except BadSample:  # Its key cannot be read, and it could not be trained on.
            continue
        name = sample.name_in(shard.file.name)
        if listed.has_any(names_of(name, fields, shard.file.name, sample.key)):
            rows.append(row)
    return rows


def uid_of(fields: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return a sample's uid in DataComp's form, or None if it has none."""
    uid = fields.get("uid")
    if not (isinstance(uid, str) and re.fullmatch("[0-9a-f]{32}", uid)):
        return None
    return int(uid[:16], 16), int(uid[16:], 16)


def write_rows(path: Path, shards: Sequence[Shard], rows: Iterable[tuple[int, int, str]]) -> None:
    """Write each selected sample's shard number, row and key as Parquet."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    about = files.json_text(KIND, VERSION, {"shards": [*map(record_of, shards)]})
    schema = pa.schema({"shard": pa.int32(), "row": pa.uint32(), "key": pa.string()}, {KIND: about})
    rest = iter(rows)
    with pq.ParquetWriter(path, schema, write_page_checksum=True) as writer:
        while part := list(islice(rest, _LINES)):
            writer.write_table(pa.table([*map(list, zip(*part, strict=True))], schema=schema))
