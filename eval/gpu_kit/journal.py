"""A pytest plugin that records each test as it goes, so that a new process can carry on.

A test's last line counts. One that hangs or crashes its process keeps the line it started with.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eval.gpu_kit.output import read_lines

if TYPE_CHECKING:
    import pytest

NOT_RUN, UNFINISHED = "not run", "unfinished"


def outcomes(path: Path) -> dict[str, dict[str, Any]]:
    return {line["test"]: line for line in read_lines(path)}


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.addoption("--journal", type=Path, help="record outcomes here, and skip tests it holds")


def pytest_configure(config: "pytest.Config") -> None:
    if path := config.getoption("journal"):
        config.pluginmanager.register(Journal(path))


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def pytest_collectreport(self, report: "pytest.CollectReport") -> None:
        if report.failed:
            self._write(report.nodeid, "failed", reason=_reason(report))

    def pytest_collection_finish(self, session: "pytest.Session") -> None:
        self.session = session
        begun = {test for test, line in outcomes(self.path).items() if line["outcome"] != NOT_RUN}
        session.items[:] = [item for item in session.items if item.nodeid not in begun]
        for item in session.items:
            self._write(item.nodeid, NOT_RUN)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._seconds = 0.0
        self._write(nodeid, UNFINISHED, reason="it hung, crashed or ran out of time")

    def pytest_runtest_logreport(self, report: "pytest.TestReport") -> None:
        self._seconds += report.duration
        if report.when == "call" or not report.passed:
            reason = {} if report.passed else {"reason": _reason(report)}
            self._write(report.nodeid, report.outcome, seconds=round(self._seconds, 1), **reason)
        if report.failed and "CUDA error" in report.longreprtext:
            self.session.shouldstop = "After a CUDA error, every later call in this process fails."

    def _write(self, test: str, outcome: str, **details: Any) -> None:
        with self.path.open("a") as file:
            print(json.dumps({"test": test, "outcome": outcome, **details}), file=file)


def _reason(report: "pytest.CollectReport | pytest.TestReport") -> str:
    """The end of the traceback is kept here, since pytest prints its own only if it survives."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return report.longreprtext[-4000:]
