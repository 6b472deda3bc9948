"""Calls that depart from a model's declared interface, against NumPy."""

import gc
import weakref

import numpy as np
import onnx
import pytest
from onnx import helper

import plait
import plait.ort
from plait.compiler import pipeline
from tests.models import model, noise

A, B = noise(256, 256, seed=1), noise(256, 256, seed=2)


@pytest.fixture
def compiled(monkeypatch):
    """The modules that have been compiled."""
    modules, real = [], pipeline.compile_module
    monkeypatch.setattr(pipeline, "compile_module", lambda m, o: modules.append(m) or real(m, o))
    return modules


def joined():
    inputs = dict.fromkeys("abc", "float32[n]")
    return model("y = Concat(a, b, c, axis=0)", **inputs)


def with_default():
    proto = model("y = x * gain", x="float32[n, 2]", gain=np.float32([2]))
    proto.graph.input.append(helper.make_tensor_value_info("gain", onnx.TensorProto.FLOAT, ["k"]))
    return proto


def two_heads():
    text = "y0 = Relu(x @ A)\ny1 = y0 @ B\ny2 = Neg(y1)"
    return model(text, x="float32[n, 256]", A=A, B=B)


def test_names_are_parted_only_as_far_as_calls_have_needed(compiled):
    loaded = plait.load(joined(), cache_dir=False)
    for sizes, count in [((2, 2, 2), 1), ((2, 3, 3), 2), ((5, 1, 1), 2), ((2, 2, 3), 3)]:
        arrays = [noise(size, seed=size) for size in sizes]
        assert (loaded(*arrays) == np.concatenate(arrays)).all() and len(compiled) == count
    for sizes in (1, 2, 1), (1, 2, 3), (0, 4, 4):
        arrays = [noise(size, seed=size) for size in sizes]
        assert (loaded(*arrays) == np.concatenate(arrays)).all() and len(compiled) == 3
    assert [spec.shape for spec in loaded.inputs] == [("n",)] * 3
    assert loaded._fitting(dict.fromkeys("abc", noise(2))).program is loaded._open()


def test_one_name_for_all_the_axes_of_an_image():
    loaded = plait.load(model("y = ReduceSum(x, [2], keepdims=0)", x="float32[any, any, any]"))
    for shape in (3, 3, 3), (2, 3, 5):
        np.testing.assert_allclose(loaded(x := noise(*shape)), x.sum(2), atol=1e-5)


def test_names_that_the_operators_refute_are_parted_at_load():
    text = "y = Concat(Concat(a, [[1.0]], axis=0), b, axis=1)"
    loaded = plait.load(model(text, a="float32[n, 1]", b="float32[n, 1]"))
    assert loaded([[5.0]], [[6.0], [7.0]]).tolist() == [[5, 6], [1, 7]]


def test_what_the_operators_cannot_compute_is_refused(compiled):
    loaded = plait.load(model("y = a + b", a="float32[n, 2]", b="float32[n, 2]"), cache_dir=False)
    with pytest.raises(plait.InputError, match="axis 1 must be 2"):
        loaded(noise(3, 2), noise(4, 5))
    assert len(compiled) == 1
    with pytest.raises(plait.InputError, match=r"n is 3 in input 'a'.*cannot broadcast 3 with 4"):
        loaded(noise(3, 2), noise(4, 2))
    assert (loaded(a := noise(3, 2), b := noise(1, 2)) == a + b).all()


def test_a_default_can_be_fed():
    loaded, x = plait.load(with_default()), noise(3, 2)
    assert [spec.name for spec in loaded.inputs] == ["x"]
    assert [(spec.name, spec.shape) for spec in loaded.inputs_with_defaults] == [("gain", ("k",))]
    assert (loaded(x, gain=[3.0, 5.0]) == x * np.float32([3, 5])).all()
    assert (loaded(x) == x * 2).all()
    with pytest.raises(plait.InputError, match="input 'x' is missing"):
        loaded(gain=[3.0])


def test_the_weights_of_an_old_file_are_no_inputs():
    (proto := with_default()).ir_version = 3
    with pytest.raises(plait.InputError, match="there is no input 'gain'"):
        plait.load(proto)(noise(3, 2), gain=[3.0])


def test_only_outputs_that_save_real_work_get_a_program(compiled):
    loaded, x = plait.load(two_heads(), cache_dir=False), noise(3, 256)
    hidden = np.maximum(x @ A, 0)
    results = loaded.run({"x": x}, outputs=["y1", "y0"])
    assert list(results) == ["y1", "y0"] and len(compiled) == 1
    np.testing.assert_allclose(results["y1"], hidden @ B, atol=1e-2)
    loaded.warmup({"x": x}, outputs=["y0"])
    assert [module.output_names for module in compiled[1:]] == [("y0",)]
    np.testing.assert_allclose(loaded.run({"x": x}, outputs="y0")["y0"], hidden, atol=1e-4)
    assert len(compiled) == 2


def test_a_promised_batch_holds_for_some_of_the_outputs():
    proto = model("y0 = x @ A\ny1 = Tile(y0, [1, 4096])", x="float32[1, 256]", A=A)
    loaded = plait.load(proto, batch_axes={"x": 0, "y0": 0, "y1": 0})
    results = loaded.run({"x": (x := noise(3, 256))}, outputs="y0")
    np.testing.assert_allclose(results["y0"], x @ A, atol=1e-4)
    assert len(loaded._programs().programs()) == 2


def test_some_of_the_outputs_take_any_batch_that_all_do():
    text = "y0 = Neg(c)\ny1 = Tile(x @ A, [1, 4096])"
    loaded = plait.load(model(text, c="float32[5]", x="float32[1, 256]", A=A), backends="reference")
    results = loaded.run({"c": (c := noise(5)), "x": noise(3, 256)}, outputs="y0")
    assert (results["y0"] == -c).all()


def test_a_program_that_is_evicted_is_freed(monkeypatch):
    monkeypatch.setattr("plait.loading.variants._KEPT", 1)
    text = "y0 = x @ A\ny1 = x @ B"
    loaded = plait.load(model(text, x="float32[n, 256]", A=A, B=B), backends="reference")
    feeds, programs = {"x": (x := noise(3, 256))}, []
    for name, weights in ("y0", A), ("y1", B), ("y0", A):
        for _ in range(2):
            np.testing.assert_allclose(
                loaded.run(feeds, outputs=name)[name], x @ weights, atol=1e-4
            )
        programs.append(weakref.ref(loaded._programs().programs()[1]))
    gc.collect()
    assert [program() is None for program in programs] == [True, True, False]


def test_a_file_that_is_gone(tmp_path):
    for name, proto in ("heads", two_heads()), ("default", with_default()):
        onnx.save(proto, tmp_path / name)
    heads, default = (plait.load(tmp_path / x, cache_dir=False) for x in ("heads", "default"))
    for path in tmp_path.iterdir():
        path.unlink()
    results = heads.run({"x": (x := noise(3, 256))}, outputs="y0")
    np.testing.assert_allclose(results["y0"], np.maximum(x @ A, 0), atol=1e-4)
    with pytest.raises(plait.ModelError, match=r"'gain' is compiled in. That needs another"):
        default(noise(3, 2), gain=[3.0])


def test_variants_are_cached_apart(tmp_path, compiled):
    x = noise(3, 2)
    for _ in range(2):
        loaded = plait.load(with_default(), cache_dir=tmp_path)
        assert (loaded(x, gain=[4.0]) == x * 4).all() and (loaded(x) == x * 2).all()
    assert len(compiled) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_reports_and_workers_follow(workers):
    feeds, seen = {"a": noise(1), "b": noise(2), "c": noise(2)}, {}
    with plait.load(joined(), workers=workers) as loaded:
        assert loaded.explain(feeds).to_dict()["clusters"]
        loaded.profile(feeds, on_tensor=seen.__setitem__)
        assert (seen["y"] == loaded(**feeds)).all() and seen["y"].shape == (5,)
        routines = [program.routine for program in loaded._programs().programs()]
    assert len(routines) == 2
    assert not workers or not any(post.process for each in routines for post in each._posts)


def test_a_session_has_them_all():
    session, x = plait.ort.InferenceSession(with_default().SerializeToString()), noise(3, 2)
    (gain,) = session.get_overridable_initializers()
    assert (gain.name, gain.type, gain.shape) == ("gain", "tensor(float)", ["k"])
    assert (session.run(None, {"x": x, "gain": np.float32([5])})[0] == x * 5).all()

    options = plait.ort.SessionOptions()
    options.add_initializer("A", plait.ort.OrtValue.ortvalue_from_numpy(weights := B.copy()))
    session, x = plait.ort.InferenceSession(two_heads().SerializeToString(), options), noise(3, 256)
    weights[...] = 0
    np.testing.assert_allclose(session.run(["y0"], {"x": x})[0], np.maximum(x @ B, 0), atol=1e-4)
