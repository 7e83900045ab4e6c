"""transformers' dual encoders give its own features, or say what vlp does not support."""

import shutil
import string

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import vlp
from tests.support.data import noise
from tests.support.pretrained import SIZES, SQUARE, VISION, transformers_folder, wordpiece
from tests.support.running import quick, weights
from vlp.export import export
from vlp.inference import Model
from vlp.models.image.encoder import ImageSettings
from vlp.models.io.load import open_network

PICTURES = [noise(0, (70, 50)), noise(1, (41, 97)), noise(2, (32, 35))]
TEXTS = ["A Red dog", "blue", "a picture of green " * 30]
TEXT = SIZES | {"vocab_size": len(wordpiece()), "max_position_embeddings": 26, "pad_token_id": 0}
TIMM = {"architecture": "test_vit", "model_args": {"img_size": 32, "depth": 2}, "hidden_size": 64}
SWIN = {"image_size": 32, "embed_dim": 16, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
TOWERS = {"timm_wrapper": TIMM, "swin": SWIN}


def saved(folder, net, tokenizer, **processing):
    processing = {"size": {"shortest_edge": 32}, "crop_size": SQUARE} | processing
    for part in (net, tokenizer, hf.CLIPImageProcessorPil(**processing)):
        part.save_pretrained(folder)
    return f"hf:{folder}"


def dual_encoder(folder, vision="vit", text="bert", **processing):
    torch.manual_seed(0)
    config = hf.VisionTextDualEncoderConfig.from_vision_text_configs(
        hf.AutoConfig.for_model(vision, **TOWERS.get(vision, VISION)),
        hf.AutoConfig.for_model(text, **TEXT, initializer_range=0.3),
        projection_dim=12,
    )
    net = hf.VisionTextDualEncoderModel(config)
    return saved(folder, net, wordpiece(), **processing)


@torch.no_grad()
def librarys_vectors(folder, texts=TEXTS, length=26, padding=True):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, padding=padding, truncation=True, max_length=length, return_tensors="pt")
    pixels = hf.CLIPImageProcessorPil.from_pretrained(folder)(PICTURES, return_tensors="pt")
    output = hf.AutoModel.from_pretrained(folder)(**ids, **pixels)
    return output.image_embeds, output.text_embeds


def assert_vectors(model, expected):
    model = vlp.load(model, "cpu")
    found = model.encode_images(PICTURES), model.encode_texts(TEXTS)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vision", "text", "length"),
    [
        ("clip_vision_model", "bert", 26),
        ("vit", "roberta", 25),  # Its positions begin after the padding's.
        ("deit", "xlm-roberta", 25),
        ("dinov2", "albert", 26),
        ("beit", "mpnet", 24),
        ("swin", "bert", 26),
        ("siglip_vision_model", "bert", 26),
        ("timm_wrapper", "bert", 26),
    ],
)
def test_any_pair_of_towers_loads_and_exports(vision, text, length, tmp_path):
    name = dual_encoder(tmp_path / "pair", vision, text)
    expected = librarys_vectors(tmp_path / "pair", length=length)
    assert_vectors(name, expected)
    assert export(name, "transformers", tmp_path / "out").loads_as == "VisionTextDualEncoderModel"
    torch.testing.assert_close(librarys_vectors(tmp_path / "out", length=length), expected)
    assert_vectors(f"hf:{tmp_path / 'out'}", expected)


@pytest.mark.slow
@pytest.mark.parametrize("vision", ["vit", "timm_wrapper"])
def test_a_run_goes_on_from_a_pair_and_then_needs_it_no_more(vision, shards, tmp_path):
    start = f"init_from={dual_encoder(tmp_path / 'pair', vision)}", "model.image.pooling=null"
    expected = librarys_vectors(tmp_path / "pair")
    quick("tiny/clip", shards, tmp_path / "still", *start, "optimizer.lr=1e-12")
    quick("tiny/clip", shards, tmp_path / "run", *start)
    shutil.rmtree(tmp_path / "pair")
    assert_vectors(tmp_path / "still", expected)
    pooler = "joint.text.net.pooler.dense.weight"
    assert not weights(tmp_path / "run")[pooler].allclose(weights(tmp_path / "still")[pooler])


def test_a_format_without_the_pooler_refuses_it(tmp_path):
    with pytest.raises(
        vlp.InputError, match=r"dense layer.* These work: kind=onnx; kind=transformers"
    ):
        export(dual_encoder(tmp_path / "pair"), "timm", tmp_path / "out")


@pytest.mark.parametrize(
    "processing",
    [{"do_normalize": False}, {"image_mean": 0.4, "image_std": 0.2}, {"rescale_factor": 1 / 64}],
)
def test_a_processors_normalisation_is_followed(processing, tmp_path):
    assert_vectors(dual_encoder(tmp_path, **processing), librarys_vectors(tmp_path))


def test_a_text_encoder_without_a_pooler_is_left_out_with_a_warning(tmp_path, capsys):
    assert vlp.load(dual_encoder(tmp_path, text="electra")).network.joint is None
    assert "without its text tower: its electra has no pooler" in capsys.readouterr().err


def test_another_kind_of_pair_says_that_it_is_not_supported(tmp_path, capsys):
    halves = {"text_config": TEXT, "vision_config": VISION}
    net = hf.ChineseCLIPModel(hf.ChineseCLIPConfig(**halves))
    assert vlp.load(saved(tmp_path / "a", net, wordpiece())).network.joint is None
    assert "without its text tower and its projection" in capsys.readouterr().err
    hf.AltCLIPConfig(**halves).save_pretrained(tmp_path / "b")
    with pytest.raises(vlp.InputError, match="altclip, which vlp does not support"):
        vlp.load(f"hf:{tmp_path / 'b'}")
    hf.Siglip2Config().save_pretrained(tmp_path / "c")
    with pytest.raises(vlp.InputError, match=r"NaFlex.*does not support"):
        vlp.load(f"hf:{tmp_path / 'c'}")


def test_a_projection_that_is_not_used_is_named(tmp_path, capsys):
    net = hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**VISION))
    vlp.load(saved(tmp_path, net, wordpiece()))
    assert "without visual_projection" in capsys.readouterr().err


def test_dinov2s_export_says_what_it_loses_when_it_is_opened_again(tmp_path, capsys):
    settings = ImageSettings(pooling="class+mean")
    network = open_network(transformers_folder("dinov2", tmp_path / "tower"), settings)
    export(Model(network, torch.device("cpu")), "transformers", tmp_path / "out")
    vlp.load(f"hf:{tmp_path / 'out'}")
    assert "without the pooling, the projection" in capsys.readouterr().err


def siglip_2(folder, **options):
    """As published, it has SigLIP's classes and Gemma's tokenizer, which keeps the case."""
    torch.manual_seed(0)
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters]
    tokenizer = hf.GemmaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[],
        add_eos_token=True,
        add_bos_token=False,
        padding_side="right",
        model_input_names=["input_ids"],
        **options,
    )
    text = TEXT | {"vocab_size": len(tokens)}
    net = hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=VISION))
    return saved(folder, net, tokenizer)


def test_siglip_2_gets_lower_cased_text_also_after_training_and_export(shards, tmp_path):
    name = siglip_2(tmp_path / "pair", do_lower_case=True)
    lower = [text.lower() for text in TEXTS]
    expected = librarys_vectors(tmp_path / "pair", lower, padding="max_length")
    cased = librarys_vectors(tmp_path / "pair", padding="max_length")
    assert F.cosine_similarity(expected[1], cased[1])[0] < 0.9999
    start = f"init_from={name}", "model.image.pooling=null", "optimizer.lr=1e-12"
    quick("tiny/siglip", shards, tmp_path / "run", *start)
    export(tmp_path / "run", "transformers", tmp_path / "out")
    assert "text.lower()" in (tmp_path / "out/README.md").read_text()
    for model in (name, tmp_path / "run", f"hf:{tmp_path / 'out'}"):
        assert_vectors(model, expected)


def test_a_siglip_that_says_it_is_cased_stays_so(tmp_path):
    name = siglip_2(tmp_path, do_lower_case=False)
    assert_vectors(name, librarys_vectors(tmp_path, padding="max_length"))
