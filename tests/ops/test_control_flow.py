"""Branches and loops against ONNX Runtime, on the host's machine and sunk into native code."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import plait
from plait.backends.cpu import jit, thread_pool
from tests.models import assert_agree, noise, run_onnxruntime


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> g {text}')


def i64(number):
    return np.array(number, np.int64)


YES, NO = np.array(True), np.array(False)

BRANCH = """(bool c, float[n, 40] x, float[40, 40] w) => (float[] y, float[] z) {
    t = Tanh(x)
    u, z = If(c) <
        then_branch = a () => (float[] p, float[] q) { p = MatMul(t, w)  q = Identity(x) },
        else_branch = b () => (float[] p, float[] q) { s = Neg(t)  p = MatMul(s, w)  q = Exp(p) }>
    v = MatMul(u, w)
    y = Add(v, t)
}"""
SWAP = """(int64 m, float[n, n] a, float[n, n] b) => (float[] y, float[] z, float[] rows) {
    y, z, rows = Loop(m, "", a, b) <body = body (int64 i, bool c, float[] p, float[] q)
        => (bool go, float[] r, float[] s, float[] row) {
            go = Identity(c)
            r = Transpose(q)
            s = Identity(p)
            f = Cast<to = 1>(i)
            row = Mul(r, f)
        }>
}"""
UNTIL = """(int64 m, bool start, float[n] x, float bound)
    => (float[] y, float[] sums, int64[] steps) {
    y, sums, steps = Loop(m, start, x) <body = body (int64 i, bool c, float[] p)
        => (bool go, float[] q, float[] total, int64 step) {
            one = Constant<value = float {1}>()
            q = Add(p, one)
            total = ReduceMax<keepdims = 0>(q)
            go = Less(total, bound)
            step = Identity(i)
        }>
}"""
NESTED = """(int64 m, float[n, 70] x, float[70, 70] w) => (float[] y) {
    bias = Tanh(x)
    y = Loop(m, "", x) <body = outer (int64 i, bool c, float[] p) => (bool go, float[] q) {
        go = Identity(c)
        scaled = Softmax(p)
        q = Loop(i, "", scaled) <body = inner (int64 j, bool d, float[] r) => (bool on, float[] s) {
            on = Identity(d)
            one = Constant<value = int64 {1}>()
            odd = Equal(j, one)
            s = If(odd) <
                then_branch = a () => (float[] t) { u = MatMul(r, w)  t = Tanh(u) },
                else_branch = b () => (float[] t) { u = Add(r, bias)  t = Mul(u, scaled) }>
        }>
    }>
}"""
SCAN = """(float[3] s, float[3, t] x, float[t, 3] z) => (float[] last, float[] y, float[] v) {
    last, y, v = Scan(s, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0],
        scan_input_directions = [1, 0], scan_output_axes = [-1, 0],
        scan_output_directions = [0, 1],
        body = body (float[3] p, float[3] a, float[3] b) => (float[3] q, float[3] r, float[3] u) {
            q = Add(p, a)  r = Mul(q, b)  u = Identity(p)
        }>
}"""
GROW = """(int64 m, float[n] x) => (float[] y) {
    z = Loop(m, "", x) <body = body (int64 i, bool c, float[] p) => (bool go, float[] q) {
        go = Identity(c)
        total = ReduceMean(p)
        q = Concat<axis = 0>(p, total)
    }>
    y = Softmax(z)
}"""
RANKS = """(bool c, float[n, 3] x) => (float[] y, int64[] shape) {
    z = If(c) <
        then_branch = a () => (float[] p) { p = Neg(x) },
        else_branch = b () => (float[] p) { axes = Constant<value_ints = [0]>()
                                            p = Unsqueeze(x, axes) }>
    y = Softmax(z)
    shape = Shape(y)
}"""
SIZES = """(bool c, float[n, 3] x) => (float[] y) {
    z = If(c) <
        then_branch = a () => (float[] p) { p = Transpose(x) },
        else_branch = b () => (float[] p) { p = Concat<axis = 0>(x, x) }>
    y = Softmax(z)
}"""
LIST = """(int64 m, float[n] x) => (float[] y, int64 count, float[] second) {
    none = SequenceEmpty()
    all = Loop(m, "", none) <body = body (int64 i, bool c, seq(float[]) s)
        => (bool go, seq(float[]) t) {
            go = Identity(c)
            f = Cast<to = 1>(i)
            item = Mul(x, f)
            t = SequenceInsert(s, item)
        }>
    y = ConcatFromSequence<axis = 1, new_axis = 1>(all)
    count = SequenceLength(all)
    rest = SequenceErase(all)
    position = Constant<value = int64 {-1}>()
    item = SequenceAt(rest, position)
    second = Exp(item)
}"""
GUARDED = """(bool c, float[n] x, float[m] z) => (float[] y) {
    y = If(c) <
        then_branch = a () => (float[] p) { p = Neg(x) },
        else_branch = b () => (float[] p) {
            shape = Shape(x)  q = Reshape<allowzero = 1>(z, shape)  p = Exp(q) }>
}"""
ENDLESS = """(float[n, n] x) => (float[] y) {
    y = Loop("", "", x) <body = body (int64 i, bool c, float[] p) => (bool go, float[] q) {
        go = Identity(c)  r = MatMul(p, p)  q = Tanh(r)
    }>
}"""

SUNK = {
    "branch": (BRANCH, [(c, noise(n, 40), noise(40, 40) / 9) for c in (YES, NO) for n in (0, 300)]),
    "swap": (
        SWAP,
        [(i64(m), noise(n, n), noise(n, n, seed=1)) for m in (1, 2, 5) for n in (1, 19)],
    ),
    "until": (
        UNTIL,
        [
            (i64(m), YES, np.zeros(3, "f"), np.array(bound, "f"))
            for m, bound in ((9, 0), (9, 4), (3, 50), (4096, 1e9), (2**62, 4096), (2**62, 9001))
        ],
    ),
    "nested": (
        NESTED,
        [(i64(m), noise(n, 70), noise(70, 70) / 9) for m in (-1, 0, 1, 5) for n in (1, 200)],
    ),
    "scan": (SCAN, [(noise(3), noise(3, t), noise(t, 3)) for t in (1, 7)]),
    "guarded": (GUARDED, [(YES, noise(3), noise(5)), (NO, noise(3), noise(3))]),
}
ON_HOST = {
    "grow": (GROW, [(i64(m), noise(2)) for m in (0, 1, 40)]),
    "ranks": (RANKS, [(c, noise(n, 3)) for c in (YES, NO) for n in (1, 4)]),
    "sizes": (SIZES, [(c, noise(n, 3)) for c in (YES, NO) for n in (1, 4)]),
    "list": (LIST, [(i64(m), noise(n)) for m in (2, 5) for n in (1, 3)]),
}


@pytest.mark.parametrize("name", SUNK | ON_HOST)
def test_agrees_with_onnxruntime(name, backend):
    text, calls = (SUNK | ON_HOST)[name]
    source = parse(text)
    loaded = plait.load(source, backends=[backend], strict=True, threads=3)
    for inputs in calls:
        feeds = {spec.name: x for spec, x in zip(loaded.inputs, inputs, strict=True)}
        assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))


@pytest.mark.parametrize("name", SUNK)
def test_stable_shapes_need_no_python_per_iteration(name, monkeypatch):
    text, calls = SUNK[name]
    loaded, entries, native = plait.load(parse(text)), [], thread_pool.shared_pool()._run
    monkeypatch.setattr(
        thread_pool.shared_pool(), "_run", lambda *a: entries.append(a) or native(*a)
    )
    loaded(*calls[-1])
    # 9,001 trips that stack their rows make three chunks, between a prologue and an epilogue.
    assert len(entries) == (5 if name == "until" else 1)


@pytest.mark.parametrize("name", ON_HOST)
def test_a_segment_compiles_once(name, monkeypatch):
    text, calls = ON_HOST[name]
    loaded = plait.load(parse(text))
    for inputs in calls:
        loaded(*inputs)
    monkeypatch.setattr(jit, "llvm", None)
    for first, x in calls:
        results = loaded.run(
            dict(
                zip(
                    [s.name for s in loaded.inputs], (first, np.concatenate([x, x, x])), strict=True
                )
            )
        )
        assert results["y"].size >= 3 * x.size


def test_no_trips(backend):
    y, sums, steps = plait.load(parse(UNTIL), backends=[backend])(5, False, [1.0, 2.0], 9.0)
    assert (y.tolist(), sums.shape, steps.shape, steps.dtype) == ([1, 2], (0,), (0,), np.int64)
    a, b = noise(2, 2), noise(2, 2, seed=1)
    y, z, rows = plait.load(parse(SWAP), backends=[backend])(0, a, b)
    assert_agree([y, z, rows], [a, b, np.empty((0, 2, 2), np.float32)])
    assert not np.shares_memory(y, a)


EDGES = {
    "no trips, with rows of unknown rank": (
        """(int64 m, int64[] x) => (int64[] y) { y = Loop(m, "") <body = b (int64 i, bool c)
            => (bool go, int64[2] row) { go = Identity(c)  row = Neg(x) }> }""",
        [(i64(m), i64([1, 2])) for m in (0, 2)],
    ),
    "no trips, with rows whose size depends on data": (
        """(int64 m, float[9] x) => (float[] y) { y = Loop(m, "") <body = b (int64[1] i, bool c)
            => (bool go, float[3] row) {
                go = Identity(c)  n = Constant<value_ints = [3]>()
                end = Add(i, n)  row = Slice(x, i, end) }> }""",
        [(i64(m), noise(9)) for m in (0, 4)],
    ),
    "a body that fits only in later trips of an outer loop": (
        """(int64 m, float[1] x) => (float[] y) {
            y = Loop(m, "", x) <body = outer (int64 i, bool c, float[] p) => (bool go, float[] q) {
                go = Identity(c)
                first = ReduceSum(p)
                last = Loop(i, "", first) <body = inner (int64 j, bool d, float[] r)
                    => (bool on, float[] s) {
                        on = Identity(d)  k = Constant<value_ints = [2]>()
                        top, at = TopK(p, k)  t = ReduceSum(top)  s = Add(r, t) }>
                q = Concat<axis = 0>(p, last) }> }""",
        [(i64(3), noise(1))],
    ),
    "a branch that reads past the rank": (
        """(bool c, float[a, b] x) => (int64[] y) { y = If(c) <
            then_branch = t () => (int64 p) { p = Size(x) },
            else_branch = e () => (int64 p) {
                s = Shape(x)  i = Constant<value = int64 {2}>()  p = Gather(s, i) }> }""",
        [(YES, noise(2, 3))],
    ),
    "a branch too large for memory": (
        """(bool c, float[1, 1] x, int64[2] s) => (float[] y) { y = If(c) <
            then_branch = t () => (float[] p) { p = Neg(x) },
            else_branch = e () => (float[] p) {
                e = Expand(x, s)  f = MatMul(e, e)  p = ReduceSum(f) }> }""",
        [(YES, noise(1, 1), i64([10**6, 10**6])), (NO, noise(1, 1), i64([3, 3]))],
    ),
    "a few large rows": (
        """(int64 m, bool start, float[n] x) => (float[] y) { y = Loop(m, start) <body = b
            (int64 i, bool c) => (bool go, float[] row) { go = Identity(c)  row = Neg(x) }> }""",
        [(i64(2), YES, noise(8_000_000)), (i64(5000), YES, noise(100))],
    ),
    "captures in a scan over strings": (
        """(string[2] x, float[2] z) => (float[] y) { y = Scan(x) <num_scan_inputs = 1,
            body = b (string s) => (float[2] row) { row = Neg(z) }> }""",
        [(np.array(["a", "b"], object), noise(2))],
    ),
}


@pytest.mark.filterwarnings("ignore:these nodes run on")
@pytest.mark.parametrize("name", EDGES)
def test_edge(name, backend):
    text, calls = EDGES[name]
    source = parse(text)
    loaded = plait.load(source, backends=[backend])
    for inputs in calls:
        feeds = {spec.name: np.asarray(x) for spec, x in zip(loaded.inputs, inputs, strict=True)}
        assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))


WINDOWS = """(int64 m, float[2, n] x, float s) => (float y, float[] sums) {
    y, sums = Loop(m, "", s) <body = b (int64 i, bool c, float p) => (bool go, float q, float t) {
        go = Identity(c)
        zero = Constant<value_ints = [0]>()  one = Constant<value_ints = [1]>()
        pace = Constant<value_ints = [PACE]>()  offset = Constant<value_ints = [OFFSET]>()
        width = Constant<value_ints = [3]>()
        vector = Unsqueeze(i, zero)  moved = Mul(vector, pace)
        start = Add(moved, offset)  end = Add(start, width)
        window = Slice(x, start, end, one)
        t = ReduceSum<keepdims = 0>(window)  q = Add(p, t) }>
}"""


def windows(pace, offset):
    return parse(WINDOWS.replace("PACE", str(pace)).replace("OFFSET", str(offset)))


@pytest.mark.parametrize(("pace", "offset"), [(1, 0), (2, 1), (1, -4), (-1, 5)])
def test_a_slice_at_the_counter_up_to_the_end_and_past_it(pace, offset, backend):
    source = windows(pace, offset)
    loaded = plait.load(source, backends=[backend], strict=True)
    for length in (2, 8, 9):
        for trips in range(11):
            feeds = {"m": i64(trips), "x": noise(2, length), "s": noise()}
            assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))


def test_a_slice_at_the_counter_that_stays_whole_is_sunk(monkeypatch):
    loaded, entries, native = plait.load(windows(2, 1)), [], thread_pool.shared_pool()._run
    monkeypatch.setattr(
        thread_pool.shared_pool(), "_run", lambda *a: entries.append(a) or native(*a)
    )
    assert loaded(500, np.ones((2, 1002)), 0)[0] == 3000
    assert len(entries) == 2  # The test of the trip count, and the loop.


def test_no_trips_through_a_body_with_a_negative_size(backend):
    source = parse("""(int64 m, int64[1] s) => (float[] y) { y = Loop(m, "") <body = b
        (int64 i, bool c) => (bool go, float[] row) { go = Identity(c)  row = ConstantOfShape(s) }>
    }""")
    loaded = plait.load(source, backends=[backend])
    assert loaded(0, [-1]).shape == (0, 0)
    with pytest.raises(plait.InputError, match="at least 0, found -1"):
        loaded(1, [-1])


def test_only_the_taken_branch_must_fit(backend):
    loaded = plait.load(parse(GUARDED), backends=[backend])
    with pytest.raises(
        plait.InputError, match=r"'q' \(Reshape\): cannot reshape 5 elements into 3"
    ):
        loaded(False, noise(3), noise(5))
    fixed = plait.load(
        parse(GUARDED.replace("[n]", "[3]").replace("[m]", "[5]")), backends=[backend]
    )
    assert fixed(True, [1, 2, 3], noise(5)).tolist() == [-1, -2, -3]
    with pytest.raises(plait.InputError, match="cannot reshape 5 elements into 3"):
        fixed(False, noise(3), noise(5))


def test_a_fault_inside_a_loop(backend):
    source = parse("""(int64 m, float[4] x) => (float[] y) {
        y = Loop(m, "") <body = body (int64 i, bool c) => (bool go, float[] item) {
            go = Identity(c)  item = Gather(x, i) }>
    }""")
    loaded = plait.load(source, backends=[backend])
    with pytest.raises(plait.InputError, match=r"'item' \(Gather\): index 4 is out of range"):
        loaded(5, [1, 2, 3, 4])
    assert loaded(3, [1, 2, 3, 4]).tolist() == [1, 2, 3]


def test_a_long_loop_on_the_host_needs_no_stack():
    trips = 3 * sys.getrecursionlimit()
    assert plait.load(parse(GROW), backends=["reference"])(trips, [1.0]).shape == (trips + 1,)


@pytest.mark.parametrize("size", [2, 300])
def test_a_timeout_stops_an_endless_loop(size, backend):
    loaded = plait.load(parse(ENDLESS), backends=[backend])
    with ThreadPoolExecutor(1) as other, pytest.raises(plait.DeadlineError, match="timeout of"):
        other.submit(loaded.run, {"x": noise(size, size)}, timeout=0.05).result()


def test_a_timeout_stops_one_long_step():
    source = parse(
        "(float[1, 1] x, int64[2] s) => (float[] y) { e = Expand(x, s)"
        "  c = Constant<value_ints = [1]>()  y = ReduceSum(e, c) }"
    )
    with pytest.raises(plait.DeadlineError):
        plait.load(source).run({"x": [[1.0]], "s": [10**6, 10**7]}, timeout=0.05)


@pytest.mark.parametrize("size", [2, 300])
def test_ctrl_c_stops_an_endless_loop(size, backend):
    loaded = plait.load(parse(ENDLESS), backends=[backend])
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        loaded(noise(size, size))
