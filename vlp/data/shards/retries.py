"""Wait out a store's failures, with growing and jittered pauses.

A host that has never answered may be a typing mistake, so it gets a few seconds. One that has
answered, even with "too many requests", gets `VLP_RETRY_SECONDS`.
"""

import ftplib
import math
import os
import random
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity

from vlp.data.shards.addresses import origin, shown
from vlp.errors import InputError, Interrupted, first_line
from vlp.utils import console

T = TypeVar("T")

RETRIES = 5  # A host that has never answered gets this many.
DEFAULT_SECONDS = 600
_FIRST_WAIT = 0.25
_LONGEST_WAIT = 30
_SECONDS_BEFORE_A_WARNING = 5
_NAP_SECONDS = 0.1

stop_requests: Sequence[object] = ()
"""A run puts its list of signals here. Once that holds one, no wait goes on."""

_answering_hosts: set[str] = set()
_jitter = random.SystemRandom()  # A seeded generator would make every rank pause alike.


class Refused(InputError):
    """The error for a request that the server answered and refused."""


class Outage(Interrupted, InputError):
    """A store failed for longer than the limit. The same command may work later."""


def patience() -> float:
    """Return for how many seconds an outage is waited out."""
    given = os.environ.get("VLP_RETRY_SECONDS") or DEFAULT_SECONDS
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given)
    raise InputError(f"VLP_RETRY_SECONDS is '{given}'. Set it to a number from 0.")


def expect_answers(urls: Iterable[str]) -> None:
    """Note that these addresses are known to be right, so that silence there is an outage."""
    _answering_hosts.update(map(origin, urls))


def retrying(url: str, action: Callable[[], T], patient: bool = True) -> T:
    """Call `action` until it works. Unless it is `patient`, it gets only a few tries."""
    limit = patience()

    def is_outage() -> bool:
        return patient and origin(url) in _answering_hosts

    def attempt() -> T:
        try:
            result = action()
        except Exception as error:
            if _response(error)[0]:
                expect_answers([url])
            raise
        expect_answers([url])
        return result

    def pause(state: tenacity.RetryCallState) -> float:
        longest = min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** min(state.attempt_number - 1, 20))
        backoff = longest * _jitter.uniform(0.5, 1)
        if not is_outage():
            return backoff
        return _retry_after(_error(state)) + min(backoff, max(0, limit - _elapsed(state)))

    def must_stop(state: tenacity.RetryCallState) -> bool:
        if not is_outage():
            return state.attempt_number > RETRIES
        return bool(stop_requests) or _elapsed(state) + _retry_after(_error(state)) >= limit

    def sleep(seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not (is_outage() and stop_requests):
            time.sleep(min(left, _NAP_SECONDS))

    def warn_once(state: tenacity.RetryCallState) -> None:
        before = state.idle_for - state.upcoming_sleep
        if is_outage() and before <= _SECONDS_BEFORE_A_WARNING < state.idle_for:
            reason = _reason(_error(state))
            console.warn(f"Waiting for {shown(url)} ({reason}), for up to {limit:g} s.")

    tries = tenacity.Retrying(
        sleep=sleep,
        wait=pause,
        stop=must_stop,
        retry=tenacity.retry_if_exception(_may_pass),
        before_sleep=warn_once,
        reraise=True,
    )
    try:
        return tries(attempt)
    except InputError:
        raise
    except Exception as error:  # Each protocol has errors of its own.
        # The cause is not chained, because its text would put a signed query into a traceback.
        raise _explained(url, error, tries.statistics["attempt_number"], is_outage()) from None


def outage(url: str, reason: str) -> Outage:
    """Return the error for a store that did not come back in time."""
    return Outage(
        f"Cannot read {shown(url)}: {reason}. Run the same command when the store is back. "
        f"VLP_RETRY_SECONDS, now {patience():g}, sets how long to wait for it."
    )


def _explained(url: str, error: Exception, tries: int, is_outage: bool) -> Exception:
    if _may_pass(error) and is_outage:
        return outage(url, f"{_reason(error)} (tries: {tries})")
    is_absent = isinstance(error, FileNotFoundError) and _response(error)[0] in (None, 404)
    if is_absent and not _may_pass(error):
        return FileNotFoundError(shown(url))
    return (InputError if _may_pass(error) else Refused)(
        f"Cannot read {shown(url)} (tries: {tries}): {_reason(error)}. "
        "Check the address, the credentials and the network."
    )


def _error(state: tenacity.RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()


def _elapsed(state: tenacity.RetryCallState) -> float:
    return state.seconds_since_start or 0.0


def _cause(error: BaseException) -> BaseException:
    """fsspec reports any HTTP failure as "not found", so the cause says more."""
    return error.__cause__ or error


def _reason(error: BaseException) -> str:
    status, _ = _response(error)
    return f"HTTP {status}" if status else first_line(_cause(error))


def _response(error: BaseException) -> tuple[int | None, Any]:
    """Return the status and the headers in an error of aiohttp, botocore or the hub's client."""
    cause = _cause(error)
    response = getattr(cause, "response", None)
    if isinstance(response, dict):
        about = response.get("ResponseMetadata", {})
        return about.get("HTTPStatusCode"), about.get("HTTPHeaders")
    holder = cause if response is None else response
    status = getattr(holder, "status", None) or getattr(holder, "status_code", None)
    return status, getattr(holder, "headers", None)


def _may_pass(error: BaseException) -> bool:
    """Return whether a failure may be over by the next try, as opposed to a refusal."""
    if isinstance(error, InputError) or not isinstance(error, Exception):
        return False
    if status := _response(error)[0]:
        return not 400 <= status < 500 or status in (408, 429)
    cause = _cause(error) if isinstance(error, FileNotFoundError) else error
    is_refusal = isinstance(cause, FileNotFoundError | PermissionError | ftplib.error_perm)
    return not (is_refusal or "Credentials" in repr(cause))


def _retry_after(error: BaseException) -> float:
    """Return the seconds that the server asked for, as a number or as a date."""
    asked = (_response(error)[1] or {}).get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    try:
        return max(0.0, parsedate_to_datetime(asked).timestamp() - time.time())
    except ValueError:
        return 0.0
