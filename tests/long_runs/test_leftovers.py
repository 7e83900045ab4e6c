"""What a killed command leaves is cleared by the next, and the user's own files are not."""

import errno
import os
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import pairs, tree, write, write_images, write_tar
from tests.support.running import VLP, kill_tree, quick, refused, started, vlp
from tests.support.small_disk import run_on_small_disk
from vlp.data.features.key_index import KeyIndex
from vlp.tools.curation import outputs

WRITER = """
import sys, time
from pathlib import Path
from vlp.utils import scratch
folder = scratch.Folder()
with scratch.output(Path(sys.argv[1])) as partial:
    partial.write_bytes(bytes(1000))
    print(partial, folder.path, flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("command", ["embed", "export"])
def test_the_next_command_clears_a_dead_writers_files_and_not_a_living_ones(
    command, tower, shards, tmp_path
):
    out = tmp_path / ("rows.npy" if command == "embed" else "out")
    words = [shards] if command == "embed" else ["--format", "timm"]
    with started([sys.executable, "-c", WRITER, out]) as writer:
        partial, temporary = writer.stdout.readline().split()
        vlp(command, tower, *words, "--out", out)
        assert os.path.exists(partial) and os.path.exists(temporary)
        kill_tree(writer)
    vlp(command, tower, *words, "--out", out)
    assert not list(tmp_path.glob(".*"))
    assert command == "export" or not os.path.exists(temporary)


def test_a_filter_that_was_stopped_after_its_shards_runs_again(
    tower, shards, tmp_path, monkeypatch
):
    words = ["shards", "filter", shards, "--model", tower, "--keep", 0.5, "--out"]
    vlp(*words, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(outputs, "write_scores", lambda *_: sys.exit())
        vlp(*words, tmp_path / "stopped")
    vlp(*words, tmp_path / "stopped")
    assert tree(tmp_path / "stopped") == tree(tmp_path / "whole")
    assert "holds shards already" in refused(*words, tmp_path / "stopped")


def test_a_build_keeps_a_rejected_file_that_is_the_users(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    rows = "image,caption\na.jpg,a cat\nb.jpg,a dog\n"
    mine = write(tmp_path / "out/rejected.jsonl", '{"image": "mine.jpg"}\n')
    words = ["shards", "build", tmp_path / "t.csv", "--out", tmp_path / "out", "--overwrite"]
    write(tmp_path / "t.csv", rows)
    assert vlp(*words)["samples"] == 2
    write(tmp_path / "t.csv", rows + "c.jpg,absent\n")
    assert "rejected.jsonl is not a build's" in refused(*words)
    assert mine.read_text() == '{"image": "mine.jpg"}\n'
    mine.unlink()
    assert vlp(*words)["rejected"] == 1
    write(tmp_path / "t.csv", rows)
    assert vlp(*words)["rejected"] == 0 and not mine.exists()


@pytest.mark.slow
def test_a_full_disk_under_transformers_is_said_plainly(shards, tmp_path):
    quick("tiny/clip", shards, tmp_path / "run")
    command = [*VLP, "export", tmp_path / "run", "--format", "transformers"]
    done = run_on_small_disk(
        tmp_path / "disk", 100_000, [*command, "--out", tmp_path / "disk/a"], 1
    )
    assert "The disk is full" in done.stderr and "Traceback" not in done.stderr
    assert not list((tmp_path / "disk").iterdir())


@pytest.mark.slow
def test_a_full_temporary_folder_is_said_plainly(tower, tmp_path):
    shard = write_tar(tmp_path / "a.tar", pairs(range(2000)))
    command = ["env", f"TMPDIR={tmp_path}/disk", *VLP, "embed", tower, shard]
    done = run_on_small_disk(tmp_path / "disk", 40_000, [*command, "--out", tmp_path / "a.npy"], 1)
    assert f"The disk is full: cannot write {tmp_path}/disk" in done.stderr
    assert os.strerror(errno.ENOSPC) in done.stderr and "Traceback" not in done.stderr


def test_the_cache_is_shown_and_pruned_by_age_and_by_size(fresh_cache):
    ages = {"shards/a.tar": 40, "shards/b.tar": 2, "evaluation/c/d": 9, "evaluation/c": 9}
    for name, days in ages.items():
        path = (
            fresh_cache / name if name == "evaluation/c" else write(fresh_cache / name, bytes(1000))
        )
        os.utime(path, (time.time() - days * 86_400,) * 2)
    os.utime(write(fresh_cache / "photos/mine.jpg", "mine"), (1, 1))
    shown = vlp("cache")
    assert shown["kinds"]["shards"] == {"entries": 2, "bytes": 2000, "days_unused": 40}
    assert vlp("cache", "prune", "--older-than", 0, "--dry-run")["removed_bytes"] == shown["bytes"]
    assert vlp("cache", "prune", "evaluation")["removed_bytes"] == 0
    assert vlp("cache", "prune")["bytes"] == 2000
    vlp("cache", "prune", "--keep-gb", 1.5e-6)
    assert set(tree(fresh_cache)) == {"shards/b.tar", "photos/mine.jpg"}
    assert "Did you mean 'shards'" in refused("cache", "prune", "shard")


@given(st.lists(st.lists(st.lists(st.integers(-40, 40), max_size=9), max_size=3), max_size=8))
def test_the_key_index_finds_what_a_search_of_every_array_finds(additions):
    index, arrays, asked = KeyIndex(), [], np.arange(45, -45, -1)
    for added in additions:
        index.extend([np.array(each, np.int64) for each in added])
        arrays += added
        for key, number, row in zip(asked, *index.find(asked), strict=True):
            is_stored = any(key in each for each in arrays)
            assert (number >= 0) == is_stored and (not is_stored or arrays[number][row] == key)


@pytest.mark.parametrize("seed", range(20))
def test_the_key_index_finds_stretches_of_keys_with_gaps_and_strangers(seed):
    random = np.random.default_rng(seed)
    keys = random.integers(-(2**63), 2**63, 20_000)
    arrays = np.split(keys[:18_000], np.sort(random.integers(18_000, size=12)))
    random.shuffle(arrays)
    index = KeyIndex()
    index.extend(arrays)
    stored = {key: (n, row) for n, each in enumerate(arrays) for row, key in enumerate(each)}
    start = random.integers(10_000)
    for asked in (keys[start:17_000], np.delete(keys, random.integers(20_000, size=9)), keys[::-1]):
        found = [(n, row) if n >= 0 else None for n, row in zip(*index.find(asked), strict=True)]
        assert found == [stored.get(key) for key in asked]


def test_a_pass_in_the_stored_order_sorts_few_keys(monkeypatch):
    keys, sorted_keys = np.random.default_rng(0).integers(-(2**63), 2**63, 100_000), []
    monkeypatch.setattr(np, "argsort", lambda some: sorted_keys.append(len(some)) or some.argsort())
    index = KeyIndex()
    index.extend(np.split(keys, 5)[::-1])
    assert all((index.find(block)[0] >= 0).all() for block in np.split(keys, 8))
    assert 0 < sum(sorted_keys) < len(keys) / 10
