"""Each image-only objective, from pixels to every term and gradient, against a float64 formula.

The formulas get a float64 copy of the objective for its layers, the batch and its masks. They run
the ViT's stem themselves, so that hiding and leaving out patches are checked too.
"""

import math
from copy import deepcopy
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from tests.support import formulas
from tests.support.formulas import aligned, distance, mean, pick, unit
from tests.support.one_step import OneStep
from tests.support.running import train_words
from vlp.objectives import OBJECTIVES, objective_class
from vlp.objectives.shared.image_only import ImageOnly

BATCH, SIDE, PATCH = 7, 4, 8
DIRECTIONS = ((0, 1), (1, 0))
WARMING = "objective={teacher_temperature: [0.04, 0.08], temperature_warmup: 0.8}"
STEP, TEMPERATURE = (7, 10), 0.07  # three quarters through that warm-up


def pixels(encoder, images):
    centre, spread = (torch.tensor(x).double() for x in (encoder.spec.mean, encoder.spec.std))
    return ((images.double() / 255 - centre) / spread).permute(0, 3, 1, 2)


def pooled(encoder, images):
    x = encoder.tower.net.forward_features(pixels(encoder, images))
    return x[:, 0] if encoder.spec.pooling == "class" else x[:, 1:].mean(1)


def tokens(encoder, images, hidden=None, token=None, kept=None):
    net = encoder.tower.net
    x = net.patch_embed.proj(pixels(encoder, images)).flatten(2).mT
    if hidden is not None:
        x = torch.where(hidden[..., None], token, x)
    x = x + net.pos_embed[:, 1:]
    if kept is not None:
        x = torch.stack([row[chosen] for row, chosen in zip(x, kept, strict=True)])
    first = (net.cls_token + net.pos_embed[:, :1]).expand(len(x), -1, -1)
    return net.norm(net.blocks(torch.cat([first, x], 1)))


def projected(o, batch):
    return [o.projector(pooled(o.network.image, view)) for view in batch.views]


def taught(o, batch):
    return [o.teacher.projector(pooled(o.teacher.image, view)) for view in batch.views]


def shuffled_patches(o, batch):
    return torch.from_numpy(o.context.uniform("patches", batch, SIDE**2)).argsort(1)


def hidden_patches(o, batch, share):
    hidden = torch.from_numpy(o.block_masks(batch, SIDE, (0.1, 0.5), share)).view(2, BATCH, -1)
    assert hidden.any() and not hidden[0].equal(hidden[1])
    return hidden


def scored(head, x):
    scores = unit(head.mlp(x)) @ unit(head.prototypes.weight).T
    return scores if head.prototypes.gain is None else scores * head.prototypes.gain


def moco(o, batch, decoupled=False):
    queries, keys = projected(o, batch)[0], taught(o, batch)[1]
    return {"contrastive": formulas.moco(queries, keys, o.queue.keys, 0.2, decoupled)}


def mocov3(o, batch):
    q, k = [o.predictor(z) for z in projected(o, batch)], taught(o, batch)
    losses = [formulas.diagonal_entropy(unit(q[a]) @ unit(k[b]).T / 0.2) for a, b in DIRECTIONS]
    return {"contrastive": 0.4 * sum(losses)}


def align_uniform(o, batch):
    z = projected(o, batch)
    spread = mean(formulas.uniformity(each, 2) for each in z)
    return {"alignment": formulas.alignment(*z, 2), "uniformity": spread}


def byol(o, batch):
    z, targets = projected(o, batch), taught(o, batch)
    cosines = [formulas.cosine(o.predictor(z[a]), targets[b]) for a, b in DIRECTIONS]
    return {"prediction": sum(2 - 2 * each for each in cosines)}


def simsiam(o, batch):
    z = projected(o, batch)
    return {"prediction": -mean(formulas.cosine(o.predictor(z[a]), z[b]) for a, b in DIRECTIONS)}


def ocl(o, batch, kappa=1 / 64, group=None):
    size = math.floor(SIDE**2 * 0.6) // 2
    sets = shuffled_patches(o, batch)[:, : 2 * size].chunk(2, 1)
    a, b = (o.projector(tokens(o.network.image, batch.views[0], kept=k)[:, 0]) for k in sets)
    temperature = 1 / o.temperature.log_scale.exp() if o.settings.learn_temperature else 0.07
    return {"contrastive": formulas.ocl(a, b, temperature, kappa, group)}


def mae(o, batch, standardise=True):
    order, decoder, encoder = shuffled_patches(o, batch), o.decoder, o.network.image
    seen = decoder.embed(tokens(encoder, batch.views[0], kept=order[:, :4]))
    errors = []
    for image, cells, x in zip(pixels(encoder, batch.views[0]), order.tolist(), seen, strict=True):
        rows = [x[1 + cells.index(c)] if c in cells[:4] else decoder.mask_token for c in range(16)]
        inputs = torch.stack([x[0], *rows]) + decoder.positions
        painted = decoder.pixels(decoder.blocks(inputs[None]))[0, 1:]
        for cell in cells[4:]:
            y, x = (PATCH * each for each in divmod(cell, SIDE))
            target = image[:, y : y + PATCH, x : x + PATCH].permute(1, 2, 0).flatten()
            if standardise:
                target = (target - target.mean()) / (target.var() + 1e-6).sqrt()
            errors.append((painted[cell] - target).square().mean())
    return {"pixels": mean(errors)}


def class_loss(o, students, teachers):
    students = [scored(o.head, each) for each in students]
    teachers = [scored(o.teacher.head, each) for each in teachers]
    return formulas.multi_crop(students, teachers, o.class_centre.value, TEMPERATURE)


def dino(o, batch):
    assert [view.shape[1] for view in batch.views] == [32, 32, 16, 16]
    students = [pooled(o.student, view) for view in batch.views]
    return {"class": class_loss(o, students, [pooled(o.teacher.image, v) for v in batch.views[:2]])}


def global_tokens(o, batch, hidden):
    token = o.mask_token and o.mask_token.token
    student = [tokens(o.student, batch.views[v], hidden[v], token) for v in (0, 1)]
    return torch.stack(student), torch.stack([tokens(o.teacher.image, v) for v in batch.views[:2]])


def ibot(o, batch):
    hidden = hidden_patches(o, batch, 0.5)
    student, teacher = global_tokens(o, batch, hidden)
    local = [pooled(o.student, view) for view in batch.views[2:]]
    s, t = scored(o.head, student[:, :, 1:]), scored(o.teacher.head, teacher[:, :, 1:])
    centre = o.patch_centre.value
    return {
        "class": class_loss(o, [*student[:, :, 0], *local], teacher[:, :, 0]),
        "patch": mean(
            formulas.masked_by_image(s[v], t[v], hidden[v], centre, TEMPERATURE) for v in (0, 1)
        ),
    }


def concepts(module, x):
    """The tokens, the priors and each concept's feature, with the whole MLP run for every pair."""
    c, d = module.clustering(x), module.decoder
    hidden = F.gelu(d.middle(F.gelu(d.first(c[:, :, None].expand(-1, -1, 16, -1)) + d.positions)))
    return c, d.logit(hidden).softmax(1)[..., 0].mT, d.feature(hidden).mean(2)


def likelihoods(priors, features, patches):
    errors = (features[:, None] - patches[:, :, None]).square().mean(3)
    return priors * (-errors / 0.1).exp()


def cgssl(o, batch, weights=(1, 1, 1, 1, 1)):
    student, teacher = (x[:, :, 1:] for x in global_tokens(o, batch, hidden_patches(o, batch, 0.5)))

    def apart(s, t, centre):
        s, t = scored(o.concept_head, s), scored(o.teacher.concept_head, t)
        return distance(s, t, centre.value, TEMPERATURE).mean()

    concept, rebuilt, regions = [], [], []
    for a, b in DIRECTIONS:
        ours, *decoded = concepts(o.concepts, student[a])
        theirs, *mixture = concepts(o.teacher.concepts, teacher[a])
        masks = F.normalize(likelihoods(*mixture, teacher[a]), p=1, dim=2, eps=0)
        concept.append(apart(ours, theirs, o.concept_centre))
        rebuilt.append(-likelihoods(*decoded, teacher[a]).sum(2).log().mean())
        for i, (here, there) in enumerate(zip(batch.crops[a], batch.crops[b], strict=True)):
            shown, seen = aligned(teacher[a, i], here, there), aligned(student[b, i], there, here)
            for r in aligned(masks[i], here, there).T if shown is not None else ():
                if r.mean() >= 0.02:
                    regions.append(apart(r @ seen / r.sum(), r @ shown / r.sum(), o.region_centre))
    assert 0 < len(regions) < 2 * BATCH * 4
    terms = ibot(o, batch) | {"concept": mean(concept), "reconstruction": mean(rebuilt)}
    terms["region"] = mean(regions)
    return {name: w * term for w, (name, term) in zip(weights, terms.items(), strict=True)}


def slots(module, x):
    z = module.projector(x.flatten(0, 2)).unflatten(0, x.shape[:3])
    scores = unit(z) @ unit(module.prototypes.weight).T
    shares = (scores / TEMPERATURE).softmax(-1) + 1e-12
    return scores, shares.mT @ z / shares.sum(2)[..., None]


def slotmim(o, batch, weights=(0.5, 0.5, 0.5), sinkhorn=False):
    hidden = hidden_patches(o, batch, 1) if weights[1] else [None, None]
    student, teacher = (x[:, :, 1:] for x in global_tokens(o, batch, hidden))
    (s, s_slots), (t, t_slots) = slots(o.slots, student), slots(o.teacher.slots, teacher)
    centre = o.patch_centre.value
    if sinkhorn:  # any one patch shows the factor that each prototype got
        balanced = formulas.sinkhorn(t.flatten(0, 2), TEMPERATURE)
        centre = t[0, 0, 0] - TEMPERATURE * balanced[0].log()
    terms, cross = {}, []
    for a, b in DIRECTIONS:
        for i, (here, there) in enumerate(zip(batch.crops[a], batch.crops[b], strict=True)):
            if (ours := aligned(s[a, i], here, there)) is not None:
                theirs = aligned(t[b, i], there, here)
                cross.append(distance(ours, theirs, centre, TEMPERATURE).mean())
        if weights[1]:
            masked = distance(s[a], t[a], centre, TEMPERATURE)[hidden[a]].mean()
            terms[f"masked_{a + 1}"] = weights[1] * masked / 2
        pairs = product(range(BATCH), range(s.shape[-1]))
        candidates = [(i, k) for i, k in pairs if k in t[b, i].argmax(1)]
        anchors = [(i, k) for i, k in candidates if k in s[a, i].argmax(1)]
        assert 1 < len(anchors) < len(candidates)
        keys = unit(torch.stack([t_slots[b, i, k] for i, k in candidates]))
        queries = unit(o.predictor(torch.stack([s_slots[a, i, k] for i, k in anchors])))
        rights = map(candidates.index, anchors)
        losses = [pick(keys @ q / 0.2, right) for q, right in zip(queries, rights, strict=True)]
        terms[f"slots_{a + 1}"] = weights[2] * 0.4 * mean(losses) / 2
    return terms | {"cross": weights[0] * mean(cross)}


def two_view(term, formula, *constants):
    return lambda o, batch: {term: formula(*projected(o, batch), *constants)}


def given(formula, **options):
    return lambda o, batch: formula(o, batch, **options)


# OBJECTIVE[/VARIANT] -> the formula, with the published constants in it, and overrides
CASES = {
    "simclr": [two_view("contrastive", formulas.info_nce, 0.1)],
    "dcl": [two_view("contrastive", formulas.dcl, 0.1)],
    "dclw": [two_view("contrastive", formulas.dcl, 0.1, 0.5)],
    "moco": [moco],
    "moco/dcl": [given(moco, decoupled=True), "objective.decoupled=true"],
    "mocov3": [mocov3],
    "align_uniform": [align_uniform],
    "byol": [byol],
    "simsiam": [simsiam],
    "barlow": [two_view("redundancy", formulas.barlow, 0.005)],
    "ocl": [ocl],
    "ocl/paper": [given(ocl, kappa=64), "objective={kappa: 64, learn_temperature: true}"],
    "ocl/cosine-groups": [
        given(ocl, kappa=None, group=4),
        "objective={similarity: cosine, group: 4, head_layers: 3}",
    ],
    "mae": [mae],
    "mae/raw": [given(mae, standardise=False), "objective.standardise=false"],
    "dino": [dino, WARMING, "objective.learn_gain=true"],
    "ibot": [ibot, WARMING],
    "cgssl": [cgssl, WARMING],
    "cgssl/weights": [
        given(cgssl, weights=(1, 2, 3, 4, 5)),
        WARMING,
        "objective.weights=[1,2,3,4,5]",
    ],
    "slotmim": [slotmim, WARMING],
    "slotmim/more-prototypes-than-cells": [
        given(slotmim, weights=(1, 2, 3)),
        WARMING,
        *("objective.prototypes=40", "objective.cross_weight=1"),
        *("objective.masked_weight=2", "objective.slot_weight=3"),
    ],
    "slotmim/sinkhorn": [given(slotmim, sinkhorn=True), WARMING, "objective.balance=sinkhorn"],
    "slotcon": [given(slotmim, weights=(1, 0, 1)), "objective.batch_norm=true"],
}


def test_every_image_only_objective_has_a_formula():
    assert {n for n in OBJECTIVES if issubclass(objective_class(n), ImageOnly)} <= CASES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_terms_and_the_gradient_are_the_formulas(case, shards):
    (formula, *overrides), copies = CASES[case], []

    def as_in_mid_run(objective):
        """At the start the teacher is the student, and the centres and the mask token are 0."""
        for name, tensor in [*objective.named_parameters(), *objective.named_buffers()]:
            if name.endswith(("weight", "gain")):
                tensor.mul_(1 + 0.1 * torch.randn_like(tensor))
            elif name.endswith(("token", "centre.value")):
                tensor.add_(0.05 * torch.randn_like(tensor))
            if name.endswith("decoder.logit.weight"):
                tensor.mul_(80)  # so that some regions are too small to count
        copies.append(deepcopy(objective).double())

    recipe, size = f"tiny/{case.partition('/')[0]}", f"train.batch_size={BATCH}"
    found = OneStep(train_words(recipe, shards, "unused", size, *overrides), *STEP, as_in_mid_run)
    expected = formula(copies[0], found.batch)
    torch.testing.assert_close(found.losses, expected, rtol=1e-4, atol=1e-5, check_dtype=False)

    gradients = []
    for objective, terms in ((found.objective, found.losses), (copies[0], expected)):
        sum(terms.values()).backward()
        gradients.append({n: p.grad for n, p in objective.named_parameters() if p.grad is not None})
    largest = max(each.abs().max().item() for each in gradients[1].values())
    assert largest > 1e-3
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-4 * largest, check_dtype=False)
