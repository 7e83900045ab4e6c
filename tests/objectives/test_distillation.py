"""A teacher's features, words and pairs, live and from the cache."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import vlp
from tests.support import caption_formulas as formulas
from tests.support import pretrained
from tests.support.data import read_samples, shard_of, squares, write, write_tar
from tests.support.one_step import OneStep, build
from tests.support.running import logged, losses, quick, quick_words, refused, train, weights
from vlp.data.stream import Stream
from vlp.evaluate import evaluate
from vlp.losses.contrastive import pair_distillation_loss
from vlp.models.image.encoder import ImageEncoder
from vlp.report import write_report
from vlp.text.tokenizers import open_tokenizer
from vlp.train import dry_run

CAPTIONS = ["a red star", "blue circle", "a green ring", "red circle"]
SEEN = "objective.vocabulary=seen"
UNCROPPED = ["data.crop_area=[1,1]", "train.batch_size=4", "train.steps=1"]


def cross_entropy(images, texts, scale, teacher_images, teacher_texts, teacher_scale):
    ours, theirs = (
        (scale * images @ texts.T).exp(),
        (teacher_scale * teacher_images @ teacher_texts.T).exp(),
    )
    both = [
        (t / t.sum(1, True) * (o / o.sum(1, True)).log())
        for o, t in ((ours, theirs), (ours.T, theirs.T))
    ]
    return -sum(both).sum() / (2 * len(images))


def first_step(recipe, tmp_path, captions, *keys):
    """One step on four uncropped pictures, and which of them each row holds."""
    shard = shard_of(tmp_path / "a.tar", captions)
    step = OneStep(quick_words(recipe, shard, "unused", *UNCROPPED, *keys))
    known = [each.tobytes() for each in squares(4)]
    return step, [known.index(view.numpy().tobytes()) for view in step.batch.views[0]]


def dense_words(step, order, captions, taught):
    """The head's loss, where `taught` maps each image's tokens to the teacher's weights."""
    head = step.objective.network.head
    ids, form = (
        head.vocabulary.select(torch.arange(len(head.idf.frequency))).tolist(),
        head.spec.text_form(),
    )
    labels = torch.tensor([[t in form([c]).ids for t in ids] for c in captions]).double()
    own = labels * ((len(labels) + 1) / (head.idf.frequency[ids] + 1)).log()
    own = own / own.sum(1, True).clamp_min(1e-12)
    theirs = torch.tensor([[each.get(token, 0.0) for token in ids] for each in taught]).double()
    targets = torch.where(labels.any(1, True), (own + theirs) / 2, theirs)[order]
    logits = head.logits(step.objective.network.image(step.batch.views[0])).double()
    return -(targets * logits.log_softmax(1)).sum(1).mean().item()


def spread(form, names, logits, count=3):
    """Each image's softmax over its top names, with a name's weight divided among its tokens."""
    taught = []
    for best, places in zip(*logits.double().topk(count), strict=True):
        taught.append(weights := {})
        for weight, place in zip(best.softmax(0).tolist(), places, strict=True):
            for token in (tokens := {*form.content([names[place]])[0]}):
                weights[token] = weights.get(token, 0) + weight / len(tokens)
    return taught


@pytest.mark.parametrize("seed", range(3))
def test_the_pair_loss_and_its_gradients_are_the_formulas_in_any_chunks(seed):
    torch.manual_seed(seed)
    student = [
        *F.normalize(torch.randn(2, 11, 5, dtype=torch.float64), dim=2),
        torch.tensor(7.0).double(),
    ]
    teacher = (*F.normalize(torch.randn(2, 11, 8, dtype=torch.float64), dim=2), 20.0)

    def in_parts(*ours):
        return (
            sum(pair_distillation_loss(ours, teacher, own) for own in (slice(0, 4), slice(4, 11)))
            / 11
        )

    with formulas.chunks_of(25):
        found = formulas.with_gradients(in_parts, student)
    expected = formulas.with_gradients(lambda *ours: cross_entropy(*ours, *teacher), student)
    torch.testing.assert_close(found, expected)


def test_the_pair_loss_never_holds_the_whole_matrix():
    student = [*F.normalize(torch.randn(2, 300, 4), dim=2), torch.tensor(7.0)]
    teacher = (*torch.randn(2, 300, 4), 1.0)
    with formulas.chunks_of(3000):
        largest = formulas.largest_tensor(
            lambda *ours: pair_distillation_loss(ours, teacher), student
        )
    assert largest <= 3000


def test_features_follow_the_teachers_at_its_own_size(tower, tmp_path):
    keys = [f"objective.teacher={tower}", "objective.distil={features: 3, image: {size: 48}}"]
    step, order = first_step("tiny/distil", tmp_path, CAPTIONS, *keys)
    theirs = vlp.load(tower, "cpu", image_size=48).image_features(squares(4)).double()[order]
    theirs = (theirs - theirs.mean(0)) / theirs.std(0, correction=0)
    ours = step.objective.distillation.projection(step.objective.network.image(step.batch.views[0]))
    cosines = (F.normalize(ours.double()) * F.normalize(theirs)).sum(1)
    assert step.losses["teacher_features"].item() == pytest.approx(
        3 * (1 - cosines).mean().item(), 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("captions", [CAPTIONS, [*CAPTIONS[:2], "", ""]], ids=["all", "half"])
@pytest.mark.parametrize("teacher", ["tower", "head"], ids=["same tokenizer", "another"])
def test_words_mix_a_heads_top_words_into_the_target(teacher, captions, request, tmp_path):
    folder = request.getfixturevalue(teacher)
    keys = [SEEN, f"objective.teacher={folder}", "objective.distil={features: 0, top_words: 3}"]
    step, order = first_step("tiny/superclass", tmp_path, captions, *keys)
    model = vlp.load(folder, "cpu")
    head = model.network.head
    logits = head.logits(model.image_features(squares(4))).masked_fill(head.idf.frequency == 0, -99)
    if teacher == "tower":
        best, tokens = logits.double().topk(3)
        taught = [
            dict(zip(*row, strict=True))
            for row in zip(tokens.tolist(), best.softmax(1).tolist(), strict=True)
        ]
    else:
        form = step.objective.network.head.spec.text_form()
        taught = spread(form, open_tokenizer(head.spec.tokenizer).words, logits)
    expected = dense_words(step, order, captions, taught)
    assert step.losses["classification"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_pair_teaches_the_words_that_fit_an_image_better_than_most(lit, tmp_path):
    names = ["red", "star", "ultramarinish", "blue circle", "green"]
    listed = write(tmp_path / "words.txt", "\n".join(names))
    distil = f"objective.distil={{words: 0.5, top_words: 3, scale: 9, word_list: {listed}}}"
    step, order = first_step(
        "tiny/superclass", tmp_path, CAPTIONS, SEEN, f"objective.teacher={lit}", distil
    )
    cosines = vlp.load(lit, "cpu").score(squares(4), [f"a photo of a {name}." for name in names])
    form = step.objective.network.head.spec.text_form()
    expected = dense_words(
        step, order, CAPTIONS, spread(form, names, 9 * (cosines - cosines.mean(0)))
    )
    assert step.losses["classification"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_contrastive_student_follows_a_pair_with_another_tokenizer(tmp_path):
    name = pretrained.clip(tmp_path / "teacher")
    step, order = first_step("tiny/clip", tmp_path, CAPTIONS, f"objective.teacher={name}")
    model = vlp.load(name, "cpu")
    theirs = (
        model.encode_images(squares(4))[order].double(),
        model.encode_texts(CAPTIONS)[order].double(),
    )
    ours = (*(step.output.features[side].double() for side in ("images", "texts")), 1 / 0.07)
    taught = cross_entropy(*ours, *theirs, model.network.joint.temperature()[0].item())
    assert step.losses["teacher_pairs"].item() == pytest.approx(0.75 * taught.item(), rel=1e-4)
    assert step.losses["contrastive"].item() == pytest.approx(
        0.25 * formulas.clip(*ours).item(), 1e-4
    )
    assert step.losses["teacher_features"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "views"), [("superclip", "whole"), ("superclip", 2), ("lit", "whole")]
)
def test_a_stored_teacher_gives_the_live_ones_losses_and_runs_once(
    recipe, views, frozen_pair, start_for, shards, tmp_path, fresh_cache, monkeypatch
):
    keys = [*start_for(recipe), SEEN, f"objective.teacher={frozen_pair}", "train.steps=9"]
    keys += [f"objective.distil={{views: {views}, image: {{size: 40}}}}", "train.batch_size=32"]
    images, infer = [], ImageEncoder.infer

    def counting(encoder, pixels):
        images.append(len(pixels) * (encoder.spec.size == 40))
        return infer(encoder, pixels)

    monkeypatch.setattr(ImageEncoder, "infer", counting)
    quick(f"tiny/{recipe}", shards, tmp_path / "stored", *keys)
    assert sum(images) == 90 * (1 if views == "whole" else views)
    live = ["objective.distil.cache=false", "train.micro_batch_size=9"]
    quick(f"tiny/{recipe}", shards, tmp_path / "live", *keys, *live)
    for one, other in zip(logged(tmp_path / "stored"), logged(tmp_path / "live"), strict=True):
        terms = [name for name in one if name.startswith("loss")]
        assert len(terms) == (3 if recipe == "lit" else 5)
        assert [one[name] for name in terms] == pytest.approx([other[n] for n in terms], rel=1e-4)


@pytest.mark.parametrize("views", ["fresh", 3])
def test_student_and_teacher_see_one_crop(views, tower, shards):
    keys = [f"objective.teacher={tower}", f"objective.distil.views={views}", "data.flip=true"]
    objective = build(
        quick_words("tiny/distil", shards, "unused", "data.crop_area=[0.2,0.6]", *keys)
    )
    stream = Stream(objective.context.corpus, objective.inputs, 0, [(10**6, 16)])
    student, teacher = stream.batch(np.arange(900)).views
    halved = F.avg_pool2d(teacher.permute(0, 3, 1, 2).float(), 2).permute(0, 2, 3, 1)
    assert (student - halved).abs().mean() < 0.2 * (student.roll(90, 0) - halved).abs().mean()
    distinct = len(teacher.flatten(1).unique(dim=0))
    assert 250 < distinct <= 270 if views == 3 else distinct > 800


@pytest.mark.slow
def test_images_without_captions_train_a_head_that_scores(tower, shards, tmp_path, capsys):
    images = [(f"{n}.jpg", each["jpg"]) for n, each in enumerate(read_samples(shards))]
    bare = write_tar(tmp_path / "bare/a.tar", images)
    keys = [SEEN, "objective.prior_bias=true", f"objective.teacher={tower}", "engine.name=torch"]
    result = train("tiny/superclass", bare, tmp_path / "run", *keys, "train.steps=60")
    assert result["damaged"] == 0 and "90 images have no caption" in capsys.readouterr().err
    assert (
        evaluate("retrieval", tmp_path / "run", shards).metrics["text_to_image_r10"] > 2 * 10 / 90
    )
    quick("tiny/distil", bare, tmp_path / "features", f"objective.teacher={tower}")
    assert {name.partition(".")[0] for name in weights(tmp_path / "features")} == {"image"}


@pytest.mark.slow
def test_a_recipe_as_the_teacher_is_trained_first_and_once(tower, shards, tmp_path):
    recipe = write(tmp_path / "first.yaml", f"base: tiny/head\ninit_from: {tower}\n")
    words = quick_words(
        "tiny/superclass", shards, run := tmp_path / "run", SEEN, f"objective.teacher={recipe}"
    )
    assert dry_run(words[0], words[1:]).loss > 0 and not run.exists()
    assert (
        "cannot learn" in refused("train", *words, "objective.distil.pairs=1") and not run.exists()
    )
    quick("tiny/superclass", shards, run, *words[4:])
    quick("tiny/superclass", shards, tmp_path / "two", SEEN, f"objective.teacher={run / 'teacher'}")
    assert losses(run) == losses(tmp_path / "two") and len(logged(run / "teacher")) == 30
    written = (run / "teacher/metrics.jsonl").stat().st_mtime_ns
    quick("tiny/superclass", shards, run, *words[4:], "train.steps=3", "train.lengthen=true")
    assert (run / "teacher/metrics.jsonl").stat().st_mtime_ns == written
    shutil.rmtree(run / "teacher")
    assert write_report([run], tmp_path / "report.html").notes == []


@pytest.mark.slow
def test_a_run_does_not_resume_with_another_teacher(tower, shards, tmp_path):
    teacher = shutil.copytree(tower / "model", tmp_path / "teacher")
    keys = [f"objective.teacher={teacher}", "train.lengthen=true"]
    quick("tiny/distil", shards, tmp_path / "run", *keys)
    quick("tiny/superclass", shards, tmp_path / "other", SEEN)
    shutil.copytree(tmp_path / "other/model", teacher, dirs_exist_ok=True)
    words = quick_words("tiny/distil", shards, tmp_path / "run", *keys, "train.steps=30")
    assert "is not the teacher that this run began with" in refused("train", *words)
    assert len(logged(tmp_path / "run")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "keys", "cause"),
    [
        ("distil", [], "Add objective.teacher=MODEL"),
        ("clip", ["objective.distil.pairs=1"], "distil needs a teacher"),
        ("clip", ["objective.teacher=nowhere"], "objective.teacher cannot be opened. nowhere does"),
        ("clip", ["TOWER", "objective.distil.pairs=1"], "a teacher with a text encoder"),
        ("superclass", ["BARE", "objective.distil.words=1"], "a teacher with a head or text"),
        ("superclass", ["TOWER", "objective.loss=bce", "objective.distil.words=1"], "cannot learn"),
        ("superclass", ["BARE", "objective.distil.features=0"], "would learn nothing"),
        ("superclass", ["BARE", "data.caption_field=alt"], "objective.name=distil learns"),
        ("superclass", ["TOWER", "objective.distil.views=all"], "or a number of crops"),
        ("superclass", ["TOWER", "objective.distil.word_list=a.txt"], "no text encoder"),
        ("lit", ["TOWER", "objective.distil.features=1"], "It takes: pairs"),
        ("head", ["TOWER", "objective.distil.views=2"], "no crops to share"),
        ("sum", ["objective.parts.superclass.teacher=a"], "takes no teacher"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(
    recipe, keys, cause, tower, start_for, tmp_path, fresh_cache
):
    shard = shard_of(tmp_path / "a.tar", CAPTIONS * 2)
    teachers = {"TOWER": tower, "BARE": pretrained.transformers_folder("dinov2", tmp_path / "bare")}
    keys = [f"objective.teacher={teachers[key]}" if key in teachers else key for key in keys]
    start = [] if recipe == "distil" else start_for(recipe)
    assert cause in refused(
        "train", *quick_words(f"tiny/{recipe}", shard, tmp_path / "run", *start, *keys)
    )
    assert not (tmp_path / "run").exists() and not list(fresh_cache.glob("features/*/*"))
