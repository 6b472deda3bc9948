"""`plait.ray.infer`, on a real Ray."""

import os
import pickle
import re
import shutil
import signal
import sys
from dataclasses import asdict

import numpy as np
import onnx
import pyarrow as pa
import pytest
from pyarrow import parquet

import plait
from plait.ray import _Inference, _TaskInference, infer
from plait.tasks import Classifier, Embedder, Reranker, Tagger
from plait.tasks.batch_job.ray_connection import CLUSTER_SWITCH, local_ray
from tests import manual
from tests.models import model, noise
from tests.tasks.tiny_models import ENTITIES, save_model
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

    monkeypatch.setattr("plait.ray.keep_to_assigned_cores", lambda: None)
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


def test_entities_keep_their_type_where_a_whole_block_has_none(rows, tmp_path):
    import ray.data

    save_model(tmp_path, "bert", "ForTokenClassification", ENTITIES)
    tagger, texts = Tagger(tmp_path, threads=5), ["", " ", "the ferry", "in Oslo", "", ""]
    items = [{"id": number, "body": text} for number, text in enumerate(texts)]
    blocks = ray.data.from_items(items, override_num_blocks=3)
    results = infer(blocks, tagger.stage("body"), batch_size=2, actors=1).materialize()
    assert len({block.schema for block in ray.get(results.to_arrow_refs())}) == 1
    results.write_parquet(tmp_path / "tagged")
    found = parquet.read_table(tmp_path / "tagged").sort_by("id")
    assert found["body"].to_pylist() == texts
    expected = [list(map(asdict, spans)) for spans in tagger(texts)]
    assert any(expected) and found["entities"].to_pylist() == expected


@pytest.mark.parametrize(
    ("task", "columns"), [(Embedder, ["a"]), (Reranker, ["a", "b"]), (Classifier, ["b"])]
)
def test_a_stage_adds_its_columns_within_the_cores_of_its_actor(
    task, columns, tmp_path, monkeypatch
):
    from ray.data import DataContext
    from ray.data.block import BlockAccessor

    save_model(tmp_path, "bert", "ForSequenceClassification", ["score"])
    stage = task(tmp_path, backends=["reference"], threads=5).stage(*columns)
    monkeypatch.setattr("plait.ray.keep_to_assigned_cores", lambda: None)
    monkeypatch.setattr("plait.tasks.base.has_grant", lambda: True)
    monkeypatch.setattr("plait.support.options.allowed_threads", lambda: 1)
    monkeypatch.setattr(DataContext.get_current(), "raise_original_map_exception", False)
    actor, batch = _TaskInference(pickle.dumps(stage)), {"a": ["in", ""], "b": ["the", "ferry"]}
    found = BlockAccessor.for_block(actor(pa.table(batch))).to_numpy()
    assert actor._stage.task.model._origin.options.threads == 1
    for name, column in stage(batch).items():
        np.testing.assert_array_equal(list(found.pop(name)), column)
    assert not found
    with pytest.raises(plait.InputError, match=r"item 0 must be a .*None"):
        actor(pa.table({"a": [None, "in"], "b": [None, "in"]}))


def test_the_manuals_task(rows, tmp_path):
    block, _ = manual.blocks("ray.md")
    (tmp_path / "reviews").mkdir()
    parquet.write_table(pa.table({"body": ["Good", "Bad"]}), tmp_path / "reviews/all.parquet")
    manual.run(re.sub('"(?=reviews|vectors)', f'"{tmp_path}/', block))
    assert parquet.read_table(tmp_path / "vectors").column_names == ["body", "embedding"]


def test_the_manuals_example(rows, tmp_path):
    _, block = manual.blocks("ray.md")
    onnx.save(PRODUCT, tmp_path / "model.onnx")
    (tmp_path / "features").mkdir()
    parquet.write_table(pa.table({"x": list(X)}), tmp_path / "features/all.parquet")
    # Ray is running already, and its workers have another working directory.
    manual.run(re.sub('"(?=features|model|scores)', f'"{tmp_path}/', block))
    assert parquet.read_table(tmp_path / "scores").num_rows == len(X)
