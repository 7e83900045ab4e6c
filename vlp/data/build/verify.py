"""`vlp shards verify`: read and decode everything, and name what is damaged."""

from functools import partial
from typing import Any

from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.shards import completeness, index_files, storage, tar
from vlp.data.shards.intact import checked_tar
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
    spans = index_files.beside(file)
    if not file.is_remote and spans.exists() and index_files.read_spans(spans) is None:
        damage.append(_damage(str(spans), None, "is damaged; `vlp shards index` mends it"))
    faults_of_index = len(damage)
    try:
        path, changed = checked_tar(file, indexed)
        starts = {each.start for each in changed or []}
        with tar.mapped(path) as buffer:
            for group in tar.groups(tar.members(buffer)):
                sample = Sample(buffer, group)
                count += "image" in sample.roles
                try:
                    if group[0].header in starts:
                        raise BadSample(*CHANGED.args)
                    Picture(sample.image).decode(scale=1 / 8)
                    sample.captions()
                    sample.label()
                except BadSample as problem:
                    damage.append(report(sample.key, str(problem)))
            actual, _ = scan(buffer, file.size)
    except tar.DamagedTar as problem:
        return count, [*damage, report(None, str(problem))]
    if indexed and len(damage) == faults_of_index:
        unchanged = indexed.checksum in ("", actual.checksum) and indexed.samples == actual.samples
        if not unchanged:
            damage.append(report(None, "changed after it was indexed"))
    return count, damage
