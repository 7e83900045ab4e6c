"""The image-only methods as a user meets them: schedules, starts from other runs, refusals."""

import math

import pytest
import torch
from safetensors.torch import load_file

from tests.support.many_runs import train_until
from tests.support.one_step import OneStep, build
from tests.support.running import logged, refused, train, train_words, weights
from vlp.data.images import jpeg
from vlp.data.images.picture import Picture
from vlp.models.heads.concepts import ConceptsSpec
from vlp.objectives import OBJECTIVES, objective_class
from vlp.objectives.shared.image_only import ImageOnly

IMAGE_ONLY = [name for name in OBJECTIVES if issubclass(objective_class(name), ImageOnly)]
SHORT = ["train.steps=4", "train.batch_size=8", "engine.name=torch"]
RESNET = [
    "model.image=timm:resnet10t",
    "model.image.args={channels: [8, 8, 8, 8], stem_width: 8}",
    "model.image.pooling=own",
]


def built(name, shards, *overrides):
    return build(train_words(f"tiny/{name}", shards, "unused", *SHORT, *overrides))


def saved(run_dir, step):
    return load_file(run_dir / "checkpoints" / f"step-{step:08d}" / "weights.safetensors")


def moved(before, after):
    return {name for name, value in before.items() if not value.equal(after[name])}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dcl", "ocl", "slotmim", "cgssl"])
def test_lit_locks_the_tower_of_a_run_of_each_family(name, shards, tmp_path):
    train(f"tiny/{name}", shards, tmp_path / "tower", *SHORT)
    train("tiny/lit", shards, tmp_path / "lit", f"init_from={tmp_path / 'tower'}", *SHORT)
    tower, lit = weights(tmp_path / "tower"), weights(tmp_path / "lit")
    locked = {key: value for key, value in tower.items() if key.startswith("image.")}
    assert locked and not moved(locked, lit)
    assert {key.partition(".")[0] for key in lit} == {"image", "joint"}


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGE_ONLY)
def test_bf16_gives_nearly_the_loss_of_fp32(name, shards, tmp_path):
    phases = ["objective.phases=[0,0]"] if name == "cgssl" else []
    words = train_words(f"tiny/{name}", shards, tmp_path, *SHORT, "train.steps=1", *phases)
    train_until([*words, "engine.precision=bf16"])
    (line,) = logged(tmp_path)
    exact = OneStep(words)
    assert line["loss"] == pytest.approx(sum(exact.losses.values()).item(), 0.1, 0.05)
    assert math.isfinite(line["grad_norm"])
    unit = torch.nn.functional.normalize(exact.output.watched.detach())
    spread = unit.var(0, correction=0).sum().sqrt().item()
    assert line["feature_spread"] == pytest.approx(spread, rel=0.1)


def test_an_image_is_decoded_once_for_all_its_views(shards, monkeypatch):
    decoded = []

    def counted(decode):
        return lambda *given: decoded.append(1) or decode(*given)

    for decoder in (Picture, jpeg):
        monkeypatch.setattr(decoder, "decode", counted(decoder.decode))
    first = OneStep(train_words("tiny/dino", shards, "unused", *SHORT))
    assert (len(first.batch.views), len(decoded)) == (4, 8)


def test_the_teacher_is_the_model_and_follows_its_schedule_behind_frozen_prototypes(
    shards, tmp_path
):
    every = ["train.checkpoint_every=1", "train.keep_checkpoints=4"]
    train("tiny/dino", shards, tmp_path, *SHORT, *every, "objective.frozen_prototypes=0.5")
    steps = [built("dino", shards).state_dict(), *(saved(tmp_path, n) for n in (1, 2, 3, 4))]
    still = [steps[0]["head.prototypes.weight"].equal(s["head.prototypes.weight"]) for s in steps]
    assert still == [True, True, True, False, False]
    teacher, student = "network.image.tower.net.pos_embed", "student.tower.net.pos_embed"
    for k in range(4):
        m = 1 - 0.1 * (1 + math.cos(math.pi * k / 4)) / 2
        expected = m * steps[k][teacher] + (1 - m) * steps[k + 1][student]
        torch.testing.assert_close(steps[k + 1][teacher], expected, rtol=0, atol=1e-7)
    assert weights(tmp_path)[teacher.removeprefix("network.")].equal(steps[4][teacher])


def test_each_tensors_gradient_is_clipped_by_itself(shards, tmp_path):
    settings = ["train.steps=1", "optimizer={name: sgd, weight_decay: 0}"]
    train("tiny/dino", shards, tmp_path, *SHORT, *settings, "objective.clip_each=0.5")
    state = load_file(tmp_path / "checkpoints" / "step-00000001" / "optimizer.safetensors")
    norms = sorted(momentum.norm().item() for momentum in state.values())
    assert norms[-3:] == pytest.approx([0.5] * 3, rel=1e-4)
    assert 0 < norms[1] < 0.4


def test_only_the_student_drops_paths(shards):
    objective = built("ibot", shards, "model.image.args.drop_path_rate=0.5")
    images = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8).repeat(64, 1, 1, 1)
    assert objective.student(images).std(0).max() > 1e-2
    assert objective.teacher.image(images).std(0).max() < 1e-5


def test_simsiams_predictor_keeps_the_peak_rate(shards, tmp_path):
    settings = ["train.steps=10", "optimizer={name: sgd, lr: 0.1, warmup: 1, weight_decay: 0}"]
    train_until([*train_words("tiny/simsiam", shards, tmp_path, *SHORT, *settings), "stop_at=2"])
    first = OneStep(train_words("tiny/simsiam", shards, "unused", *SHORT))
    state = load_file(tmp_path / "checkpoints" / "step-00000002" / "optimizer.safetensors")
    sum(first.losses.values()).backward()
    for name, rates in (
        ("predictor.0.weight", (0.1, 0.1)),
        ("network.projector.0.weight", (0.01, 0.02)),
    ):
        start = first.objective.get_parameter(name)
        expected = start - rates[0] * start.grad - rates[1] * state[f"{name}/momentum_buffer"]
        torch.testing.assert_close(saved(tmp_path, 2)[name], expected)


@pytest.mark.parametrize(
    ("name", "overrides", "frozen"),
    [
        ("mocov3", [], {"patch_embed"}),
        ("mocov3", ["objective.freeze_patch_embedding=false"], set()),
        ("mae", [], {"pos_embed"}),
        ("ocl", [], {"pos_embed"}),
        ("ocl", ["objective.freeze_patch_embedding=true"], {"pos_embed", "patch_embed"}),
        ("slotmim", [], set()),
    ],
)
def test_what_a_method_freezes(name, overrides, frozen, shards):
    objective = built(name, shards, *overrides)
    net = getattr(objective, "student", objective.network.image).tower.net
    assert {n.split(".")[0] for n, p in net.named_parameters() if not p.requires_grad} == frozen


def test_a_trained_tower_is_not_started_anew(shards, tower):
    found = built("mae", shards, f"init_from={tower}").network.state_dict()
    assert not moved(found, weights(tower))


def test_slotmim_starts_alike_with_and_without_masks(shards):
    towers = [built("slotmim", shards, *o).student for o in ([], ["objective.mask_ratio=null"])]
    assert not moved(*(tower.state_dict() for tower in towers))


@pytest.mark.parametrize("anchors", [0, 1])
def test_slotcon_has_no_slot_loss_without_two_anchors(anchors, shards):
    objective, active = built("slotcon", shards, "objective.batch_norm=true"), torch.zeros(2, 2, 8)
    active[0, :, :anchors] = 1
    slots = torch.randn(2, 2, 8, 32, requires_grad=True)
    features = {"student": slots, "teacher": slots.detach()}
    terms = objective.batch_loss(
        features | {"in_student": active, "in_teacher": 1 + active}, slice(0, 2)
    )
    sum(term.sum for term in terms.values()).backward()
    assert [(term.sum, term.over) for term in terms.values()] == [(0, 0)] * 2
    assert all(buffer.isfinite().all() for buffer in objective.buffers())
    assert not any(p.grad.any() for p in objective.predictor.parameters())


@pytest.mark.slow
def test_cgssl_adds_its_terms_phase_by_phase(shards, tmp_path):
    every = ["train.steps=10", "train.checkpoint_every=1", "train.keep_checkpoints=10"]
    train("tiny/cgssl", shards, tmp_path, *SHORT, *every)
    terms = [sum(key.startswith("loss/") for key in line) for line in logged(tmp_path)]
    assert terms == [2] * 3 + [4] * 3 + [5] * 4
    assert {"concepts_in_use", "concept_cosine", "divided_images"} <= logged(tmp_path)[-1].keys()
    start = built("cgssl", shards).state_dict()
    own = {name: value for name, value in start.items() if name.startswith("concept")}
    assert not moved(own, saved(tmp_path, 3))
    assert moved(own, saved(tmp_path, 4)) == own.keys()
    assert [saved(tmp_path, n)["region_centre.value"].any() for n in (6, 7)] == [False, True]


@pytest.mark.slow
def test_cgssl_takes_all_of_an_ibot_run_and_begins_at_phase_two(shards, tmp_path):
    train("tiny/ibot", shards, tmp_path / "ibot", *SHORT)
    start, earlier = f"init_from={tmp_path / 'ibot'}", saved(tmp_path / "ibot", 4)
    assert {"student", "head", "teacher", "patch_centre"} <= {n.split(".")[0] for n in earlier}
    assert not moved(earlier, built("cgssl", shards, start).state_dict())
    train("tiny/cgssl", shards, tmp_path / "cgssl", *SHORT, start)
    assert [line["phase"] for line in logged(tmp_path / "cgssl")] == [2, 2, 3, 3]
    words = train_words("tiny/cgssl", shards, tmp_path / "other", start, "objective.prototypes=9")
    assert "of another shape" in refused("train", *words)


def test_cgssl_takes_only_the_tower_of_another_run(shards, tmp_path, capsys):
    train("tiny/dcl", shards, tmp_path, *SHORT)
    objective = built("cgssl", shards, f"init_from={tmp_path}")
    assert "the heads start anew" in capsys.readouterr().err
    tower = {name: value for name, value in weights(tmp_path).items() if name.startswith("image.")}
    assert not moved(tower, objective.network.state_dict())


def test_in_slot_attention_the_concepts_compete_for_patches(shards):
    ablated = built("cgssl", shards, "objective.slot_attention=true")
    attention = ablated.concepts.clustering.blocks[0].across
    q, k, v = torch.randn(3, 5, 4)
    shares = (k @ q[:3].T / 2).softmax(1)  # each patch is shared out among the concepts
    torch.testing.assert_close(attention.mix(q[:3], k, v, None), (shares / shares.sum(0)).T @ v)


def test_a_patch_goes_to_the_concept_that_it_looks_like_wherever_it_lies(shards, monkeypatch):
    head = built("cgssl", shards, "objective.reconstruction_softness=0.5").network.concepts
    features = torch.eye(head.decoder.feature.out_features)[None, :2] * 4
    priors = torch.tensor([0.6, 0.4]).expand(1, 4, 2)
    monkeypatch.setattr(head.decoder, "forward", lambda *_: (priors.log(), features))
    shares = head.assignments(features[:, [0, 1, 1, 0]])[0]
    odds = math.exp(32 / features.shape[2] / 0.5)
    first, second = 0.6 * odds / (0.6 * odds + 0.4), 0.6 / (0.6 + 0.4 * odds)
    assert shares[:, 0].tolist() == pytest.approx([first, second, second, first])
    assert shares.argmax(1).tolist() == [0, 1, 1, 0]


def test_concepts_stored_without_a_softness_keep_their_digest():
    stored = {"count": 4, "layers": 2, "heads": 1, "cells": 16, "decoder_width": 8}
    stored["slot_attention"] = False
    assert ConceptsSpec(**stored).model_dump() == stored


def test_simclr_logs_its_coupling_factor(shards, tmp_path):
    train("tiny/simclr", shards, tmp_path, *SHORT)
    for line in logged(tmp_path):
        # An anchor's loss is -ln(1 - q), which is convex in q.
        assert 0 < line["coupling"] <= 1 - math.exp(-line["loss"])
        assert line["coupling"] ** 2 < line["coupling_squared"] < line["coupling"]


def test_the_cifar_stem_keeps_the_resolution(shards):
    usual, cifar = (
        built("dcl", shards, *RESNET, *o) for o in ([], ["model.image.args.cifar_stem=true"])
    )
    assert (usual.network.image.cells, cifar.network.image.cells) == (1, 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        *((name, ["train.batch_size=1"], "nothing to compare") for name in ("dcl", "byol", "ocl")),
        *((name, RESNET, "plain ViT") for name in ("ocl", "mae", "ibot", "slotmim", "cgssl")),
        ("mocov3", [*RESNET, "objective.freeze_patch_embedding=true"], "plain ViT"),
        ("slotcon", RESNET, "Raise model.image.size"),
        ("slotcon", ["model.image.args.patch_drop_rate=0.5"], "patch dropout"),
        ("dcl", ["model.image.args.cifar_stem=true"], "for a ResNet"),
        ("moco", ["objective.queue=4"], "cannot hold one batch"),
        ("ocl", ["objective.mask_ratio=0.9"], "under 2 of the 16 patches"),
        ("ocl", ["objective.head_layers=1"], "0, 2 or 3"),
        ("ocl", ["objective.group=1"], "objective.group=1"),
        ("mae", ["objective.mask_ratio=0.99"], "keeps 0 of the 16"),
        ("mae", ["objective.decoder_heads=3"], "multiple of decoder_heads"),
        ("ibot", ["model.image.pooling=class+mean"], "equally wide"),
        ("ibot", ["objective.mask_ratio=[0.5,0.1]"], "smaller share first"),
        ("ibot", ["objective.mask_ratio=[0.01,0.05]"], "hides none of the 16"),
        ("slotmim", ["objective.mask_ratio=[0.01,0.05]"], "hides none of the 16"),
        ("cgssl", ["objective.phases=[0.6,0.3]"], "phase 3 cannot begin before"),
        ("cgssl", ["objective.concept_heads=3"], "objective.concept_heads"),
    ],
)
def test_an_impossible_setting_is_refused_at_the_start(name, overrides, message, shards, tmp_path):
    words = train_words(f"tiny/{name}", shards, tmp_path, *SHORT, *overrides)
    assert message in refused("train", *words)
    assert not logged(tmp_path)
