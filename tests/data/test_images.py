import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms

import vlp as library
from tests.support.data import encoded, jpeg, noise, read_samples, write
from tests.support.running import vlp
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.views import CentreView, FixedViews, RandomView, decoded
from vlp.utils import rng


def pixels(data):
    return np.asarray(Picture(data).decode()).astype(int)


def quadrants(size=(48, 32)):
    colours = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 0]]], np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def stored_with_orientation(upright, orientation, kind):
    """Turned so that a viewer which follows the tag shows `upright`."""
    probe, exif = upright.copy(), Image.Exif()
    probe.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    exif[0x0112] = orientation
    turned = Image.fromarray(np.asarray(ImageOps.exif_transpose(probe)))
    return (
        encoded(turned, kind, exif=exif, quality=98)
        if kind != "TIFF"
        else encoded(turned, kind, exif=exif)
    )


def png(width, height, depth, colour_type, rows, transparent=None):
    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    extra = chunk(b"tRNS", transparent) if transparent else b""
    data = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra + data + chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_eight_rotations_decode_upright(kind, orientation):
    data = stored_with_orientation(quadrants(), orientation, kind)
    assert (Picture(data).width, Picture(data).height) == (48, 32)
    assert np.abs(pixels(data) - np.asarray(quadrants())).mean() < 12


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png(3, 1, 16, 0, [struct.pack(">3H", 0, 32896, 65535)]), [0, 128, 255]),
        (png(2, 1, 16, 0, [struct.pack(">2H", 257, 514)], struct.pack(">H", 514)), [1, 255]),
        (
            png(
                2,
                1,
                16,
                2,
                [struct.pack(">6H", *[2570] * 3, *[5140] * 3)],
                struct.pack(">3H", *[5140] * 3),
            ),
            [10, 255],
        ),
        (png(2, 1, 4, 0, [b"\x12"], b"\0\2"), [17, 255]),
        (png(3, 1, 8, 4, [bytes([0, 255, 0, 128, 0, 0])]), [0, 127, 255]),
        (png(2, 1, 8, 6, [bytes([9, 9, 9, 255, 9, 9, 9, 0])]), [9, 255]),
        (encoded(Image.fromarray(np.array([[0, 0.5, 1]], np.float32)), "TIFF"), [0, 128, 255]),
        (encoded(Image.new("CMYK", (1, 1), (0, 0, 0, 255))), [0]),
        (encoded(Image.new("P", (1, 1)), "GIF", transparency=0), [255]),
    ],
    ids=["16", "16-key", "rgb16-key", "4-key", "alpha", "rgba", "float", "cmyk", "gif"],
)
def test_depth_is_scaled_and_transparency_is_laid_on_white(data, expected):
    assert pixels(data)[0].tolist() == [[value] * 3 for value in expected]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "unreadable image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "unreadable image"),
        (jpeg(0, (200, 200))[:5000], "unreadable image"),
        (png(100_000, 100_000, 1, 0, []), "too many pixels"),
    ],
    ids=["empty", "postscript", "cut", "bomb"],
)
def test_bad_bytes_have_a_reason(data, reason):
    with pytest.raises(BadSample) as problem:
        Picture(data).decode(scale=1 / 8)
    assert problem.value.reason == reason


def test_the_builder_and_encode_images_see_the_same_picture(tower, tmp_path):
    clear = noise(0).convert("RGBA")
    clear.putalpha(noise(1).convert("L"))
    originals = {
        "sideways.png": stored_with_orientation(quadrants(), 6, "PNG"),
        "clear.jpg": encoded(clear, "PNG"),  # and under a wrong extension
        "deep.tif": encoded(
            Image.fromarray(np.arange(0, 65536, 256, np.uint16).reshape(16, 16)), "TIFF"
        ),
        "plain.bmp": encoded(noise(2), "BMP"),
    }
    paths = {name: write(tmp_path / "in" / name, data) for name, data in originals.items()}
    vlp("shards", "build", tmp_path / "in", "--out", tmp_path / "out")
    model, samples = library.load(tower), read_samples(tmp_path / "out")
    assert len(samples) == 4
    for sample in samples:
        path = paths[sample["json"]["source"]]
        assert Picture(sample["png"]).is_plain
        for original in (path, Image.open(path)):
            assert torch.equal(model.encode_images(sample["png"]), model.encode_images(original))


@pytest.mark.slow
def test_every_ordinary_format_builds(real_data, tmp_path):
    folder = real_data("formats")
    files = [path for path in folder.rglob("*") if path.is_file()]
    found = vlp("shards", "build", folder, "--out", tmp_path)
    assert (found["samples"], found["rejected"]) == (len(files), 0)
    for sample in read_samples(tmp_path):
        stored = next(sample[kind] for kind in ("jpg", "png", "webp") if kind in sample)
        original = (folder / sample["json"]["source"]).read_bytes()
        assert np.abs(pixels(stored) - pixels(original)).mean() < 5
    first, *turned = (pixels(path.read_bytes()) for path in sorted(folder.glob("exif/Landscape*")))
    assert max(np.abs(first - other).mean() for other in turned) < 6


@given(st.integers(9, 90), st.integers(9, 90), st.sampled_from([(16, 16), (14, 16), (28, 32)]))
def test_the_centre_view_is_torchvisions(width, height, sizes):
    image, (size, side) = noise(0, (width, height)), sizes
    resized = transforms.Resize(side, transforms.InterpolationMode.BICUBIC)(image)
    expected = np.asarray(transforms.CenterCrop(size)(resized))
    assert np.array_equal(CentreView(size, size / side)(Picture(image)), expected)


@pytest.mark.parametrize("area", [(0.08, 1.0), (0.9, 1.0)])
def test_random_boxes_are_distributed_as_torchvisions(area):
    view, image = RandomView(32, area), torch.empty(3, 240, 320)
    ours = np.array([view.box(320, 240, row) for row in rng.uniform(1, range(4000), view.draws)])
    torch.manual_seed(0)
    peer = [
        transforms.RandomResizedCrop.get_params(image, area, (3 / 4, 4 / 3)) for _ in range(4000)
    ]
    theirs = np.array(peer)[:, [1, 0, 3, 2]]
    quantiles = [np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) for boxes in (ours, theirs)]
    assert np.abs(quantiles[0] - quantiles[1]).max() < 9


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_crop_decoded_at_reduced_scale_shows_its_box(orientation):
    x, y = np.meshgrid(np.linspace(0, 255, 640), np.linspace(0, 255, 480))
    upright = Image.fromarray(np.stack([x, y, 0 * x], 2).astype(np.uint8))
    data, view = (
        stored_with_orientation(upright, orientation, "JPEG"),
        RandomView(32, (0.2, 1), True),
    )
    for numbers in rng.uniform(2, range(10), view.draws):
        picture, (left, top, w, h) = Picture(data), view.box(640, 480, numbers)
        found = view(picture, numbers)
        expected = np.asarray(upright.crop((left, top, left + w, top + h)).resize((32, 32)), int)
        assert found.dtype == torch.uint8
        assert max(picture.image.size) <= 160
        assert np.abs(found.numpy() - expected[:, :: -1 if numbers[2] < 0.5 else 1]).max() <= 8


def test_exif_after_a_pngs_pixels_is_applied():
    data = stored_with_orientation(quadrants(), 6, "PNG")
    start = data.index(b"eXIf") - 4
    stop = start + 12 + struct.unpack(">I", data[start : start + 4])[0]
    moved = data[:start] + data[stop:-12] + data[start:stop] + data[-12:]
    assert np.array_equal(pixels(moved), quadrants())


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"keep_rgb": True}]
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_trainings_direct_decoder_gives_pillows_pixels(mode, options):
    data = encoded(noise(0, (37, 21)).convert(mode), **options)
    assert (Picture(data).plain_jpeg() is None) == (mode == "CMYK")
    assert np.array_equal(decoded(Picture(data)), Picture(data).decode())


def test_an_earlier_decoding_does_not_change_a_later_one():
    data = encoded(quadrants((256, 128)), "JPEG")
    picture = Picture(data)
    sizes = [picture.decode(scale).size for scale in (1 / 8, 1, 1 / 4)]
    assert sizes == [(32, 16), (256, 128), (64, 32)]
    # The cache makes all views from one picture, and a run without it makes only one.
    views = FixedViews(CentreView(16), RandomView(16), count=3)
    for index in range(views.count):
        assert torch.equal(views.view(picture, index), views.view(Picture(data), index))
