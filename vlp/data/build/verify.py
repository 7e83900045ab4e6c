"""`vlp shards verify`: read and decode everything, and name what is damaged."""

import zlib
from functools import partial
from typing import Any

from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.shards import completeness, index_files, storage, tar
from vlp.data.shards.local_copies import local_tar
from vlp.data.shards.locate import find_shards
from vlp.data.shards.reader import CHANGED
from vlp.data.shards.sample import Sample
from vlp.data.shards.scan import Contents, scan
from vlp.data.shards.storage import File
from vlp.utils import console, parallel

Damage = dict[str, str | None]


def verify(pattern: str, workers: int | None = None) -> dict[str, Any]:
    """Decode every sample of the shards, and return their counts and all damage."""
    missing: list[str] = []
    shard_files = find_shards(pattern, missing)
    completeness.warn_about(pattern, shard_files, missing)
    folders = {storage.split(file.url)[0] for file in shard_files}
    manifests = {folder: index_files.read_manifest(folder) for folder in folders}
    jobs = [(file, manifests[storage.split(file.url)[0]].get(file.name)) for file in shard_files]
    samples = 0
    damage = [_damage(url, None, "is missing") for url in missing]
    with console.progress("verifying", len(jobs)) as bar:
        for count, problems in parallel.ordered_map(_verify_shard, jobs, workers):
            samples += count
            damage += problems
            bar.advance()
    return {"samples": samples, "shards": len(shard_files), "ok": not damage, "damage": damage}


def _damage(shard: str, sample: str | None, problem: str) -> Damage:
    return {"shard": shard, "sample": sample, "problem": problem}


def _verify_shard(job: tuple[File, Contents | None]) -> tuple[int, list[Damage]]:
    file, indexed = job
    report = partial(_damage, storage.shown(file.url))
    count = 0
    damage = []
    stored = None if file.is_remote else index_files.read_spans(index_files.beside(file))
    same_size = stored is not None and stored[0].size == file.size
    spans = {row[0]: row[1:] for row in stored[1].tolist()} if stored and same_size else {}
    try:
        with tar.mapped(local_tar(file)) as buffer:
            for group in tar.groups(tar.members(buffer)):
                sample = Sample(buffer, group)
                start = group[0].header
                count += "image" in sample.roles
                try:
                    length, checksum = spans.get(start, (0, 0))
                    if zlib.crc32(buffer[start : start + length]) != checksum:
                        raise BadSample(*CHANGED.args)
                    Picture(sample.image).decode(scale=1 / 8)
                    sample.captions()
                    sample.label()
                except BadSample as problem:
                    damage.append(report(sample.key, str(problem)))
            actual, _ = scan(buffer, file.size)
    except tar.DamagedTar as problem:
        return count, [*damage, report(None, str(problem))]
    if indexed and not damage:
        unchanged = indexed.checksum in ("", actual.checksum) and indexed.samples == actual.samples
        if not unchanged:
            damage.append(report(None, "changed after it was indexed"))
    return count, damage
