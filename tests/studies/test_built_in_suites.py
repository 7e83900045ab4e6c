"""Every built-in suite runs to its end, on miniatures of its data."""

from pathlib import Path

import pytest

from tests.evaluate.test_benchmark_layout import TEMPLATES, benchmark
from tests.support import scenes
from tests.support.data import class_folders, write
from tests.support.running import vlp
from vlp.studies import paths, suite
from vlp.studies.suite_file import build_suite, columns_of

MASKED = {"linear-seg", "zeroshot-seg", "discovery"}


@pytest.fixture(scope="module")
def miniatures(tmp_path_factory, mask_shards, box_shards, shards):
    folder = tmp_path_factory.mktemp("miniatures")
    classes = class_folders(folder / "classes", [("red", "star"), ("blue", "circle")], 11)
    vlp("shards", "build", classes, "--out", folder / "labelled")
    write(folder / "wds/classnames.txt", "\n".join(scenes.NAMES))
    write(folder / "wds" / TEMPLATES, "a {c} thing.\n")
    return {
        "classes": folder / "labelled",
        "masks": mask_shards,
        "multilabel": box_shards,
        "retrieval": shards,
        "wds zeroshot": benchmark(folder / "wds", "cls", str),
        "wds retrieval": benchmark(folder / "captions", "txt", scenes.NAMES.__getitem__),
    }


def lay_out(settings, miniatures):
    """Put a miniature of the right kind at each path that a column reads."""
    task, beside = settings.task, miniatures["masks"].parent
    kind = f"wds {task}" if "wds_" in settings.data else "masks" if task in MASKED else task
    source = beside / "images" if settings.masks else miniatures.get(kind, miniatures["classes"])
    links = dict.fromkeys([settings.data, settings.train], source)
    links |= dict.fromkeys([settings.masks, settings.train_masks], beside / "masks")
    links[settings.classnames] = beside / "masks/classnames.txt"
    for name, target in links.items():
        if name and not (path := Path(name)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target)


@pytest.mark.slow
@pytest.mark.parametrize("name", paths.built_in("suite"))
def test_a_suite_fills_every_cell(name, miniatures, colours, tmp_path):
    spec = build_suite(name, {"data": tmp_path / "data", "model": colours, "tower": colours})
    for settings, _ in (columns := columns_of(spec)).values():
        lay_out(settings, miniatures)
    (own,) = (title for title, model in spec.models.items() if model == str(colours))
    result = suite(spec.model_dump(), out=tmp_path / "out", models=own)
    assert result.failures == {} and result.scores[own].keys() == columns.keys()
    assert all(0 <= row["metrics"][columns[row["column"]][1][0]] <= 1 for row in result.rows)
    if name == "datacomp":  # This model sees colours exactly.
        assert len(columns) == 33 and result.table.count("100.0") == 35
