"""Merging, turns, overload and cancelling. A gate holds the model, so no test depends on timing."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

import plait
from tests.models import model, noise
from tests.serve.servers import Gate, answer, result, tensors, until

INFER = "/v2/models/m/infer"
load = partial(plait.load, threads=1)


class Held:
    """A server whose model is held in its first call. Its queue has a fixed pace."""

    def __init__(self, server, name, inner, first, monkeypatch, pace):
        self.server, self.gate, served = (
            server,
            Gate(inner, monkeypatch),
            server.catalogue.models[name],
        )
        self.queue = (served.texts or served.tensors).queue
        self.queue.pace.value = pace
        monkeypatch.setattr(self.queue.pace, "record", lambda *_: None)
        self.first = server.send(*first)
        self.gate.wait_for(1)

    def enqueue(self, path, *bodies):
        connections = []
        for body in bodies:
            before = len(self.queue)
            connections.append(self.server.send(path, body))
            until(lambda before=before: len(self.queue) > before)
        return connections

    def finish(self, connections):
        self.gate.let()
        assert answer(self.first).status == 200
        return list(map(answer, connections))


@pytest.fixture
def hold(serve, monkeypatch):
    def start(inner, feeds, pace=1e-9, **limits):
        server, first = serve({"m": inner}, **limits), (INFER, tensors(**feeds))
        return Held(server, "m", inner, first, monkeypatch, pace)

    return start


# A row of the linear model is 28 bytes, with its result.
def pace_for(rows_in_a_turn):
    return 0.1 / (28 * rows_in_a_turn + 1)


def rows(count, seed=0):
    return noise(count, 4, seed=seed)


def test_a_lone_request_runs_at_once_and_those_that_wait_are_merged(hold, loaded):
    held, given = hold(loaded("linear"), {"x": rows(1)}), [rows(n, n) for n in (2, 1, 3)]
    replies = held.finish(held.enqueue(INFER, *(tensors(x=x) for x in given)))
    assert held.gate.rows() == [1, 6]
    for x, reply in zip(given, replies, strict=True):
        np.testing.assert_allclose(result(reply), loaded("linear")(x), atol=1e-6)
    until(lambda: held.server.metric("plait_queue_seconds_count") == 4)
    assert held.server.metric("plait_batch_requests_sum", model="m") == 4
    assert held.server.metric("plait_batch_rows_sum") == 7
    assert held.server.metric("plait_compute_seconds_count") == 2


def test_a_batch_is_bounded_by_its_bytes(hold, loaded):
    held = hold(loaded("linear"), {"x": rows(1)}, pace_for(5))
    held.finish(held.enqueue(INFER, *[tensors(x=rows(2))] * 5))
    assert held.gate.rows() == [1, 4, 4, 2]


def test_under_load_narrow_batches_run_side_by_side(hold, loaded):
    held = hold(loaded("linear", threads=2), {"x": rows(1)}, pace_for(4))
    queued = held.enqueue(INFER, *(tensors(x=rows(2, seed)) for seed in range(6)))
    held.gate.let(1)
    held.gate.wait_for(3)  # Neither of the two has ended.
    assert (held.gate.threads, held.gate.rows(), len(held.queue)) == ([2, 1, 1], [1, 4, 4], 2)
    for seed, reply in enumerate(held.finish(queued)):
        np.testing.assert_allclose(result(reply), loaded("linear")(rows(2, seed)), atol=1e-6)
    assert held.server(INFER, tensors(x=rows(1))).status == 200
    assert held.gate.threads[-1] == 2


def test_nothing_is_merged_without_a_proof(hold):
    centred = load(model("y = x - ReduceMean(x)", x="float32[n, 4]"))
    held, given = hold(centred, {"x": rows(1)}, pace_for(2)), [rows(3, 1), rows(2, 2)]
    replies = held.finish(held.enqueue(INFER, *(tensors(x=x) for x in given)))
    assert held.gate.rows() == [1, 3, 2]
    for x, reply in zip(given, replies, strict=True):
        np.testing.assert_allclose(result(reply), x - x.mean(), atol=1e-6)


def test_only_requests_that_agree_in_all_but_the_batch_are_merged(hold):
    text = "y = Transpose(x * scale)"
    scaled = load(
        model(text, x="float32[n, 2]", scale="float32[]"),
        batch_axes={"x": 0, "scale": None, "y": 1},
    )
    held = hold(scaled, {"x": noise(1, 2), "scale": 1.0})
    given = [{"x": noise(n, 2, seed=n), "scale": x} for n, x in enumerate([2.0, 3.0, 2.0], 1)]
    replies = held.finish(held.enqueue(INFER, *(tensors(**feeds) for feeds in given)))
    assert held.gate.rows() == [1, 1 + 3, 2]
    for feeds, reply in zip(given, replies, strict=True):
        np.testing.assert_allclose(result(reply), (feeds["x"] * feeds["scale"]).T, rtol=1e-6)


def test_a_fixed_batch_of_one_is_merged_and_described_as_any(hold):
    single = load(model("y = x @ W", x="float32[1, 4]", W=(w := noise(4, 3))))
    held = hold(single, {"x": rows(1)})
    replies = held.finish(held.enqueue(INFER, tensors(x=rows(1, 1)), tensors(x=rows(3, 2))))
    assert held.gate.rows() == [1, 4]
    np.testing.assert_allclose(result(replies[1]), rows(3, 2) @ w, atol=1e-5)
    assert held.server("/v2/models/m").json["inputs"][0]["shape"] == [-1, 4]


def test_a_bad_request_fails_alone(hold):
    table = load(model("y = Gather(table, x)", x="int64[n]", table=np.arange(5.0) * 10))
    held = hold(table, {"x": [0]})
    good, bad, other = held.finish(held.enqueue(INFER, *(tensors(x=[n]) for n in (1, 9, 2))))
    assert held.gate.rows() == [1, 3, 1, 1, 1]
    assert (result(good), bad.status, result(other)) == (10, 400, 20)


def test_a_long_request_is_split_and_takes_turns_with_a_short_one(hold, loaded):
    held = hold(loaded("linear"), {"x": rows(1)}, pace_for(4))
    (long,) = held.enqueue(INFER, tensors(x=rows(14)))
    held.gate.let(1)
    held.gate.wait_for(2)
    (short,) = held.enqueue(INFER, tensors(x=rows(1, 9)))
    held.gate.let(2)
    assert answer(short).status == 200
    (reply,) = held.finish([long])
    assert held.gate.rows() == [1, 4, 1, 4, 4, 2]
    np.testing.assert_allclose(result(reply), loaded("linear")(rows(14)), atol=1e-6)


def test_texts_are_merged_by_tokens_and_each_gets_its_own_vector(serve, loaded, monkeypatch):
    embedder, texts = loaded("embed"), [f"{'in ' * 37}{x}" for x in "abcdefgh"]  # 40 tokens.
    expected, first = embedder.encode(texts), ("/v1/embeddings", {"input": "the"})
    held = Held(serve("embed"), "embed", embedder.model, first, monkeypatch, pace=0.01)
    replies = held.finish(held.enqueue("/v1/embeddings", *({"input": x} for x in texts)))
    assert held.gate.rows("input_ids") == [1, 256 // 40, 2]
    found = [reply.json["data"][0]["embedding"] for reply in replies]
    np.testing.assert_allclose(found, expected, atol=2e-6)
    assert held.server.metric("plait_tokens_total", kind="input") == 3 + 8 * 40


def test_past_the_wait_comes_a_429_and_other_models_are_not_refused(serve, loaded, monkeypatch):
    server, body = (
        serve({"m": loaded("linear"), "e": loaded("embed")}, wait_seconds=2.5),
        tensors(x=rows(1)),
    )
    held = Held(server, "m", loaded("linear"), (INFER, body), monkeypatch, pace=1 / 28)
    accepted = held.enqueue(INFER, body, body, body)
    refused = server(INFER, body)
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert server.metric("plait_queue_requests", model="m") == 3
    assert server.metric("plait_queue_backlog_seconds") == pytest.approx(3)
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as raised:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        stub.ModelInfer(service_pb2.ModelInferRequest(model_name="m"))
    assert raised.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    other = server.send("/v1/embeddings", {"input": "a"})
    assert [reply.status for reply in held.finish([*accepted, other])] == [200] * 4
    assert server(INFER, body).status == 200
    assert server.metric("plait_requests_total", model="m", status="429") == 2


def test_a_long_backlog_refuses_long_requests_but_not_short_ones(hold, loaded):
    held = hold(loaded("linear"), {"x": rows(1)}, pace_for(2), backlog_seconds=1)
    accepted = held.enqueue(INFER, tensors(x=rows(100)))
    assert held.server(INFER, tensors(x=rows(3))).status == 429
    accepted += held.enqueue(INFER, tensors(x=rows(2)))
    assert [reply.status for reply in held.finish(accepted)] == [200, 200]


def test_requests_share_a_budget_of_memory(hold):
    wide = load(model("y = x * W", x="float32[n, 1]", W=noise(1000)))
    held = hold(wide, {"x": noise(1, 1)}, memory_bytes=1_000_000)
    assert held.server(INFER, tensors(x=noise(40, 1))).status == 413
    accepted = held.enqueue(INFER, tensors(x=noise(20, 1)))
    assert held.server(INFER, tensors(x=noise(20, 1))).status == 429
    assert held.finish(accepted)[0].status == 200
    until(lambda: held.server.catalogue.memory.used == 0)


def test_a_client_that_leaves_cancels_its_work(hold, loaded):
    held = hold(loaded("linear"), {"x": rows(1)})
    left, stayed = held.enqueue(INFER, tensors(x=rows(2)), tensors(x=rows(3)))
    left.close()
    until(lambda: len(held.queue) == 1)
    held.first.close()
    held.gate.wait_for(2)
    held.gate.let()
    assert answer(stayed).status == 200
    assert (held.gate.rows(), len(held.gate.stopped)) == ([1, 3], 1)
    assert held.server.metric("plait_requests_total", status="499") == 2


def test_a_request_that_is_still_being_read_at_the_close_is_refused(serve):
    server = serve("linear")
    server.catalogue._scheduler.close()
    assert server("/v2/models/linear/infer", tensors(x=rows(1))).status == 503


def test_a_timeout_ends_the_wait(hold, loaded):
    held = hold(loaded("linear"), {"x": rows(1)})
    assert held.server(INFER, tensors(x=rows(2)) | {"parameters": {"timeout": 1000}}).status == 408
    held.finish([])
    assert held.gate.rows() == [1]


def test_models_take_turns_on_the_cores(serve, loaded, monkeypatch):
    server, first = (
        serve({"m": loaded("linear"), "e": loaded("embed")}),
        (INFER, tensors(x=rows(1))),
    )
    held = Held(server, "m", loaded("linear"), first, monkeypatch, pace_for(1))
    (long,) = held.enqueue(INFER, tensors(x=rows(50)))
    other, waiting = server.send("/v1/embeddings", {"input": "a"}), server.catalogue.models["e"]
    until(lambda: len(waiting.texts.queue))  # It does not run beside the first.
    held.gate.let(1)
    assert answer(other).status == 200
    assert held.finish([long])[0].status == 200


def test_chats_advance_together_and_one_that_leaves_is_cancelled(serve, loaded, monkeypatch):
    server, llm = serve("chat", backlog_seconds=1000), loaded("chat")
    queue, asked = server.catalogue.models["chat"].generation.queue, {"ignore_eos": True}
    expected = [llm.generate([n], max_tokens=6, **asked).text for n in (5, 6)]
    gate = Gate(llm._model, monkeypatch)
    endless = server.send(
        "/v1/completions", {"prompt": [4], "max_tokens": 500, "stream": True} | asked
    )
    gate.wait_for(1)
    others = [
        server.send("/v1/completions", {"prompt": [n], "max_tokens": 6} | asked) for n in (5, 6)
    ]
    until(lambda: len(queue) == 3)
    with monkeypatch.context() as patch:
        patch.setattr(queue.pace, "value", 100)
        assert server("/v1/completions", {"prompt": "a"}).status == 429
    gate.let(3)
    gate.wait_for(4)
    response = endless.getresponse()
    assert json.loads(response.readline().removeprefix(b"data: "))["choices"]
    response.close()
    endless.close()
    until(lambda: len(queue) == 2)
    gate.let()
    assert [answer(each).json["choices"][0]["text"] for each in others] == expected
    assert gate.rows("tokens") == [1, 3, 3, 3, 2, 2, 2]


def test_no_client_gets_anothers_rows(serve, loaded):
    server = serve({"m": loaded("linear", threads=2), "e": loaded("embed", threads=2)})

    def check(seed):
        x, texts = rows(seed % 7 + 1, seed), [f"{'a ' * (seed % 20)}{chr(97 + seed % 26)}"] * 2
        server.send(INFER, tensors(x=x + 1)).close()
        found = result(server(INFER, tensors(x=x)))
        np.testing.assert_allclose(found, loaded("linear")(x), atol=1e-6)
        vectors = server("/embed", {"inputs": texts, "normalize": False}).json
        np.testing.assert_allclose(vectors, loaded("embed").encode(texts), atol=2e-6)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check, range(200)))
