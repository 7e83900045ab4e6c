import json
import os
import pty
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.data import write, write_images
from tests.support.running import VLP, run, started, train_words
from vlp import cli

ROOT = Path(__file__).parents[2]


def test_help_imports_no_torch():
    imports = run([sys.executable, "-X", "importtime", "-m", "vlp", "--help"])
    assert "shards" in imports.stdout
    assert not {"torch", "numpy"} & {
        line.split("|")[-1].strip() for line in imports.stderr.splitlines()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["shards", "build", "nowhere.csv", "--out", "out"], "nowhere.csv does not exist"),
        (["shards", "inspect", "."], "holds no .tar shards"),
        (["shards", "build", "x"], "--out"),
        (["train", "tiny/superclas"], "Did you mean 'tiny/superclass'?"),
        (["eval", "zeroshot", "nowhere", "."], "nowhere does not exist"),
    ],
)
def test_bad_input_exits_2_with_one_line(words, cause, tmp_path):
    done = run([*VLP, *words, "--json"], code=2, cwd=tmp_path)
    (message,) = [line for line in done.stderr.splitlines() if not line.endswith(" ...")]
    assert cause in message
    assert cause in json.loads(done.stdout)["error"]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_training_needs_no_compiler_shows_a_bar_and_keeps_stdout_for_json(shards, tmp_path):
    bare = os.environ | {
        "PATH": str(tmp_path),
        "TORCH_EXTENSIONS_DIR": str(tmp_path / "ops"),
        "TERM": "xterm",
    }
    ours, terminal = pty.openpty()
    command = [*VLP, "train", "--json", *train_words("tiny/superclass", shards, tmp_path / "run")]
    with started(command, env=bare | {"COLUMNS": "120"}, stderr=terminal) as process:
        os.close(terminal)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
        assert process.wait() == 0, screen
        assert json.loads(process.stdout.read())["steps"] == 30
    assert all(
        word in screen.decode() for word in ("deepspeed", "━", "30/30", "loss", "samples/s", "left")
    )
    assert not (tmp_path / "ops").exists()


def test_users_text_cannot_steer_the_terminal(tmp_path):
    write_images(tmp_path, "a.jpg")
    table = write(tmp_path / "t.csv", "image,caption\n\x1b[2Jgone.jpg,x\n")
    done = run([*VLP, "shards", "build", table, "--out", tmp_path / "out"], code=2)
    assert "\\x1b[2Jgone.jpg" in done.stderr


@pytest.mark.slow
def test_the_wheel_installs_vlp_alone_and_runs_the_demo_from_another_folder(tmp_path):
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT])
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as packed:
        assert {name.partition("/")[0].partition("-")[0] for name in packed.namelist()} == {"vlp"}
        packed.extractall(tmp_path / "site")
    (tmp_path / "elsewhere").mkdir()
    there = {
        "cwd": tmp_path / "elsewhere",
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")},
    }
    assert (
        str(tmp_path)
        in run([sys.executable, "-c", "import vlp; print(vlp.__file__)"], **there).stdout
    )
    found = json.loads(run([*VLP, "demo", "--json"], **there).stdout)
    assert found["metrics"]["top1"] > max(3 * found["chance"], found["one_attribute_ceiling"])

    assert "Where a word is" in (tmp_path / "elsewhere" / found["report"]).read_text()

    captions = (tmp_path / "elsewhere/demo/pictures/train.csv").read_text()
    unseen = [path.name for path in (tmp_path / "elsewhere/demo/pictures/unseen").iterdir()]
    assert len(unseen) == 12
    assert not any(name in captions for name in unseen)


@pytest.mark.slow
def test_the_reference_is_up_to_date():
    made = run([sys.executable, ROOT / "docs/make_reference.py"]).stdout
    assert made == (ROOT / "docs/reference.md").read_text(), "run `make reference`"


def test_one_process_can_run_the_command_twice(shards, tmp_path):
    for name in ("first", "second"):
        assert (
            cli.main(["train", *train_words("tiny/dcl", shards, tmp_path / name, "train.steps=1")])
            == 0
        )
