"""`--precision`: the CPU runs the very bf16 path that a GPU gets."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode

import vlp as library
from tests.support.data import write
from tests.support.running import logged, quick, vlp
from tests.support.scenes import NAMES, scenes
from vlp.evaluate import results
from vlp.evaluate.runner import Evaluation
from vlp.evaluate.settings import TASKS, EvalSettings
from vlp.train.resolve import resolve
from vlp.train.storage.run_folder import RunFolder
from vlp.utils import devices

IMAGE, TEXT = "image", "joint.text"
PROBE, MASKS = {"data": "{classes}", "train": "{pool}"}, {"data": "{images}", "masks": "{masks}"}
# name -> a model, the settings, and the model's parts that run in bf16
CASES = {
    "zeroshot": ("lit", {"data": "{classes}", "templates": ["a {{}}"]}, {IMAGE, TEXT}),
    "zeroshot/head": ("tower", {"data": "{classes}"}, {IMAGE}),
    "retrieval": ("siglip-pair", {"data": "{shards}", "limit": 12}, {IMAGE, TEXT}),
    "retrieval/likelihood": ("cappa", {"data": "{shards}", "limit": 6}, {IMAGE, "captioner"}),
    "fewshot": ("tower", PROBE | {"features": "class+mean", "last_blocks": 2}, {IMAGE}),
    "knn": ("dcl", PROBE | {"features": "projector"}, {IMAGE}),
    "linear": ("lit", PROBE, {IMAGE}),
    "attentive": ("tower", PROBE | {"train_limit": 40}, {IMAGE}),
    "classify": ("finetune", {"data": "{labelled}"}, {IMAGE}),
    "segment": ("upernet", MASKS, {IMAGE, "segmenter"}),
    "detect": ("maskrcnn", {"data": "{boxes}", "limit": 2}, {IMAGE, "detector"}),
    "vqa": ("llava", {"data": "{questions}", "limit": 4, "max_tokens": 2}, {IMAGE, "assistant"}),
    "caption": ("llava", {"data": "{shards}", "limit": 4, "max_tokens": 2}, {IMAGE, "assistant"}),
    "multilabel": ("lit", {"data": "{boxes}", "templates": ["a {{}}"]}, {IMAGE, TEXT}),
    "tags": ("tower", {"data": "{shards}", "top_words": 6}, {IMAGE}),
    "zeroshot-seg": (
        "lit",
        MASKS | {"classnames": "{names}", "templates": ["{{}}"], "key_smoothing": True},
        {IMAGE, TEXT},
    ),
    "linear-seg": (
        "tower",
        MASKS | {"train": "{images}", "train_masks": "{masks}", "image_size": 32},
        {IMAGE},
    ),
    "discovery": ("slotmim", MASKS | {"image_size": 32}, {IMAGE}),
}


@pytest.fixture(scope="module")
def models(tower, lit, siglip, shards_for, tmp_path_factory):
    @cache
    def model(name):
        folder = tmp_path_factory.mktemp(name)
        return quick(f"tiny/{name}", shards_for(name), folder / "run", "train.steps=1")["model"]

    return lambda name: {"tower": tower, "lit": lit, "siglip-pair": siglip}.get(name) or model(name)


@pytest.fixture
def places(classes, pool, shards, labelled_shards, box_shards, conversation_shards, tmp_path):
    scenes(tmp_path, 4)
    return {
        "classes": classes,
        "pool": pool,
        "shards": shards,
        "labelled": labelled_shards.parent / "classes",
        "boxes": box_shards.parent / "instances.json",
        "questions": conversation_shards,
        "images": tmp_path / "images",
        "masks": tmp_path / "masks",
        "names": write(tmp_path / "names.txt", "\n".join(NAMES)),
    }


class Bf16Watch(TorchFunctionMode):
    """Notes the parts of a network whose layers give bf16, and any bf16 work outside autocast."""

    def __init__(self, network):
        super().__init__()
        self.parts, self.outside = set(), set()
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                part = TEXT if name.startswith(TEXT) else name.partition(".")[0]
                layer.register_forward_hook(lambda _, __, y, part=part: self._note(part, y))

    def _note(self, part, output):
        if output.dtype == torch.bfloat16:
            self.parts.add(part)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        is_bf16 = isinstance(output, torch.Tensor) and output.dtype == torch.bfloat16
        if is_bf16 and not torch.is_autocast_enabled("cpu"):
            self.outside.add(function)
        return output


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted({*TASKS, *CASES}))
def test_only_the_networks_run_in_bf16_and_scores_stay_close(case, models, places):
    name, keys, parts = CASES[case]

    def filled(value):
        if isinstance(value, list):
            return [*map(filled, value)]
        return value.format(**places) if isinstance(value, str) else value

    keys = {key: filled(value) for key, value in keys.items()} | {"task": case.partition("/")[0]}
    model, generator = library.load(models(name), "cpu"), torch.get_rng_state()
    exact = Evaluation(EvalSettings(**keys)).run(model)
    with Bf16Watch(model.network) as watch:
        rounded = Evaluation(EvalSettings(**keys, precision="bf16")).run(model)
    assert (watch.parts, watch.outside) == (parts, set())
    assert [each["provenance"]["precision"] for each in (exact, rounded)] == ["fp32", "bf16"]
    # The sets are so small that one close call moves a score by a tenth.
    assert rounded["metrics"] == pytest.approx(exact["metrics"], abs=0.1)
    assert model.precision == "fp32"
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_cache_and_the_results_keep_the_precisions_apart(tower, classes, fresh_cache):
    def scored(*flags):
        return vlp("eval", "zeroshot", tower, classes, "--device", "cpu", *flags)

    exact = scored()
    assert len(list(fresh_cache.glob("features/*"))) == 1
    rounded, again, asked = (scored("--precision", each) for each in ("bf16", "bf16", "fp32"))
    assert [each["encoded_images"] for each in (exact, rounded, again, asked)] == [21, 21, 0, 0]
    assert results.setting_of(exact) == results.setting_of(asked) != results.setting_of(rounded)
    stored = [load_file(path)["values"] for path in fresh_cache.glob("features/*/*")]
    assert [values.dtype for values in stored] == [torch.float32] * 2
    assert not torch.equal(*stored)
    assert torch.cosine_similarity(*stored).min() > 0.999


def test_a_callers_autocast_does_not_reach_an_fp32_evaluation(tower, classes):
    model = library.load(tower, "cpu")
    with Bf16Watch(model.network) as watch, torch.autocast("cpu"):
        Evaluation(EvalSettings(task="zeroshot", data=str(classes))).run(model)
    assert not watch.parts


def test_auto_is_bf16_on_a_gpu_that_has_it(classes, monkeypatch):
    capabilities = {0: (7, 5), 1: (9, 0)}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capabilities[gpu.index])
    cpu, old, new = map(torch.device, ("cpu", "cuda:0", "cuda:1"))
    chosen = [devices.pick_precision("auto", device) for device in (cpu, old, new)]
    assert chosen == ["fp32", "fp32", "bf16"]
    assert devices.pick_precision("fp32", new) == "fp32"
    # A suite finds its kept results by these, so those of a CPU do not stand in for a GPU's.
    evaluation = Evaluation(EvalSettings(task="zeroshot", data=str(classes)))
    assert evaluation.settings_on(new) == evaluation.settings_on(cpu) | {"precision": "bf16"}
    assert "precision" not in evaluation.settings_on(cpu)


def test_a_run_evaluates_at_its_recipes_precision(shards, tmp_path):
    keys = [f"eval.data={shards}", "eval.limit=8", "eval.precision=bf16"]
    quick("tiny/superclass", shards, tmp_path, *keys)
    (result,) = results.of_run(tmp_path)
    assert result["provenance"]["precision"] == "bf16"
    assert logged(tmp_path)[-1]["eval/mean_recall"] == result["metrics"]["mean_recall"]


@pytest.mark.parametrize("more", [[], ["eval.precision=fp32"]])
def test_the_best_model_of_an_older_run_keeps_its_digest(more):
    keys = ["run_dir=run", "eval.data=val", "eval.keep_best=mean_recall", *more]
    assert RunFolder(resolve("tiny/clip", keys))._evaluation() == "41779d7bf548240d26cf5b8c"
