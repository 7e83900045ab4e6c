"""The sockets between ranks: room for enough of them, and what their errors mean."""

import os
import re

from vlp.errors import InputError, VlpError, first_line
from vlp.utils import host

_INTERFACE = (
    "Set GLOO_SOCKET_IFNAME, and on GPUs NCCL_SOCKET_IFNAME, to the network interface by which "
    "the machines reach each other."
)
_PEER_GONE = "closed by peer|reset by peer|broken pipe|connection was likely closed|ncclRemoteError"
_TIMED_OUT = "timed out|timeout"


def allow_open_files(sockets: int, spare: int) -> None:
    """Raise the soft limit on open files, often 1,024, to `sockets`, and `spare` more if it can."""
    import resource  # Windows has none, and runs no job of several ranks.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    unlimited = resource.RLIM_INFINITY
    if hard != unlimited and hard < sockets:
        raise InputError(
            f"So many ranks need over {sockets:,} open files in each process, and the hard limit "
            f"is {hard:,}. Raise `ulimit -Hn`; under SLURM, also add --propagate=NOFILE to srun."
        )
    wanted = sockets + spare if hard == unlimited else min(sockets + spare, hard)
    if soft != unlimited and soft < wanted:
        host.undo_later(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def failure_to_join(error: Exception, timeout: float) -> VlpError:
    """Return the error to raise when the ranks could not form their job."""
    address = os.environ.get("MASTER_ADDR")
    port = os.environ.get("MASTER_PORT")
    if _says(error, "EADDRINUSE|address already in use"):
        return InputError(
            f"Port {port} is in use, perhaps by another job. Choose another with the launcher's "
            "--master_port, or with MASTER_PORT."
        )
    if _says(error, "environment variable"):
        return InputError(f"WORLD_SIZE is set, but not by a launcher: {first_line(error)}.")
    if _says(error, "unable to find address|connectFullMesh"):
        return VlpError(f"The ranks cannot connect: {first_line(error)}. {_INTERFACE}")
    if _says(error, _TIMED_OUT):
        return VlpError(
            f"The ranks did not all meet at {address}:{port} within {timeout:g} s "
            f"(engine.timeout): {first_line(error)}. Check that every rank has started, and can "
            "reach that address."
        )
    return VlpError(cause_of(error, timeout))


def cause_of(error: Exception, timeout: float) -> str:
    """Explain an error of gloo, NCCL or torch's store in a sentence."""
    if _says(error, "too many open files"):
        return "This rank ran out of open files. Raise `ulimit -n`."
    if _says(error, _PEER_GONE):
        return "Another rank died or left."
    if _says(error, _TIMED_OUT):
        return f"Another rank was silent for {timeout:g} s (engine.timeout)."
    # NCCL names the cause in its last line.
    last = str(error).strip().partition("Last error:")[2].strip()
    hint = " NCCL_DEBUG=INFO shows more." if _says(error, "nccl") else ""
    detail = first_line(error) + (f": {first_line(Exception(last))}" if last else "")
    return f"The ranks cannot communicate: {detail}.{hint}"


def _says(error: Exception, pattern: str) -> bool:
    return bool(re.search(pattern, str(error), re.IGNORECASE))
