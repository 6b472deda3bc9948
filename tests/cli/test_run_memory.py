"""Each step of `plait run` holds a bounded number of bytes, whatever the size of a row."""

import json
import tracemalloc
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from PIL import Image

from plait import Model
from plait.tasks.batch_job import readers, tensor_job, writers
from plait.tasks.batch_job.journal import Journal
from plait.tasks.images import decoding, image_job
from plait.tasks.text import text_job
from tests.cli.text_models import save_embedding, save_tokenizer
from tests.models import model, noise

RNG = np.random.default_rng(0)


@pytest.fixture
def calls(monkeypatch):
    """The shape of the first input in each call of the model."""
    run, shapes = Model.run, []

    def noting(self, feeds, **others):
        shapes.append(feeds[self.inputs[0].name].shape)
        return run(self, feeds, **others)

    monkeypatch.setattr(Model, "run", noting)
    return shapes


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def column(path, name="y"):
    if path.endswith(".npz"):
        return np.load(path)[name].tolist()
    if path.endswith(".parquet"):
        return pq.read_table(path)[name].to_pylist()
    return [json.loads(line)[name] for line in Path(path).read_text().splitlines()]


class TestText:
    TABLE = noise(3, 250)

    @pytest.fixture(autouse=True)
    def files(self, plait):
        save_tokenizer("abc", "a")
        save_embedding(self.TABLE)

    def test_large_results_make_small_batches_and_windows(self, plait, monkeypatch, calls):
        append, saved = Journal.append, []
        monkeypatch.setattr(Journal, "append", lambda *a: saved.append(len(a[1])) or append(*a))
        monkeypatch.setattr(text_job, "BATCH_BYTES", 8_000)
        monkeypatch.setattr(text_job, "WINDOW_BYTES", 20_000)
        ids = RNG.integers(0, 3, (40, 4))
        Path("in.txt").write_text("\n".join(" ".join("abc"[i] for i in row) for row in ids))
        plait("run model.onnx in.txt -o out.npz")
        assert max(calls) == (2, 4) and max(saved) <= 5
        assert column("out.npz") == self.TABLE[ids].tolist()

    def test_one_long_row_does_not_multiply_the_output(self, plait, monkeypatch):
        lines = ["b"] * 300 + ["c " * 5000]
        Path("in.txt").write_text("\n".join(lines))
        run = "run model.onnx in.txt --max-length 4 --pool cls"
        plait(f"{run} -o out.npz")
        assert column("out.npz", "text") == lines
        assert Path("out.npz").stat().st_size < 500_000
        assert zipfile.ZipFile("out.npz").getinfo("y.npy").compress_type == zipfile.ZIP_STORED

        monkeypatch.setattr(writers, "REFUSED_PADDING", (10**7, 100))
        assert "write a .parquet or .jsonl file" in plait(f"{run} -o big.npz", status=1).err
        Path("big.npz.partial").rename("big.parquet.partial")
        assert "Resuming after 301 rows" in plait(f"{run} -o big.parquet --resume").err

    def test_row_groups_follow_the_bytes_of_each_row(self, plait, monkeypatch):
        monkeypatch.setattr(writers, "GROUP_BYTES", 50_000)
        Path("in.txt").write_text(("a " * 60 + "\n") * 4 + "b\n" * 200)
        plait("run model.onnx in.txt -o out.parquet")
        metadata = pq.read_metadata("out.parquet")
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        assert max(group.total_byte_size for group in groups) < 100_000
        assert column("out.parquet", "tokens") == [60] * 4 + [1] * 200

    def test_an_endless_line_is_a_bad_row(self, plait, monkeypatch):
        monkeypatch.setattr(readers, "LONGEST_TEXT", 100)
        Path("in.txt").write_text("a\n" + "b " * 10**6 + "\nc")
        plait("run model.onnx in.txt --skip-errors -o out.jsonl")
        assert column("out.jsonl", "text") == ["a", "", "c"]
        assert "line 2 has more than" in column("out.jsonl", "error")[1]

    def test_a_row_that_the_model_has_no_memory_for_is_a_bad_row(self, plait, monkeypatch):
        monkeypatch.setenv("PLAIT_MEMORY_GB", "0.01")
        Path("in.txt").write_text("a\n" + "b " * 20_000)
        assert "line 2 is refused by the model: out of memory" in plait.error(
            "run model.onnx in.txt -o out.npz"
        )


class TestImages:
    RUN = "run model.onnx a.png -o out.npz --overwrite --rescale 1"

    @pytest.fixture(autouse=True)
    def files(self, plait):
        onnx.save(model("y = Identity(x)", x="float32[batch, height, width, 3]"), "model.onnx")

    @pytest.fixture
    def areas(self, monkeypatch):
        """Of each image that is resized or converted from another."""
        found = []

        def noting(method):
            def noted(*arguments):
                result = method(*arguments)
                found.append(result.width * result.height)
                return result

            return noted

        monkeypatch.setattr(decoding, "LARGE", 2000)
        for name in "resize", "convert":
            monkeypatch.setattr(Image.Image, name, noting(getattr(Image.Image, name)))
        return found

    @staticmethod
    def save(height, width, name="a.png"):
        image = Image.fromarray(RNG.integers(0, 256, (height, width, 3), np.uint8))
        image.save(name)
        return image

    @pytest.mark.parametrize("resample", ["bilinear", "bicubic", "lanczos", "nearest"])
    @pytest.mark.parametrize(("height", "width", "crop"), [(1, 301, 24), (403, 7, 28), (5, 90, 40)])
    def test_only_what_the_crop_keeps_is_enlarged(
        self, plait, areas, resample, height, width, crop
    ):
        image, short = self.save(height, width), min(height, width)
        plait(f"{self.RUN} --resize 32 --crop {crop} --resample {resample}")
        assert max(areas) <= crop**2
        size = 32 * width // short, 32 * height // short
        left, top = ((side - crop) // 2 for side in size)
        whole = image.resize(size, Image.Resampling[resample.upper()])
        errors = abs(np.load("out.npz")["y"][0] - whole.crop((left, top, left + crop, top + crop)))
        assert errors.max() <= 1 and errors.mean() < 0.01

    @pytest.mark.parametrize("mode", ["RGBA", "P", "LA", "1", "L"])
    def test_a_large_image_is_not_converted_whole(self, plait, areas, mode):
        self.save(130, 70).convert(mode).save("a.png")
        areas.clear()
        plait(f"{self.RUN} --resize 20x30 --resample bicubic")
        assert max(areas) <= 600
        expected = Image.open("a.png").convert("RGB").resize((30, 20))
        np.testing.assert_array_equal(np.load("out.npz")["y"][0], expected)

    @pytest.mark.parametrize(
        ("size", "flags", "message"),
        [
            ((8000, 1), "--resize 256", "would become 2,048,000 × 256: pass --crop"),
            ((1_000_001, 1), "--resize 8x8", "a side may have at most"),
            ((4000, 4000), "--resize 8", "is too large: 4000 × 4000 pixels would take"),
        ],
    )
    def test_what_cannot_fit_is_a_bad_row(self, plait, monkeypatch, size, flags, message):
        monkeypatch.setenv("PLAIT_MEMORY_GB", "0.02")
        Image.new("1", size).save("a.png")
        assert message in plait.error(f"{self.RUN} {flags}")

    def test_batches_count_inputs_and_outputs(self, plait, monkeypatch, calls):
        monkeypatch.setattr(image_job, "BATCH_BYTES", 5000)
        monkeypatch.setattr(image_job, "PARALLEL_PIXELS", 99)
        saved = [self.save(side, side, f"{n}.png") for n, side in enumerate([10] * 5 + [2] * 3)]
        plait("run model.onnx *.png -o out.parquet --rescale 1")
        assert [shape[0] for shape in calls] == [2, 2, 1, 3]
        assert column("out.parquet") == [np.asarray(image).tolist() for image in saved]


class TestTensors:
    X = noise(50, 3, 4)

    @pytest.fixture(autouse=True)
    def files(self, plait, monkeypatch):
        monkeypatch.setattr(tensor_job, "PART_BYTES", 2000)

    @pytest.mark.parametrize(
        ("save", "name", "output"),
        [
            (np.save, "x.npy", "out.npz"),
            (lambda path, x: np.save(path, np.asfortranarray(x, ">f8")), "x.npy", "out.jsonl"),
            (np.savez_compressed, "x.npz", "out.parquet"),
            (lambda path, x: np.savez_compressed(path, np.asfortranarray(x)), "x.npz", "out.npz"),
        ],
    )
    def test_a_proven_batch_streams(self, plait, calls, save, name, output):
        onnx.save(model("y = Neg(x)", x="float32[batch, 3, 4]"), "model.onnx")
        save(name, self.X)
        assert "Wrote 50 rows" in plait(f"run model.onnx {name} -o {output}").err
        assert max(calls)[0] < 20
        assert (column(output), column(output, "row")) == ((-self.X).tolist(), list(range(50)))
        assert not list(Path().glob("*.partial"))

    def test_the_batch_may_be_another_axis_and_an_input_may_have_none(self, plait, calls):
        inputs = {"x": "float32[n, batch, 4]", "w": "float32[4, 2]"}
        onnx.save(model("y = ReduceSum(x @ w, [0], keepdims=0)", **inputs), "model.onnx")
        np.savez("x.npz", x=self.X.transpose(1, 0, 2).copy(), w=(w := noise(4, 2)))
        plait(
            "run model.onnx x.npz -o out.npz --batch-axes x=1 --batch-axes w=none --batch-axes y=0"
        )
        assert len(calls) > 1
        np.testing.assert_allclose(column("out.npz"), (self.X @ w).sum(1), atol=1e-5)

    def test_memory_does_not_grow_with_the_file(self, plait, monkeypatch):
        monkeypatch.setattr(tensor_job, "PART_BYTES", 1 << 20)
        monkeypatch.setenv("PLAIT_MEMORY_GB", "0.01")
        onnx.save(model("y = Neg(x)", x="float32[batch, 1000]"), "model.onnx")
        np.save("x.npy", np.ones((6000, 1000), np.float32))
        plait("run model.onnx x.npy -o first.npz")
        with allocating_under(10**7):
            plait("run model.onnx x.npy -o out.npz")
        assert np.load("out.npz")["y"].sum() == -6e6

    def test_rows_that_depend_on_each_other_must_fit_at_once(self, plait, monkeypatch, calls):
        onnx.save(model("y = Softmax(x, axis=0)", x="float32[batch, 4]"), "model.onnx")
        np.savez_compressed("x.npz", np.zeros((200_000, 4), np.float32))
        plait("run model.onnx x.npz -o out.npz")
        assert calls == [(200_000, 4)]
        monkeypatch.setenv("PLAIT_MEMORY_GB", "0.005")
        message = plait.error("run model.onnx x.npz -o other.npz")
        assert "in one call" in message and "would take 6.4 MB" in message

    def test_damage_in_a_late_part_leaves_no_output(self, plait):
        onnx.save(model("y = Neg(x)", x="float32[batch, 3, 4]"), "model.onnx")
        np.savez("x.npz", x := noise(500, 3, 4))
        Path("x.npz").write_bytes(Path("x.npz").read_bytes().replace(x[-1].tobytes(), bytes(48)))
        assert "damaged" in plait.error("run model.onnx x.npz -o out.jsonl")
        assert not list(Path().glob("out*"))


@pytest.mark.parametrize("shape", [(2, 50), (2, 7, 3), (2, 2, 30), (1, 3, 0)])
def test_a_large_row_becomes_json_in_pieces(plait, monkeypatch, shape):
    listed, sizes = writers.as_json_value, []
    monkeypatch.setattr(writers, "JSON_ELEMENTS", 8)
    monkeypatch.setattr(writers, "as_json_value", lambda x: sizes.append(x.size) or listed(x))
    onnx.save(model("y = Neg(x)", x=f"float32{list(shape)}"), "model.onnx")
    np.save("x.npy", x := noise(*shape))
    plait("run model.onnx x.npy -o out.jsonl")
    assert column("out.jsonl") == (-x).tolist() and max(sizes) <= 8
