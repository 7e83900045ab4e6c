"""`evaluate`, as a Python program calls it."""

import json
import os
import shutil
from dataclasses import fields
from typing import get_args

import pytest
import torch

import vlp as library
from tests.support.data import write
from tests.support.running import run, torchrun, vlp
from vlp import InputError, cli
from vlp.data.sources import SourceOptions
from vlp.evaluate import EvalOptions, evaluate, results
from vlp.evaluate.settings import TASKS, EvalSettings, Features
from vlp.inference import LoadOptions

TWO_RANKS = """
import json, os, sys
from pathlib import Path
from vlp import InputError
from vlp.evaluate import evaluate

model, data, folder = sys.argv[1:]
endings = []
for source in (data, "nowhere", data):
    try:
        endings.append(evaluate("zeroshot", model, source, templates="{}", no_cache=True))
    except InputError as error:
        endings.append(str(error))
Path(folder, os.environ["RANK"] + ".json").write_text(json.dumps(endings))
"""


@pytest.fixture
def run_copy(tower, tmp_path):
    return shutil.copytree(tower, tmp_path / "run", ignore=shutil.ignore_patterns("evals"))


def test_the_keywords_the_settings_and_the_flags_are_the_same():
    options = cli.build_parser().parse(["eval", "knn", "MODEL", "DATA"])
    flags = vars(options).keys() - {"run", "parser", "doing", "json"}
    keywords = EvalOptions.__annotations__.keys()
    assert flags == keywords | {"task", "model", "data", "out", "no_cache"}
    assert keywords | {"task", "data"} == {*EvalSettings.model_fields, *LoadOptions.__annotations__}
    assert tuple(TASKS) == cli.evaluate.TASKS
    assert get_args(Features) == cli.evaluate._FEATURES


def test_each_setting_is_documented_and_a_tasks_flags_say_the_same():
    assert [
        name for name, field in EvalSettings.model_fields.items() if not field.description
    ] == []
    parser = cli.build_parser().parse(["eval", "knn", "MODEL", "DATA"]).parser
    assert "--k N for knn, the number of neighbours" in " ".join(parser.format_help().split())
    helps = {action.dest: action.help for action in parser._actions}
    shared = {*(field.name for field in fields(SourceOptions)), *LoadOptions.__annotations__}
    for name in EvalSettings.model_fields.keys() - {"task", *shared}:
        described = " ".join(EvalSettings.model_fields[name].description.split())
        assert helps[name].lower() == described.lower().rstrip("."), name


def test_it_returns_what_the_command_prints_and_writes(tower, classes, pool, tmp_path):
    out = tmp_path / "scores.json"
    scores = evaluate("fewshot", tower, classes, train=pool, shots=(1, 5), no_cache=True, out=out)
    words = "eval", "fewshot", tower, classes, "--train", pool, "--shots", 1, 5, "--no-cache"
    assert scores == vlp(*words) == json.loads(out.read_text())
    low, high = scores.intervals["top1_1shot"]
    assert low < scores.metrics["top1_1shot"] <= high
    assert (scores.protocol, scores.samples, scores.probe) == ("fewshot/ridge", 21, None)
    assert results.read(out).per_class == scores.per_class


@pytest.mark.parametrize("inside", [".", "model"])
def test_a_result_is_kept_with_its_run(inside, run_copy, classes):
    scores = evaluate("zeroshot", run_copy / inside, classes)
    assert [kept.metrics for kept in results.of_run(run_copy)] == [scores.metrics]


def test_other_weights_never_replace_a_runs_result(run_copy, classes):
    for model in (min((run_copy / "checkpoints").glob("step-*")), library.load(run_copy)):
        assert evaluate("zeroshot", model, classes).samples == 21
    assert results.of_run(run_copy) == []


@pytest.mark.slow
def test_a_loaded_model_and_its_process_are_left_as_they_were(colours, classes, pool):
    model = library.load(colours, "cpu")
    expected = evaluate("attentive", model, classes, train=pool, train_limit=40).metrics
    model.network.image.train().requires_grad_(True)
    modes = []
    for module in model.network.image.modules():
        module.register_forward_hook(lambda layer, *_: modes.append(layer.training))

    def state():
        return (
            [module.training for module in model.network.modules()],
            [(each.requires_grad, each.grad) for each in model.network.parameters()],
            (model.network.digest(), model.precision),
            (torch.get_rng_state().tolist(), torch.get_num_threads(), dict(os.environ)),
        )

    before = state()
    with torch.inference_mode():
        scores = evaluate("attentive", model, classes, train=pool, train_limit=40, no_cache=True)
    assert (scores.metrics, set(modes)) == (expected, {False})
    assert state() == before


@pytest.mark.parametrize(
    ("task", "keywords", "cause"),
    [
        ("zero-shot", {}, "Did you mean 'zeroshot'?"),
        ("zeroshot", {"template": "a {}"}, "Did you mean 'templates'?"),
        ("zeroshot", {"limit": 0}, "Bad value limit=0"),
        ("zeroshot", {"precision": "fp16"}, "Bad value precision=fp16"),
        ("zeroshot", {"k": 3}, "not of zeroshot"),
        ("zeroshot", {"templates": "{}", "template_file": "x"}, "templates or template_file"),
        ("knn", {"last_blocks": 2}, "last_blocks needs features=class"),
    ],
)
def test_bad_arguments_are_named_as_python_spells_them(task, keywords, cause, colours, classes):
    with pytest.raises(InputError) as refusal:
        evaluate(task, colours, classes, **keywords)
    assert cause in str(refusal.value)
    assert "--" not in str(refusal.value)


@pytest.mark.slow
def test_every_rank_gets_each_result_and_each_error(colours, classes, tmp_path):
    script = write(tmp_path / "script.py", TWO_RANKS)
    run([*torchrun(2)[:-2], script, colours, classes, tmp_path], patience=120)
    leader, helper = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert leader == helper
    first, refusal, again = leader
    assert "nowhere does not exist" in refusal
    assert first == again
    assert first["provenance"]["ranks"] == 2
    assert first["metrics"] == evaluate("zeroshot", colours, classes, templates="{}").metrics
