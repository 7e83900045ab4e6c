"""Run a command on a disk that really fills: a small tmpfs in a mount namespace of its own."""

import shutil
import subprocess

import pytest

from tests.support.running import run

_SCRIPT = """
disk=$1 size=$2; shift 2
cp -a "$disk" "$disk.before" && mount -t tmpfs -o size=$size tmpfs "$disk" || exit 99
cp -a "$disk.before/." "$disk"
"$@"; code=$?
cp -a "$disk" "$disk.after"
exit $code
"""
_NAMESPACE = ["unshare", "--user", "--map-root-user", "--mount"]


def run_on_small_disk(folder, size, command, code):
    """While the command runs, `folder` holds `size` bytes at most. Its content is kept."""
    folder.mkdir(exist_ok=True)
    probe = [*_NAMESPACE, "mount", "-t", "tmpfs", "tmpfs", folder]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this system allows no mount namespace")
    done = run([*_NAMESPACE, "sh", "-c", _SCRIPT, "sh", folder, size, *command], code)
    shutil.rmtree(folder)
    folder.with_name(f"{folder.name}.after").rename(folder)
    return done
