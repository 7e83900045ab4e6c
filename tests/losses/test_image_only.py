"""The losses against `lightly`'s. tests/objectives/test_formulas.py has their float64 formulas."""

import os

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or its import may ask a server

import pytest
import torch
import torch.nn.functional as F
from lightly import loss as lightly
from lightly.loss.hypersphere_loss import HypersphereLoss
from lightly.loss.swav_loss import sinkhorn

from tests.support import formulas
from vlp.losses import distillation, two_views
from vlp.objectives.shared.teacher import Centre, Queue

BATCH, WIDTH = 7, 6


def normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


def assert_same_function(ours, theirs, x):
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)
    gradients = [torch.autograd.grad(loss, x)[0] for loss in (ours, theirs)]
    assert gradients[1].abs().max() > 1e-3
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-6)


def contrastive(z, **options):
    return two_views.contrastive_loss(z, 0.3, **options)[0] / len(z)


def negative_cosines(a, b):
    loss = lightly.NegativeCosineSimilarity()
    return (loss(a, b.detach()) + loss(b, a.detach())) / 2


PAIRS = {
    "info-nce": (contrastive, lightly.NTXentLoss(0.3)),
    "dcl": (lambda z: contrastive(z, decoupled=True), lightly.DCLLoss(0.3)),
    "dclw": (
        lambda z: contrastive(z, decoupled=True, weights=two_views.dclw_weights(z, 0.4)),
        lightly.DCLWLoss(0.3, sigma=0.4),
    ),
    "align-uniform": (
        lambda z: two_views.alignment(z, 3) + two_views.uniformity(z, 1.5),
        HypersphereLoss(t=1.5, alpha=3),
    ),
    "barlow": (two_views.barlow_loss, lightly.BarlowTwinsLoss()),
    "simsiam": (lambda z: -two_views.crossed_cosines(z, z).mean(), negative_cosines),
}


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
@pytest.mark.parametrize("name", PAIRS)
def test_a_two_view_loss_is_lightlys(name):
    (ours, theirs), z = PAIRS[name], normal(BATCH, 2, WIDTH)
    assert_same_function(ours(z), theirs(z[:, 0], z[:, 1]), z)


def test_the_queue_and_its_loss_are_lightlys_once_both_are_full():
    queue, theirs = Queue(3 * BATCH, WIDTH), lightly.NTXentLoss(0.2, (3 * BATCH, WIDTH))
    for step in range(6):
        z = normal(BATCH, 2, WIDTH, seed=step)
        queries, keys = F.normalize(z.float(), dim=2).unbind(1)
        expected = theirs(z[:, 0].float(), keys.detach())
        if step >= 3:
            found = two_views.queue_loss(queries, keys.detach(), queue.keys, 0.2) / BATCH
            torch.testing.assert_close(found, expected)
        queue.push(keys.detach())


def test_a_queue_keeps_the_newest_keys_when_a_batch_does_not_divide_it():
    queue = Queue(10, 1)
    for keys in torch.arange(28.0).view(7, 4, 1):
        queue.push(keys)
    assert sorted(queue.keys.flatten().tolist()) == list(range(18, 28))


@pytest.mark.parametrize("crops", [2, 5])
def test_the_multi_crop_loss_and_its_centre_are_lightlys(crops):
    centre, theirs = Centre(WIDTH).double(), lightly.DINOLoss(WIDTH, teacher_temp=0.5).double()
    for step in range(3):
        scores, taught = normal(crops, BATCH, WIDTH), normal(2, BATCH, WIDTH, seed=step).detach()
        ours = distillation.multi_crop_loss(scores, centre(taught, 0.5)) / BATCH
        assert_same_function(ours, theirs(list(taught), list(scores)), scores)
        centre.follow(taught.mean((0, 1)))


def test_the_formula_for_ibots_patches_is_lightlys():
    scores, taught = normal(BATCH, 9, WIDTH), normal(BATCH, 9, WIDTH, seed=1).detach()
    hidden = normal(BATCH, 9, seed=2) > 0
    hidden[0] = False
    theirs = lightly.IBOTPatchLoss(WIDTH, 0.5)(
        taught[hidden], scores[hidden], hidden.view(-1, 3, 3)
    )
    assert_same_function(formulas.masked_by_image(scores, taught, hidden, 0, 0.5), theirs, scores)


@pytest.mark.parametrize("temperature", [0.04, 0.07])
def test_a_balanced_centre_gives_sinkhorns_assignments(temperature):
    scores, centre = normal(50, 8).detach().mul(0.3).tanh(), Centre(8)
    centre.balance(list(scores.float().split(20)), temperature)
    for expected in (sinkhorn(scores, 3, temperature), formulas.sinkhorn(scores, temperature)):
        torch.testing.assert_close(centre(scores, temperature), expected, rtol=1e-3, atol=1e-5)


def test_info_nces_gradient_is_q_times_dcls():
    z = normal(BATCH, 2, WIDTH)
    z.data[:, 1] += z.data[:, 0]  # easy positives, so that q is well below 1
    terms = list(formulas.anchor_terms(z[:, 0], z[:, 1], 0.3))
    couplings = [(u / (p.exp() + u)).detach() for _, p, u in terms]
    scaled = sum(q * (u.log() - p) for q, (_, p, u) in zip(couplings, terms, strict=True)) / 2
    loss, coupling = two_views.contrastive_loss(z, 0.3)
    assert min(couplings) < 0.5
    torch.testing.assert_close(coupling, sum(couplings) / 2)
    by_view = two_views.loss_and_couplings(z, 0.3, slice(None), False, None)[1]
    torch.testing.assert_close(by_view.sort()[0], torch.stack(couplings).sort()[0])
    torch.testing.assert_close(torch.autograd.grad(loss, z), torch.autograd.grad(scaled, z))


def test_with_equal_views_an_images_two_anchors_share_one_q():
    z = normal(BATCH, 1, WIDTH).detach().repeat(1, 2, 1).requires_grad_()
    coupled, q = two_views.contrastive_loss(z, 0.3, slice(2, 3))
    decoupled, _ = two_views.contrastive_loss(z, 0.3, slice(2, 3), decoupled=True)
    gradients = [torch.autograd.grad(loss, z)[0] for loss in (coupled, decoupled)]
    assert 0 < q < 0.9
    torch.testing.assert_close(gradients[0], q * gradients[1])
