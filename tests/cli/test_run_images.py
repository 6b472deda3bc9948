import struct
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.cli.text_models import configure
from tests.models import model

RUN = "run model.onnx photos -o out.npz"
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PIXELS = np.random.default_rng(0).integers(0, 256, (37, 50, 3), np.uint8)


def save_model(shape="batch, 3, height, width"):
    onnx.save(model("y = Identity(x)", x=f"float32[{shape}]"), "model.onnx")


def result():
    return dict(np.load("out.npz"))


@pytest.fixture(autouse=True)
def files(plait):
    save_model()
    Path("photos").mkdir()
    Image.fromarray(PIXELS).save("photos/a.png")


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("ViT", {"size": 24}),
        ("ViT", {"size": {"height": 20, "width": 31}, "resample": 1, "do_normalize": False}),
        ("ViT", {"rescale_factor": 0.5, "image_mean": 3.0}),
        ("ConvNext", {"size": 24, "crop_pct": 0.875, "resample": 3, **IMAGENET}),
        ("ConvNext", {"size": {"shortest_edge": 21}, "crop_pct": 0.9, "do_rescale": False}),
        ("ConvNext", {}),
        ("CLIP", {"size": 25, "crop_size": 22}),
        ("CLIP", {"size": 20, "crop_size": {"height": 25, "width": 23}}),
        *[(family, {}) for family in ("Beit", "DeiT", "Bit", "CLIP", "MobileNetV1", "MobileNetV2")],
    ],
)
def test_preparation_agrees_with_transformers(plait, family, config):
    import transformers

    Image.fromarray(PIXELS.transpose(1, 0, 2)).save("photos/b.png")
    configure("preprocessor_config", image_processor_type=f"{family}ImageProcessor", **config)
    plait(RUN)
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**config)
    expected = processor([Image.open(f"photos/{name}.png") for name in "ab"])["pixel_values"]
    np.testing.assert_allclose(result()["y"], expected, rtol=1e-5, atol=1e-5)


def test_the_model_type_stands_in_for_the_processor(plait):
    configure("preprocessor_config", size=16, crop_pct=0.5)
    assert "without an image_processor_type" in plait.error(RUN)
    Path("config.json").write_text('{"model_type": "resnet"}')
    plait(RUN)
    flags = "--resize 32 --crop 16 --resample bicubic --mean 0.5 --std 0.5,0.5,0.5"
    Path("preprocessor_config.json").unlink()
    plait(f"run model.onnx photos -o flags.npz {flags}")
    np.testing.assert_array_equal(result()["y"], np.load("flags.npz")["y"])


def test_modes_and_rotation(plait):
    image, grey = Image.fromarray(PIXELS), PIXELS[..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("photos/b.PNG", exif=exif)
    image.convert("CMYK").save("photos/c.tif")
    Image.fromarray(np.dstack([PIXELS, grey])).save("photos/d.png")
    Image.fromarray(grey).save("photos/e.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("photos/f.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("photos/g.pgm")
    Path("photos/notes.txt").touch()
    assert "Left out 1 file" in plait(f"{RUN} --rescale 1").err
    expected = [PIXELS.transpose(2, 0, 1)] * 4 + [[grey] * 3] * 3
    np.testing.assert_array_equal(result()["y"], expected)


@pytest.mark.parametrize(
    ("bits", "zero_is_black", "pixels"), [(12, 1, "fff400"), (16, 0, "0000ffbf")]
)
def test_a_deep_tiff_goes_by_its_tags(plait, bits, zero_is_black, pixels):
    """White and a dark grey, in a file that Pillow cannot write."""
    strip = bytes.fromhex(pixels)
    tags = {256: 2, 257: 1, 258: bits, 262: zero_is_black, 273: 8, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    Path("a.tif").write_bytes(struct.pack("<4sI4sH", b"II*", 12, strip, 6) + entries + bytes(4))
    plait("run model.onnx a.tif -o out.npz --rescale 1")
    assert result()["y"].tolist() == [[[[255, 64]]] * 3]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("4, 3, 37, 50", PIXELS.transpose(2, 0, 1)),
        ("batch, 37, 50, 3", PIXELS),
        ("1, 1, 37, 50", np.asarray(Image.fromarray(PIXELS).convert("L"))[None]),
    ],
    ids=["fixed batch", "channels last", "grey"],
)
def test_the_model_decides_the_layout(plait, shape, expected):
    save_model(shape)
    plait(f"{RUN} --rescale 1")
    np.testing.assert_array_equal(result()["y"], [expected])


def test_globs_sizes_and_bad_images(plait):
    Path("photos/b.png").write_bytes(Path("photos/a.png").read_bytes()[:900])
    Image.fromarray(PIXELS[:5, :4]).save("photos/c.png")
    run = "run model.onnx photos/c.png photos/[ab].* -o out.parquet --rescale 1"
    assert "'photos/b.png' cannot be read as an image" in plait.error(run)
    plait(f"{run} --resume --skip-errors")
    table = pq.read_table("out.parquet").to_pydict()
    assert table["path"] == ["photos/c.png", "photos/a.png", "photos/b.png"]
    assert list(map(np.shape, table["y"])) == [(3, 5, 4), (3, 37, 50), ()]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (None, "", "--preprocessor"),
        ({"do_pad": True}, "", "do_pad = True, which Plait does not implement"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "", "longest_edge"),
        ({"image_processor_type": "DetrImageProcessor"}, "", "DetrImageProcessor"),
        ({"image_mean": "grey"}, "", "malformed"),
        ({"do_normalize": "false"}, "", 'do_normalize is "false", and must be true or false'),
        ({"size": 9.0}, "", "found [1, 3, 9, 9]"),
        ({}, "--mean 1,2", "one number, or 3"),
        ({}, "--std 0", "not 0"),
        ({}, "--resize big", "a size like"),
        ({}, "--resize 9", "'photos/a.png' is refused by the model"),
    ],
)
def test_refusals(plait, config, flags, message):
    save_model("batch, 3, 224, 224")
    if config is not None:
        configure("preprocessor_config", **config)
    assert message in plait.error(f"{RUN} {flags}")
