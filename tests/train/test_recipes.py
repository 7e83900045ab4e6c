import math

import pytest
import torch
import yaml

from tests.support.data import write
from tests.support.running import refused, vlp
from vlp.config import recipe_files
from vlp.objectives import OBJECTIVES
from vlp.objectives.base import Rate
from vlp.train.engine import Engine
from vlp.train.optim.optimizers import (
    LossScale,
    OptimizerSettings,
    Rates,
    apply_rates,
    lars_updates,
)
from vlp.train.resolve import resolve


@pytest.mark.slow
@pytest.mark.parametrize("name", recipe_files.built_in())
def test_a_built_in_recipe_resolves_to_a_file_that_is_the_same_recipe(name, tmp_path):
    resolved = vlp("recipes", name)
    assert vlp("recipes", write(tmp_path / "copy.yaml", yaml.safe_dump(resolved))) == resolved


def test_every_objective_has_a_tiny_recipe():
    assert {f"tiny/{name}" for name in OBJECTIVES} <= vlp("recipes")["recipes"].keys()


def test_overrides_keep_text_as_text():
    given = ["run_dir=007", "data.train={000..003}.tar", "optimizer.lr=1e-3", "init_from=no"]
    recipe = resolve(
        "tiny/superclass", [*given, "data.crop_area=[0.5,1]", "model.image.args.layers=3"]
    )
    assert (recipe.run_dir, recipe.data.train, recipe.init_from) == ("007", "{000..003}.tar", "no")
    assert (recipe.optimizer.lr, recipe.data.crop_area) == (0.001, (0.5, 1))
    assert (recipe.model.image.args["layers"], recipe.model.image.args["width"]) == (3, 64)


def test_a_change_drops_what_it_makes_meaningless(tmp_path):
    path = write(
        tmp_path / "mine.yaml", "base: cpu/superclass\ntrain: {epochs: 2, batch_size: 128}\n"
    )
    recipe = resolve(str(path), ["model.image=timm:resnet18", "objective.name=lit"])
    assert (recipe.model.image.args, recipe.model.image.size) == ({}, 64)
    assert (recipe.train.steps, recipe.train.total_steps(1000)) == (None, 16)
    assert resolve(str(path), ["train.samples=129"]).train.total_steps(1000) == 2
    assert recipe.objective.vocabulary == "full"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "Unknown recipe key 'train.stpes'. Did you mean 'train.steps'?"),
        ("trian.steps=3", "Did you mean 'train.steps'?"),
        ("train.lr=3", "Did you mean 'optimizer.lr'?"),
        ("objective.prior=true", "Did you mean 'objective.prior_bias'?"),
        ("objective.name=superclas", "Did you mean 'superclass'?"),
        ("train.steps=0", "Bad value train.steps=0"),
        ("train.micro_batch_size=big", "Bad value train.micro_batch_size=big"),
        ("optimizer.lr=nan", "Bad value optimizer.lr=nan"),
        ("engine.zero_stage=4", "Bad value engine.zero_stage=4"),
        ("data.weights=[1,2]", "2 weights for 0 sources"),
        ("eval.every=5", "eval.data"),
        ("version=2", "Upgrade vlp"),
        ("steps", "key=value"),
    ],
)
def test_a_bad_key_is_named_with_its_mend(override, message):
    assert message in refused("recipes", "tiny/superclass", override)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: {steps: 1\n", "not valid YAML"),
        ("base: tiny/lit\ntrain: {steps: 1}\ntrain: {seed: 1}\n", "line 3: 'train' stands twice"),
        ("base: mine.yaml\n", "its own base"),
        ("a: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "no recipe keys"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    assert message in refused("recipes", write(tmp_path / "mine.yaml", content))


def test_the_schedule_warms_up_and_follows_a_cosine():
    settings = OptimizerSettings(lr=2.0, warmup=0.2)
    expected = [1, 2, *(1 + math.cos(math.pi * step / 8) for step in range(8))]
    assert [settings.learning_rate(step, 10) for step in range(10)] == pytest.approx(expected)


def test_lars_on_a_worked_example():
    matrix, vector = (torch.nn.Parameter(torch.tensor(x)) for x in ([[3.0, 4.0]], [1.0]))
    settings = OptimizerSettings(name="lars", lr=1, weight_decay=0.5)
    optimizer = settings.build([(matrix, Rate()), (vector, Rate())])
    apply_rates(optimizer, Rates(1, 1, 0.5))
    (matrix.grad,) = lars_updates([matrix.detach()], [torch.tensor([[-1.5, 0.0]])], 0.5, None)
    vector.grad = torch.tensor([0.25])
    optimizer.step()  # with decay the gradient is (0, 2), which is scaled to 0.001 x 5
    assert matrix.flatten().tolist() == pytest.approx([3, 3.995])
    optimizer.step()
    assert vector.item() == pytest.approx(1 - 0.25 - 0.25 * 1.9)


def test_the_loss_scale_takes_the_blame_until_it_is_one():
    scale = LossScale(4.0, dynamic=True)
    assert [scale.update(finite=False) for _ in range(3)] == [True, True, False]
    for _ in range(2000):
        scale.update(finite=True)
    assert scale.value == 2


def test_a_mapping_keeps_the_overrides_before_it():
    data = resolve("tiny/dcl", ["data.train=shards", "data={flip: false}"]).data
    assert (data.train, data.flip) == ("shards", False)


def test_lars_decays_no_matrix_whose_rate_says_so():
    class Two(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decayed, self.spared = (
                torch.nn.Parameter(torch.tensor([[3.0, 4.0]])) for _ in "ab"
            )

        def rate(self, name, _):
            return Rate(decays=name == "decayed")

    module = Two()
    engine = Engine(module, resolve("tiny/simclr", ["optimizer.name=lars"]), torch.device("cpu"))
    for parameter in module.parameters():
        parameter.grad = torch.tensor([[-1.5, 0.0]])
    engine.step(Rates(1, 1, 0.5))
    assert module.decayed.flatten().tolist() == pytest.approx([3, 3.995])
    assert module.spared.flatten().tolist() == pytest.approx([3.005, 4])
