"""Put the real WordNet where nltk finds it: Debian's small packages, or else nltk's download."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nltk
from filelock import FileLock

HOME = Path(sys.prefix, "nltk_data")
PACKAGES = ["wordnet-base", "wordnet-sense-index"]
LEXICOGRAPHER_FILES = 45


def install():
    HOME.mkdir(0o755, exist_ok=True)
    with FileLock(HOME / ".lock"):
        if any((HOME / "corpora").glob("wordnet*")):
            return
        if shutil.which("apt-get"):
            from_debian()
        else:
            nltk.download("wordnet", download_dir=HOME, raise_on_error=True)


def from_debian():
    with tempfile.TemporaryDirectory(dir=HOME) as name:
        scratch = Path(name)

        def run(*words, check=True):
            return subprocess.run(words, cwd=scratch, capture_output=True, check=check).returncode

        if run("apt-get", "download", *PACKAGES, check=False):
            # Package lists of its own need no root.
            (scratch / "lists/partial").mkdir(parents=True)
            own = ["-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
            run("apt-get", *own, "update")
            run("apt-get", *own, "download", *PACKAGES)
        for package in scratch.glob("*.deb"):
            run("dpkg", "--extract", package, scratch)
        database = scratch / "usr/share/wordnet"
        # nltk wants the names of the lexicographers' files, which Debian omits and vlp never reads.
        names = (f"{number:02d}\tfile{number}\t0\n" for number in range(LEXICOGRAPHER_FILES))
        (database / "lexnames").write_text("".join(names))
        (database / "lexnames").chmod(0o644)
        (HOME / "corpora").mkdir(0o755, exist_ok=True)
        database.rename(HOME / "corpora/wordnet")
