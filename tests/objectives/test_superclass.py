"""Each switch of SuperClass, from a recipe to the first loss and the counts."""

import open_clip
import pytest
import torch
import torch.nn.functional as F

import vlp
from tests.support import caption_formulas as formulas
from tests.support.data import shard_of, squares
from tests.support.running import losses, quick, quick_words, refused, standing_still, weights
from tests.support.running import vlp as command
from vlp.models.heads.token_head import HeadSpec, TokenHead
from vlp.text.tokenizer import VOCABULARY_SIZE

PEER = open_clip.SimpleTokenizer()
LONG = "very " * 80 + "late zebra"
CAPTIONS = ["a dog", "a dog and a cat", "a red cube!", "a cat cat", "a zoo", "a " + LONG]


def presence(rows):
    labels = torch.zeros(len(rows), VOCABULARY_SIZE, dtype=torch.float64)
    for labels_of_one, row in zip(labels, rows, strict=True):
        labels_of_one[row] = 1
    return labels


LABELS = presence([PEER.encode(caption)[:75] for caption in CAPTIONS])


@pytest.fixture
def shard(tmp_path):
    return shard_of(tmp_path / "a.tar", CAPTIONS)


@pytest.fixture
def first_loss(shard, tmp_path):
    def train(*switches):
        return standing_still("tiny/superclass", shard, tmp_path, 6, *switches)["loss"]

    return train


def logits(run_dir, features=None):
    """The published head, written out on the stored weights."""
    head = {name.removeprefix("head."): w.double() for name, w in weights(run_dir).items()}
    if features is None:
        features = vlp.load(run_dir, "cpu").image_features(squares(6))
    x = features.double()

    def layer(name):
        return head[f"{name}.weight"], head[f"{name}.bias"]

    for unit in sorted({name[:6] for name in head if name.startswith("mlps.")}):
        normed = F.layer_norm(x, x.shape[1:], *layer(f"{unit}.c_norm"))
        x = x + F.linear(F.gelu(F.linear(normed, *layer(f"{unit}.c_fc"))), *layer(f"{unit}.c_proj"))
    return F.layer_norm(x, x.shape[1:], *layer("norm")) @ head["weight"].T + head["bias"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switches", "formula"),
    [
        ([], formulas.idf_softmax),
        (["idf=offline", "head_depth=2"], formulas.idf_softmax),
        (["idf=off"], formulas.softmax),
        (["loss=bce"], formulas.bce),
        (["loss=soft_margin"], formulas.soft_margin),
        (["loss=soft_margin"], F.multilabel_soft_margin_loss),
        (["loss=asl"], formulas.asl),
        (["loss=asl", "asl=[1,2,0.1]"], lambda *x: formulas.asl(*x, 1, 2, 0.1)),
        (["loss=two_way"], formulas.two_way),
        (["loss=two_way", "two_way=[2,3]"], lambda *x: formulas.two_way(*x, 2, 3)),
    ],
)
def test_the_first_loss_is_the_formula(first_loss, tmp_path, switches, formula):
    switches = [f"objective.{each}" for each in [*switches, "vocabulary=seen"]]
    found = first_loss(*switches, "train.micro_batch_size=4")
    expected = formula(logits(tmp_path), LABELS[:, LABELS.any(0)])
    assert found == pytest.approx(expected.item(), rel=1e-4)


def test_soft_margins_gradient_is_the_formulas():
    torch.manual_seed(0)
    head = TokenHead(HeadSpec(loss="soft_margin"), width=4).double()
    features = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    with formulas.chunks_of(2 * VOCABULARY_SIZE):
        found = head(features, head.spec.text_form()(CAPTIONS)) / 6
    expected = formulas.soft_margin(head.norm(features) @ head.weight.T + head.bias, LABELS)
    gradients = [torch.autograd.grad(x, [features, *head.parameters()]) for x in (found, expected)]
    torch.testing.assert_close(
        (found, gradients[0]), (expected, gradients[1]), rtol=1e-7, atol=1e-12
    )


def test_markers_give_the_authors_loss_on_padded_rows(first_loss, tmp_path):
    found, labels = first_loss("objective.markers=true"), presence(PEER(CAPTIONS))
    assert labels[:, 0].tolist() == [1, 1, 1, 1, 1, 0]  # the full row gives the padding a weight
    batches, shares = 1, labels.mean(0)
    idf = ((batches + 1 / 6) / (shares + 1 / 6)).log()
    assert found == pytest.approx(formulas.softmax(logits(tmp_path), labels, idf).item(), rel=1e-4)
    assert weights(tmp_path)["head.idf.frequency"].tolist() == labels.sum(0).tolist()


@pytest.mark.parametrize(
    ("length", "cut", "late"), [(77, 1, 0), (84, 1, 0), (85, 0, 1), ("null", 0, 1)]
)
def test_a_long_caption_keeps_its_labels_or_is_counted(shard, tmp_path, length, cut, late):
    switches = [f"objective.context_length={length}", "objective.vocabulary=seen"]
    assert standing_still("tiny/superclass", shard, tmp_path, 6, *switches)["captions_cut"] == cut
    assert weights(tmp_path)["head.idf.frequency"][PEER.encode("zebra")].item() == late


@pytest.mark.parametrize("markers", [False, True])
def test_offline_idf_is_online_idf_after_one_epoch(shard, tmp_path, markers):
    table = tmp_path / "idf.json"
    counted = command("shards", "idf", shard, "--out", table, *["--markers"] * markers)
    assert (counted["captions"], counted["cut"]) == (6, 1)
    ways = {
        "online": ["train.steps=3"],
        "counted": ["train.steps=4", "objective.idf=offline"],
        "table": ["train.steps=4", "objective.idf=offline", f"objective.idf_table={table}"],
    }
    labels = presence(PEER(CAPTIONS)) if markers else LABELS
    for name, switches in ways.items():
        shared = ["train.batch_size=2", f"objective.markers={markers}", "objective.vocabulary=seen"]
        quick("tiny/superclass", shard, tmp_path / name, *shared, *switches)
        stored = weights(tmp_path / name)
        assert stored["head.idf.captions"] == 6
        assert stored["head.idf.frequency"].tolist() == labels.sum(0).tolist()
    assert losses(tmp_path / "table") == losses(tmp_path / "counted")


def test_a_sigmoid_heads_prior_bias_is_the_log_odds(first_loss, tmp_path):
    first_loss("objective.loss=bce", "objective.prior_bias=true", "objective.vocabulary=seen")
    shares = (LABELS.sum(0)[LABELS.any(0)] + 0.5) / 7
    torch.testing.assert_close(weights(tmp_path)["head.bias"].sigmoid(), shares.float())


def test_superclip_adds_the_loss_on_the_patches_mean_to_clips(shard, tmp_path):
    switches = ["model.image.pooling=class", "train.micro_batch_size=4"]
    line = standing_still("tiny/superclip", shard, tmp_path, 6, *switches)
    model, tokens = vlp.load(tmp_path, "cpu"), []
    last_norm = model.network.image.tower.net.ln_post
    with last_norm.register_forward_hook(lambda _, __, output: tokens.append(output)):
        # Inference would leave out the last block's patches, which this loss reads.
        model.network.image(next(model.decoded(squares(6))))
    images = model.encode_images(squares(6))
    contrastive = formulas.clip(images, model.encode_texts(CAPTIONS), 1 / 0.07).item()
    scores = logits(tmp_path, tokens[0][:, 1:].mean(1))
    classification = formulas.idf_softmax(scores, LABELS[:, LABELS.any(0)]).item()
    found = line["loss/contrastive"], line["loss/classification"], line["loss"]
    expected = contrastive, classification, contrastive + classification
    assert found == pytest.approx(expected, rel=1e-4)
    assert line["captions_cut"] == 1


@pytest.mark.parametrize(
    ("switches", "cause"),
    [
        (["loss=focal"], "objective.loss=focal"),
        (["loss=bce", "idf=online"], "set idf=off"),
        (["idf_table=idf.json"], "is for idf=offline"),
        (["idf=offline", "idf_table=nowhere.json"], "Make it with `vlp shards idf`"),
        (["tokenizer=bert"], "Write clip, hf:NAME or wordnet:FILE"),
        (["tokenizer=hf:/nowhere"], "Cannot load the tokenizer hf:/nowhere"),
        (["tokenizer=wordnet:nowhere.json"], "Make it with `vlp shards words`"),
        (["tokenizer=wordnet", "markers=true"], "set markers=false"),
        (["context_length=2"], "objective.context_length=2"),
        (["two_way=[0,1]"], "objective.two_way"),
    ],
)
def test_bad_switches_are_refused(shard, tmp_path, switches, cause):
    words = quick_words("tiny/superclass", shard, tmp_path / "run")
    assert cause in refused("train", *words, *(f"objective.{each}" for each in switches))
    assert not (tmp_path / "run").exists()
