"""How each delegate is called: its memory, errors, deadlines and warm-up."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from plait.ir import Sizes
from plait.support.call_context import UNLIMITED, CallContext, Probe
from tests.backends.delegates.agreement import bound, compiled, load, on_each_delegate
from tests.models import model, noise
from tests.ops.test_control_flow import ENDLESS, parse

pytestmark = on_each_delegate

NEGATION = model("y = Neg(x)", x="float32[n]")


def test_it_fills_the_given_array_and_tells_the_probe(delegate):
    x, y, probe = noise(9), np.empty(9, "f4"), Probe()
    x.flags.writeable = False
    bound(delegate, NEGATION, n=9)([x], [y], CallContext().probed(probe))
    assert np.array_equal(y, -x) and probe.set_up_at is not None


def test_results_that_are_inputs_constants_or_repeats_are_written(delegate):
    text = "y = Identity(x)\ny1 = Neg(x)\ny2 = Neg(x)\ny3 = Identity(W)"
    x, weights = noise(300), noise(300, seed=1)
    outputs = [np.zeros(300, "f4") for _ in range(4)]
    bound(delegate, model(text, x="float32[300]", W=weights))([x], outputs, UNLIMITED)
    np.testing.assert_array_equal(outputs, [x, -x, -x, weights])


@pytest.mark.parametrize(("given", "result"), [("i4", "f4"), ("f4", "f8")])
def test_element_types_are_checked(delegate, given, result):
    with pytest.raises(plait.BackendError, match="expected a tensor of float32"):
        bound(delegate, NEGATION, n=3)([np.ones(3, given)], [np.empty(3, result)], UNLIMITED)


def test_results_of_unknown_size(delegate):
    loaded = load(delegate, model("y = Neg(Compress(x, Less(x, 0.0)))", x="float32[n]"))
    for x in (noise(9), noise(40), abs(noise(9))):
        np.testing.assert_array_equal(loaded(x), -x[x < 0], strict=True)


def test_calls_may_overlap(delegate):
    table = noise(500, 8)
    loaded = load(delegate, model("y = Gather(W, i)", W=table, i="int64[n]"))

    def call(n):
        indices = np.arange(n % 7 * 80 + 30)
        try:
            return np.array_equal(loaded.run({"i": indices}, timeout=60)["y"], table[indices])
        except plait.InputError:
            return len(indices) > 500

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(400)))


@pytest.mark.parametrize("index", [4, -5, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize(
    "text",
    [
        "y = Gather(x, i, axis=1)",
        "y = GatherElements(x, Expand(i, [3, 2]), axis=1)",
        "y = GatherND(x, i)",
        "y = ScatterElements(x, i, [[1.0, 2.0]], axis=1)",
        "y = ScatterND(x, i, [1.0])",
    ],
)
def test_an_index_out_of_range_is_reported_as_by_the_reference(delegate, text, index):
    source, messages = model(text, x="float32[3, n]", i="int64[1, 2]"), set()
    for backend in (delegate, "reference"):
        with pytest.raises(plait.InputError, match=f"index {index} is out of range") as caught:
            plait.load(source, backends=[backend], strict=True)(noise(3, 4), [[0, index]])
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_an_empty_axis_has_no_index(delegate):
    with pytest.raises(plait.InputError, match=r"'y'.* out of range for an axis of size 0"):
        load(delegate, model("y = Gather(x, i)", x="float32[n]", i="int64[2]"))(noise(0), [0, 0])


def test_a_region_that_reads_indices_stays_on_the_host_which_reports_them(delegate):
    loaded = load(
        delegate,
        parse("""(bool c, float[3] x, int64[1] i) => (float[] y) { y = If(c) <
            then_branch = a () => (float[] p) { p = Gather(x, i) },
            else_branch = b () => (float[] p) { p = Cast<to = 1>(i) }> }"""),
    )
    assert loaded(False, noise(3), [7]) == 7
    with pytest.raises(plait.InputError, match="index 7 is out of range"):
        loaded(True, noise(3), [7])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_cancelled_call_stops_part_way(delegate, threads):
    steps = "".join(f"t{i + 1}_ = Tanh(t{i}_ @ x)\n" for i in range(100))
    source = model(f"t0_ = Neg(x)\n{steps}y = Neg(t100_)", x="float32[n, n]")
    run = compiled(delegate, source, threads=threads).bind(Sizes({"n": 1000}))
    y, answers = np.full((1000, 1000), 7, "f4"), iter([False])
    with pytest.raises(plait.DeadlineError, match="cancelled"):
        run([noise(1000, 1000)], [y], CallContext(cancelled=lambda: next(answers, True)))
    assert (y == 7).all()


def test_a_timeout_stops_an_endless_loop_on_any_thread(delegate):
    loaded, feeds = load(delegate, parse(ENDLESS)), {"x": noise(2, 2)}
    with pytest.raises(plait.DeadlineError, match="timeout of"):
        loaded.run(feeds, timeout=0.02)
    with ThreadPoolExecutor(1) as other, pytest.raises(plait.DeadlineError, match="timeout of"):
        other.submit(loaded.run, feeds, timeout=0.02).result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_call_with_a_timeout(delegate):
    loaded, x = load(delegate, NEGATION), noise(9)
    loaded.run({"x": x}, timeout=60)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            os._exit(not np.array_equal(loaded.run({"x": x}, timeout=60)["y"], -x))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_stops_an_endless_loop(delegate):
    loaded = load(delegate, parse(ENDLESS))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        loaded(noise(2, 2))


def test_a_missing_package_is_named(delegate, monkeypatch):
    monkeypatch.setitem(sys.modules, delegate, None)
    with pytest.raises(plait.BackendError, match=f"`pip install {delegate}`"):
        load(delegate, NEGATION)
