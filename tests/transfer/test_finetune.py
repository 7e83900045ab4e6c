"""Fine-tuning against timm's loss, and its layer-wise decay and mixing against the formulas."""

import random
import re

import numpy as np
import pytest
import torch
from timm.data.mixup import one_hot
from timm.loss import SoftTargetCrossEntropy

from tests.support.one_step import OneStep, build
from tests.support.running import train_words, vlp
from vlp.data.stream import Stream
from vlp.train.step.layout_invariance import LayoutInvariantLayers

TIMM = [
    "model.image=timm:vit_tiny_patch16_224",
    "model.image.args={depth: 3, embed_dim: 24, patch_size: 8}",
]
UNMIXED = ["objective.mixup=0", "objective.cutmix=0"]


def words(shards, *overrides):
    return train_words("tiny/finetune", shards, "unused", "train.batch_size=8", *overrides)


def stream_of(shards, *overrides):
    objective = build(words(shards, *overrides))
    return Stream(objective.context.corpus, objective.inputs, 0)


def test_the_loss_is_timms(labelled_shards):
    def sharpen(objective):
        objective.network.classifier.linear.weight.normal_()

    step = OneStep(
        words(labelled_shards, "objective.drop_path=0", "objective.cutmix=0"), change=sharpen
    )
    network, targets = step.objective.network, step.batch.targets
    own, other = (one_hot(targets[key], 2, 0.95, 0.05).double() for key in ("labels", "others"))
    share = targets["shares"][0].item()
    assert 0 < share < 1
    assert not torch.equal(own, other)
    logits = network.classifier(network.image(step.batch.views[0])).double()
    expected = SoftTargetCrossEntropy()(logits, share * own + (1 - share) * other)
    assert step.losses["classification"].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(("tower", "blocks"), [(TIMM, 3), ([], 2)])
def test_layer_decay_follows_its_formula(labelled_shards, tower, blocks):
    objective = build(words(labelled_shards, *tower))
    for name, parameter in objective.named_parameters():
        in_block = re.search(r"blocks\.(\d+)", name)
        is_last = re.search(r"net\.norm\.|ln_post|classifier", name)
        index = int(in_block[1]) + 1 if in_block else blocks + 1 if is_last else 0
        rate = objective.rate(name, parameter)
        assert rate.factor == pytest.approx(0.65 ** (blocks + 1 - index)), name
        assert rate.decays != name.endswith(("pos_embed", "cls_token", "_embedding")), name


def test_mixing_follows_its_formulas(labelled_shards):
    mixed, plain, kinds = stream_of(labelled_shards), stream_of(labelled_shards, *UNMIXED), []
    for step in range(24):
        positions = np.arange(8) + 8 * step
        batch, own, other = (
            mixed.batch(positions),
            plain.batch(positions),
            plain.batch(positions ^ 1),
        )
        (pixels,), (ours,), (theirs,) = batch.views, own.views, other.views
        assert torch.equal(batch.targets["others"], other.targets["labels"])
        (share,) = batch.targets["shares"].unique().tolist()
        is_mixup = (pixels - (share * ours.double() + (1 - share) * theirs)).abs().max() <= 0.501
        if not is_mixup:
            pasted = (pixels != ours).any(3).any(0)
            assert torch.equal(pixels, torch.where(pasted[..., None], theirs, ours))
            assert 1 - pasted.float().mean() == pytest.approx(share, abs=0.01)
        kinds.append(bool(is_mixup))
    assert 6 <= sum(kinds) <= 18


def test_a_sample_does_not_depend_on_its_batch_or_on_global_generators(labelled_shards):
    stream, before = stream_of(labelled_shards), (random.getstate(), np.random.get_state()[1].sum())
    whole = stream.batch(np.arange(8)).views[0]
    assert before == (random.getstate(), np.random.get_state()[1].sum())
    random.seed(1)
    assert torch.equal(whole, torch.cat([stream.batch(np.array([n])).views[0] for n in range(8)]))


@pytest.mark.parametrize("off", ["objective.rand_augment=null", "objective.erase_share=0"])
def test_each_augmentation_changes_its_share_of_the_images(labelled_shards, off):
    on, without = (
        stream_of(labelled_shards, *UNMIXED, *more).batch(np.arange(200)) for more in ([], [off])
    )
    changed = (on.views[0] != without.views[0]).flatten(1).any(1).float().mean()
    # RandAugment tries two changes, each at even odds.
    assert changed == pytest.approx(0.25 if "erase" in off else 0.73, abs=0.09)


@pytest.mark.parametrize(
    "tower",
    [
        [],
        TIMM,
        ["model.image=timm:resnet10t", "model.image.args={channels: [8, 8, 8, 8], stem_width: 8}"],
    ],
)
def test_drop_path_reaches_each_kind_of_tower(labelled_shards, tower):
    objective = build(words(labelled_shards, *tower, "objective.drop_path=0.5"))
    for name, parameter in objective.named_parameters():
        if "bn2" in name:
            parameter.data.fill_(1)  # timm starts a ResNet's branches at 0
    encoder, same = (
        objective.network.image,
        torch.randint(255, (1, 32, 32, 3)).byte().expand(16, -1, -1, -1),
    )
    with LayoutInvariantLayers(objective, 0).forward_pass(np.arange(16), False):
        assert encoder(same).std(0).max() > 1e-3
        objective.eval()
        assert encoder(same).std(0).max() < 1e-5


@pytest.mark.slow
def test_it_learns_and_classify_scores_it(transferred, labelled_shards):
    found = vlp("eval", "classify", transferred("finetune"), labelled_shards.parent / "classes")
    assert (found["samples"], found["metrics"]["top1"]) == (40, 1)
