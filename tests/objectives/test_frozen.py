"""A head on a frozen tower, and a frozen pair with that head."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import vlp
from tests.support import caption_formulas as formulas
from tests.support.data import class_folders, read_samples, shard_of, squares
from tests.support.one_step import build
from tests.support.running import quick, quick_words, refused, standing_still, weights
from vlp.data.stream import Stream
from vlp.evaluate import evaluate
from vlp.export import export
from vlp.tools import embed, search

CAPTIONS = ["a red dog", "blue", "a picture of green of red", "dog of dog", "red", "green dog"]
WORDS = ["dog", "red", "a", "green", "of", "blue", "picture"]  # by count, and then by name
NO_DROPOUT = "objective.adapter.dropout=[0,0]"


def adapter(tensors, name, features):
    """The adapter's formula in float64, on features that it was also standardised by."""
    w = {k.removeprefix(f"{name}."): v.double() for k, v in tensors.items()}
    x = (features.double() - w["standardise.mean"]) / w["standardise.deviation"]
    hidden = F.gelu(x @ w["hidden.weight"].T + w["hidden.bias"])
    return hidden @ w["out.weight"].T + w["out.bias"] if "out.bias" in w else hidden


def head_loss(tensors, features, captions):
    logits = adapter(tensors, "head.adapter", features) @ tensors["head.weight"].double().T
    labels = torch.tensor([[word in text.split() for word in WORDS] for text in captions])
    return formulas.idf_softmax(logits + tensors["head.bias"], labels.double())


@pytest.fixture
def shard(tmp_path):
    return shard_of(tmp_path / "a.tar", CAPTIONS)


def test_the_heads_loss_is_its_formula_on_standardised_features(tower, shard, tmp_path):
    keys = [f"init_from={tower}", NO_DROPOUT, "objective.held_out=0"]
    line = standing_still("tiny/head", shard, tmp_path, 6, *keys)
    features, tensors = vlp.load(tower, "cpu").image_features(squares(6)), weights(tmp_path)
    torch.testing.assert_close(tensors["head.adapter.standardise.mean"], features.mean(0))
    deviation = features.std(0, correction=0)
    torch.testing.assert_close(tensors["head.adapter.standardise.deviation"], deviation)
    assert line["loss"] == pytest.approx(head_loss(tensors, features, CAPTIONS).item(), rel=1e-4)


@pytest.mark.slow
def test_the_pairs_losses_are_their_formulas(tower, text_encoder, start_for, shard, tmp_path):
    keys = [*start_for("frozen_pair"), NO_DROPOUT, "objective.pair_adapter.dropout=[0,0]"]
    line = standing_still("tiny/frozen_pair", shard, tmp_path / "run", 6, *keys)
    objective = build(quick_words("tiny/frozen_pair", shard, "unused", *keys))
    stream = Stream(objective.context.corpus, objective.inputs, 0)
    seen = [each.tobytes() for each in squares(6)]
    drawn = [seen.index(view.numpy().tobytes()) for view in stream.batch(np.arange(6)).views[0]]
    captions, tensors = [CAPTIONS[n] for n in drawn], weights(tmp_path / "run")

    features = vlp.load(tower, "cpu").image_features(squares(6))[drawn]
    peer, encode = (
        kind.from_pretrained(text_encoder[3:]) for kind in (hf.AutoModel, hf.AutoTokenizer)
    )
    means = torch.cat([peer(encode(t, return_tensors="pt").input_ids)[0].mean(1) for t in captions])
    images = F.normalize(adapter(tensors, "joint.projection", features))
    texts = F.normalize(adapter(tensors, "joint.text.text_projection", means))
    assert line["loss/contrastive"] == pytest.approx(formulas.clip(images, texts, 15).item(), 1e-4)
    assert line["loss/classification"] == pytest.approx(
        head_loss(tensors, features, captions).item(), 1e-4
    )


def test_held_out_images_never_train_and_are_no_damage(tower, tmp_path):
    # Each image is there twice, under two captions.
    shards = [shard_of(tmp_path / f"{n}.tar", [f"{n} of {i}" for i in range(20)]) for n in "ab"]
    objective = build(quick_words("tiny/head", tmp_path, "unused", f"init_from={tower}"))
    held_out, corpus = objective.inputs.held_out, objective.context.corpus
    assert len(corpus.shards) == len(shards)
    batch = Stream(corpus, objective.inputs, 3).batch(np.arange(400))
    trained = {view.numpy().tobytes() for view in batch.views[0]}
    kept_away = {squares(20)[row].tobytes() for _, row in held_out.places}
    assert 4 <= len(kept_away) <= 8 and not trained & kept_away and not batch.damage
    assert len(trained | kept_away) == 20


@pytest.mark.slow
def test_no_frozen_weight_moves(tower, text_encoder, frozen_pair, head):
    before = {k: v for k, v in weights(tower).items() if k.startswith("image.")}
    for run in (head, frozen_pair):
        torch.testing.assert_close({k: weights(run)[k] for k in before}, before, rtol=0, atol=0)
    net = vlp.load(frozen_pair, "cpu").network.joint.text.net.state_dict()
    published = hf.AutoModel.from_pretrained(text_encoder[3:]).state_dict()
    torch.testing.assert_close(net, {k: published[k] for k in net}, rtol=0, atol=0)


@pytest.mark.slow
def test_a_pair_scores_by_the_sum_and_embeds_by_its_own_vectors(frozen_pair, shards, tmp_path):
    model = vlp.load(frozen_pair, "cpu")
    paths, texts = sorted(shards.parent.glob("images/*"))[:9], ["a red star", "blue circle", "zzz"]
    images, by_text = model.encode_images(paths), model.encode_texts(texts)
    torch.testing.assert_close(images.norm(dim=1), torch.ones(9))
    head = model.network.head
    log_p = head.logits(model.image_features(paths)).double().log_softmax(1) - head.log_prior()
    bags = head.spec.text_form()(texts)
    sparse = torch.zeros(3, len(head.bias)).index_put_(
        (bags.rows, bags.ids), head.idf.targets(bags)
    )
    expected = images @ by_text.T + model.head_weight * log_p @ sparse.double().T
    assert model.head_weight > 0
    torch.testing.assert_close(model.score(paths, texts), expected.float(), atol=1e-4, rtol=1e-4)

    (hit,) = search(model, paths[0].parent, texts[0], top=1).hits
    assert hit.score == pytest.approx(model.score(paths[0].parent / hit.key, texts[0]).item(), 1e-4)
    (hit,) = search(model, paths[0].parent, image=paths[3], top=1).hits
    assert (hit.key, hit.score) == (paths[3].name, pytest.approx(1))
    assert embed(model, shards, tmp_path / "rows.npy").width == images.shape[1] == 16


@pytest.mark.slow
def test_retrieval_and_zero_shot_use_the_sum(frozen_pair, shards, tmp_path):
    model, samples = vlp.load(frozen_pair, "cpu"), read_samples(shards)
    captions = [(n, text) for n, each in enumerate(samples) for text in each["json"]["captions"]]
    scores = model.score([each["jpg"] for each in samples], [text for _, text in captions])
    right = np.mean(scores.argmax(0).numpy() == [n for n, _ in captions])
    result = evaluate("retrieval", model, shards)
    assert result.protocol == "retrieval/text-encoder-and-head"
    assert result.metrics["text_to_image_r1"] == pytest.approx(right, abs=0.005)

    pairs = [("blue", "circle"), ("green", "star"), ("red", "star")]
    paths = sorted(class_folders(tmp_path / "classes", pairs, 10).glob("*/*"))
    best = model.score(paths, [" ".join(pair) for pair in pairs]).argmax(1)
    result = evaluate("zeroshot", model, tmp_path / "classes", templates="{}")
    assert result.metrics["top1"] == pytest.approx(np.mean(best.numpy() == np.arange(30) // 10))


@pytest.mark.slow
def test_a_pair_with_mlps_is_refused_by_formats_that_have_none(frozen_pair, tmp_path):
    with pytest.raises(vlp.InputError, match=r"MLP on each side.*image_only"):
        export(frozen_pair, "open_clip", tmp_path / "out")


@pytest.mark.slow
def test_a_head_goes_on_from_an_earlier_one(head, shards, tmp_path):
    quick("tiny/head", shards, tmp_path, f"init_from={head}", "optimizer.lr=1e-30")
    for name in ("head.weight", "head.adapter.hidden.weight", "head.adapter.standardise.mean"):
        torch.testing.assert_close(weights(tmp_path)[name], weights(head)[name])


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("head", ["init_from=null"], "needs a trained tower"),
        ("head", ["data.grey_share=0.5"], "keep their colours"),
        ("head", ["objective.least_captions=99"], "Lower objective.least_captions"),
        ("head", ["objective.held_out=0.9"], "objective.held_out"),
        ("frozen_pair", ["model.text.name=null"], "Add model.text=hf:NAME"),
        ("frozen_pair", ["objective.teacher=a"], "takes no teacher"),
        ("frozen_pair", ["objective.held_out=0"], "choose the head's weight"),
    ],
)
def test_bad_keys_are_refused(name, keys, cause, start_for, shard, tmp_path):
    words = quick_words(f"tiny/{name}", shard, tmp_path / "run", *start_for(name))
    assert cause in refused("train", *words, *keys)
    assert not (tmp_path / "run").exists()
