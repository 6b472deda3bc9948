"""Where a test takes `ort`, it runs on the real package too, which keeps its claims true."""

import json
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import plait.ort
from benchmarks import exports, inputs
from plait import InputError, PlaitError, UnsupportedError
from plait.ort import loading
from tests.models import assert_agree, model, noise

X = noise(3, 2)
W = np.array([1, 2], np.float32)
TEXT = """
    <ir_version: 10, opset_import: ["" : 21], producer_name: "tests", doc_string: "two outputs",
     metadata_props: ["character" : "a b"]>
    pair (float[n, ?] x, float k) => (float[n, 2] y, float[n, ?] z) <float[2] w = {1, 2}> {
        y = Add (x, w)
        z = Mul (x, k)
    }
"""
FEEDS = {"x": X, "k": np.array(3, np.float32)}


def content(text=TEXT):
    return onnx.parser.parse_model(text).SerializeToString()


@pytest.fixture(params=[plait.ort, onnxruntime], ids=["plait", "real"])
def ort(request):
    return request.param


@pytest.fixture
def session(ort):
    return ort.InferenceSession(content())


@pytest.fixture
def errors(ort):
    return ort.capi.onnxruntime_pybind11_state


def test_outputs_are_chosen_by_name(session):
    for every in (None, []):
        assert_agree(session.run(every, FEEDS), [X + W, X * 3])
    assert_agree(session.run(["z", "y"], FEEDS), [X * 3, X + W])
    assert_agree(session.run(output_names=("z",), input_feed=FEEDS), [X * 3])


def test_lists_and_values_are_inputs(ort, session):
    for x in (X.tolist(), ort.OrtValue.ortvalue_from_numpy(X), np.asfortranarray(X)):
        assert_agree(session.run(["y"], FEEDS | {"x": x}), [X + W])


@pytest.mark.filterwarnings("ignore:.*slow reference backend")
def test_values_that_dlpack_cannot_carry_are_inputs(ort):
    header, boxes = '<ir_version: 10, opset_import: ["" : 21]>', "string[3, 2] h, seq(float[]) s"
    pack = f"pack (float[3, 2] x) => ({boxes}) {{ h = Cast<to = 8>(x) s = SequenceConstruct(x) }}"
    count = f"count ({boxes}) => (int64 m, int64 n) {{ m = Size(h) n = SequenceLength(s) }}"
    packer, counter = (ort.InferenceSession(content(header + text)) for text in (pack, count))
    h, s = packer.run_with_ort_values(None, {"x": ort.OrtValue.from_dlpack(X.copy().__dlpack__())})
    assert (h.element_type(), s.element_type()) == (8, 1)
    assert counter.run(None, {"h": h, "s": s}) == [6, 1]


def test_an_output_that_is_listed_twice_comes_twice(ort):
    session = ort.InferenceSession(content(TEXT.replace("?] z)", "?] z, float[n, 2] y)")))
    assert [each.name for each in session.get_outputs()] == ["y", "z", "y"]
    assert_agree(session.run(None, FEEDS), [X + W, X * 3, X + W])


def test_errors_have_the_same_names(ort, session, errors, tmp_path):
    with pytest.raises(ValueError, match="'k'"):
        session.run(None, {"x": X})
    with pytest.raises(errors.InvalidArgument, match="nothing"):
        session.run(["nothing"], FEEDS)
    with pytest.raises(errors.InvalidArgument, match="rank"):
        session.run(None, FEEDS | {"x": X[0]})
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"not a model")


def test_the_description_is_the_file_s(session):
    session.get_inputs()[0].shape[0] = 1
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("x", "tensor(float)", ["n", None]),
        ("k", "tensor(float)", []),
    ]
    assert [each.shape for each in session.get_outputs()] == [["n", 2], ["n", None]]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.description) == (
        "tests",
        "pair",
        "two outputs",
    )
    assert (meta.custom_metadata_map, meta.version) == ({"character": "a b"}, 2**63 - 1)


def test_an_output_s_sizes_are_inferred(ort):
    text = """
        <ir_version: 10, opset_import: ["" : 21]>
        vague (float[n, 3] x) => (float[?, ?] y, float[rows, columns] z) { y = Neg(x) z = Abs(x) }
    """
    outputs = ort.InferenceSession(content(text)).get_outputs()
    assert [each.shape for each in outputs] == [["n", 3], ["rows", 3]]


def test_the_private_names_that_libraries_read(ort, session):
    assert (session._model_path, session._model_bytes) == (None, content())
    assert session._providers == session.get_providers()
    assert session._provider_options == session.get_provider_options()
    assert [each.name for each in session._inputs_meta + session._outputs_meta] == [*"xkyz"]
    assert session._model_meta.graph_name == "pair"
    assert ort.capi._pybind_state.SessionOptions is type(session._sess_options)


def test_a_profile_has_each_call_and_its_nodes(ort, session, tmp_path):
    assert session.end_profiling() == ""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "calls")
    session = ort.InferenceSession(content(), options)
    for _ in range(2):
        assert_agree(session.run(None, FEEDS), [X + W, X * 3])
    path = Path(session.end_profiling())
    events = json.loads(path.read_text())
    first, second = (event for event in events if event["name"] == "model_run")
    nodes = [event for event in events if event["cat"] == "Node"]
    assert first["ts"] <= nodes[0]["ts"] < second["ts"] <= nodes[-1]["ts"]
    assert {node["args"]["provider"] for node in nodes} == {"CPUExecutionProvider"}
    assert list(tmp_path.glob("calls_*.json")) == [path]
    path.unlink()
    ort.InferenceSession(content(), options).run(None, FEEDS)
    (unended,) = tmp_path.iterdir()
    assert "model_run" in unended.read_text()


def test_the_optimised_file_has_the_options_edits(ort, tmp_path):
    options, weight = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-W)
    options.optimized_model_filepath = str(tmp_path / "m.onnx")
    options.add_free_dimension_override_by_name("n", 3)
    options.add_external_initializers(["w"], [weight])
    source = onnx.parser.parse_model(TEXT)
    source.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(W, "w"))
    onnx.external_data_helper.set_external_data(stored := source.graph.initializer[0], "absent")
    stored.ClearField("raw_data")
    ort.InferenceSession(source.SerializeToString(), options)
    session = ort.InferenceSession(tmp_path / "m.onnx")
    assert session.get_inputs()[0].shape[0] == 3
    assert_agree(session.run(["y"], FEEDS), [X - W])


@pytest.mark.parametrize(
    ("name", "element_type"), [("bfloat16", "BFLOAT16"), ("float8_e5m2", "FLOAT8E5M2")]
)
def test_floats_that_numpy_lacks_go_to_pytorch_and_back(name, element_type):
    """As `torch.onnx.ONNXProgram` passes them."""
    import torch

    x = torch.from_numpy(X).to(getattr(torch, name))
    bits = x.view(torch.uint16 if x.itemsize == 2 else torch.uint8).numpy()
    code, wrap = (
        getattr(onnx.TensorProto, element_type),
        plait.ort.OrtValue.ortvalue_from_numpy_with_onnx_type,
    )
    session = plait.ort.InferenceSession(
        model("y = Transpose(x)", x=f"{name}[3, 2]").SerializeToString()
    )
    (y,) = session.run_with_ort_values(None, {"x": wrap(bits, code)})
    assert y.element_type() == code
    assert torch.from_dlpack(y._get_c_value()).float().equal(x.float().T)
    with pytest.raises(InputError, match=f"cannot read float32.* as {name}"):
        wrap(X, code)


def test_sequences_and_optionals(ort):
    text = """
        <ir_version: 10, opset_import: ["" : 21]>
        boxes (seq(double[2]) s, optional(int32[1]) o) => (seq(double[2]) t, bool has) {
            t = Identity (s)
            has = OptionalHasElement (o)
        }
    """
    session = ort.InferenceSession(content(text))
    assert [(each.type, each.shape) for each in session.get_inputs()] == [
        ("seq(tensor(double))", []),
        ("optional(tensor(int32))", [1]),
    ]
    items, has = session.run(None, {"s": [np.ones(2)] * 2, "o": None})
    assert_agree([*items, has], [np.ones(2), np.ones(2), False])


def test_a_subclass_and_a_path(ort, tmp_path):
    class Simpler(ort.InferenceSession):
        def __init__(self, path):
            super().__init__(path, providers=[("CPUExecutionProvider", {"a": "b"})])
            self._program = self._inputs = None

        def run(self, x):
            return super().run(["y"], FEEDS | {"x": x})

    (path := tmp_path / "model.onnx").write_bytes(content())
    session = Simpler(path)
    assert session._model_path == str(path)
    assert_agree(session.run(X), [X + W])
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEEDS.items()}
    assert_agree([value.numpy() for value in session.run_with_ort_values(["z"], values)], [X * 3])


def test_an_unavailable_provider_only_warns(ort):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(content(), None, providers, [{"device_id": 0}, {}])
    session.set_providers(providers[1:])
    assert session.get_providers() == providers[1:]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert ort.get_device() == "CPU"


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_every_setting_is_there_with_its_default(kind):
    ours, theirs = getattr(plait.ort, kind)(), getattr(onnxruntime, kind)()
    for name in dir(theirs):
        if name[0] != "_" and not callable(default := getattr(theirs, name)):
            assert getattr(ours, name) == getattr(default, "value", default), name
    with pytest.raises(AttributeError):
        ours.misspelt = 1


def test_options_fix_sizes_and_replace_weights(ort):
    options, weight = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-W)
    options.add_free_dimension_override_by_name("n", 3)
    options.add_initializer("w", weight)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(content(), options)
    assert session.get_inputs()[0].shape == [3, None]
    assert_agree(session.run(["y"], FEEDS), [X - W])
    kept = session.get_session_options()
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError, match="unset"):
        kept.get_session_config_entry("unset")


def test_bytes_with_external_data(ort, tmp_path):
    source = onnx.parser.parse_model(TEXT)
    source.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    options, key = ort.SessionOptions(), "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    session = ort.InferenceSession((tmp_path / "m.onnx").read_bytes(), options)
    assert_agree(session.run(["y"], FEEDS), [X + W])
    (unset := ort.SessionOptions()).add_session_config_entry(key, "")
    assert_agree(ort.InferenceSession(tmp_path / "m.onnx", unset).run(["y"], FEEDS), [X + W])


def test_terminate_stops_a_call_under_way_and_later_ones(ort, errors, tmp_path):
    exports.loop_of_additions(tmp_path / "loop.onnx")
    session, options = ort.InferenceSession(tmp_path / "loop.onnx"), ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for trips in (2**62, 1):
        with pytest.raises(errors.Fail):
            session.run(None, inputs.additions(trips), options)
    options.terminate = False
    feeds = inputs.additions(1)
    assert_agree(session.run(None, feeds, options), [feeds["start"] + feeds["step"]])


def test_run_async():
    session, answers = plait.ort.InferenceSession(content()), queue.Queue()
    session.run_async(["y"], FEEDS, lambda *answer: answers.put(answer), "mine")
    results, data, error = answers.get(timeout=60)
    assert_agree(results, [X + W])
    assert (data, error) == ("mine", "")
    session.run_async(["y"], {}, lambda *answer: answers.put(answer), None)
    assert "missing" in answers.get(timeout=60)[2]


def test_a_binding_reads_and_writes_the_caller_s_memory(ort, session):
    x, z, k = X.copy(), np.zeros_like(X), ort.OrtValue.ortvalue_from_numpy(FEEDS["k"].copy())
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("k", k)
    binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    first = binding.copy_outputs_to_cpu()
    x += 1
    k.update_inplace(np.array(5, np.float32))
    session.run_with_iobinding(binding)
    assert_agree([*first, z], [X * 3, X + W, x * 5])
    bound, made = binding.get_outputs()
    assert bound.data_ptr() == z.ctypes.data
    assert (made.shape(), made.data_type(), made.element_type()) == ([3, 2], "tensor(float)", 1)
    assert_agree([made.numpy()], [x + W])


@pytest.mark.parametrize(("shape", "dtype"), [([4, 3, 2], np.float32), ([3, 2], np.int32)])
def test_a_bound_output_must_fit(ort, session, shape, dtype):
    binding = session.io_binding()
    for name, array in FEEDS.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype))
    with pytest.raises(PlaitError if ort is plait.ort else RuntimeError):
        session.run_with_iobinding(binding)


def test_the_thread_count_is_honoured(monkeypatch):
    monkeypatch.setattr("plait.support.options.allowed_threads", lambda: 7)
    obtain, counts = loading.obtain, []
    monkeypatch.setattr(
        loading, "obtain", lambda *all: counts.append(all[-1].threads) or obtain(*all)
    )
    for threads in (0, 1):
        plait.ort.InferenceSession(
            content(), plait.ort.SessionOptions(intra_op_num_threads=threads)
        )
    assert counts == [7, 1]


def test_each_set_of_edits_has_its_own_place_in_the_cache(cache):
    for size, weight in [(3, W), (4, W), (3, -W), (3, W)]:
        options = plait.ort.SessionOptions()
        options.add_free_dimension_override_by_name("n", size)
        if weight is not W:
            options.add_initializer("w", plait.ort.OrtValue.ortvalue_from_numpy(weight))
        session = plait.ort.InferenceSession(content(), options)
        assert session.get_inputs()[0].shape[0] == size
        assert_agree(session.run(["y"], FEEDS), [X + weight])
    assert sum(file.kind == "programs" for file in cache.files()) == 2


def test_the_key_follows_what_an_edit_has_done(cache, monkeypatch):
    options = plait.ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    plait.ort.InferenceSession(content(), options)
    monkeypatch.setattr("plait.ort.loading._fix_sizes", lambda *_: None)
    plait.ort.InferenceSession(content(), options)
    assert sum(file.kind == "programs" for file in cache.files()) == 2


def test_what_cannot_be_honoured_is_said(monkeypatch):
    ort = plait.ort
    options = ort.SessionOptions()
    with pytest.raises(UnsupportedError, match="custom operators"):
        options.register_custom_ops_library("ops.so")
    with pytest.raises(UnsupportedError, match="no device 'cuda'"):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda")
    with pytest.raises(InputError, match=r"plait\.ort\.SessionOptions"):
        ort.InferenceSession(content(), onnxruntime.SessionOptions())
    monkeypatch.setattr("plait.support.real_onnxruntime.is_installed", lambda: False)
    with pytest.warns(UserWarning, match="optimized_model_filepath"):
        session = ort.InferenceSession(content(), ort.SessionOptions(optimized_model_filepath="m"))
    with pytest.raises(InputError, match="no input 'w'"):
        session.run(None, FEEDS | {"w": W})
    with pytest.raises(InputError, match="null pointer"):
        session.io_binding().bind_input("x", "cpu", 0, np.float32, [1, 2], 0)
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(InputError, match=r"'w': expected float32\[2\], found float32\[3, 2\]"):
        ort.InferenceSession(content(), options)


def test_a_profile_that_cannot_be_written_is_a_warning(tmp_path):
    options = plait.ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "absent" / "p")
    content = model("y = Neg(x)", x="float32[1]").SerializeToString()
    with pytest.warns(UserWarning, match="cannot write the profile.*absent"):
        plait.ort.InferenceSession(content, options).end_profiling()
