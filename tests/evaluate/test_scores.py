"""The arithmetic of each protocol, against scikit-learn or a plain formula."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from vlp.evaluate.metrics import accuracy, intervals, ranking
from vlp.evaluate.metrics.iou import miou, overlaps
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.tasks import (
    attentive,
    discovery,
    fewshot,
    knn,
    linear,
    multilabel,
    retrieval,
    zeroshot_seg,
)
from vlp.evaluate.tasks.shared import logistic

CPU = torch.device("cpu")
seeds = st.integers(0, 999)


def blobs(seed, count, width=6, classes=4):
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    centres = np.random.default_rng(0).normal(size=(classes, width))
    return centres[labels] + generator.normal(size=(count, width)), labels


def recall(images, texts, owners, groups=None):
    images, texts, owners = map(torch.as_tensor, (images, texts, owners))
    groups = torch.arange(len(images)) if groups is None else torch.as_tensor(groups)
    found = retrieval.ranks(Scores(images, texts), owners, torch.arange(len(texts)), groups)
    return retrieval.recalls(found, owners.numpy())["metrics"]


@given(st.integers(1, 30), st.integers(1, 3), seeds)
def test_recall_matches_a_sort(count, group_size, seed):
    generator, groups = np.random.default_rng(seed), np.arange(count) // group_size
    owners = np.repeat(np.arange(count), generator.integers(1, 4, count))
    images = generator.normal(size=(count, 4))
    texts = images[owners] + generator.normal(size=(len(owners), 4))
    scores, right, expected = texts @ images.T, groups[owners, None] == groups, {}
    for way, turn in (("text_to_image", np.asarray), ("image_to_text", np.transpose)):
        ranked = np.take_along_axis(turn(right), np.argsort(-turn(scores)), 1)
        expected |= {f"{way}_r{k}": ranked[:, :k].any(1).mean() for k in (1, 5, 10)}
    expected["mean_recall"] = np.mean(list(expected.values()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_CHUNK_SCORES", 100)
        patch.setattr(intervals, "resamples", lambda n: [np.ones(n)])
        assert recall(images, texts, owners, groups) == pytest.approx(expected)


@pytest.mark.parametrize("value", [1.0, float("nan")])
def test_a_constant_or_broken_model_gets_no_credit(value):
    same = torch.full((20, 3), value)
    assert set(recall(same, same, torch.arange(20)).values()) == {0}


@given(seeds)
def test_accuracies_match_scikit_learn(seed):
    generator, names = np.random.default_rng(seed), list("abcdefg")
    labels = np.r_[np.arange(7), generator.integers(3, size=40)]
    scores = generator.normal(size=(47, 7)) + np.eye(7)[labels]
    found = accuracy.report([Scores(torch.tensor(scores))], torch.tensor(labels), names)
    table = metrics.confusion_matrix(labels, scores.argmax(1))
    assert found["metrics"] == pytest.approx(
        {
            "top1": metrics.accuracy_score(labels, scores.argmax(1)),
            "top5": metrics.top_k_accuracy_score(labels, scores, k=5),
            "mean_per_class_recall": metrics.balanced_accuracy_score(labels, scores.argmax(1)),
        }
    )
    assert list(found["per_class"].values()) == pytest.approx(table.diagonal() / table.sum(1))
    worst = found["confusions"][0]
    assert worst["count"] == table[names.index(worst["true"]), names.index(worst["predicted"])]
    assert worst["count"] == (table - np.diag(table.diagonal())).max()


@given(st.integers(1, 500), st.floats(0, 1))
def test_the_interval_is_wilsons(count, share):
    hits = round(share * count)
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    assert intervals.wilson(hits / count, count) == pytest.approx(tuple(expected), abs=1e-6)


def test_copies_of_a_caption_do_not_narrow_the_interval():
    hits = np.arange(200) % 4 == 0
    copied = intervals.clustered(hits.repeat(5), np.arange(200).repeat(5))
    assert copied == pytest.approx(intervals.wilson(0.25, 200))
    assert intervals.of_mean(hits) == pytest.approx(copied, abs=0.012)


@given(st.integers(1, 25), seeds)
def test_knn_matches_scikit_learn(k, seed):
    (train, labels), (test, _) = blobs(seed, 70), blobs(seed + 1, 20)
    peer = KNeighborsClassifier(k, weights=lambda d: np.exp((1 - d) / 0.07), metric="cosine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(knn, "_BANK_ROWS", 16)
        patch.setattr(knn, "_QUERY_ROWS", 7)
        found = knn.votes(torch.tensor(train), torch.tensor(labels), 4, torch.tensor(test), k)
        rows = knn.nearest(torch.tensor(test), torch.tensor(train), k, cosine=False)[1]
    np.testing.assert_allclose(found, peer.fit(train, labels).predict_proba(test), atol=1e-9)
    np.testing.assert_array_equal(rows, NearestNeighbors().fit(train).kneighbors(test, k)[1])


@pytest.mark.parametrize("width", [4, 50])
def test_the_ridge_probe_matches_scikit_learn(width):
    (train, labels), (test, _) = blobs(0, 12, width, 3), blobs(1, 5, width, 3)

    def design(x):
        return np.c_[(x - train.mean(0)) / (train.std(0) + 1e-5), np.full(len(x), 100)]

    peer = Ridge(1024, fit_intercept=False).fit(design(train), 2 * np.eye(3)[labels] - 1)
    found = fewshot.fit(torch.tensor(train), torch.tensor(labels), 3, torch.tensor(test))
    np.testing.assert_allclose(found.rows(slice(None)), peer.predict(design(test)), atol=1e-9)


@pytest.mark.parametrize("strength", [1e-6, 1e-2, 1, 1e5])
def test_logistic_regression_matches_scikit_learn(strength, monkeypatch):
    monkeypatch.setattr(logistic, "_CHUNK_VALUES", (600, 600))
    x, labels = blobs(0, 400)
    labels = np.where(np.arange(400) < 90, 0, labels)  # unequal classes, so that biases matter
    peer = LogisticRegression(C=strength, max_iter=5000, tol=1e-10).fit(x, labels)
    weights = logistic.fit(
        torch.tensor(x).float(), torch.tensor(labels), strength, torch.zeros(4, 7)
    )
    found = F.linear(torch.tensor(x).float(), weights[:, :-1], weights[:, -1]).softmax(1)
    np.testing.assert_allclose(found, peer.predict_proba(x), atol=5e-3)


@pytest.mark.parametrize("several", [False, True])
def test_the_linear_probe_is_a_linear_layer_under_adamw(several):
    x, labels = map(torch.tensor, blobs(0, 150))
    x, targets = x.float(), F.one_hot(labels).float() if several else labels
    found = linear.fit(linear.inputs(x), targets, 4, [0.0, 0.5], CPU)
    for weights, decay in zip(found, [0.0, 0.5], strict=True):
        generator, layer = torch.Generator().manual_seed(0), torch.nn.Linear(6, 4)
        start = torch.empty(4, 7).uniform_(-(6**-0.5), 6**-0.5, generator=generator)
        layer.load_state_dict({"weight": start[:, :6], "bias": start[:, 6]})
        optimizer = torch.optim.AdamW(layer.parameters(), 0.1, weight_decay=decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
        loss = F.binary_cross_entropy_with_logits if several else F.cross_entropy
        for _ in range(10):
            for rows in torch.randperm(150, generator=generator).split(64):
                optimizer.zero_grad()
                loss(layer(F.normalize(x[rows])), targets[rows]).backward()
                optimizer.step()
                schedule.step()
        torch.testing.assert_close(weights[:, :6], layer.weight, atol=1e-4, rtol=1e-3)


@given(st.integers(0, 96))
def test_the_search_finds_the_peak_of_97_decays(peak):
    wanted = np.logspace(-6, 2, 97)[peak]
    assert linear.search(lambda decays: [-abs(np.log(d / wanted)) for d in decays]) == wanted


def test_the_attentive_probe_is_attention_with_one_query():
    generator = torch.Generator().manual_seed(0)
    probes = [attentive.AttentiveProbe(128, 3, generator) for _ in range(2)]
    patches = 100 * torch.randn(5, 9, 128, generator=generator)
    for probe, found in zip(probes, attentive.logits(probes, patches), strict=True):
        keys, values = (patches[:, None] @ each.mT for each in (probe.keys, probe.values))
        attended = F.scaled_dot_product_attention(
            probe.query[:, None].expand(5, -1, -1, -1), keys, values
        )
        torch.testing.assert_close(
            found, attended.flatten(1) @ probe.weight.T, atol=1e-3, rtol=1e-3
        )


def test_the_attentive_plan_is_the_published_one_on_imagenet():
    plan = attentive.ProbePlan.for_data(1_153_050)
    assert (plan.steps, plan.batch_size, len(plan.grid)) == (12_500, 1024, 30)
    assert attentive.ProbePlan.for_data(9000)[:2] == (1407, 64)


@given(seeds, st.sampled_from([0, 3]))
def test_average_precision_matches_scikit_learn(seed, decimals):
    generator = np.random.default_rng(seed)
    truth = (generator.random((30, 4)) < 0.3) | np.eye(30, 4, dtype=bool)
    scores = (generator.normal(size=(30, 4)) + truth).round(decimals)  # with ties
    found = multilabel.average_precisions(Scores(torch.tensor(scores)), torch.tensor(truth))
    assert found == pytest.approx(metrics.average_precision_score(truth, scores, average=None))
    weights = 1 + generator.integers(3, size=30)
    expected = metrics.average_precision_score(truth[:, 0], scores[:, 0], sample_weight=weights)
    ranked = multilabel._Ranked(scores[:, 0], truth[:, 0])
    assert ranked.average_precision(weights) == pytest.approx(expected)


@given(seeds)
def test_miou_matches_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    # Class 4 is only predicted, class 5 is absent, and 6 is void.
    truth, predicted = (
        generator.choice([0, 1, 2, 3, 6], (3, 50)),
        generator.integers(5, size=(3, 50)),
    )
    total = sum(overlaps(*pair, 6) for pair in zip(predicted, truth, strict=True))
    expected = metrics.jaccard_score(truth[truth < 6], predicted[truth < 6], average="macro")
    assert miou(total) == pytest.approx(expected)


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 4), seeds)
def test_the_rand_index_matches_scikit_learn(count, objects, clusters, seed):
    generator = np.random.default_rng(seed)
    truth, predicted = (generator.integers(n, size=count) for n in (objects, clusters))
    expected = metrics.adjusted_rand_score(truth, predicted)
    assert discovery.adjusted_rand_index(truth, predicted) == pytest.approx(expected)


@given(st.integers(1, 4), seeds)
def test_objects_are_matched_one_to_one(clusters, seed):
    generator = np.random.default_rng(seed)
    truth, predicted = (
        np.r_[0:4, generator.integers(4, size=30)],
        generator.integers(clusters, size=34),
    )

    def iou(own, other):
        return ((truth == own) & (predicted == other)).sum() / (
            (truth == own) | (predicted == other)
        ).sum()

    best = max(sum(map(iou, (1, 2, 3), order)) for order in itertools.permutations(range(6), 3))
    assert discovery.matched_iou(discovery.object_ious(truth, predicted, 0)) == pytest.approx(
        best / 3
    )


def test_discovery_on_a_worked_example():
    """Three masks, for two objects of one class. The second's mask also takes a void cell."""
    predicted = torch.tensor([[0, 0, 0, 0], [1, 1, 1, 0], [2, 2, 2, 2], [0, 0, 0, 0]])
    instances = np.array([[0, 0, 0, 0], [1, 1, 0, 0], [2, 2, 2, 255], [0, 0, 0, 0]])
    classes = np.where(instances == 2, 1, instances)
    found = discovery.score_image(
        F.one_hot(predicted.flatten()).float(), classes, instances, {255}, 0
    )
    assert found == pytest.approx([5 / 6, 5 / 6, 3 / 5, 1, 3 / 6])


def test_maskclips_refinements():
    logits = torch.tensor([[5.0, 0, 4.9], [0, 5, 4.9], [0, 0.1, 0.2]])
    assert zeroshot_seg.refined(logits, None, True).argmax(1).tolist() == [0, 1, 1]
    keys = torch.tensor([[1.0, 0], [0, 1], [1, 0]])
    unit = keys / keys.norm(dim=0)
    torch.testing.assert_close(
        zeroshot_seg.refined(logits, keys, False), unit @ unit.T @ logits.softmax(1)
    )


def test_the_interval_of_map_surrounds_it_when_positives_are_rare():
    generator = torch.Generator().manual_seed(0)
    scores, truth = torch.randn(60, 60, generator=generator), torch.eye(60)
    found = multilabel.report(Scores(scores + truth), truth, [*map(str, range(60))])
    (low, high), score = found["intervals"]["map"], found["metrics"]["map"]
    assert 0.5 < (score - low) / (high - score) < 2
