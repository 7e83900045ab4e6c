"""`filter_shards`: drop samples by rules and by a model, and write shards or a selection."""

import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, Unpack

from vlp.data.build.build import BuildOptions
from vlp.data.build.output import RECORD_FILE
from vlp.data.shards.index_files import UNFINISHED_BUILD
from vlp.data.shards.locate import is_shard_name
from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import InputError, option
from vlp.evaluate.features.extractor import Extractor, account
from vlp.inference import ModelLike
from vlp.tools.curation import outputs
from vlp.tools.curation.caption_kinds import JUNK_KINDS
from vlp.tools.curation.decisions import UNREADABLE
from vlp.tools.curation.rules import Rules
from vlp.tools.curation.sieve import NEAR_ABOVE, FilterOptions, Sieve
from vlp.tools.scan import ScanOptions, ScanResult, split_options, with_source
from vlp.utils import console, files, host
from vlp.utils.arguments import as_strings, check_share

SCORES_FILE = "scores.csv"
_UNFINISHED = ".vlp-filter"  # It stands from the first shard until the scores are written.
_Path = str | os.PathLike[str]


class RuleOptions(ScanOptions, total=False):
    """The filter's rules that need no model, beside the keywords of a scan."""

    keys: _Path | None
    drop_keys: _Path | None
    rule: str | Iterable[str]
    drop_junk: bool | str | Iterable[str]
    min_words: int | None
    max_words: int | None
    max_repeats: int | None
    scripts: str | Iterable[str]
    min_side: int | None
    max_aspect: float | None
    drop_unreadable: bool
    drop_blank: bool
    drop_identical: bool
    drop_shared: _Path | Iterable[_Path]


class FilterResult(ScanResult):
    """What `filter_shards` kept and dropped."""

    out: Path | None = None
    selection: Path | None = None
    scores: Path
    """The CSV file with every caption's score and decision."""
    kept: int
    shards: int = 0
    splits: dict[str, int] | None = None
    dropped: dict[str, int]
    """How many samples were dropped, by reason."""
    dropped_captions: dict[str, int]
    """How many captions the kept samples lost, by reason."""
    least_kept_score: float | None = None
    unknown_captions: int
    """How many captions scored 0 because the model knows none of their words."""
    evaluation_rejected: int = 0
    """How many images of the `drop_near` sets could not be read."""
    similar_above: float | None = None
    """The cosine from which two images were taken for near copies."""
    folds: int = 0
    """How many heads were fitted to score the captions, in the model's place."""


@host.library_call()
def filter_shards(
    shards: _Path,
    out: _Path | None = None,
    *,
    selection: _Path | None = None,
    model: ModelLike | None = None,
    keep: float | None = None,
    by_caption: bool = False,
    folds: int | None = None,
    drop_text: str | Iterable[str] = (),
    drop_above: float = 0.95,
    drop_near: _Path | Iterable[_Path] = (),
    near_above: float | Literal["auto"] | None = None,
    drop_similar: bool = False,
    similar_above: float | None = None,
    balance: bool | float | None = None,
    val_fraction: float | None = None,
    overwrite: bool = False,
    **options: Unpack[RuleOptions],
) -> FilterResult:
    """Keep the samples that pass some rules, as new shards or as a list.

    Args:
        shards: Shards, or any source that `build_shards` reads. They are never changed.
        out: The folder for the new shards and `scores.csv`.
        selection: A file that lists the kept samples, for `data.selection`, in place of a copy.
        model: A model for the rules that need one, loaded or as `vlp.load` takes it.
        keep: The share of the readable samples to keep, by how well their captions fit.
        by_caption: Rank each caption alone, and keep that share of the captions.
        folds: Score by so many heads on the model's tower, each fitted without its own fold.
        drop_text: Drop a sample whose caption holds one of these as whole words. With a model
            that reads texts, also one whose image fits it.
        drop_above: An image fits a text that outscores this share of the data's captions.
        drop_near: Drop the near copies of the images in these evaluation sets.
        near_above: The cosine from which they are near copies. It is 0.95 by default, and "auto"
            finds them as `drop_similar` does.
        drop_similar: Keep one image of each group of near copies.
        similar_above: The cosine for those groups. By default it is found from altered copies.
        balance: Thin out samples whose words are all common. A number is the tail's share.
        val_fraction: Split the new shards. With a model, near copies stay on one side.
        overwrite: Replace an earlier build in `out`.
        options: The rules that need no model, which are named as the command's flags, the keywords
            of `vlp.load`, and those that say how to read `shards`.
    """
    rest: dict[str, Any] = dict(options)
    rules = _rules({f.name: rest.pop(f.name) for f in fields(Rules) if f.name in rest})
    loading, reading = split_options(rest)
    balance = 0.1 if balance is True else balance or None
    shares: dict[str, Any] = {
        "keep": keep,
        "drop_above": drop_above,
        "near_above": near_above,
        "balance": balance,
    }
    shares |= {"similar_above": similar_above, "val_fraction": val_fraction}
    for name, share in shares.items():
        if share is not None and (name, share) != ("near_above", "auto"):
            check_share(name, share)
    texts = tuple(as_strings("drop_text", drop_text))
    if not all(text.strip() for text in texts):
        raise InputError(f"{option('drop_text')} is empty. Give some words.")
    near_sets = tuple(as_strings("drop_near", drop_near))
    wanted = FilterOptions(
        keep=keep,
        drop_texts=texts,
        drop_above=drop_above,
        drop_near=near_sets,
        near_above=near_above or NEAR_ABOVE,
        overwrite=overwrite,
        rules=rules,
        by_caption=by_caption,
        folds=folds,
        drop_similar=drop_similar,
        similar_above=similar_above,
        balance=balance,
        val_fraction=val_fraction,
    )
    folder, listed = (Path(each).expanduser() if each else None for each in (out, selection))
    _check_wishes(wanted, folder, listed, has_model=model is not None)
    if near_sets and near_above is None:
        console.warn(
            f"At its default of {NEAR_ABOVE}, {option('near_above')} misses most resized, cropped "
            f"or brightened copies. {option('near_above', 'auto')} finds them."
        )
    if near_above is not None and not near_sets:
        console.warn(f"{option('near_above')} does nothing without {option('drop_near')}.")

    def work(extractor: Extractor | None, blocks: Blocks) -> FilterResult:
        if folder:
            check_out(folder, blocks, wanted)
        if listed:
            outputs.check_selection(listed, blocks)
            files.check_replaceable(outputs.table_of(listed), ",".join(outputs.COLUMNS))
        return write_kept(extractor, blocks, folder, wanted, listed)

    return with_source(model, loading, shards, reading, work)


def _rules(given: dict[str, Any]) -> Rules:
    junk = given.get("drop_junk")
    given["drop_junk"] = JUNK_KINDS if junk is True else junk or ()
    for name in given.keys() & {"rule", "drop_junk", "scripts", "drop_shared"}:
        given[name] = tuple(as_strings(name, given[name] or ()))
    given["scripts"] = tuple(name.capitalize() for name in given.get("scripts", ()))
    return Rules(**given)


def _check_wishes(
    wanted: FilterOptions, out: Path | None, listed: Path | None, has_model: bool
) -> None:
    if not (out or listed):
        raise InputError(
            f"Add {option('out', 'DIR')} for new shards, or {option('selection', 'FILE')}."
        )
    by_model = ("keep", "drop_near", "drop_similar", "similar_above", "folds")
    if not has_model and (name := next((n for n in by_model if getattr(wanted, n)), None)):
        raise InputError(f"{option(name)} needs a model. Add {option('model', 'MODEL')}.")
    for name in ("by_caption", "folds"):
        if getattr(wanted, name) and not wanted.keep:
            raise InputError(f"{option(name)} is for the scores of {option('keep')}. Add that too.")
    if wanted.similar_above and not (
        wanted.drop_similar or wanted.val_fraction or wanted.near_above == "auto"
    ):
        raise InputError(
            f"{option('similar_above')} is for {option('drop_similar', True)}. Add that too."
        )
    if wanted.val_fraction and listed:
        raise InputError(f"{option('val_fraction')} splits new shards, and not a selection.")
    others = wanted.keep, wanted.drop_texts, wanted.drop_near, wanted.drop_similar, wanted.balance
    if wanted.rules == Rules() and not (any(others) or wanted.val_fraction):
        raise InputError(
            "No rule is given, so all would be kept. `vlp shards audit` suggests some."
        )


def check_out(out: Path, blocks: Blocks, options: FilterOptions) -> None:
    """Refuse a folder that overlaps an input, or that holds shards which must not be replaced."""
    target = out.resolve()
    named = option("out", out)
    for name in (
        blocks.source,
        *blocks.opened.files,
        *options.drop_near,
        *options.rules.drop_shared,
    ):
        path = Path(name).expanduser().resolve()
        if path.is_relative_to(target) or target.is_relative_to(path):
            raise InputError(f"{named} holds {name}, or lies inside it. Choose another folder.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{named} is a file. Name a folder.")
    files.check_replaceable(out / SCORES_FILE, ",".join(outputs.COLUMNS))
    if (out / RECORD_FILE).exists() and not (options.overwrite or (out / _UNFINISHED).exists()):
        raise InputError(
            f"{named} holds shards already. Choose another, or add {option('overwrite', True)}."
        )
    is_ours = (out / RECORD_FILE).exists() or (out / UNFINISHED_BUILD).exists()
    if not is_ours and any(is_shard_name(path.name) for path in out.glob("*")):
        raise InputError(f"{named} holds another tool's shards. Choose another folder.")


def write_kept(
    extractor: Extractor | None,
    blocks: Blocks,
    out: Path | None,
    options: FilterOptions,
    selection: Path | None = None,
) -> FilterResult:
    """Filter an open source, and write what it keeps and its table of scores."""
    sieve = Sieve(extractor, blocks, options)
    decisions = sieve.decide()
    if not decisions.kept.any():
        reasons = ", ".join(f"{name} ({n:,})" for name, n in decisions.counts()[0].items())
        raise InputError(f"No sample would be left: {reasons}. Drop fewer.")
    dropped, dropped_captions = decisions.counts()
    result: dict[str, Any] = {"kept": int(decisions.kept.sum()), **sieve.facts}
    if selection:
        outputs.write_selection(decisions, selection)
        result |= {"selection": str(selection), "scores": str(outputs.table_of(selection))}
        if staying := sum(dropped_captions.values()):
            console.warn(
                f"A selection keeps whole samples, and only {option('out', 'DIR')} drops single "
                f"captions. Dropped captions that stay with their samples: {staying:,}."
            )
    if out:
        overwrite = options.overwrite or (out / _UNFINISHED).exists()
        files.write_text(out / _UNFINISHED, "")
        column = blocks.group_column()
        build = BuildOptions(shuffle=False, val_fraction=options.val_fraction, group_column=column)
        built = outputs.write_shards(decisions, out, build, sieve.sides(column), overwrite)
        result |= {"out": str(out), "scores": str(out / SCORES_FILE)}
        result |= {"kept": built["samples"], "shards": built["shards"]}
        result |= {"splits": built["splits"]} if "splits" in built else {}
    for table in filter(
        None, (selection and outputs.table_of(selection), out and out / SCORES_FILE)
    ):
        outputs.write_scores(table, decisions, sieve.measures, sieve.copies, blocks.rejections)
    if out:
        (out / _UNFINISHED).unlink()
    rejections = [*blocks.rejections, *sieve.unreadable()]
    return FilterResult(
        **account(blocks.source, len(blocks) - dropped.pop(UNREADABLE, 0), rejections),
        **result,
        encoded_images=extractor.encoded if extractor else 0,
        dropped=dropped,
        dropped_captions=dropped_captions,
    )
