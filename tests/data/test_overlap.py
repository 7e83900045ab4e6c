import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.formulas import aligned
from vlp.data.images.picture import Picture
from vlp.data.overlap import Overlap
from vlp.data.views import RandomView, render

CPU = torch.device("cpu")
places, lengths = st.integers(0, 40), st.integers(1, 60)
crops = st.tuples(places, places, lengths, lengths, st.booleans())


@given(crops, crops, st.integers(2, 7))
def test_align_is_roi_align_and_a_flip(first, second, side):
    maps = torch.randn(2, 1, side * side, 3, generator=torch.Generator().manual_seed(side))
    overlap = Overlap([np.array([first]), np.array([second])], side, CPU)
    found = overlap.align(maps)[:, 0]
    expected = [aligned(maps[0, 0], first, second), aligned(maps[1, 0], second, first)]
    assert overlap.exists.item() == (expected[0] is not None)
    assert found.isfinite().all()
    if overlap.exists:
        torch.testing.assert_close(found, torch.stack(expected), rtol=0, atol=1e-4)


def test_aligned_cells_of_a_coordinate_image_show_the_same_point():
    y, x = np.mgrid[:200, :250]
    picture = Picture(Image.fromarray(np.stack([x, y, x], 2).astype(np.uint8)))
    views = [RandomView(56, (0.08, 1.0), flip=True, overlaps=each) for each in (False, True)]
    generator, flips, side = np.random.default_rng(0), set(), 14
    for _ in range(60):
        pixels, boxes = render(picture, views, [generator.random(view.draws) for view in views])
        flips.add(tuple(box.flipped for box in boxes))
        cells = F.avg_pool2d(torch.stack(pixels).permute(0, 3, 1, 2).float(), 4).flatten(2).mT
        overlap = Overlap([np.array([box]) for box in boxes], side, CPU)
        assert overlap.exists.item()

        boxes = np.array(boxes)
        starts, ends = boxes[:, :2], boxes[:, :2] + boxes[:, 2:4]
        centres = np.stack(np.meshgrid(range(side), range(side)), 2).reshape(-1, 2) + 0.5
        points = starts.max(0) + centres / side * (ends.min(0) - starts.max(0))
        for view, shown in enumerate(overlap.align(cells[:, None])[:, 0, :, :2]):
            # A map knows nothing beyond the centres of its outer cells.
            margin = boxes[view, 2:4] / side / 2
            expected = points.clip(starts[view] + margin, ends[view] - margin) - 0.5
            np.testing.assert_allclose(shown, expected, atol=1)
    assert len(flips) == 4
