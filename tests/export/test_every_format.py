"""Every kind of model exports as the docs' table says, and ONNX runs without torch."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import vlp as library
from tests.export.kinds import MODELS, promises
from tests.support.data import encoded, write
from tests.support.running import quick, refused, run, vlp
from vlp.data import synthetic
from vlp.errors import InputError
from vlp.export import export, outlook

ROWS = {kind.row: name for name, kind in MODELS.items() if kind.row}
ONNX = [*ROWS.values(), "markers", "superclip", "resnet", "clip", "hf-resnet"]
TEXTS = [
    "a red ring",
    "Crème brûlée, “NAÏVE” blue stars &amp; 3 crosses! 🍎",
    "",
    "a green star star on a plain ground " * 40,
]
WORDS = ["red", "star", "zebra"]
OWN_CODE = {"allow_import": "tests.models.own_classes"}


def test_each_row_of_the_docs_table_has_a_model():
    assert [sum(row.startswith(start) for start in ROWS) for row in promises()] == [1] * len(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("start", ROWS)
def test_a_librarys_format_holds_what_the_table_and_the_run_say(start, models, tmp_path):
    (cells,) = (cells for row, cells in promises().items() if row.startswith(start))
    assert cells.pop("onnx") != "no"
    model = library.load(models(ROWS[start]), "cpu", **OWN_CODE)
    announced = outlook.formats_of(model.network).partition(". ")[0]
    for kind, cell in cells.items():
        is_refused = cell == "no" or "--image-only" in cell
        assert (kind not in announced) == is_refused, kind
        if is_refused:
            with pytest.raises(InputError, match="cannot hold"):
                export(model, kind, tmp_path / kind)
        if cell != "no":
            result = export(model, kind, tmp_path / kind, image_only=is_refused)
            is_whole = not (is_refused or cell.startswith("the image"))
            assert ("text" in result.least_cosine) == bool(is_whole and model.network.joint)
            assert f"`{result.loads_as}`" in cell or not cell.startswith(("`", "Its own"))


def odd_images(folder):
    generator = random.Random(0)
    a, b, c, d, e, f = (synthetic.draw(*pair, generator) for pair in synthetic.SEEN[::4][:6])
    (turned := Image.Exif())[0x0112] = 6
    c.putalpha(Image.linear_gradient("L").resize(c.size))
    deep = Image.fromarray(np.asarray(e.convert("L")).astype(np.uint16) * 257)
    contents = {
        "tall.jpg": encoded(a.resize((41, 97))),
        "turned.jpg": encoded(b.resize((90, 37)), exif=turned),
        "clear.png": encoded(c, "PNG"),
        "strip.png": encoded(d.resize((900, 9)), "PNG"),
        "deep.png": encoded(deep, "PNG"),
        "print.jpg": encoded(f.convert("CMYK").resize((33, 36))),
    }
    return [str(write(folder / name, content)) for name, content in contents.items()]


@pytest.fixture(scope="module")
def without_torch(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("onnx")
    for name in ONNX:
        export(models(name), "onnx", root / name, **OWN_CODE)
    export(models("minilm"), "onnx", root / "int8", int8=True)
    job = {"images": odd_images(root), "texts": TEXTS, "words": WORDS}
    job["exports"] = [str(root / name) for name in (*ONNX, "int8")]
    # `make test` installs this. Elsewhere the loader only hides the other libraries.
    bare = Path(sys.prefix, "onnx-user/bin/python")
    run(
        [
            bare if bare.exists() else sys.executable,
            Path(__file__).with_name("onnx_loader.py"),
            json.dumps(job),
        ]
    )
    return root, job["images"]


def outputs_of(root, name):
    return {kind: torch.from_numpy(each) for kind, each in np.load(root / f"{name}.npz").items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONNX)
def test_onnx_gives_all_that_the_model_does(name, models, without_torch):
    root, images = without_torch
    model = library.load(models(name), "cpu", **OWN_CODE)
    network = model.network
    expected = {"images": model.encode_images(images), "none": model.encode_images([])}
    expected["bytes"] = expected["images"][:1]
    if network.joint:
        expected["texts"] = expected["one_by_one"] = model.encode_texts(TEXTS)
    if network.joint or network.head:
        expected["scores"] = model.score(images, TEXTS)
    if network.head:
        expected["tags"] = model.tag(images, WORDS)
    torch.testing.assert_close(outputs_of(root, name), expected, rtol=1e-3, atol=1e-4)
    for path in (root / name).glob("*.*"):
        assert str(Path(library.__file__).parent).encode() not in path.read_bytes(), path


@pytest.mark.slow
def test_int8_is_smaller_and_near_and_its_rows_do_not_depend_on_the_batch(without_torch):
    root, _ = without_torch
    exact, small = outputs_of(root, "minilm"), outputs_of(root, "int8")
    for kind in ("images", "texts"):
        assert 0.99 < F.cosine_similarity(exact[kind], small[kind]).min() < 1 - 1e-6
    assert F.cosine_similarity(small["texts"], small["one_by_one"]).min() > 0.9999
    sizes = [(root / name / "text.onnx").stat().st_size for name in ("int8", "minilm")]
    assert sizes[0] < 0.7 * sizes[1]
    assert "MatMulNBits" in {
        node.op_type for node in onnx.load(root / "int8/image.onnx").graph.node
    }


@pytest.mark.slow
def test_an_export_that_python_has_imported_can_be_replaced(models, without_torch):
    folder = without_torch[0] / "hf-resnet"
    write(folder / "__pycache__/encode.pyc", "")
    result = export(models("hf-resnet"), "onnx", folder)
    assert result.files == ["README.md", "encode.py", "image.onnx", "settings.json"]


def test_int8_is_for_onnx_and_a_missing_extra_is_named(lit, tmp_path, monkeypatch):
    words = "export", lit, "--out", tmp_path / "out", "--format"
    assert "--int8 is for --format onnx" in refused(*words, "timm", "--int8")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install 'vlp[onnx]'" in refused(*words, "onnx")


@pytest.mark.slow
def test_a_run_names_its_formats_and_keys_that_do_add_more(models, shards, tmp_path, capsys):
    start = f"init_from={models('dinov2')}"
    keys = ["model.image.pooling=class+mean", "model.image.crop_fraction=0.8"]
    quick("tiny/lit", shards, tmp_path / "first", start, *keys)
    assert (
        "The model will export to onnx, transformers. model.image.pooling=class would add timm. "
        "model.image.pooling=class with model.image.crop_fraction=1 would add open_clip."
    ) in capsys.readouterr().err
    keys = ["model.image.pooling=class", "model.image.crop_fraction=1"]
    quick("tiny/lit", shards, tmp_path / "second", start, *keys)
    assert "onnx, open_clip, timm (the image side), transformers.\n" in capsys.readouterr().err
    vlp("export", tmp_path / "second", "--format", "open_clip", "--out", tmp_path / "out")
