"""Measured placement, on backends whose times are made up: the clock moves only when they run."""

import time
import warnings

import numpy as np
import pytest

import plait
from plait.backends.device import HOST
from plait.support.call_context import CallContext
from tests.backends.fakes import Fake, Remote, install
from tests.models import assert_agree, model, noise

W, F = noise(64, 64) / 8, noise(1, 1, 1) / 8
SOURCE = model("m = x @ W; c = Conv(m, F); y = c @ W", x="float32[n, 1, 64]", W=W, F=F)
X = noise(2, 1, 64)


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        self.now += 1e-6
        return self.now

    def costing(self, **milliseconds):
        def before(cluster, context):
            self.now += sum(milliseconds[node.op.name] for node in cluster.nodes) / 1e3

        return before


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", clock := Clock())
    return clock


def measured(cache_dir=False, **options):
    loaded = plait.load(
        SOURCE, backends=["a", "b"], placement="measured", cache_dir=cache_dir, **options
    )
    assert_agree([loaded(X)], [(X @ W * F) @ W])
    return loaded


def places(loaded, x=X):
    return "".join(loaded.explain({"x": x}).placement[name] for name in "mcy")


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((5, 5), (1, 1), "bbb"),
        ((1, 1), (5, 5), "aaa"),
        ((1, 9), (9, 1), "aba"),
        # A gain that timings could have made up is not worth two more boundaries.
        ((10, 10), (20, 9.7), "aaa"),
    ],
)
def test_the_fastest_plan_wins(monkeypatch, clock, a, b, expected):
    speeds = {"a": a, "b": b}
    costs = {name: clock.costing(MatMul=m, Conv=c) for name, (m, c) in speeds.items()}
    install(monkeypatch, *(Fake(name, before=costs[name]) for name in "ab"))
    loaded = measured()
    assert places(loaded) == expected
    race = loaded.explain({"x": X}).to_dict()["race_ms"]
    for name, (m, c) in speeds.items():
        assert race[name] == pytest.approx(2 * m + c, rel=0.01)


@pytest.mark.parametrize(("upload_ms", "expected"), [(0, "aba"), (20, "aaa")])
def test_transfers_count(monkeypatch, clock, upload_ms, expected):
    class Slow(Remote):
        def upload(self, array):
            clock.now += upload_ms / 1e3
            return super().upload(array)

    a = Fake("a", device=HOST, before=clock.costing(MatMul=1, Conv=9))
    install(monkeypatch, a, Fake("b", device=Slow(), before=clock.costing(MatMul=9, Conv=1)))
    loaded = measured()
    assert places(loaded) == expected
    assert ("mixed" in loaded.explain({"x": X}).to_dict()["race_ms"]) == (expected == "aba")


def test_a_schedule_that_loses_the_race_is_dropped(monkeypatch, clock):
    a, b, turns = clock.costing(MatMul=1, Conv=9), clock.costing(MatMul=9, Conv=1), [None]

    def with_cold_caches(name, cost):
        def before(cluster, context):
            clock.now += 0.05 * (turns[-1] != name)
            turns.append(name)
            cost(cluster, context)

        return Fake(name, before=before)

    install(monkeypatch, with_cold_caches("a", a), with_cold_caches("b", b))
    loaded = measured()
    assert places(loaded) == "aaa"
    assert loaded.explain({"x": X}).to_dict()["race_ms"]["mixed"] > 100


def test_pins_hold(monkeypatch, clock):
    costs = {"a": clock.costing(MatMul=5, Conv=5), "b": clock.costing(MatMul=1, Conv=1)}
    install(monkeypatch, *(Fake(name, before=costs[name]) for name in "ab"))
    assert places(measured(pin={"y": "a"})) == "bba"


def test_each_warm_up_decides_for_the_sizes_near_it(monkeypatch, clock):
    rows = [2]

    def b(cluster, context):
        clock.now += rows[0] * len(cluster.nodes) / 1e3

    install(monkeypatch, Fake("a", before=clock.costing(MatMul=9, Conv=9)), Fake("b", before=b))
    loaded, rows[0] = measured(), 50
    loaded.warmup({"x": noise(50, 1, 64)})
    assert [places(loaded, noise(n, 1, 64)) for n in (2, 3, 40, 50)] == ["bbb"] * 2 + ["aaa"] * 2


def test_timings_are_kept_and_damaged_ones_are_taken_again(monkeypatch, clock, tmp_path):
    def load(**options):
        a = Fake("a", before=clock.costing(MatMul=1, Conv=9))
        install(monkeypatch, a, b := Fake("b", before=clock.costing(MatMul=9, Conv=1)))
        assert places(measured(tmp_path, **options)) == "aba"
        return len(a.compiled + b.compiled)

    cold = load()
    assert load() == 3 < cold
    (path,) = tmp_path.glob("timings/*")
    for content in ("", "{", path.read_text().replace('"a"', '"z"')):
        path.write_text(content)
        assert load() == cold
    assert load(threads=7) == cold
    with pytest.warns(UserWarning, match="cannot compute in bf16"):
        assert load(precision="bf16") == cold


def test_a_backend_that_fails_in_the_trial_is_left_out(monkeypatch, clock):
    def crash(cluster, context):
        raise RuntimeError("lost")

    install(monkeypatch, Fake("a", before=crash), Fake("b", before=clock.costing(MatMul=1, Conv=1)))
    with pytest.warns(UserWarning, match="leaves out 'a'.*lost"):
        assert places(measured()) == "bbb"
    with pytest.raises(plait.BackendError, match="lost"):
        measured(strict=True)


def test_bad_input_spoils_no_later_call():
    source = model("y = Exp(Gather(x, NonZero(i)))", x="float32[2]", i="int64[n]")
    loaded = plait.load(
        source, backends=["cpu", "reference"], placement="measured", cache_dir=False
    )
    with warnings.catch_warnings(action="error"):
        with pytest.raises(plait.InputError, match="Gather"):
            loaded(noise(2), [0, 0, 1])
        assert_agree([loaded(noise(2), [0, 1])], [np.exp(noise(2))[None, 1:]])


def test_a_trial_that_left_a_backend_out_is_not_kept(monkeypatch, clock, tmp_path):
    def crash(cluster, context):
        raise RuntimeError("lost")

    slow, fast = clock.costing(MatMul=5, Conv=5), clock.costing(MatMul=1, Conv=1)
    install(monkeypatch, Fake("a", before=crash), Fake("b", before=slow))
    with pytest.warns(UserWarning, match="leaves out 'a'"):
        measured(tmp_path)
    install(monkeypatch, Fake("a", before=fast), Fake("b", before=slow))
    assert places(measured(tmp_path)) == "aaa"


def test_timings_are_not_stored_without_a_code_digest(monkeypatch, clock, tmp_path):
    monkeypatch.setattr("plait.compiler.autotuning.measured.code_digest", lambda: "")
    install(monkeypatch, *(Fake(name, before=clock.costing(MatMul=1, Conv=1)) for name in "ab"))
    measured(tmp_path)
    assert not any(tmp_path.glob("timings/*"))


def test_timings_are_not_read_without_a_code_digest(monkeypatch, clock, tmp_path):
    # One key for all, so that there is an entry to find.
    monkeypatch.setattr("plait.compiler.autotuning.measured.key_of", lambda *parts: "0" * 32)
    slow, fast = clock.costing(MatMul=5, Conv=5), clock.costing(MatMul=1, Conv=1)
    install(monkeypatch, Fake("a", before=slow), Fake("b", before=fast))
    measured(tmp_path)
    install(monkeypatch, Fake("a", before=fast), Fake("b", before=slow))
    assert places(measured(tmp_path)) == "bbb"
    monkeypatch.setattr("plait.compiler.autotuning.measured.code_digest", lambda: "")
    assert places(measured(tmp_path)) == "aaa"


def test_a_call_that_can_only_be_cancelled_holds_a_trial(monkeypatch, clock, tmp_path):
    """Such as each part of a batch that is spread over workers."""
    install(monkeypatch, *(Fake(name, before=clock.costing(MatMul=1, Conv=1)) for name in "ab"))
    loaded = plait.load(SOURCE, backends=["a", "b"], placement="measured", cache_dir=tmp_path)
    loaded._run({"x": X}, CallContext(cancelled=lambda: False))
    assert any(tmp_path.glob("timings/*"))


def test_a_call_with_a_timeout_holds_no_trial(monkeypatch, clock):
    costs = {"a": clock.costing(MatMul=5, Conv=5), "b": clock.costing(MatMul=1, Conv=1)}
    install(monkeypatch, *(Fake(name, before=costs[name]) for name in "ab"))
    loaded = plait.load(SOURCE, backends=["a", "b"], placement="measured", cache_dir=False)
    with pytest.warns(UserWarning, match="until `warmup`"):
        loaded.run({"x": X}, timeout=60)
    assert clock.now == pytest.approx(0.015, abs=1e-3)
    loaded.warmup({"x": X})
    assert loaded.explain({"x": X}).to_dict()["race_winner"] == "b"
