"""The GPU kit's parts, on toy wheels and toy tests; and its list of wheels, on the real project."""

import ast
import json
import os
import sys
import time
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path
from subprocess import check_output

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from eval.gpu_kit import ROOT, KitError, gather, journal, output, summary
from eval.gpu_kit.install import install
from eval.gpu_kit.overlay import Overlay
from eval.gpu_kit.process import run_until
from eval.gpu_kit.selection import installed, project_requirements, select
from eval.gpu_kit.stages import Stages
from tests.support.data import tree, write
from tests.support.running import PATIENCE, run

ON_A_STOCK_IMAGE = {
    "aiohttp", "huggingface-hub", "matplotlib", "numpy", "pillow", "pyarrow", "scipy", "tokenizers",
    "torch", "torchvision", "transformers",
}  # fmt: skip
TOY_TESTS = """
import os, time, pytest
pytestmark = getattr(pytest.mark, "gpu")  # The usual spelling would make this a GPU test file.
def test_fails(): assert 1 == 2
def test_hangs(): time.sleep(1000)
def test_crashes(): os._exit(3)
def test_spoils_the_device():
    os.environ["SPOILT"] = "1"
    raise RuntimeError("CUDA error: device-side assert triggered")
def test_passes(): assert "SPOILT" not in os.environ
"""


def package_files(name, version, *requires):
    about = f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return {
        f"{name}.py": f"VERSION = '{version}'",
        f"{about}/METADATA": "\n".join(lines + [f"Requires-Dist: {each}" for each in requires]),
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
        f"{about}/RECORD": "",
    }


def put_on_machine(site, *package):
    for name, text in package_files(*package).items():
        write(site / name, text)


def wheel(folder, name, version, *requires, tag="py3-none-any"):
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        for member, text in package_files(name, version, *requires).items():
            archive.writestr(member, text)
    return path


def kit_packages():
    lines = gather.WHEELS.read_text().splitlines()
    return {"deepspeed"} | {canonicalize_name(n) for n in lines if n and not n.startswith("#")}


def test_the_machines_copy_stays_unless_a_requirement_rules_it_out(tmp_path):
    for name in ("recent", "old", "outgrown"):
        put_on_machine(tmp_path / "site", name, "1.0")
        wheel(tmp_path, name, "2.0")
    put_on_machine(tmp_path / "site", "early", "1.1a0", "absent", "helper; extra == 'web'")
    wheel(tmp_path, "helper", "1.0", "outgrown>=2", "absent; sys_platform == 'win32'")
    own = installed([str(tmp_path / "site")])
    wanted = ["recent>=1", "old>=2", "outgrown", "early[web]>=1"]
    for order in (wanted, wanted[::-1]):
        chosen = select(order, own, tmp_path)
        assert set(chosen.wheels) == {"old", "outgrown", "helper"}
        assert (chosen.kept, chosen.missing) == ({"recent": "1.0", "early": "1.1a0"}, {})


def test_everything_missing_is_named_together(tmp_path):
    put_on_machine(tmp_path / "site", "old", "1.0")
    foreign = wheel(tmp_path, "binary", "1.0", tag="cp38-cp38-manylinux2014_x86_64")
    wheel(tmp_path, "carried", "1.0", "absent")
    chosen = select(["old>=2", "binary", "carried"], installed([str(tmp_path / "site")]), tmp_path)
    assert set(chosen.wheels) == {"carried"}
    assert chosen.missing["old"] == "old>=2: this machine has 1.0"
    assert chosen.missing["absent"] == "absent: this machine has none"
    assert f"{foreign.name} is for another Python" in chosen.missing["binary"]


def test_the_overlay_wins_and_the_machine_stays_as_it_was(tmp_path, monkeypatch):
    site = tmp_path / "site"
    for name in ("kept", "old"):
        put_on_machine(site, name, "1.0")
    before = tree(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    overlay = Overlay(tmp_path / "work", [str(site)])
    overlay.install([wheel(tmp_path, "old", "2.0")], overlay.site)
    command = ["python", "-c", "import kept, old; print(kept.VERSION, old.VERSION)"]
    assert check_output(command, env=overlay.environment, text=True) == "1.0 2.0\n"
    assert tree(site) == before


def test_the_peers_webdataset_stands_apart_from_ours(tmp_path):
    put_on_machine(tmp_path / "site", "torch", "2.11.0")
    (tmp_path / "peer").mkdir()
    wheel(tmp_path, "webdataset", "1.0.2")
    wheel(tmp_path / "peer", "webdataset", "0.2.86")
    results = output.Output(tmp_path / "out")
    overlay = install(tmp_path, [str(tmp_path / "site")], tmp_path / "work", results)
    assert "1.0.2" in (overlay.site / "webdataset.py").read_text()
    assert "0.2.86" in (overlay.prefix / "speed-peer/webdataset.py").read_text()
    missing = json.loads((tmp_path / "out/summary.json").read_text())["missing"]
    assert "pandas: this machine has none" in missing
    with pytest.raises(KitError, match="has no torch"):
        install(tmp_path, [], tmp_path / "work", results)


def test_a_folder_with_no_kit_is_refused(tmp_path):
    done = run([sys.executable, "-m", "eval.gpu_kit", "--kit", tmp_path], code=2, cwd=ROOT)
    assert "Run `make gpu-kit`" in done.stderr


def test_gathering_replaces_no_other_folder(tmp_path):
    write(tmp_path / "notes.txt", "mine")
    with pytest.raises(KitError, match="would be lost"):
        gather.gather(tmp_path, "3.12", "x86_64")


@pytest.mark.slow
def test_tests_that_fail_hang_or_crash_do_not_stop_the_rest(tmp_path):
    write(tmp_path / "toy/pytest.ini", "[pytest]\nmarkers = gpu")
    write(tmp_path / "toy/test_toy.py", TOY_TESTS)
    write(tmp_path / "toy/test_unimportable.py", "import absent")
    results = output.Output(tmp_path / "out")
    stages = Stages(sys.executable, os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, results)
    assert stages.tests(time.monotonic() + PATIENCE, 2, [tmp_path / "toy"]) == "failed"
    assert summary.results(results)["failed_tests"] == {
        "test_unimportable.py": "failed",
        "test_toy.py::test_fails": "failed",
        "test_toy.py::test_hangs": "unfinished",
        "test_toy.py::test_crashes": "unfinished",
        "test_toy.py::test_spoils_the_device": "failed",
    }
    outcomes = journal.outcomes(results.tests)
    assert outcomes["test_toy.py::test_passes"]["outcome"] == "passed"
    assert "assert 1 == 2" in outcomes["test_toy.py::test_fails"]["reason"]
    assert "in test_hangs" in (tmp_path / "out/kit.log").read_text()


def test_a_command_ends_at_its_deadline():
    assert run_until(time.monotonic(), ["sleep", 1000], dict(os.environ), print) is None


@pytest.mark.slow
def test_an_interrupted_command_leaves_no_rank_behind():
    ranks = []

    def interrupt(chunk):
        ranks.append(psutil.Process(int(chunk)))
        raise KeyboardInterrupt

    launcher = ["sh", "-c", "setsid sh -c 'echo $$; exec sleep 1000' & wait"]
    with pytest.raises(KeyboardInterrupt):
        run_until(time.monotonic() + PATIENCE, launcher, dict(os.environ), interrupt)
    ranks[0].wait(PATIENCE)


def test_the_log_is_capped_and_earlier_results_go(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MAX_FILE_BYTES", 1000)
    earlier = write(tmp_path / "speed.jsonl", "{}\n")
    results = output.Output(tmp_path)
    for _ in range(5):
        results.relay(b"#" * 600)
    results.say("the next stage")
    log = (tmp_path / "kit.log").read_text()
    assert (log.count("#"), log.endswith("the next stage\n")) == (1000, True)
    assert not earlier.exists()


def test_the_kit_and_a_stock_image_hold_every_dependency():
    own, carried = installed(sys.path), kit_packages()
    lines = project_requirements() + [r for n in carried & set(own) for r in own[n].requires or []]
    needed = {
        canonicalize_name(each.name)
        for each in map(Requirement, lines)
        if not each.marker or each.marker.evaluate({"extra": ""})
    }
    assert needed - carried - ON_A_STOCK_IMAGE == set(), f"Add them to {gather.WHEELS}."


def test_m_gpu_collects_only_files_whose_imports_the_kit_has(pytestconfig, monkeypatch):
    monkeypatch.setattr(pytestconfig.option, "markexpr", "gpu")
    ignores, tests = pytestconfig.hook.pytest_ignore_collect, ROOT / "tests"
    files = [p for p in tests.rglob("*.py") if not ignores(collection_path=p, config=pytestconfig)]
    assert tests / "train/test_gpu.py" in files
    owners, available = packages_distributions(), kit_packages() | ON_A_STOCK_IMAGE | {"vlp"}
    available.remove("installer")  # It runs from inside its wheel, and is never installed.
    assert Path(__file__) not in files
    for path in files:
        for node in ast.parse(path.read_text()).body:
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
                providers = {canonicalize_name(n) for n in owners.get(name.split(".")[0], ["vlp"])}
                assert providers & available, f"{path} imports {name}"
