"""Colour changes on a batch, against torchvision's on one image."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as T

from vlp.data.images import colour
from vlp.data.images.colour import Colour

ADJUST = (T.adjust_brightness, T.adjust_contrast, T.adjust_saturation, T.adjust_hue)
EVERYTHING = Colour((0.8, 0.6, 0.4, 0.2), grey_share=0.2, blur_share=0.5, solarise_share=0.3)


def images(count, size=16):
    pixels = np.random.default_rng(0).integers(0, 256, (count, size, size, 3), dtype=np.uint8)
    pixels[:, 0, :5] = [[0, 0, 0], [255, 255, 255], [90, 90, 90], [200, 200, 0], [0, 128, 127]]
    return torch.from_numpy(pixels)


def draws(count):
    return np.random.default_rng(1).random((count, Colour.draws))


@pytest.mark.parametrize(
    ("ours", "theirs", "amounts"),
    [
        (colour.brightness, T.adjust_brightness, [0.0, 0.4, 1.0, 1.8]),
        (colour.contrast, T.adjust_contrast, [0.0, 0.4, 1.0, 1.8]),
        (colour.saturation, T.adjust_saturation, [0.0, 0.4, 1.0, 1.8]),
        (colour.hue, T.adjust_hue, [-0.5, -0.1, 0.0, 0.3]),
        (colour.blur, lambda x, sigma: T.gaussian_blur(x, 13, sigma), [0.1, 0.5, 1.0, 2.0]),
        (colour.solarise, lambda x, level: T.solarize(x, level / 255), [0.0, 64.5, 127.5, 200.5]),
    ],
)
def test_each_change_is_torchvisions(ours, theirs, amounts):
    x = images(4).permute(0, 3, 1, 2).float().contiguous()
    expected = [255 * theirs(image / 255, by) for image, by in zip(x, amounts, strict=True)]
    found = ours(x, torch.tensor(amounts).view(-1, 1, 1, 1))
    torch.testing.assert_close(found, torch.stack(expected), rtol=0, atol=0.1)


def test_each_sample_gets_the_changes_that_its_own_draws_choose():
    x, drawn = images(60), draws(60)
    for found, image, numbers in zip(EVERYTHING(x, drawn), x, drawn.tolist(), strict=True):
        image = image.permute(2, 0, 1) / 255
        for index in np.argsort(numbers[8:12]) if numbers[0] < 0.8 else ():
            shift = EVERYTHING.jitter[index] * (2 * numbers[4 + index] - 1)
            image = ADJUST[index](image, shift if index == 3 else 1 + shift)
        if numbers[1] < 0.2:
            image = T.rgb_to_grayscale(image, 3)
        if numbers[2] < 0.5:
            image = T.gaussian_blur(image, 13, 0.1 + 1.9 * numbers[12])
        if numbers[3] < 0.3:
            image = T.solarize(image, 0.5)
        torch.testing.assert_close(found.permute(2, 0, 1).float(), 255 * image, rtol=0, atol=1)


def test_a_samples_pixels_do_not_depend_on_its_batch():
    x, drawn = images(30), draws(30)
    alone = [EVERYTHING(x[i : i + 1], drawn[i : i + 1]) for i in range(30)]
    assert torch.equal(torch.cat(alone), EVERYTHING(x, drawn))


def test_an_image_smaller_than_the_blur_keeps_its_shape():
    flat = torch.full((3, 4, 4, 3), 77, dtype=torch.uint8)
    assert torch.equal(Colour(blur_share=1.0)(flat, draws(3)), flat)
