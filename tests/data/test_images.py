"""`plait.data.resize` gives Pillow's own pixels."""

import io
from importlib.metadata import distribution

import numpy as np
import pytest
from PIL import Image

from plait.backends.cpu.target import host_targets
from plait.data import from_items, image_passes, images, resize
from plait.tasks.images import decoding
from plait.tasks.images.preprocessing import Preparation, Resample

FILTERS = [Image.Resampling[name.name] for name in Resample]
PHOTOGRAPHS = [
    ("scikit-learn", "sklearn/datasets/images/china.jpg"),
    ("scikit-learn", "sklearn/datasets/images/flower.jpg"),
    ("matplotlib", "matplotlib/mpl-data/sample_data/grace_hopper.jpg"),
]


def photograph(package, path):
    return Image.open(distribution(package).locate_file(path))


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    calls, part = [], image_passes.resized_part
    monkeypatch.setattr(images, "COMPILE_AFTER", 0)
    monkeypatch.setattr(
        image_passes, "resized_part", lambda *given: calls.append(1) or part(*given)
    )
    return calls


def assert_same(image, size, resample, crop=None):
    found, expected = resize(image, size, resample, crop), image.resize(size, resample).crop(crop)
    assert (found.mode, found.size, found.info) == (expected.mode, expected.size, expected.info)
    assert found.tobytes() == expected.tobytes(), (image.size, size, resample, crop)


@pytest.mark.parametrize("resample", FILTERS)
@pytest.mark.parametrize("source", PHOTOGRAPHS)
def test_photographs(source, resample, kernel_calls):
    image = photograph(*source)
    for size in (224, 224), (901, 703), (700, 100), (image.width, 99), (99, image.height), (1, 1):
        assert_same(image, size, resample)
    assert_same(image, (383, 256), resample, (79, 16, 303, 240))
    assert len(kernel_calls) == (0 if resample == Image.Resampling.NEAREST else 7)


@pytest.mark.parametrize("target", [each.name for each in host_targets()])
def test_awkward_sizes_and_crops_of_black_and_white(monkeypatch, target):
    monkeypatch.setenv("PLAIT_CPU_TARGET", target)
    monkeypatch.setattr(image_passes, "_BAND", 3000)
    rng = np.random.default_rng(0)
    for case in range(600):
        height, width, *size = (int(2 ** rng.uniform(low, 8.2)) for low in (3.5, 3.5, 0, 0))
        image = Image.fromarray(rng.integers(0, 2, (height, width, 3), np.uint8) * 255)
        xs, ys = (sorted(rng.integers(-5, side + 5, 2).tolist()) for side in size)
        crop = (xs[0], ys[0], xs[1], ys[1]) if rng.integers(2) else None
        assert_same(image, tuple(size), FILTERS[case % len(FILTERS)], crop)


@pytest.mark.parametrize("crop", [(3.5, 2.5, 27.5, 26.5), (-1.4, 0.6, 31.0, 35.5)])
def test_a_crop_is_rounded_as_by_pillow(crop, kernel_calls):
    assert_same(photograph(*PHOTOGRAPHS[0]), (31, 29), Image.Resampling.BICUBIC, crop)
    assert kernel_calls


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "CMYK", "F"])
def test_other_modes(mode):
    assert_same(photograph(*PHOTOGRAPHS[0]).convert(mode), (50, 40), Image.Resampling.BICUBIC)


def test_a_few_images_compile_nothing(monkeypatch, kernel_calls):
    monkeypatch.setattr(images, "_pixels_seen", 0)
    monkeypatch.setattr(images, "COMPILE_AFTER", 25_000)
    for expected in 0, 0, 1:
        resize(Image.new("RGB", (100, 100)), (10, 10))
        assert len(kernel_calls) == expected


@pytest.mark.parametrize(("size", "resample"), [((0, 5), 2), ((5, -1), 2), ((5, 5), 99)])
def test_bad_arguments_get_pillows_errors(size, resample):
    with pytest.raises(ValueError, match=r"must be > 0|Unknown resampling filter"):
        resize(Image.new("RGB", (32, 32)), size, resample)


def test_threads():
    image = photograph(*PHOTOGRAPHS[1]).copy()
    sizes = [(side, 300 - side) for side in range(100, 140)]
    found = from_items(sizes).map(lambda size: resize(image, size).tobytes(), parallelism=4)
    assert list(found) == [image.resize(size).tobytes() for size in sizes]


@pytest.mark.parametrize(
    ("mode", "orientation", "is_progressive"), [("RGB", 6, False), ("CMYK", 1, True)]
)
def test_a_task_prepares_the_same(monkeypatch, kernel_calls, mode, orientation, is_progressive):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    photograph(*PHOTOGRAPHS[0]).convert(mode).save(
        file, "JPEG", exif=exif, progressive=is_progressive
    )
    preparation = Preparation(256, Resample.BICUBIC, (224, 300))
    found = decoding.prepared(Image.open(file), "RGB", preparation)
    monkeypatch.setattr(images, "COMPILE_AFTER", np.inf)
    np.testing.assert_array_equal(found, decoding.prepared(Image.open(file), "RGB", preparation))
    assert len(kernel_calls) == 1
