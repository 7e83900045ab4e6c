"""What makes a step faster must not change it; and what the log says of speed must be true."""

import sys
from copy import deepcopy
from functools import partial
from queue import SimpleQueue
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import pretrained
from tests.support.data import jpeg, write_tar
from tests.support.one_step import build, job_of
from tests.support.running import (
    assert_close_losses,
    assert_identical,
    logged,
    quick,
    refused,
    train_words,
)
from vlp.data.images.jpeg import Jpegs
from vlp.data.loader import a_step_ahead
from vlp.data.stream import Stream
from vlp.models.image import kernels, short_attention
from vlp.objectives.base import Rate, Step
from vlp.train import setup
from vlp.train.monitor import speed
from vlp.train.optim.optimizers import OptimizerSettings, apply_rates
from vlp.train.step import acceleration

SEEN = "objective.vocabulary=seen"


@pytest.mark.slow
@pytest.mark.skipif(not kernels.has_onednn(), reason="needs oneDNN")
@pytest.mark.parametrize("blas_lags", [False, True])
@given(st.lists(st.integers(1, 9), min_size=3, max_size=5), st.booleans(), st.booleans())
def test_onednns_linear_layer_against_float64(blas_lags, sizes, bias, is_locked):
    torch.manual_seed(0)
    layer = nn.Linear(*sizes[-2:], bias).requires_grad_(not is_locked)
    x = torch.randn(*sizes[-2::-1]).permute(*range(len(sizes) - 2, -1, -1))  # not contiguous
    results = []
    for copy, run in ((layer, kernels.on_onednn), (deepcopy(layer).double(), lambda f: f)):
        inputs = x.to(copy.weight.dtype, copy=True).requires_grad_()
        with patch.multiple(kernels, blas_lags=lambda: blas_lags, _is_amd=lambda: blas_lags):
            (y := run(copy)(inputs)).sin().sum().backward()
        results.append([y, inputs.grad, *(each.grad for each in copy.parameters())])
    assert type(results[0][0].grad_fn).__name__ == "_LinearBackward"
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-4)


@given(st.lists(st.integers(1, 7), min_size=5, max_size=5), st.sampled_from([None, 0.7]))
def test_short_attention_against_the_formula_in_float64(sizes, scale):
    torch.manual_seed(0)
    batch, heads, queries, keys, width = sizes
    drawn = [torch.randn(batch, length, heads, width) for length in (queries, keys, keys)]

    def formula(q, k, v, scale):
        return (q @ k.mT * (scale or width**-0.5)).softmax(-1) @ v

    results = []
    for dtype, attend in ((torch.float32, short_attention.attend), (torch.float64, formula)):
        inputs = [each.to(dtype, copy=True).requires_grad_() for each in drawn]
        (
            y := attend(*(each.transpose(1, 2) for each in inputs), scale=scale)
        ).sin().sum().backward()
        results.append([y, *(each.grad for each in inputs)])
    assert type(results[0][0].grad_fn).__name__ == "_AttentionBackward"
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"attn_mask": torch.eye(5).bool()}, {"dropout_p": 0.5}]
)
def test_attention_with_a_mask_or_dropout_is_left_to_torch(options):
    x, results = torch.randn(2, 3, 5, 4, requires_grad=True), []
    for attend in (short_attention.attend, nn.functional.scaled_dot_product_attention):
        torch.manual_seed(0)
        results.append(attend(x, x, x, **options))
    assert torch.equal(*results)


def test_the_last_block_of_a_class_token_tower_skips_its_patches(shards):
    words = train_words("tiny/clip", shards, "unused", "model.image.pooling=own")
    plain, images, results = build(words), torch.randint(256, (3, 32, 32, 3)).byte(), []
    for objective in (plain, job_of("tiny/clip", shards, "model.image.pooling=own").objective):
        pooled, patches = objective.network.image.encode(images)
        pooled.sin().sum().backward()
        results.append([pooled, *(each.grad for each in objective.network.image.parameters())])
    assert patches.shape[1] == 0
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert not build(train_words("tiny/superclip", shards, "unused", SEEN)).reads_pooled_only


@pytest.mark.slow
def test_compiled_blocks_and_softmax_give_the_eager_losses(shards, tmp_path, monkeypatch):
    """Through Dynamo and autograd's tracing, whole; Inductor would need a compiler and minutes."""
    graphs, real = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(real, backend=counting, fullgraph=True))
    for on in ("true", "false"):
        more = ["engine.precision=bf16", "train.activation_checkpointing=true", "train.steps=3"]
        quick("tiny/superclass", shards, tmp_path / on, SEEN, *more, f"engine.compile={on}")
    assert len(graphs) == 2  # both blocks share one, and no step compiles again
    losses = [[line["loss"] for line in logged(tmp_path / on)] for on in ("true", "false")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.slow
def test_compiled_blocks_are_recomputed_at_two_crop_sizes(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    more = ["train.activation_checkpointing=true", "engine.compile=true"]
    quick("tiny/dino", shards, tmp_path / "compiled", *more)
    quick("tiny/dino", shards, tmp_path / "eager")
    assert_close_losses(tmp_path / "compiled", tmp_path / "eager")


@pytest.mark.slow
@pytest.mark.parametrize("compiled", ["true", "false"])
def test_transformers_blocks_are_recomputed_as_they_ran(compiled, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    tower = f"init_from={pretrained.clip(tmp_path / 'pair')}"
    more = ["train.activation_checkpointing=true", f"engine.compile={compiled}"]
    quick("tiny/superclass", shards, tmp_path / "recomputed", SEEN, tower, *more)
    quick("tiny/superclass", shards, tmp_path / "kept", SEEN, tower)
    assert_close_losses(tmp_path / "recomputed", tmp_path / "kept")


@pytest.mark.skipif(not kernels.has_onednn(), reason="needs oneDNN")
def test_a_language_model_on_onednn_gives_the_same_losses(conversation_shards, tower, tmp_path):
    more = [f"init_from={tower}", "objective.stage=2", "train.activation_checkpointing=true"]
    for lags in (False, True):
        with patch.object(kernels, "blas_lags", return_value=lags):
            quick("tiny/llava", conversation_shards, tmp_path / str(lags), *more)
    assert_close_losses(tmp_path / "True", tmp_path / "False")


def test_a_library_call_leaves_dynamo_and_the_allocator(shards, tmp_path, monkeypatch):
    switched, tuned = [], []
    eval_frame = torch._C._dynamo.eval_frame
    monkeypatch.setattr(eval_frame, "_set_lru_cache", switched.append, raising=False)
    monkeypatch.setattr("vlp.utils.host.reuse_freed_memory", lambda: tuned.append(True))
    monkeypatch.setattr(acceleration.toolchain, "problem", lambda _: None)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    quick("tiny/dcl", shards, tmp_path, "engine.compile=true")
    assert (switched, tuned) == ([False, True], [])


class Waits(TorchDispatchMode):
    """The operations for whose result a host would have to wait."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        if function is torch.ops.aten.index.Tensor:
            tags = any(each is not None and each.dtype == torch.bool for each in args[1])
        if tags and "output_size" not in (kwargs or {}):
            self.seen.append(str(function))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["superclass", "clip", "siglip"])
def test_no_pass_waits_for_the_device(shards, name):
    job = job_of(f"tiny/{name}", shards, SEEN, "train.micro_batch_size=4")
    batches = [job.stream.batch(np.arange(4) + start) for start in (0, 4)]
    with Waits() as waits:
        job.updater.gradient.accumulate(batches, Step(1, 1, 8), 1.0)
        assert waits.seen == []
        torch.ones(1).item()
    assert len(waits.seen) == 1


def test_a_step_ahead_draws_the_next_step_unasked_and_passes_errors_on(shards):
    stream, drawn = job_of("tiny/clip", shards).stream, SimpleQueue()

    def steps():
        for number in range(3):
            drawn.put(number)
            yield [stream.batch(np.array([number]))]
        raise OSError("gone")

    ahead = a_step_ahead(steps(), torch.device("cpu"))
    assert next(ahead)[0].positions == [0]
    assert [drawn.get(timeout=60), drawn.get(timeout=60), drawn.empty()] == [0, 1, True]
    assert [next(ahead)[0].positions[0] for _ in range(2)] == [1, 2]
    with pytest.raises(OSError, match="gone"):
        next(ahead)


def test_decoding_on_the_device_gives_the_same_run(tmp_path, monkeypatch):
    """A CPU's decoder is the same on both paths. One JPEG is damaged, and one has no end mark."""
    images = [jpeg(n, (40, 32)) for n in range(16)]
    images[3], images[5] = images[3].replace(b"\xff\xc4", b"\xff\xc4\xff\xff"), images[5] + b"\0"
    members = [
        (f"{n}.{kind}", data)
        for n, image in enumerate(images)
        for kind, data in (("jpg", image), ("txt", b"a dog %d" % n))
    ]
    write_tar(shard := tmp_path / "a.tar", members)
    filled, fill_in = [], Jpegs.fill_in
    monkeypatch.setattr(
        Jpegs, "fill_in", lambda self, *a: filled.append(len(self.rows)) or fill_in(self, *a)
    )
    for where in ("workers", "device"):
        more = [f"data.decode={where}", "data.flip=true", "data.grey_share=0.5", "data.workers=1"]
        assert quick("tiny/superclass", shard, tmp_path / where, SEEN, *more)["damaged"] == 1
    assert sum(filled) >= 14
    assert_identical(tmp_path / "device", tmp_path / "workers")


def test_mfu_counts_one_pass_forward_and_back_at_each_size(shards, tmp_path):
    more = [
        "engine.peak_tflops=1e-4",
        "train.activation_checkpointing=true",
        "train.first_sizes=[[0.5,16]]",
    ]
    quick("tiny/superclass", shards, tmp_path, *more)
    for line, patches in zip(logged(tmp_path), (4, 16), strict=True):
        tokens = patches + 1
        blocks = 2 * (tokens * 12 * 64**2 + 2 * tokens**2 * 64)
        expected = 6 * (blocks + 64 * 49_408) + 4 * patches * 192 * 64
        assert line["mfu"] * 1e8 / line["samples_per_s"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("is_slow", [True, False])
def test_a_slow_loader_is_named_once(shards, tmp_path, monkeypatch, capsys, is_slow):
    """On a clock that only the loader, or only the step, moves."""
    clock, slow = [0.0], (Stream, "batch") if is_slow else (setup.Updater, "step")
    real = getattr(*slow)

    def ticking(*arguments, **options):
        clock[0] += 20
        return real(*arguments, **options)

    monkeypatch.setattr(*slow, ticking)
    monkeypatch.setattr(speed, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    quick("tiny/superclass", shards, tmp_path, SEEN, "train.steps=6")
    assert logged(tmp_path)[-1]["data_wait"] == is_slow
    assert capsys.readouterr().err.count("The loader is the limit") == is_slow


def test_muon_is_torchs_on_matrices_and_adamw_elsewhere():
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(shape)) for shape in ((24, 8), (8, 24), (8, 24), (6, 8))]
    theirs, start = deepcopy(ours), deepcopy(ours)
    settings = OptimizerSettings(name="muon", lr=0.02, warmup=0, drops=[])
    muon = settings.build([(each, Rate()) for each in ours], set(ours[:3]))
    for each in ours[:3]:
        muon.state[each]["exp_avg"] = torch.zeros_like(each)
    peers = [
        torch.optim.Muon(theirs[:3], 0.02, 0.2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], 0.02, settings.betas, settings.eps, 0.2),
    ]
    for step in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        apply_rates(muon, settings.rates(step, 4, 256))
        for optimizer in (*peers, muon):
            optimizer.step()
    for one, other, before in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.02 * (other - before).norm()  # torch's works in bf16


def test_sizes_rise_at_their_shares_of_the_run(shards):
    job = job_of("tiny/clip", shards, "train.steps=10", "train.first_sizes=[[0.2,16],[0.5,24]]")
    sizes = [
        job.stream.batch(job.stream.order.batch(n, 8)[-1:]).views[0].shape[1] for n in range(10)
    ]
    assert sizes == [16] * 2 + [24] * 3 + [32] * 5


@pytest.mark.parametrize(
    ("recipe", "overrides", "cause"),
    [
        ("superclass", ["optimizer.name=muon", "engine.zero_stage=1"], "engine.zero_stage=0"),
        ("superclass", ["engine.compile=true", "engine.zero_stage=3"], "engine.compile=false"),
        ("superclass", ["train.first_sizes=[[0.5,64]]"], "Give smaller sizes"),
        ("superclass", ["train.first_sizes=[[0.5,4]]"], "cannot also take 4 px"),
        ("superclass", ["train.first_sizes=[[0.5,16],[0.2,8]]"], "must rise"),
        ("mae", ["train.first_sizes=[[0.5,16]]"], "one image size"),
    ],
)
def test_what_cannot_work_is_refused(shards, tmp_path, recipe, overrides, cause):
    assert cause in refused("train", *train_words(f"tiny/{recipe}", shards, tmp_path, *overrides))


def test_a_run_on_a_cpu_does_not_probe_the_compiler(shards, tmp_path, monkeypatch):
    quick("tiny/superclass", shards, tmp_path / "first", "engine.name=deepspeed")
    ops = vars(sys.modules["deepspeed.ops"])
    monkeypatch.delitem(ops, "__compatible_ops__", raising=False)
    monkeypatch.setitem(ops, "_probe_compatible_ops", lambda: pytest.fail("It was probed."))
    assert quick("tiny/superclass", shards, tmp_path / "run", "engine.name=deepspeed")["steps"] == 2
