"""How fast a run goes, how much of its devices it uses, and whether the loader holds it back."""

import time

from vlp import distributed
from vlp.train.monitor.flops import Utilisation
from vlp.utils import console

SECONDS_BEFORE_JUDGING = 30.0
_STARVED = {True: 0.5, False: 0.1}  # by whether a CPU trains, whose cores must decode as well


class Speed:
    """A clock for the steps, which leaves out the time of saving and evaluating."""

    def __init__(self, batch_size: int, utilisation: Utilisation, workers: int) -> None:
        self.batch_size, self.utilisation, self.workers = batch_size, utilisation, workers
        self.recent = self._step_seconds = 0.0
        self._since_report, self._since_judged = _Span(), _Span()
        self._has_warned = False
        self.restart()

    def restart(self) -> None:
        """Start to time the next step."""
        self._started = time.perf_counter()

    def microseconds_waited(self) -> int:
        """Return how long the step has waited for its data. Call it as the data arrives."""
        return round(1e6 * (time.perf_counter() - self._started))

    def step_done(self, first_position: int, microseconds_waited_by_all: int) -> None:
        """Record a step's time, and warn once if the loader is the limit."""
        seconds = time.perf_counter() - self._started
        waited = min(seconds, microseconds_waited_by_all / 1e6 / distributed.world())
        flops = self.utilisation.flops_at(first_position) * self.batch_size
        self._since_report.add(seconds, waited, flops)
        if self.recent:  # The first step waits for the workers to start.
            self._since_judged.add(seconds, waited, flops)
        self._step_seconds += (seconds - self._step_seconds) * (0.1 if self.recent else 1.0)
        self.recent = self.batch_size / self._step_seconds
        if self._since_judged.seconds >= SECONDS_BEFORE_JUDGING:
            self._judge(self._since_judged.waited / self._since_judged.seconds)
            self._since_judged = _Span()

    def _judge(self, waiting: float) -> None:
        if waiting > _STARVED[self.utilisation.device.type == "cpu"] and not self._has_warned:
            self._has_warned = True
            console.warn(
                f"The loader is the limit: steps spend {waiting:.0%} of their time waiting for "
                f"data. Raise data.workers from {self.workers}, or in a new run_dir use shards "
                "of smaller images or, on a GPU, data.decode=device."
            )

    def report(self) -> dict[str, float]:
        """Return the figures for the log, over the steps since the last report."""
        span, self._since_report = self._since_report, _Span()
        figures = {
            "samples_per_s": float(f"{span.steps * self.batch_size / span.seconds:.5g}"),
            "data_wait": round(span.waited / span.seconds, 3),
        }
        share = span.flops / span.seconds / (self.utilisation.peak * distributed.world())
        return figures | ({"mfu": round(share, 4)} if span.flops else {})


class _Span:
    def __init__(self) -> None:
        self.steps, self.seconds, self.waited, self.flops = 0, 0.0, 0.0, 0.0

    def add(self, seconds: float, waited: float, flops: float) -> None:
        self.steps += 1
        self.seconds += seconds
        self.waited += waited
        self.flops += flops
