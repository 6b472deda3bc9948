"""The Open Inference Protocol, as `tritonclient` speaks it over HTTP and gRPC."""

import json
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import plait
from plait.serve.access import Access
from tests.models import model, noise
from tests.serve.servers import SECONDS, result, tensors
from tests.tflite_models import FIRST, counter

X = noise(5, 4)
NUMBERS = ["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]
NUMBERS += ["float16", "float32", "float64"]


class Triton:
    def __init__(self, server, protocol):
        self.module = getattr(tritonclient, protocol)
        address = server.address if protocol == "http" else server.grpc
        self.client = self.module.InferenceServerClient(address)
        self.plain = {} if protocol == "http" else {"as_json": True}

    def inputs(self, feeds, **how):
        made = [
            self.module.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype))
            for name, x in feeds.items()
        ]
        return [
            each.set_data_from_numpy(x, **how) for each, x in zip(made, feeds.values(), strict=True)
        ]

    def infer(self, name, feeds, **arguments):
        return self.client.infer(name, self.inputs(feeds), **arguments)


@pytest.fixture(params=["http", "grpc"])
def triton(request, serve):
    return lambda *models, **settings: Triton(serve(*models, **settings), request.param)


@pytest.fixture(scope="module")
def echo():
    """It gives back a tensor of each type."""
    types = {name: f"{name}[n, 2]" for name in NUMBERS} | {"string": "object[n, 2]"}
    return plait.load(model("\n".join(f"y_{x} = Identity({x})" for x in types), **types))


def extremes():
    feeds = {"bool": [False, True], "string": ["", "é\0京"]}
    for name in NUMBERS[1:]:
        limits = np.finfo(name) if "float" in name else np.iinfo(name)
        feeds[name] = [limits.min, limits.max]
    return {n: np.array([x, x[::-1]], object if n == "string" else n) for n, x in feeds.items()}


def test_health_and_metadata(triton):
    own = triton("linear")
    client = own.client
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("linear")
    assert client.is_model_ready("linear", "1")
    assert not client.is_model_ready("linear", "2") and not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata(**own.plain)["extensions"]
    (output,) = client.get_model_metadata("linear", **own.plain)["outputs"]
    assert (output["name"], output["datatype"], [*map(int, output["shape"])]) == (
        "y",
        "FP32",
        [-1, 3],
    )
    config = client.get_model_config("linear", **own.plain)
    (given,), (output,) = (config.get("config", config)[side] for side in ("input", "output"))
    assert (given["data_type"], [*map(int, given["dims"])]) == ("TYPE_FP32", [-1, 4])
    assert [*map(int, output["dims"])] == [-1, 3]


def test_it_is_live_but_not_ready_before_its_models_are_warm(triton):
    own = triton("linear", loads=False)
    assert own.client.is_server_live()
    assert not own.client.is_server_ready() and not own.client.is_model_ready("linear")
    with pytest.raises(InferenceServerException, match="starting"):
        own.infer("linear", {"x": X})


@pytest.mark.parametrize("rows", [0, 5, 200_000])
def test_results_are_the_librarys(triton, loaded, rows):
    x = noise(rows, 4)
    reply = triton("linear").infer("linear", {"x": x}, request_id="é1")
    np.testing.assert_allclose(reply.as_numpy("y"), loaded("linear")(x), atol=1e-6, strict=True)


def test_every_type_survives(triton, echo):
    own, feeds = triton({"echo": echo}), extremes()
    reply = own.infer("echo", feeds)
    for name in NUMBERS:
        np.testing.assert_array_equal(reply.as_numpy(f"y_{name}"), feeds[name], strict=True)
    assert [x.decode() for x in reply.as_numpy("y_string").flat] == [*feeds["string"].flat]
    chosen = own.infer("echo", feeds, outputs=[own.module.InferRequestedOutput("y_int8")])
    assert chosen.as_numpy("y_bool") is None and chosen.as_numpy("y_int8").shape == (2, 2)
    config = own.client.get_model_config("echo", **own.plain)
    types = [each["data_type"] for each in config.get("config", config)["input"]]
    assert types == [f"TYPE_{x.upper().replace('FLOAT', 'FP')}" for x in (*NUMBERS, "string")]


def test_every_type_survives_in_json(serve, echo):
    own, feeds = Triton(serve({"echo": echo}), "http"), extremes()
    asked = [own.module.InferRequestedOutput(f"y_{name}", binary_data=False) for name in feeds]
    reply = own.client.infer("echo", own.inputs(feeds, binary_data=False), outputs=asked)
    for name, x in feeds.items():
        np.testing.assert_array_equal(reply.as_numpy(f"y_{name}"), x, strict=True)


def test_grpc_takes_typed_contents(serve, loaded):
    request = service_pb2.ModelInferRequest(model_name="linear")
    request.inputs.add(name="x", datatype="FP32", shape=X.shape).contents.fp32_contents.extend(
        X.flat
    )
    with grpc.insecure_channel(serve("linear").grpc) as channel:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert reply.raw_output_contents == [loaded("linear")(X).tobytes()]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(serve, loaded, algorithm):
    server = serve("linear")
    for protocol, key in (
        ("http", "request_compression_algorithm"),
        ("grpc", "compression_algorithm"),
    ):
        reply = Triton(server, protocol).infer("linear", {"x": X}, **{key: algorithm})
        np.testing.assert_array_equal(reply.as_numpy("y"), loaded("linear")(X))


def test_a_tasks_model_takes_its_own_tensors_and_a_language_model_takes_texts(triton, loaded):
    own, inner = triton("embed", "chat"), loaded("embed").model
    feeds = {spec.name: np.ones((2, 3), spec.dtype) for spec in inner.inputs}
    name = inner.outputs[0].name
    np.testing.assert_array_equal(own.infer("embed", feeds).as_numpy(name), inner.run(feeds)[name])
    prompts = {"text_input": np.array(["Once", "The"], object)}
    replies = own.infer("chat", prompts, parameters={"max_tokens": 5}).as_numpy("text_output")
    expected = [loaded("chat").generate(x, max_tokens=5).text for x in prompts["text_input"]]
    assert [x.decode() for x in replies] == expected


def test_a_classifiers_dicts_come_as_json(triton):
    source = model("y = ml1.ZipMap(x, classlabels_strings=['a', 'b'])", x="float32[n, 2]")
    reply = triton({"m": plait.load(source)}).infer("m", {"x": np.float32([[1, 2], [3, 4]])})
    assert [*map(json.loads, reply.as_numpy("y"))] == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


def test_errors_name_their_cause(triton):
    own = triton("linear")
    classes = [own.module.InferRequestedOutput("y", class_count=2)]
    for feeds, arguments, message in [
        ({"x": X[:, :3]}, {}, "input 'x'"),
        ({"z": X}, {}, "there is no input 'z'"),
        ({"x": X}, {"outputs": [own.module.InferRequestedOutput("w")]}, "there is no output 'w'"),
        ({"x": X}, {"outputs": classes}, "classification"),
        ({"x": X}, {"priority": 2}, "priority"),
        ({"x": X}, {"parameters": {"other": 1}}, "other"),
        ({"x": X}, {"parameters": {"seed": 1}}, "for language models"),
        ({"x": X}, {"sequence_id": 1}, "keeps no state"),
        ({"x": X}, {"model_version": "2"}, "only version 1"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            own.infer("linear", feeds, **arguments)


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"shape": [2, 4]}, 400, "do not fit [2, 4]"),
        ({"shape": [-1, 4]}, 400, "none negative"),
        ({"shape": [2**40, 0], "data": []}, 413, "elements"),
        ({"data": [1, 2, 3, "4"]}, 400, "expected numbers"),
        ({"data": [1, 2, 3, None]}, 400, "expected numbers"),
        ({"data": [[1, 2], [3]]}, 400, "do not fit"),
        ({"data": [1, 2, 3, 1e300]}, 400, "does not fit"),
        ({"datatype": "INT8", "data": [1, 2, 3, 128]}, 400, "does not fit"),
        ({"datatype": "INT8", "data": [1, 2, 3, 0.5]}, 400, "expected int8"),
        ({"datatype": "FP8"}, 400, "no datatype"),
        ({"data": None, "parameters": {"binary_data_size": 16}}, 400, "the body ends"),
        ({"data": [3e38] * 4}, 422, "ask for it as binary data"),
    ],
)
def test_malformed_tensors(serve, change, status, message):
    server = serve({"m": plait.load(model("y = x * x", x="float32[n, 4]"), backends=["reference"])})
    request = tensors(x=X[:1])
    request["inputs"][0] |= change
    reply = server("/v2/models/m/infer", request)
    assert (reply.status, message in reply.error) == (status, True), reply.error


def test_a_size_that_data_decides_counts_against_the_memory(serve):
    source = model("y = Expand(x, size)", x="float32[1]", size="int64[1]")
    server = serve({"m": plait.load(source)}, memory_bytes=1 << 20)
    replies = (server("/v2/models/m/infer", tensors(x=[1.0], size=[n])) for n in (10, 10**6))
    assert [reply.status for reply in replies] == [200, 413]


def test_a_model_of_any_width_is_warmed_and_many_rows_are_few_parts(serve, monkeypatch):
    server = serve({"m": plait.load(model("y = Relu(x)", x="float32[n, m]"))})
    service = server.catalogue.models["m"].tensors
    assert service.queue.pace.value > 0
    monkeypatch.setattr(service.queue.pace, "value", 0)
    work, _ = service._work({"x": np.zeros((1 << 20, 0), np.float32)}, ("y",))
    assert len(work.parts) == 1024


def test_data_may_be_nested(serve, loaded):
    request = tensors(x=X)
    request["inputs"][0]["data"] = X.tolist()
    found = result(serve("linear")("/v2/models/linear/versions/1/infer", request))
    np.testing.assert_array_equal(found, loaded("linear")(X))


def test_the_key_guards_all_but_health(triton):
    own = triton("linear", access=Access("secret"))
    assert own.client.is_server_live() and own.client.is_server_ready()
    for headers in {}, {"authorization": "Bearer secre"}:
        with pytest.raises(InferenceServerException, match="needs the server's key"):
            own.infer("linear", {"x": X}, headers=headers)
        with pytest.raises(InferenceServerException, match="needs the server's key"):
            own.client.get_model_metadata("linear", headers=headers)
    reply = own.infer("linear", {"x": X}, headers={"authorization": "Bearer secret"})
    assert reply.as_numpy("y").shape == (5, 3)


def test_each_sequence_has_its_own_state(triton):
    own = triton({"m": plait.load(counter())}, sequences=2)

    def add(sequence, amount, **flags):
        feeds = {"index": np.int32([[amount - 1]])}
        return own.infer("m", feeds, sequence_id=sequence, **flags).as_numpy("total").item() - FIRST

    assert [add(1, 2, sequence_start=True), add("b", 5, sequence_start=True)] == [2, 5]
    for sequence, amount, flags, message in [
        (0, 1, {}, "give each request a sequence_id"),
        (1, 99, {}, "index"),  # It fails while it runs, and moves no state.
        (3, 1, {"sequence_start": True}, "2 open sequences"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            add(sequence, amount, **flags)
    assert [add(1, 1), add("b", 1, sequence_end=True), add(1, 4, sequence_start=True)] == [3, 6, 4]
    with pytest.raises(InferenceServerException, match="has ended"):
        add("b", 1)


def test_an_idle_sequence_is_forgotten_and_never_restarted(serve):
    server = serve({"m": plait.load(counter())}, sequences=1, sequence_seconds=1e-9)

    def status(**parameters):
        return server(
            "/v2/models/m/infer", tensors(index=[[0]]) | {"parameters": parameters}
        ).status

    assert status(sequence_id=1, sequence_start=True) == 200
    assert status(sequence_id=2, sequence_start=True) == 200
    assert status(sequence_id=2) == 400


def test_a_stream_keeps_its_order_past_a_failure(serve):
    own, answers = Triton(serve({"m": plait.load(counter())}), "grpc"), queue.Queue()
    own.client.start_stream(lambda result, error: answers.put(error or result))
    for number, index in enumerate([0, 1, 99, 2]):
        inputs = own.inputs({"index": np.int32([[index]])})
        own.client.async_stream_infer("m", inputs, sequence_id=7, sequence_start=not number)
    first, second, failed, last = (answers.get(timeout=SECONDS) for _ in range(4))
    own.client.stop_stream()
    assert isinstance(failed, InferenceServerException)
    assert [x.as_numpy("total").item() - FIRST for x in (first, second, last)] == [1, 3, 6]
