"""Check a whole shard against its index, for the commands that read it from end to end."""

from pathlib import Path

from vlp.data.shards import index_files, local_copies, tar
from vlp.data.shards.scan import Contents, changed_rows, is_damage, scan
from vlp.data.shards.storage import File


def checked_tar(file: File, indexed: Contents | None) -> tuple[Path, list[range] | None]:
    """Return a shard's plain tar, and the bytes of each sample that has changed since its index.

    In their place stands None if the shard as a whole is another one. `indexed` is its entry in
    the folder's index. A copy that shows any change is first fetched again.
    """
    if local_copies.is_copied(file):
        path = local_copies.local_tar(file)
        try:
            if _changes(file, path, indexed) == []:
                return path, []
        except tar.DamagedTar:
            pass
        local_copies.drop(file)
    path = local_copies.local_tar(file)
    return path, _changes(file, path, indexed)


def _changes(file: File, path: Path, indexed: Contents | None) -> list[range] | None:
    checksum = indexed.checksum if indexed else ""
    stored = (each for each in index_files.stored_spans(file) if checksum in ("", each[0].checksum))
    with tar.mapped(path) as buffer:
        if first := next(stored, None):
            spans = first[1]
            if not (changed := changed_rows(buffer, spans)):
                return []
            ranges = [range(start, start + length) for start, length, _ in spans[changed].tolist()]
            return ranges if is_damage(changed, spans) else None
        if checksum:
            return [] if scan(buffer, file.size)[0].checksum == checksum else None
        if local_copies.is_copied(file):
            list(tar.members(buffer))  # With no index, only the tar's headers can be checked.
        return []
