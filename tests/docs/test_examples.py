"""Every example in the docs runs as it is printed, but for the length of its training.

A page's `sh` blocks run in bash and its `python` blocks in one Jupyter kernel, from top to bottom,
in a folder of their own. A block whose first line is `# NAME.EXT` is saved as that file. The line
`<!-- needs: WHAT -->` above a block leaves it out.
"""

import csv
import os
import re
import shutil
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from jupyter_client import KernelManager

from tests.support.data import captioned_table, class_folders, write
from tests.support.running import BIN, PATIENCE, run
from vlp.data import build_shards

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These pages make their own shards and runs.
FROM_SCRATCH = {"README.md", "tutorial.md", "python.md"}
FENCE = re.compile(r"(?:<!-- needs: (.+) -->\n+)?^ *```(\w*)\n((?s:.*?))^ *```$", re.MULTILINE)


@dataclass
class Block:
    needs: str
    language: str
    code: str

    @property
    def file_name(self):
        named = re.match(r"# ([\w./-]+\.\w+)\n", self.code)
        return named and named[1]

    @property
    def runs(self):
        return self.language in ("sh", "python") and not self.needs and not self.file_name


def blocks_of(page):
    return [Block(*parts) for parts in FENCE.findall(page.read_text())]


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """The files that the docs suppose their reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    table = captioned_table(folder, 120)
    (folder / "images").rename(folder / "photos")
    with table.open() as source, (folder / "pairs.csv").open("w", newline="") as target:
        csv.writer(target).writerows([Path(name).name, text] for name, text in csv.reader(source))
    table.unlink()
    shutil.copy(folder / "photos/0000.jpg", folder / "photo.jpg")
    for seed, split in enumerate(["train", "test"]):
        class_folders(folder / "classes" / split, [("red", "star"), ("blue", "circle")], 12, seed)
    return folder


@contextmanager
def jupyter_kernel(folder, environment):
    """Start a real kernel, and yield a function that runs one cell in it."""
    manager = KernelManager(transport="ipc", ip=str(folder / ".kernel"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder, env=environment)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)

        def execute(code):
            reply = client.execute_interactive(code, timeout=PATIENCE)["content"]
            assert reply["status"] == "ok", "\n".join([code, *reply.get("traceback", [])])

        yield execute
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run_blocks(blocks, folder):
    environment = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT / 'tests/support/short_runs'}{os.pathsep}{ROOT}",
        "IPYTHONDIR": str(folder / ".ipython"),
        "HF_HUB_OFFLINE": "1",
    }
    with ExitStack() as stack:
        execute = None
        for block in blocks:
            if block.file_name:
                write(folder / block.file_name, block.code)
            elif block.runs and block.language == "sh":
                run(["bash", "-euxo", "pipefail", "-c", block.code], cwd=folder, env=environment)
            elif block.runs:
                execute = execute or stack.enter_context(jupyter_kernel(folder, environment))
                execute(block.code)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(b.runs for b in blocks_of(p))], ids=lambda page: page.name
)
def test_the_examples_run_and_leave_the_readers_table_alone(
    page, users_files, tower, lit, tmp_path
):
    folder = shutil.copytree(users_files, tmp_path / "work")
    if page.name not in FROM_SCRATCH:
        build_shards(
            folder / "pairs.csv", folder / "shards", images=folder / "photos", val_fraction=0.2
        )
        shutil.copytree(tower, folder / "runs/tower")
        shutil.copytree(lit, folder / "runs/lit")
    run_blocks(blocks_of(page), folder)
    assert (folder / "pairs.csv").read_bytes() == (users_files / "pairs.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("language", "code"), [("sh", "false\ntrue\n"), ("python", "1 / 0\n")])
def test_an_example_that_fails_is_noticed(language, code, tmp_path):
    with pytest.raises(AssertionError, match=r"false|ZeroDivisionError"):
        run_blocks([Block("", language, code)], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_hides_in_a_block_without_a_language(page):
    known = {"sh", "python", "yaml", "json", "text", "math", "mermaid"}
    assert {block.language for block in blocks_of(page)} <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
