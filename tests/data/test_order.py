import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vlp.data.batch import Inputs
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.loader import Layout, load_steps
from vlp.data.order import Mixture
from vlp.data.stream import Stream
from vlp.utils import rng

SIZES = st.lists(st.integers(0, 12), min_size=1, max_size=40).filter(any)


def places(order, positions):
    return list(zip(*(part.tolist() for part in order.locate(np.asarray(positions))), strict=True))


def every_sample(sizes):
    return [(shard, row) for shard, size in enumerate(sizes) for row in range(size)]


@given(SIZES, st.integers(0, 9), st.integers(1, 5), st.integers(2, 20))
def test_each_epoch_holds_each_sample_once(sizes, seed, lanes, open_shards):
    order, total = Mixture([sizes], seed, lanes=lanes, open_shards=open_shards), sum(sizes)
    for epoch in (0, 1, 10**9):
        assert sorted(places(order, range(epoch * total, (epoch + 1) * total))) == every_sample(
            sizes
        )


@pytest.mark.slow
@given(SIZES, st.integers(1, 40), st.data())
def test_no_layout_or_stop_loses_or_repeats_a_sample(sizes, batch, data):
    """After each stop a new job, with other ranks, micro-batches and workers, seeks its place."""
    total = sum(sizes)
    steps = -(-2 * total // batch)
    stops = sorted(data.draw(st.sets(st.integers(1, steps), max_size=3)) | {steps})
    met = {}
    for start, stop in zip([0, *stops], stops, strict=False):
        world, workers = data.draw(st.integers(1, min(batch, 5))), data.draw(st.integers(1, 3))
        micro = data.draw(st.none() | st.integers(1, batch))
        for rank in range(world):
            layout, order = Layout(batch, world, rank, micro), Mixture([sizes], 7, open_shards=4)
            copies = [pickle.loads(pickle.dumps(order)) for _ in range(workers)]
            for number in range(start * layout.real_passes, stop * layout.real_passes):
                (step, index), own = divmod(number, layout.real_passes), copies[number % workers]
                positions = own.batch(step, batch, layout.rows(index))
                assert np.array_equal(positions, layout.micro_batch(own.batch(step, batch), index))
                assert 0 < len(positions) <= (micro or batch)
                assert met.keys().isdisjoint(positions.tolist())
                met |= zip(positions.tolist(), places(own, positions), strict=True)
    stream = [met[position] for position in range(steps * batch)]
    assert stream == places(Mixture([sizes], 7, open_shards=4), range(steps * batch))
    assert sorted(stream[:total]) == sorted(stream[total : 2 * total]) == every_sample(sizes)


def sorted_batch(order, step, size):
    """The definition of a batch: all its positions, in a stable sort by lane."""
    positions, lanes = np.arange(step * size, (step + 1) * size), np.empty(size)
    for _, source, chosen, in_source in order._split(positions):
        lanes[chosen] = (source.lane(in_source) + 0.5) / source.lanes
    return positions[np.argsort(lanes, kind="stable")]


@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.integers(1, 5), st.integers(1, 7)), min_size=1, max_size=3
    ),
    st.integers(1, 7),
    st.integers(0, 20) | st.integers(0, 10**9),
    st.integers(1, 400),
)
def test_any_rows_of_a_batch_are_those_of_the_sorted_whole(sources, lanes, step, size):
    """Sources have lanes that tie and lanes that do not, and a batch may span several epochs."""
    sizes = [[samples] * shards + [1] for shards, samples, _ in sources]
    order = Mixture(sizes, 0, [weight for *_, weight in sources], lanes)
    whole = sorted_batch(order, step, size)
    assert order.batch(step, size).tolist() == whole.tolist()
    cuts = np.random.default_rng(size).integers(0, size + 1, (6, 2))
    for start, stop in cuts.tolist():
        assert order.batch(step, size, slice(start, stop)).tolist() == whole[start:stop].tolist()


def test_a_worker_does_not_build_the_global_batch(shards):
    stream = Stream(Corpus.open(DataSettings(train=str(shards)), True), Inputs(), 0)
    layout = Layout(2**22, world=2**19, rank=12_345, micro_batch_size=4)
    with load_steps(stream, layout, range(2), torch.device("cpu"), 0, 0) as steps:
        next(steps)
        tracemalloc.start()
        batches = next(steps)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < layout.batch_size
    positions = np.concatenate([batch.positions for batch in batches])
    assert positions.tolist() == sorted_batch(stream.order, 1, 2**22)[layout.own].tolist()


def test_batches_mix_many_shards_and_epochs_and_seeds_differ():
    order, other = (Mixture([[500] * 200], seed) for seed in (0, 1))
    for step in (0, 150, 389):
        assert len({shard for shard, _ in places(order, order.batch(step, 256))}) >= 45
    first = set(places(order, range(1000)))
    assert len(first & set(places(order, range(100_000, 101_000)))) < 100
    assert len(first & set(places(other, range(1000)))) < 100


def test_machines_that_keep_to_their_lanes_share_few_shards():
    order, needed = Mixture([[64] * 128], 0), [set() for _ in range(4)]
    for step in range(128):
        for rank, shards in enumerate(needed):
            own = order.batch(step, 64)[Layout(64, 4, rank).own]
            assert set(order.locate(own)[0]) <= set(order.shards_near(own))
            shards.update(order.locate(own)[0])
    assert sum(map(len, needed)) <= 1.2 * 128


def test_sources_take_their_weights_share_and_keep_their_own_epochs():
    stream = places(Mixture([[5, 5], [30]], 0, weights=[3, 1]), range(120))
    for start in range(0, 120, 8):
        assert sum(shard == 2 for shard, _ in stream[start : start + 8]) == 2
    counts = Counter(stream)
    assert {counts[place] for place in every_sample([5, 5])} == {9}
    assert {counts[2, row] for row in range(30)} == {1}


def test_a_rank_seeks_in_a_billion_samples():
    order = Mixture([[10_000] * 128_000], 0, lanes=64)
    own = order.batch(70_000, 16_384)[Layout(16_384, 1024, 1000).own]
    assert len(set(places(order, own))) == 16
    assert len(order.shards_near(own)) <= 3


def test_draws_are_uniform_and_are_splitmix64():
    numbers = rng.uniform(rng.key(0, "test"), np.arange(20_000), 3)
    assert np.abs(np.histogram(numbers, 10, (0, 1))[0] / 6000 - 1).max() < 0.05
    assert np.abs(np.corrcoef(numbers.T) - np.eye(3)).max() < 0.03
    # SplitMix64's first output from state 0. A change here would change every stored run.
    assert rng.uniform(0, [0])[0, 0] == (0xE220A8397B1DCDAF >> 11) / 2**53
