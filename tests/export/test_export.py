import json
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoImageProcessor, logging

import vlp as library
from tests.export.kinds import MODELS
from tests.support.data import class_folders, encoded, noise, write
from tests.support.many_runs import train_until
from tests.support.running import refused, run, train, train_words, vlp
from vlp.data import synthetic
from vlp.errors import InputError, VlpError
from vlp.export import export, to_timm

TEXTS = ["a red ring", "Two blue crosses, 3 stars!", "a green star on a plain ground " * 40]
PAIRS = [(name, kind) for name, each in MODELS.items() for kind in each.formats]


@pytest.fixture(scope="module")
def stock(models, tmp_path_factory):
    """Every export, loaded by one process that cannot import vlp."""
    root, generator = tmp_path_factory.mktemp("exports"), random.Random(0)
    pictures = [synthetic.draw(*pair, generator) for pair in synthetic.SEEN[::7]]
    sizes = [(64, 64), (96, 64), (41, 97)] * len(pictures)
    images = [
        str(write(root / f"{n}.jpg", encoded(p.resize(sizes[n])))) for n, p in enumerate(pictures)
    ]
    for name, kind in PAIRS:
        vlp("export", models(name), "--format", kind, "--out", root / name / kind)
    exports = {str(root / name / kind): kind for name, kind in PAIRS}
    job = {"images": images, "texts": TEXTS, "exports": exports, "out": str(root / "found.pt")}
    run([sys.executable, Path(__file__).with_name("stock_loader.py"), json.dumps(job)])
    return root, images, torch.load(root / "found.pt")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_a_stock_library_gives_our_embeddings(name, kind, models, stock):
    root, images, features = stock
    model, outputs = library.load(models(name), "cpu"), features[str(root / name / kind)]
    assert len(outputs) == 1 + (
        bool(model.network.joint) and kind != "timm" and name != "class+mean"
    )
    expected = [model.encode_images(images), model.network.joint and model.encode_texts(TEXTS)]
    for theirs, ours in zip(outputs, expected, strict=False):
        assert F.cosine_similarity(theirs, ours).min() > 0.999
        # A barely trained model gives all inputs nearly one vector, so compare what differs too.
        apart = (F.normalize(each) - F.normalize(each).mean(0) for each in (theirs, ours))
        assert F.cosine_similarity(*apart).min() > 0.99


@pytest.mark.slow
def test_transformers_gets_its_own_clip_where_that_pools_alike(stock):
    classes = {
        name: json.loads((stock[0] / name / "transformers/config.json").read_text())[
            "architectures"
        ]
        for name in ("class-token", "lit")
    }
    assert classes == {"class-token": ["CLIPModel"], "lit": ["VisionTextDualEncoderModel"]}


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        (
            "tower",
            "open_clip",
            "until LiT adds it. These work: --format onnx; --format timm; --format transformers.",
        ),
        ("class+mean", "timm", "These work: --format onnx; --format transformers."),
        ("clip-resnet", "transformers", "These work: --format onnx; --format open_clip."),
        (
            "minilm",
            "transformers",
            "--format open_clip; --format timm; --format transformers --image-only",
        ),
    ],
)
def test_a_refusal_names_the_formats_that_work(name, kind, message, models, tmp_path):
    assert message in refused("export", models(name), "--format", kind, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_open_clip_has_no_crop_fraction(shards, tower, tmp_path):
    crops = (
        f"init_from={tower}",
        "model.image.crop_fraction=0.82",
        "train.steps=1",
        "engine.name=torch",
    )
    train("tiny/lit", shards, tmp_path / "run", *crops)
    words = "export", tmp_path / "run", "--out", tmp_path / "out", "--format"
    assert "--crop-fraction 1" in refused(*words, "open_clip")
    for flags in (["open_clip", "--crop-fraction", 1], ["timm"], ["transformers"]):
        assert vlp(*words, *flags)["least_cosine"]["image"] > 0.9999
    processor = AutoImageProcessor.from_pretrained(tmp_path / "out")
    model = library.load(tmp_path / "run", "cpu")
    ours = model.network.image.normalised(next(model.decoded(picture := noise(0, (64, 48)))))
    torch.testing.assert_close(processor(picture)["pixel_values"], ours)


def test_export_takes_paths_as_text_and_returns_a_typed_result(tower, tmp_path):
    result = export(str(tower / "model"), "timm", str(tmp_path / "out"))
    assert (result.out, result.library, result.left_out) == (tmp_path / "out", "timm", ["head"])
    assert result.files == ["README.md", "config.json", "model.safetensors"]
    assert json.loads(json.dumps(result)) == vlp(
        "export", tower / "model", "--format", "timm", "--out", result.out
    )


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("openclip", {}, "no export format 'openclip'. Did you mean 'open_clip'"),
        ("timm", {"crop_fraction": 0}, "crop_fraction=0 is not a share"),
        ("timm", {"imagesize": 64}, "Did you mean 'image_size'"),
        ("open_clip", {}, "These work: kind=onnx; kind=timm; kind=transformers"),
    ],
)
def test_a_python_caller_reads_of_arguments_and_not_of_flags(
    kind, options, message, tower, tmp_path
):
    with pytest.raises(InputError, match=message):
        export(tower, kind, tmp_path / "out", **options)


def test_an_export_changes_neither_a_loaded_model_nor_transformers(lit, tmp_path):
    model = library.load(lit, "cpu")
    model.network.train().requires_grad_(True)
    digest = model.network.digest()
    logs = logging.get_verbosity(), logging.is_progress_bar_enabled()
    result = export(model, "transformers", tmp_path / "out", crop_fraction=0.5)
    assert "crop fraction 0.5" in (result.out / "README.md").read_text()
    assert model.network.digest() == digest
    assert model.network.training and all(p.requires_grad for p in model.network.parameters())
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == logs


def test_an_export_that_differs_is_not_kept(tower, tmp_path, monkeypatch):
    monkeypatch.setattr(
        to_timm, "_USAGE", to_timm._USAGE.replace("transform(image)", "-transform(image)")
    )
    with pytest.raises(VlpError, match="not the model's"):
        vlp("export", tower, "--format", "timm", "--out", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_export_is_replaced(tower, tmp_path):
    words = "export", tower, "--format", "timm", "--out", tmp_path
    assert vlp(*words)["left_out"] == vlp(*words)["left_out"] == ["head"]
    write(tmp_path / "notes.txt", "mine")
    assert "holds notes.txt" in refused(*words)
    (tmp_path / "notes.txt").unlink()
    write(tmp_path / "README.md", "my own card")
    assert "README.md was changed" in refused(*words)


def test_an_export_replaces_neither_its_source_nor_the_current_folder(lit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "current folder" in refused("export", lit, "--format", "timm", "--out", ".")
    vlp("export", lit, "--format", "open_clip", "--out", "out")
    for model in ("out/open_clip_model.safetensors", "open_clip:local-dir:out"):
        assert "the model itself" in refused("export", model, "--format", "timm", "--out", "out")
    assert "open_clip:local-dir:out" in refused("export", "out", "--format", "timm", "--out", "b")


def test_a_card_tells_of_its_own_run_alone(tower, tmp_path):
    write(tmp_path / "config.yaml", "train: {seed: 12345}")
    killed = shutil.copytree(tower, tmp_path / "killed")
    moved = (killed / "model").rename(tmp_path / "moved")
    cards = []
    for model in (moved, killed):
        vlp("export", model, "--format", "timm", "--out", tmp_path / "out")
        cards.append((tmp_path / "out/README.md").read_text())
    assert ["# moved" in cards[0], "12345" in cards[0]] == [True, False]
    assert "60 of 60 steps" in cards[1]


def test_the_check_sees_an_error_that_a_shared_direction_hides(tower, tmp_path, monkeypatch):
    model = library.load(tower, "cpu")
    model.network.image.tower.net.ln_post.bias += 100
    export(model, "timm", tmp_path / "right")
    monkeypatch.setattr(
        to_timm, "_USAGE", to_timm._USAGE + "image_features = image_features.flip(0)"
    )
    with pytest.raises(VlpError, match=r"not the model's \(cosine (0.999|1.0)"):
        export(model, "timm", tmp_path / "wrong")


@pytest.mark.slow
def test_transformers_crops_an_odd_margin_as_we_do_or_the_export_says_so(models, stock):
    model, picture = library.load(models("lit"), "cpu"), noise(0, (32, 35))
    ours = model.network.image.normalised(next(model.decoded(picture)))
    processor = AutoImageProcessor.from_pretrained(stock[0] / "lit/transformers")
    torch.testing.assert_close(processor(picture)["pixel_values"], ours)
    cards = [stock[0] / name / "transformers/README.md" for name in ("lit", "class-token")]
    assert ["one pixel" in card.read_text() for card in cards] == [False, True]


@pytest.mark.slow
def test_a_logit_bias_that_a_class_lacks_is_reported(stock):
    left_out = {
        kind: json.loads((stock[0] / "class-token" / kind / "vlp-export.json").read_text())[
            "left_out"
        ]
        for kind in ("open_clip", "transformers")
    }
    assert left_out == {"open_clip": [], "transformers": ["logit_bias"]}


@pytest.mark.slow
def test_a_checkpoint_of_an_unfinished_zero_3_run_exports_with_its_card(shards, tower, tmp_path):
    saves = "engine.zero_stage=3", "train.steps=6", "train.checkpoint_every=2", "stop_at=4"
    train_until(
        train_words("tiny/lit", shards, folder := tmp_path / "<b>", f"init_from={tower}", *saves)
    )
    top1 = vlp(
        "eval", "zeroshot", folder, class_folders(tmp_path / "shapes", synthetic.SEEN[:2], 2)
    )["metrics"]["top1"]
    cards = []
    for model in (folder, folder / "checkpoints/step-00000002"):
        vlp("export", model, "--format", "open_clip", "--out", tmp_path / "out")
        cards.append((tmp_path / "out/README.md").read_text())
    assert "4 of 6 steps" in cards[0]
    assert "2 of 6 steps" in cards[1]
    assert [f"| top1 | {top1:.1%} |" in card for card in cards] == [True, False]
    assert "# \\<b\\>" in cards[0]
    assert str(tmp_path.parent) not in cards[0]


@pytest.mark.slow
def test_the_published_siglip_exports_whole_and_as_its_tower(tmp_path):
    model = library.load("hf:google/siglip-base-patch16-224", "cpu")
    for image_only, kinds in {True: ["image"], False: ["image", "text"]}.items():
        result = export(model, "transformers", tmp_path / "out", image_only)
        assert result.least_cosine == pytest.approx(dict.fromkeys(kinds, 1), abs=1e-6)
    shutil.rmtree(tmp_path / "out")
