"""A checkpoint's record of its shards, and the changes to them that a recipe allows."""

from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from vlp.data.changed_order import LEFT_OUT, Places
from vlp.data.corpus import Corpus
from vlp.errors import InputError, abbreviated
from vlp.utils import console

Identity = list[Any]  # This is a shard's name, size, number of samples and checksum.


class Resumed(NamedTuple):
    """How a run goes on with the shards that it has now."""

    record: dict[str, Any]
    """The keys that its next checkpoints store."""
    places: Places | None
    adds_shards: bool


def record_of(corpus: Corpus) -> dict[str, Any]:
    """Return the keys with which a checkpoint records these shards."""
    shards = [
        [s.file.name, s.file.size, s.contents.samples, s.contents.checksum] for s in corpus.shards
    ]
    return {"shards": shards, "sources": [len(source) for source in corpus.sources]}


def are_same(stored: list[Identity], now: list[Identity]) -> bool:
    """Return whether two lists hold the same shards, wherever they lie and however named."""
    return len(stored) == len(now) and all(map(_is_same, stored, now))


def resume(run: dict[str, Any], step: int, corpus: Corpus, where: object) -> Resumed:
    """Compare a corpus with the shards of a checkpoint's `run`, and refuse an unasked change."""
    stored, now = run["shards"], record_of(corpus)["shards"]
    may_lack = {entry.rpartition("/")[2] for entry in corpus.settings.left_out}
    changes = run.get("changes", [])
    if (shards := _kept_places(stored, now, may_lack)) is not None:
        identities = [
            now[n] if n != LEFT_OUT else old for n, old in zip(shards, stored, strict=True)
        ]
        left_out = [each[0] for n, each in zip(shards, stored, strict=True) if n == LEFT_OUT]
        back = [name for name in run.get("left_out", []) if name not in left_out]
        if back and not corpus.settings.add_shards:
            raise InputError(
                f"{where} was trained without {abbreviated(back)}. Give data.leave_out again, "
                "or add data.add_shards=true to take it back."
            )
        if left_out != run.get("left_out", []):
            changes = [*changes, {"after_step": step, "left_out": left_out}]
        counts = _places_in_sources(run, shards, corpus)
        samples = [each[2] for each in identities]
        sizes = [samples[a:b] for a, b in pairwise(accumulate(counts, initial=0))]
        first = run.get("first_position", 0)
        record = {"shards": identities, "sources": counts, "left_out": left_out}
        record |= {"first_position": first, "changes": changes}
        return Resumed(record, Places(sizes, shards, first) if left_out or first else None, False)

    selects = corpus.settings.selection or run["recipe"]["data"].get("selection")
    if selects and [each[:2] for each in stored] == [each[:2] for each in now]:
        raise InputError(
            f"data.selection does not select the samples that {where} was trained on. Restore it "
            "to resume, or choose another run_dir."
        )
    lost, added = _difference(stored, now)
    lost = [name for name in lost if name not in may_lack]
    if lost or not (added and corpus.settings.add_shards):
        advice = "Restore data.train to resume, or choose another run_dir."
        if lost:
            advice += f" To go on without a shard, add data.leave_out={lost[0]}."
        elif added:
            advice += " To go on with the added ones, add data.add_shards=true."
        kind = "added" if added and not lost else "changed"
        raise InputError(
            f"The shards are not those that {where} was trained on ({len(stored):,} then, "
            f"{len(now):,} now; {kind}: {abbreviated(lost or added or ['their order'])}). {advice}"
        )
    first = step * run["recipe"]["train"]["batch_size"]
    change = {"after_step": step, "added": added, "left_out": sorted(may_lack)}
    record = record_of(corpus) | {"first_position": first, "changes": [*changes, change]}
    sizes = [[shard.contents.samples for shard in source] for source in corpus.sources]
    return Resumed(record, Places(sizes, list(range(len(now))), first), True)


def announce(record: dict[str, Any], step: int) -> None:
    """Say which changes to the shards take effect after this step."""
    for change in record.get("changes", []):
        for kind in ("added", "left_out"):
            if change["after_step"] == step and change.get(kind):
                what = kind.replace("_", " ").capitalize()
                console.note(f"{what} after step {step:,}: {abbreviated(change[kind])}")


def _is_same(first: Identity, second: Identity) -> bool:
    """A shard that was only counted has no checksum, and a command's output has no known size."""
    return first[2:] == second[2:] if first[3] and second[3] else first[1:3] == second[1:3]


def _kept_places(
    stored: list[Identity], now: list[Identity], may_lack: set[str]
) -> list[int] | None:
    """Return each stored shard's number now, or None if more has changed than `may_lack` allows."""
    numbers = []
    found = 0
    for each in stored:
        fits = found < len(now) and _is_same(each, now[found])
        if fits and (each[0] not in may_lack or each[0] == now[found][0]):
            numbers.append(found)
            found += 1
        elif each[0] in may_lack:
            numbers.append(LEFT_OUT)
        else:
            return None
    return numbers if found == len(now) else None


def _places_in_sources(run: dict[str, Any], shards: list[int], corpus: Corpus) -> list[int]:
    """Count each source's places. Version 1 did not, so there a gap joins its predecessor."""
    if len(run.get("sources", [])) == len(corpus.sources) and LEFT_OUT in shards:
        return run["sources"]
    source_of = [number for number, source in enumerate(corpus.sources) for _ in source]
    counts = [0] * len(corpus.sources)
    for latest in accumulate(shards, max):
        counts[source_of[max(0, latest)]] += 1
    return counts


def _difference(stored: list[Identity], now: list[Identity]) -> tuple[list[str], list[str]]:
    """Return the names of the stored shards that are gone or changed, and of the new ones."""
    unmatched = defaultdict(list)
    for each in now:
        unmatched[each[0]].append(each)
    lost = []
    for each in stored:
        if twin := next((other for other in unmatched[each[0]] if _is_same(each, other)), None):
            unmatched[each[0]].remove(twin)
        else:
            lost.append(each[0])
    return lost, [each[0] for group in unmatched.values() for each in group]
