import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlp.data.images import patch_masks

seeds = st.integers(0, 2**32)


def drawn(seed, rows, count=patch_masks.BLOCK_DRAWS):
    return np.random.default_rng(seed).random((rows, count))


@given(st.integers(2, 16), st.lists(st.floats(0, 1), min_size=1, max_size=5), seeds)
def test_a_block_mask_keeps_its_budget_and_depends_on_its_own_row(side, ratios, seed):
    ratios, numbers = np.array(ratios), drawn(seed, len(ratios))
    found = patch_masks.block_masks(side, ratios, numbers)
    assert found.shape == (len(ratios), side * side)
    assert (found.sum(1) <= ratios * side * side).all()
    assert (patch_masks.block_masks(side, ratios[-1:], numbers[-1:]) == found[-1:]).all()


def one_at_a_time(side, ratio, generator):
    """BEiT's sampler."""
    mask, failures = np.zeros((side, side), bool), 0
    while (left := int(ratio * side * side) - mask.sum()) and failures < 10:
        area = generator.uniform((side // 3) ** 2, left)
        aspect = math.exp(generator.uniform(math.log(0.3), -math.log(0.3)))
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        failures += 1
        if height < side and width < side:
            top, start = generator.randint(0, side - height), generator.randint(0, side - width)
            block = mask[top : top + height, start : start + width]
            if 0 < (~block).sum() <= left:
                block[:], failures = True, 0
    return mask


@pytest.mark.parametrize("ratio", [0.1, 0.5])
def test_block_masks_are_distributed_as_beits(ratio):
    count, generator = 2000, random.Random(0)
    ours = patch_masks.block_masks(14, np.full(count, ratio), drawn(0, count)).reshape(-1, 14, 14)
    theirs = np.stack([one_at_a_time(14, ratio, generator) for _ in range(count)])
    assert ours.mean() == pytest.approx(theirs.mean(), rel=0.02)
    assert np.abs(ours.mean(0) - theirs.mean(0)).max() < 0.07
    edges = [(each[:, 1:] != each[:, :-1]).mean() for each in (ours, theirs)]
    assert edges[0] == pytest.approx(edges[1], rel=0.05)


@given(st.integers(1, 3), st.integers(1, 20), st.integers(0, 20), seeds)
def test_sets_of_patches_are_disjoint(sets, size, spare, seed):
    found = patch_masks.disjoint_sets(drawn(seed, 4, sets * size + spare), sets, size)
    assert found.shape == (sets, 4, size)
    for row in found.swapaxes(0, 1):
        assert len(set(row.flatten()) & set(range(sets * size + spare))) == sets * size


def test_each_patch_is_as_likely_in_either_set():
    for chosen in patch_masks.disjoint_sets(drawn(0, 4000, 16), 2, 4):
        assert np.bincount(chosen.flatten()) / 4000 == pytest.approx([0.25] * 16, abs=0.03)
