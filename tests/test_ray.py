"""`plait.ray.infer`, on a real Ray."""

import os
import re
import shutil
import signal
import sys

import numpy as np
import onnx
import pyarrow as pa
import pytest
from pyarrow import parquet

import plait
from plait.ray import _Inference, infer
from plait.tasks.batch_job.ray_connection import CLUSTER_SWITCH, local_ray
from tests import manual
from tests.models import model, noise
from tests.tflite_models import counter

X, W = noise(60, 4), noise(4, 3)
PRODUCT = model("y = MatMul(x, w)", x="float32[batch, 4]", w=W)


@pytest.fixture(scope="module", autouse=True)
def _loopback():
    """Whichever test imports Ray first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CLUSTER_SWITCH, "0")
        yield


@pytest.fixture(scope="module")
def rows():
    """Ray is told of two CPUs, whatever the machine has."""
    with local_ray(cpus=2):
        import ray.data

        yield ray.data.from_items(
            [{"id": number, "x": x} for number, x in enumerate(X)], override_num_blocks=6
        )


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """Gives the process and the threads of each load in an actor. One may be told to die."""
    log, fuse = tmp_path / "loads", tmp_path / "fuse"

    class Watched:
        def __init__(self, parcel):
            self.inference = plait.ray._Inference(parcel)  # The actor's own, which is not patched.
            obtain = plait.loading.model_source.ModelSource.obtain

            def logged(origin):
                with log.open("a") as file:
                    print(os.getpid(), origin.options.threads, file=file)
                return obtain(origin)

            plait.loading.model_source.ModelSource.obtain = logged

        def __call__(self, batch):
            results = self.inference(batch)
            if fuse.exists() and 30 in batch["id"].to_pylist():
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return results

    monkeypatch.setattr("plait.ray._Inference", Watched)
    return lambda: [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


def assert_products(results):
    found = sorted(results.take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in found] == list(range(len(X)))
    assert list(found[0]) == ["id", "y"]
    np.testing.assert_allclose([row["y"] for row in found], X @ W, atol=1e-5)


def test_a_model_loads_once_with_the_cores_of_its_actor(rows, loads):
    assert_products(infer(rows, plait.load(PRODUCT, threads=5), batch_size=7, cores=2))
    assert [threads for _, threads in loads()] == [2]


def test_no_row_is_lost_or_doubled_when_an_actor_is_killed(rows, loads, tmp_path):
    (tmp_path / "fuse").touch()
    assert_products(infer(rows, PRODUCT, batch_size=5, actors=1))
    (killed, threads), (replacement, threads_again) = loads()
    assert killed != replacement
    assert threads == threads_again == 1


def test_files_reach_actors_that_cannot_see_them(rows, tmp_path):
    path = tmp_path / "driver" / "model.onnx"
    path.parent.mkdir()
    source = onnx.load_from_string(PRODUCT.SerializeToString())
    onnx.save(source, path, save_as_external_data=True, location="weights", size_threshold=0)
    results = infer(rows, path, cache_dir=False)
    shutil.rmtree(path.parent)
    assert_products(results)


def test_the_defaults_leave_a_core_to_read_with_and_other_columns_as_they_are(rows, tmp_path):
    import ray.data

    notes = [None, *range(2**60 + 1, 2**60 + len(X))]
    parquet.write_table(pa.table({"note": notes, "x": X.tolist()}), tmp_path / "rows.parquet")
    results = infer(ray.data.read_parquet(tmp_path / "rows.parquet"), PRODUCT)
    found = {row["note"]: row["y"] for row in results.take_all()}
    np.testing.assert_allclose([found[note] for note in notes], X @ W, atol=1e-5)


def test_an_actors_error_is_a_plait_error(rows):
    with pytest.raises(plait.InputError, match="input 'z' has no column"):
        infer(rows, model("y = Relu(z)", z="float32[batch, 4]")).take_all()
    assert not rows.context.raise_original_map_exception


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("y = ReduceSum(x)", {}, r"'y' must have a row for each input row, .* \(1, 1\) for 2"),
        ("y = Transpose(x)", {}, "'y' must have a row .* has its batch on axis 1"),
        ("y = Relu(x)", {"y": [1, 2]}, "output 'y' would overwrite a column"),
        ("y = Relu(x)", {"x": [[1.0, 2.0], None]}, "column 'x' has missing values"),
        ("y = Relu(x)", {"x": [[1.0, 2.0], [3.0, None]]}, "column 'x' has missing values"),
        ("y = Relu(x)", {"x": [[1.0, 2.0], [3.0]]}, r"one shape, found \(1,\) and \(2,\)"),
    ],
)
def test_batches_that_do_not_fit(text, columns, message, monkeypatch):
    from ray.data import DataContext

    monkeypatch.setattr("plait.ray._keep_to_assigned_cores", lambda: None)
    monkeypatch.setattr(DataContext.get_current(), "raise_original_map_exception", False)
    parcel = plait.ray._Parcel.of(plait.ray._origin(model(text, x="float32[batch, 2]"), {}))
    with pytest.raises(plait.PlaitError, match=message):
        _Inference(parcel)(pa.table({"x": [[1.0, 2.0], [3.0, 4.0]]} | columns))


def test_mistakes_are_found_before_anything_runs(rows, tmp_path):
    for source, options, message in [
        (PRODUCT, {"cores": 0.5}, "cores must be a whole number"),
        (PRODUCT, {"threads": 2}, "pass cores instead"),
        (plait.load(PRODUCT), {"strict": True}, "already loaded"),
        (tmp_path / "absent.onnx", {}, "absent.onnx"),
    ]:
        with pytest.raises(plait.PlaitError, match=message):
            infer(rows, source, **options)


def test_without_ray_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.data", None)
    with pytest.raises(plait.BackendError, match=r'pip install "ray\[data\]"'):
        infer(None, PRODUCT)


def test_a_stateful_model_is_refused(rows):
    with pytest.raises(plait.UnsupportedError, match="stateful"):
        infer(rows, plait.load(counter()))
    with pytest.raises(plait.UnsupportedError, match="stateful"):
        infer(rows, counter(), actors=1).take_all()


def test_the_manuals_example(rows, tmp_path):
    (block,) = manual.blocks("ray.md")
    onnx.save(PRODUCT, tmp_path / "model.onnx")
    (tmp_path / "features").mkdir()
    parquet.write_table(pa.table({"x": list(X)}), tmp_path / "features/all.parquet")
    # Ray is running already, and its workers have another working directory.
    manual.run(re.sub('"(?=features|model|scores)', f'"{tmp_path}/', block))
    assert parquet.read_table(tmp_path / "scores").num_rows == len(X)
