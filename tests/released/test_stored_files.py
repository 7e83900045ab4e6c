"""What the last release stored still opens, and the runs that it began resume.

`make_stored.py` wrote `stored/`. Each run there has its checkpoint of step 2, and the model and the
log that the release went on to reach at step 4.
"""

import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from PIL import Image

import vlp
from tests.support import running
from vlp.train import train

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy to work in, since the runs name their shards by a relative path."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def first_picture():
    """The picture that the release encoded, which its shuffle made the sixth sample."""
    with tarfile.open(STORED / "shards/shard-000000.tar") as tar:
        assert json.load(tar.extractfile("000000005.json"))["source"] == "photos/0.png"
        return Image.open(io.BytesIO(tar.extractfile("000000005.png").read()))


def test_its_shards_verify_and_its_index_is_used_as_it_is(stored):
    assert running.vlp("shards", "inspect", "shards")["samples"] == 12
    assert running.cli.run(["shards", "verify", "shards"]).exit_code == 0
    for path in STORED.glob("shards/vlp-index*/*"):
        assert path.relative_to(STORED).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", EXPECTED["features"])
@pytest.mark.parametrize("folder", ["", "model"])
def test_its_models_give_the_features_that_it_got(name, folder):
    features = vlp.load(STORED / name / folder, "cpu").encode_images(first_picture())
    torch.testing.assert_close(features[0], torch.tensor(EXPECTED["features"][name]))


def test_the_barlow_model_that_it_could_not_load_opens_whole():
    model = vlp.load(STORED / "barlow", "cpu")
    loaded = model.network.state_dict()
    for name, tensor in running.weights(STORED / "barlow").items():
        assert torch.equal(loaded[name], tensor), name
    assert model.encode_images(first_picture()).isfinite().all()


@pytest.mark.parametrize("name", EXPECTED["overrides"])
def test_its_runs_resume_to_where_it_took_them(name, stored):
    shutil.rmtree(f"{name}/model")
    assert train(f"{name}/config.yaml").steps == 4
    running.assert_close_losses(name, STORED / name)
    # Adam turns another processor's rounding of a gradient near 0 into a part of a step.
    torch.testing.assert_close(
        running.weights(name), running.weights(STORED / name), rtol=0, atol=2e-3
    )


@pytest.mark.slow
def test_its_result_appears_in_a_report(stored):
    (result,) = STORED.glob("lit/evals/*.json")
    recall = json.loads(result.read_text())["metrics"]["text_to_image_r5"]
    running.vlp("report", "lit", "--out", "report.html")
    assert f"{100 * recall:.1f}" in Path("report.html").read_text()
