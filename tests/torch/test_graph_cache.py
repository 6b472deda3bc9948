"""A restart traces and compiles nothing, unless something that shapes the program has changed."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from plait.torch import explain


@pytest.fixture
def restart(tmp_path, work):
    """Compiles as a new process would, and compares with eager mode."""

    def run(model, *inputs, dynamic=None, **options):
        torch.compiler.reset(), work.clear()
        options = {"cache_dir": tmp_path, "backends": "reference", **options}
        fast = torch.compile(model, backend="plait", dynamic=dynamic, options=options)
        assert_close(fast(*inputs), model(*inputs), check_stride=True)
        return fast

    return run


def test_a_restart_does_no_costly_work_and_reports_the_same(restart, work):
    layer = nn.Linear(4, 4)

    def model(x):
        y = torch.linalg.matrix_exp(layer(x).unflatten(1, (2, 2)) / 4)
        return y.tanh()[1:].mT, x.shape[0] * 2

    cold = explain(restart(model, torch.randn(3, 4), dynamic=True), torch.randn(3, 4)).to_dict()
    assert work["trace"] and work["compile"] == 2 and cold["left"]
    warm = restart(model, torch.randn(5, 4), dynamic=True)
    x = torch.randn(7, 4)
    assert explain(warm, x).to_dict() == cold
    assert_close(warm(x), model(x), check_stride=True)
    assert not work


def test_other_weights_need_only_a_new_program(restart, work):
    x = torch.randn(3, 4)
    restart(nn.Linear(4, 4), x)
    fast = restart(model := nn.Linear(4, 4), x)
    assert work == {"compile": 1}
    model.weight.data[3, 3] = 9
    assert_close(fast(x), model(x))
    assert work == {"compile": 2}


def test_an_update_is_made_after_a_restart_and_an_alias_sees_it(tmp_path, work):
    def model(x, y):
        return x.add_(1) * y

    for is_aliased, expected in (False, 2), (False, 2), (True, 4):
        torch.compiler.reset(), work.clear()
        x = torch.ones(3)
        y = x.view(3) if is_aliased else torch.ones(3)
        fast = torch.compile(model, backend="plait", options={"cache_dir": tmp_path})
        assert (fast(x, y).tolist(), x.tolist()) == ([expected] * 3, [2] * 3)
        assert work["aot_autograd"] == is_aliased


X = torch.arange(6).view(2, 3)
# Pairs of a function and its input, which differ in one respect.
PAIRS = {
    "operator": [(lambda x: x.sin(), X), (lambda x: x.cos(), X)],
    "number": [(lambda x: x * 2, X), (lambda x: x * 3, X)],
    "type of a number": [(lambda x: x * 2, X), (lambda x: x * 2.0, X)],
    "keyword": [(lambda x: x.sum(dim=0), X), (lambda x: x.sum(dim=1), X)],
    "wiring": [(lambda x: x - x * 2, X), (lambda x: x * 2 - x, X)],
    "literal": [(lambda x, n=n: x * torch.tensor([1, 2, n]), X) for n in (3, 4)],
    "element type": [(torch.neg, X), (torch.neg, X.float())],
    "strides": [(torch.neg, X), (torch.neg, X.t().contiguous().t())],
}


@pytest.mark.parametrize("change", PAIRS)
def test_another_graph_is_a_miss(restart, work, change):
    for model, x in PAIRS[change]:
        restart(model, x)
        assert work["trace"]
    restart(model, x)
    assert not work


@pytest.mark.parametrize(
    "setting",
    [lambda: torch.autocast("cpu"), lambda: sdpa_kernel(SDPBackend.MATH)],
    ids=["autocast", "attention"],
)
def test_another_global_setting_is_a_miss(restart, work, setting):
    def model(x):
        return functional.scaled_dot_product_attention(x, x, x)

    for context in nullcontext, setting:
        with context():
            restart(model, torch.eye(4).view(1, 1, 4, 4))
        assert work["trace"]


def test_another_default_type_is_a_miss(restart):
    restart(torch.sin, X)
    torch.set_default_dtype(torch.float64)
    try:
        restart(torch.sin, X)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_float_that_a_guard_has_fixed_is_in_the_key_to_its_last_bit(restart):
    def model(x, threshold):
        return functional.threshold(x, threshold, 0)

    for threshold in 0.3, 0.30000000000000004:
        restart(
            model, torch.tensor([0.30000000000000004] * 2, dtype=float), threshold, dynamic=True
        )


def test_other_guards_on_the_sizes_are_a_miss(restart):
    for rows in 3, 9:
        restart(lambda x: x[:5] + 1, torch.randn(rows, 4), dynamic=True)


def test_a_guard_that_tracing_adds_is_in_force_after_a_restart(tmp_path, work, monkeypatch):
    def by_length(x):
        return x + 1 if x.shape[0] // 2 > 2 else x - 1

    table = {torch.ops.aten.exp2.default: by_length}
    monkeypatch.setattr("plait.torch.expansion._decompositions", lambda: table)
    options = {"cache_dir": tmp_path, "backends": "reference"}
    for lengths in (3, 9), (8, 4), (2, 7):
        torch.compiler.reset(), work.clear()
        fast = torch.compile(lambda x: x.exp2(), backend="plait", dynamic=True, options=options)
        for x in map(torch.zeros, lengths):
            assert_close(fast(x), by_length(x))
        assert work["trace"] == (2 if lengths == (3, 9) else 0)


def test_strict_is_not_answered_from_a_lenient_entry(restart):
    restart(torch.linalg.matrix_exp, torch.eye(2))
    with pytest.raises(Exception, match="stay in PyTorch"):
        restart(torch.linalg.matrix_exp, torch.eye(2), strict=True)


def test_a_function_of_the_user_is_traced_at_every_start(restart):
    factors = []

    @torch.compiler.allow_in_graph
    def scaled(x):
        return x * factors[-1]

    for factor in 2, 3:
        factors.append(factor)
        restart(lambda x: scaled(x) + 1, X)


def test_a_damaged_entry_is_a_miss(restart, work, tmp_path):
    restart(torch.neg, X)
    for path in (tmp_path / "programs").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    restart(torch.neg, X)
    assert work["trace"]


@pytest.mark.long
def test_a_new_process_starts_without_the_tracer_and_the_compiler(tmp_path):
    program = """
import sys, torch
torch.manual_seed(0), torch.set_grad_enabled(False)
model, x = torch.nn.TransformerEncoderLayer(16, 2).eval(), torch.randn(5, 3, 16)
fast = torch.compile(model, backend="plait", dynamic=True, options={"cache_dir": sys.argv[1]})
torch.testing.assert_close(fast(x), model(x))
print([name in sys.modules for name in ("plait.torch.expansion", "plait.compiler.pipeline")])
"""
    command = [sys.executable, "-c", program, tmp_path]
    starts = [subprocess.check_output(command, text=True) for _ in range(2)]
    assert starts == ["[True, True]\n", "[False, False]\n"]
