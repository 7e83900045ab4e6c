import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support.one_step import OneStep, build
from tests.support.running import logged, refused, train, train_words, weights
from vlp import load
from vlp.config import recipe_files
from vlp.data.batch import Inputs
from vlp.objectives import OBJECTIVES
from vlp.objectives.finetune import FineTune
from vlp.objectives.mae import Mae

SHORT = ["train.steps=3", "train.batch_size=8", "engine.name=torch"]
DINO = "{projector: [16], prototypes: 8, local_crops: 0, momentum: 0.5}"


@pytest.fixture
def summed(tmp_path):
    def recipe(parts):
        path = tmp_path / "sum.yaml"
        path.write_text(f"base: tiny/dino\nobjective: {{name: sum, parts: {{{parts}}}}}\n")
        return str(path)

    return recipe


def test_the_loss_is_each_parts_own_on_its_own_views_times_its_weight(shards):
    first = OneStep(train_words("tiny/sum", shards, "unused", *SHORT))
    alone = OneStep(
        train_words("tiny/superclass", shards, "unused", *SHORT, "objective.vocabulary=seen")
    )
    dcl, tower = first.objective.parts["dcl"], first.objective.network.image
    features = torch.stack([tower(view) for view in first.batch.views[1:]], 1)
    term = dcl.batch_loss({"student": features}, slice(0, 8))["contrastive"]
    expected = {
        "superclass/classification": alone.losses["classification"],
        "dcl/contrastive": 0.5 * term.sum / 8,
    }
    torch.testing.assert_close(first.losses, expected)
    assert first.noted.keys() == {"dcl/coupling", "dcl/coupling_squared"}


def test_the_model_has_the_head_of_its_part(shards, tmp_path):
    train("tiny/sum", shards, tmp_path, *SHORT)
    assert {name.partition(".")[0] for name in weights(tmp_path)} == {"image", "head", "projector"}
    (checkpoint,) = (tmp_path / "checkpoints").glob("step-*")
    trained = load_file(checkpoint / "weights.safetensors")
    head = load(tmp_path, "cpu").network.head
    assert head.idf.captions == 3 * 8
    assert torch.equal(head.weight, trained["network.head.weight"])


def test_a_sum_of_one_part_is_that_objective(shards, summed, tmp_path):
    train(summed(f"dino: {DINO}"), shards, tmp_path / "sum", *SHORT)
    train("tiny/dino", shards, tmp_path / "alone", *SHORT, f"objective={DINO}")
    for ours, alone in zip(logged(tmp_path / "sum"), logged(tmp_path / "alone"), strict=True):
        assert ours["loss"] == pytest.approx(alone["loss"])
        assert ours["dino/prototypes_in_use"] == pytest.approx(alone["prototypes_in_use"])


def test_no_part_restarts_or_freezes_the_shared_tower(shards, summed):
    parts = f"dino: {DINO}, ocl: {{}}, mocov3: {{projector: [8], predictor_width: 8}}"
    objective = build(train_words(summed(parts), shards, "unused"))
    tower, teacher = objective.network.image, objective.parts["dino"].teacher.image
    torch.testing.assert_close(tower.state_dict(), teacher.state_dict(), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in tower.parameters())


@pytest.mark.parametrize(
    ("parts", "overrides", "message"),
    [
        ("dlc: {}", [], "Did you mean 'dcl'?"),
        ("dcl: {temprature: 1}", [], "Did you mean 'objective.parts.dcl.temperature'?"),
        ("dcl: {}", ["objective.weights.dlc=2"], "which is no part"),
        ("lit: {}", [], "cannot be a part"),
        ("keys: {name: dcl}", [], "cannot label a part"),
        ("superclass: {}, again: {name: superclass}", [], "would be the model's head"),
    ],
)
def test_a_bad_sum_is_refused(parts, overrides, message, shards, summed, tmp_path):
    words = train_words(summed(parts), shards, tmp_path / "run", *SHORT, *overrides)
    assert message in refused("train", *words)


NO_PARTS = ["lit", "linear_probe", "finetune", "upernet", "maskrcnn", "llava", "sum"]
NO_PARTS += ["head", "frozen_pair", "distil"]


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_trains_in_a_sum_or_is_refused_with_its_reason(
    name, shards, summed, tmp_path
):
    keys = yaml.safe_dump(recipe_files.read(f"tiny/{name}")["objective"], default_flow_style=True)
    recipe = summed(f"first: {{name: dcl, projector: [8]}}, second: {' '.join(keys.split())}")
    words = train_words(recipe, shards, tmp_path / "run", *SHORT, "model.text.layers=1")
    if name in NO_PARTS:
        assert f"{name} cannot be a part of a sum, because" in refused("train", *words)
        assert not (tmp_path / "run").exists()
        return
    small = ["model.text.width=16", "model.text.heads=1"]
    small += ["objective.parts.second.vocabulary=seen"] if name == "superclass" else []
    losses = OneStep([*words, *small]).losses
    assert {term.partition("/")[0] for term in losses} == {"first", "second"}
    assert sum(losses.values()).isfinite()


class Annotated(FineTune):
    """An outside objective that has an annotator, and does not say that it cannot be a part."""

    why_not_in_sum = None


class Labelled(Mae):
    """An outside objective that asks for class labels."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.inputs = Inputs(self.inputs.views, classes=2)

    def forward(self, batch):
        self.labels = batch.labels
        return super().forward(batch)


def test_an_outside_part_with_an_annotator_is_refused(labelled_shards, summed, tmp_path):
    recipe = summed(f"mine: {{name: '{__name__}:Annotated'}}")
    words = train_words(recipe, labelled_shards, tmp_path / "run", *SHORT)
    assert "mine cannot be a part of a sum" in refused("train", *words)


def test_an_outside_part_gets_the_labels_that_it_asks_for(labelled_shards, summed):
    mine = f"{{name: '{__name__}:Labelled', decoder_width: 16, decoder_layers: 1}}"
    recipe = summed(f"dcl: {{projector: [8]}}, mine: {mine}")
    first = OneStep(train_words(recipe, labelled_shards, "unused", *SHORT))
    assert set(first.objective.parts["mine"].labels.tolist()) == {0, 1}
