"""Pickles name only what is public, so that they outlast a move of the code."""

import io
import pickle

import onnx
import pytest

import plait
from tests.loading.test_compile_cache import X, product


def names_in(thing):
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    return Reader(io.BytesIO(pickle.dumps(thing))).load(), names


@pytest.mark.parametrize("is_file", [False, True])
def test_a_model_is_plain_data(tmp_path, is_file):
    onnx.save(product(), path := tmp_path / "model.onnx")
    options = {"cache_dir": tmp_path, "pin": {"Relu": "cpu"}, "batch_axes": {"x": 0, "y": 0}}
    loaded = plait.load(path if is_file else product(), **options)
    copy, names = names_in(loaded)
    assert names == {"plait.Model"}
    assert copy._origin == loaded._origin and (copy(X) == loaded(X)).all()


def test_errors_specs_and_reports_go_by_their_public_names():
    loaded = plait.load(product())
    errors = [getattr(plait, name)("why") for name in plait.__all__ if name.endswith("Error")]
    for thing in (*errors, *loaded.inputs, loaded.explain({"x": X}), loaded.profile({"x": X})):
        copy, names = names_in(thing)
        assert {x for x in names if x.startswith("plait")} == {f"plait.{type(thing).__name__}"}
        assert str(copy) == str(thing)
