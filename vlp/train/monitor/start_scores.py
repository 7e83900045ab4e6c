"""A run's scores before step 1, against which the later ones are watched."""

from vlp.errors import InputError
from vlp.evaluate.panel import PeriodicEval, Scores, prefix_of
from vlp.train.storage.checkpoints import State
from vlp.utils import console

_ALARMING_FALL = 0.05


def note(state: State, settings: PeriodicEval, scores: Scores) -> None:
    """Keep the scores of step 0 in the state, which every checkpoint holds."""
    state.start_scores, state.start_sets = dict(scores), settings.identities()


def keep_comparable(state: State, settings: PeriodicEval | None) -> None:
    """Forget the start of any set that has changed since, and refuse a margin that needs one."""
    sets = settings.identities() if settings else {}
    same = {prefix for prefix, digest in state.start_sets.items() if sets.get(prefix) == digest}
    state.start_scores = {k: v for k, v in state.start_scores.items() if prefix_of(k) in same}
    if settings and (unknown := settings.margins().keys() - state.start_scores.keys()):
        raise InputError(
            f"eval.keep_within needs {min(unknown)} from before step 1, and this run has no such "
            "score on that set. Restore the set, leave out the margin, or choose another run_dir."
        )


def allows(settings: PeriodicEval, scores: Scores, start: Scores) -> bool:
    """Say which of the other sets' scores have fallen, and return whether `keep_within` is met."""
    fallen = settings.fallen(scores, start)
    for name in fallen:
        console.note(
            f"These weights are not kept: {name} fell from {start[name]:.1%} to {scores[name]:.1%}."
        )
    for name in settings.first_metrics().values():
        if name not in fallen and start.get(name, 0) - scores.get(name, 1) > _ALARMING_FALL:
            console.warn(
                f"{name} has fallen from {start[name]:.1%} to {scores[name]:.1%}. "
                "eval.keep_within or `vlp blend` limits such a loss."
            )
    return not fallen
