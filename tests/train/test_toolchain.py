"""`engine.compile` on machines that lack what torch.compile needs. The compilers are real."""

import importlib.util
import shutil
import sysconfig
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.data import write
from tests.support.one_step import build
from tests.support.running import quick, refused, train_words
from vlp.errors import InputError
from vlp.train.recipe import EngineSettings
from vlp.train.step import acceleration, toolchain

pytestmark = pytest.mark.skipif(
    not (shutil.which("g++") and importlib.util.find_spec("triton")), reason="needs g++ and Triton"
)
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def unprobed():
    toolchain.problem.cache_clear()
    yield
    toolchain.problem.cache_clear()


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))


@pytest.fixture(params=["no headers", "no compiler", "a failing compiler", "no program"])
def cause(request, monkeypatch, tmp_path):
    """Breaks the toolchain in one way, and gives the words that must name it."""
    if request.param == "no headers":
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
        return f"{tmp_path} has no Python.h"
    compiler, expected = tmp_path / "cc", f"no compiler called {tmp_path}/cc"
    if request.param == "a failing compiler":
        write(compiler, "#!/bin/sh\necho 'error: no licence' >&2; exit 1\n").chmod(0o755)
        expected = "cannot build a Python extension (error: no licence)"
    elif request.param == "no program":
        write(compiler, "built for another processor").chmod(0o755)
        expected = f"{compiler} does not run"
    for variable in ("CC", "CXX"):
        monkeypatch.setenv(variable, str(compiler))
    return expected


def test_auto_stays_eager_and_names_the_cause_once(shards, hopper, cause, monkeypatch, capsys):
    objective = build(train_words("tiny/superclass", shards, "unused", "objective.vocabulary=seen"))
    objective.context = replace(objective.context, device=CUDA)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("It compiles."))
    assert not acceleration.compiles(EngineSettings(), CUDA)
    acceleration.accelerate(objective, EngineSettings())
    assert capsys.readouterr().err.count(cause) == 1


def test_true_is_refused_with_the_cause(shards, cause, tmp_path):
    words = train_words("tiny/clip", shards, tmp_path / "run", "engine.name=torch")
    assert cause in refused("train", *words, "engine.compile=true")
    with pytest.raises(InputError, match=r"engine\.compile=false") as error:
        acceleration.compiles(EngineSettings(compile=True), CUDA)
    assert cause in str(error.value)


def test_auto_compiles_with_a_whole_toolchain(hopper, monkeypatch):
    monkeypatch.setattr(toolchain, "_driver_problem", lambda: None)
    assert acceleration.compiles(EngineSettings(), CUDA)
    assert not acceleration.compiles(EngineSettings(), torch.device("cpu"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_driver_that_triton_cannot_use_is_named():
    assert "Triton cannot use the GPU's driver" in toolchain.problem("cuda")


@pytest.mark.slow
@pytest.mark.parametrize("has_lru_switch", [True, False])
def test_each_crop_size_keeps_to_one_graph(has_lru_switch, shards, tmp_path, monkeypatch):
    """Inductor's graphs save different tensors, so a recomputed block must meet its own again."""
    frames, graphs = torch._C._dynamo.eval_frame, defaultdict(set)
    torch._dynamo.reset()
    if hasattr(frames, "_set_lru_cache"):
        frames._set_lru_cache(True)
        if not has_lru_switch:  # This is how torch 2.9 is.
            monkeypatch.delattr(frames, "_set_lru_cache")

    def noting(graph, _):
        def run(*inputs):
            x = next(each for each in inputs if torch.is_tensor(each) and each.ndim == 3)
            graphs[x.shape, x.requires_grad].add(graph)
            return graph(*inputs)

        return run

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=noting))
    more = ["train.activation_checkpointing=true", "engine.compile=true"]
    quick("tiny/dino", shards, tmp_path, *more)
    torch._dynamo.reset()
    assert len({shape for shape, _ in graphs}) == 2
    assert {len(each) for each in graphs.values()} == {1}
