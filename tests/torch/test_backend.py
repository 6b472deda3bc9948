"""`torch.compile(..., backend="plait")` behaves as eager mode does."""

import copy
import gc
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import plait
from plait.runtime.program import Program
from plait.torch import explain
from plait.torch.piece import Piece


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="plait", dynamic=dynamic, options=options or None)


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).eval()


@pytest.fixture
def programs(monkeypatch):
    """A weak reference to each program that is compiled."""
    made, original = [], Piece.compiled

    def counting(*arguments):
        result = original(*arguments)
        made.append(weakref.ref(result.program))
        return result

    monkeypatch.setattr(Piece, "compiled", counting)
    return made


@torch.library.custom_op("plait_tests::twist", mutates_args=())
def twist(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1) + 1


twist.register_fake(torch.empty_like)


@pytest.mark.long
def test_the_backend_needs_no_import():
    program = """
import torch
f = torch.compile(lambda x: x.relu() + 1, backend="plait", options={"strict": True})
print(f(torch.tensor([-1.0, 2.0])).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1.0, 3.0]\n"


def test_a_custom_operator_stays_in_pytorch_between_two_clusters():
    first, second, x = nn.Linear(8, 16), nn.Linear(16, 4), torch.randn(3, 8)

    def model(x):
        return second(twist(first(x).relu()).tanh())

    assert_close((fast := compiled(model))(x), model(x))
    report = explain(fast, x)
    assert [each["addmm"] for each in report.to_dict()["clusters"]] == [1, 1]
    assert "In PyTorch: 1 plait_tests.twist: it has no lowering" in str(report)
    assert 0.9 < report.to_dict()["share"] < 1


def test_strict_lists_what_would_stay():
    with pytest.raises(Exception, match=r"stay in PyTorch:\s+the node 'twist'.*no lowering"):
        compiled(lambda x: twist(x + 1), strict=True)(torch.ones(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 1}, "no option 'thread'; the closest are 'threads'"),
        ({"workers": 2}, "'workers' does not apply"),
        ({"freezing": "no"}, "freezing must be True or False"),
        ({"threads": 0}, "threads must be"),
        ({"backends": ["gpu"]}, "no backend 'gpu'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.relu, **options)(torch.ones(3))


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_the_modes_of_pytorch_are_accepted(mode):
    fast = torch.compile(lambda x: x * 2 + 1, backend="plait", mode=mode)
    assert fast(torch.ones(2)).tolist() == [3, 3]
    assert explain(fast, torch.ones(2)).to_dict()["share"] == 1


def test_an_unknown_mode_is_named():
    with pytest.raises(Exception, match=r"mode must be one of.*'max-autotune'.*found 'fast'"):
        torch.compile(torch.relu, backend="plait", mode="fast")(torch.ones(2))


def test_options_reach_the_programs(programs):
    model, x = layers(), torch.randn(3, 8)
    fast = compiled(model, backends="onnxruntime", pin={"gelu": "reference"}, cache_dir=False)
    assert_close(fast(x), model(x))
    assert {step.where for step in programs[0]().routine.all_steps()} == {
        "onnxruntime",
        "reference",
    }


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(2, 3),
        lambda x: x[..., ::2],
        lambda x: x[:1].expand(2, -1, -1, -1),
        lambda x: x[..., :1, :1].contiguous(memory_format=torch.channels_last),
    ],
)
def test_results_have_the_strides_of_eager_mode(make, dynamic):
    def model(x):
        y = x.exp()
        return y, (y + 1).permute(3, 0, 1, 2), y.sum(1).expand(2, -1, -1, -1), twist(y * 2)

    x = make(torch.randn(2, 3, 4, 5))
    for found, expected in zip(compiled(model, dynamic)(x), model(x), strict=True):
        # Along an axis of size one, a stride means nothing, and tracing does not keep it.
        assert_close(found.squeeze(), expected.squeeze(), check_stride=True)


def test_tensors_cross_without_a_copy(monkeypatch):
    seen, run = [], Program.run

    def spy(self, feeds):
        seen.extend([*feeds.values(), *(results := run(self, feeds))])
        assert all(array.flags.c_contiguous for array in seen)
        return results

    monkeypatch.setattr(Program, "run", spy)
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    y = compiled(torch.tanh)(x)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]
    x.resize_(1000)


def test_aliases_and_updates_in_place():
    def model(x, total):
        y = x * 2
        total.add_(y.sum())
        x[0].zero_()
        return y, y[1], x.view(-1), y.clone()

    x, total = torch.arange(6.0).view(2, 3).clone(), torch.zeros(())
    y, row, flat, other = compiled(model)(x, total)
    assert (total.item(), x.tolist()) == (30, [[0, 0, 0], [3, 4, 5]])
    row.fill_(7), flat.fill_(1)
    assert y.tolist() == [[0, 2, 4], [7, 7, 7]]
    assert (x.sum().item(), other.sum().item()) == (6, 30)


def test_scalars_tuples_and_sizes_as_arguments():
    def model(pair, n, scale, flag):
        x, y = pair
        z = (x + y).view(-1)[:n] * scale if flag else x - n
        return {"z": z, "rows": x.shape[0] * 2, "ramp": torch.arange(n) + x.shape[0]}

    fast = compiled(model)
    for rows, n, scale, flag in (
        (2, 3, 0.5, True),
        (5, 4, 2.5, True),
        (7, 6, 3.0, True),
        (3, 2, 1, False),
    ):
        pair = torch.randn(rows, 4), torch.randn(4)
        assert_close(fast(pair, n, scale, flag), model(pair, n, scale, flag))


def test_an_integer_argument_may_turn_negative():
    fast, x = compiled(lambda x, n: (x + n).exp()), torch.randn(3)
    for n in 2, 3, -4:
        assert_close(fast(x, n), (x + n).exp())


def test_new_sizes_compile_nothing_more(programs):
    model = layers()
    fast = compiled(lambda x: model(twist(torch.cat([x, x]))).flatten() + x.shape[0], dynamic=True)
    for rows in 2, 3, 9, 300:
        x = torch.randn(rows, 8)
        assert_close(fast(x), model(twist(torch.cat([x, x]))).flatten() + rows)
    assert len(programs) == 2


def test_sizes_that_data_decides_stay_in_pytorch():
    def model(x):
        return x.tanh().nonzero().float().sum() + x.sum().item()

    x = torch.tensor([0.0, 1, 0, 2])
    assert_close(torch.compile(model, backend="plait", fullgraph=True)(x), model(x))


def test_random_numbers_are_drawn_as_in_eager_mode():
    def model(x):
        return torch.rand_like(twist(x.exp()).exp()) - torch.randn(3) * torch.rand(3)

    fast, x = compiled(model), torch.ones(3)
    assert_close(*(torch.manual_seed(1) and each(x) for each in (fast, model)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int32])
def test_element_types(dtype):
    x = torch.arange(6).to(dtype)
    assert_close(compiled(lambda x: (x * 3 + x, x > 2), strict=True)(x), (x * 4, x > 2))


def test_complex_numbers_stay_in_pytorch():
    fast, x = compiled(lambda x: (x * x).abs().exp()), torch.randn(3, dtype=torch.complex64)
    assert_close(fast(x), (x * x).abs().exp())
    assert explain(fast, x).to_dict()["clusters"] == [{"exp": 1}]


def test_compiling_alters_no_buffer_and_each_call_updates_it_once(programs):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    fast = compiled(model := Counter())
    assert [fast(torch.ones(3))[0].item() for _ in range(4)] == [2, 4, 6, 8]
    assert (model.total.tolist(), len(programs)) == ([4, 4, 4], 1)


UPDATES = {
    "load_state_dict": lambda m: m.load_state_dict(layers().state_dict()),
    "assign": lambda m: m.load_state_dict(layers().state_dict(), assign=True),
    "one element": lambda m: m[2].weight[1, 3].add_(5),
    "through data": lambda m: m[0].weight.data.mul_(2),
    "one element through data": lambda m: m[2].weight.data[3, 13].neg_(),
    "two rows swapped": lambda m: m[0].weight.data[5:7].copy_(m[0].weight.data[5:7].flip(0)),
    "one element through NumPy": lambda m: m[0].bias.detach().numpy().put(11, 4),
    "through NumPy": lambda m: m[0].bias.detach().numpy().fill(1),
    "new data": lambda m: setattr(m[0].weight, "data", torch.randn(16, 8)),
}


@pytest.mark.parametrize("update", UPDATES)
def test_weights_are_packed_once_and_again_when_they_change(programs, update):
    fast, x = compiled(model := layers()), torch.randn(3, 8)
    before = [fast(x) for _ in range(3)][-1]
    assert len(programs) == 1
    UPDATES[update](model)
    for _ in range(3):
        assert_close(fast(x), model(x))
    assert len(programs) == 2 and not torch.allclose(before, fast(x))


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        fast, x = compiled(model := layers()), torch.randn(3, 8)
        fast(x), fast(x)
        model.load_state_dict(layers().state_dict())
        assert_close(fast(x), model(x))
        model[2].weight[3, 13] = 9
        assert_close(fast(x), model(x))


def test_a_buffer_that_compiled_code_writes_is_read_anew_after_a_graph_break():
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Buffer(torch.zeros(10, 8))

        def forward(self, x, at):
            self.rows[at] = x
            torch._dynamo.graph_break()
            return x @ self.rows.T

    with torch.inference_mode():
        eager, fast = Memory(), compiled(Memory())
        for step in range(6):
            x, at = torch.randn(1, 8), torch.tensor([step])
            assert_close(fast(x, at), eager(x, at))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_new_row_of_an_embedding_is_seen_with_a_cold_and_a_warm_cache(programs, is_tied):
    for _ in ("cold", "warm"):
        torch.compiler.reset(), torch.manual_seed(0)
        model, x = nn.Sequential(nn.Embedding(99, 8), nn.Linear(8, 99)), torch.tensor([1, 98])
        if is_tied:
            model[1].weight = model[0].weight
        fast = compiled(model)
        fast(x), fast(x)
        model[0].weight.data[98] = 1
        assert_close(fast(x), model(x))
    assert len(programs) == (4 if is_tied else 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(8, 6).T,
        lambda: torch.randn(6, 16)[:, ::2],
        lambda: torch.randn(6, 8, dtype=torch.bfloat16),
    ],
)
def test_a_write_is_seen_in_any_layout_and_type(make):
    model = nn.Linear(8, 6, bias=False)
    model.weight = nn.Parameter(make())
    fast, x = compiled(model), torch.eye(8, dtype=model.weight.dtype)
    fast(x), fast(x)
    model.weight.data[5, 7] = 9
    assert fast(x)[7, 5] == 9


def test_each_write_is_seen_when_threads_share_the_hashing(monkeypatch):
    monkeypatch.setattr("plait.torch.weights._CHUNK_BYTES", 200)
    fast, x = compiled(model := layers(), threads=3), torch.randn(3, 8)
    for weight in model.parameters():
        fast(x), fast(x)
        weight.data.view(-1)[-1] += 1
        assert_close(fast(x), model(x))


def test_freezing_reads_no_weight_again_but_follows_what_pytorch_counts(programs):
    fast, x = compiled(model := layers(), freezing=True), torch.randn(3, 8)
    fast(x)
    model[0].weight.data[0, 0] = 9
    fast(x)
    assert len(programs) == 1
    UPDATES["load_state_dict"](model)
    assert_close(fast(x), model(x))


def test_a_weight_that_changes_at_every_call_becomes_an_input(programs):
    fast, x = compiled(model := layers()), torch.randn(3, 8)
    for _ in range(8):
        model[2].bias.add_(1)
        assert_close(fast(x), model(x))
    assert len(programs) == 3


def test_instances_share_a_graph_but_not_their_weights(programs):
    models, x = [layers() for _ in range(3)], torch.randn(3, 8)
    for model in models * 3:
        assert_close(compiled(model)(x), model(x))
    assert len(programs) == 3
    del model, models[-1]
    gc.collect(), gc.collect()
    assert [program() is None for program in programs] == [False, False, True]


def test_the_cache_tells_weights_apart(tmp_path):
    model, x = layers(), torch.randn(3, 8)
    other = copy.deepcopy(model)
    other[0].weight[5, 5] += 1
    for each in model, other, model:
        torch.compiler.reset()
        assert_close(compiled(each, cache_dir=tmp_path)(x), each(x))
    assert len(list((tmp_path / "programs").iterdir())) == 3  # One holds the graph.


def test_gradients_are_left_to_pytorch_with_one_warning():
    model, x = layers(), torch.randn(3, 8)

    def loss(x):
        y = model(x)
        torch._dynamo.graph_break()
        return y.square().sum()

    with torch.enable_grad(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found, expected = (
            torch.autograd.grad(f(x), model[0].weight) for f in (compiled(loss), loss)
        )
    assert_close(found, expected)
    assert sum("needs gradients" in str(each.message) for each in seen) == 1
    assert explain(compiled(loss), x).to_dict()["share"] == 1


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(plait.InputError, match=r"embedding.*out of range"):
        compiled(nn.Embedding(4, 2))(torch.tensor([4]))


def test_threads_call_one_graph_at_once():
    fast = compiled(model := nn.Linear(256, 256), dynamic=True)
    inputs = [torch.randn(rows, 256) for rows in range(60, 100)]
    fast(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(torch.no_grad()(fast), inputs)), list(map(model, inputs)))


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_plait_works_on_the_threads_of_pytorch():
    program = """
import os, torch
torch.set_num_threads(3), torch.set_grad_enabled(False)
model, x = torch.nn.Linear(512, 512), torch.randn(4096, 512)
expected, threads = model(x).relu(), set(os.listdir("/proc/self/task"))
fast = torch.compile(model, backend="plait", options={"strict": True})
torch.testing.assert_close(fast(x).relu(), expected)

def spent():
    tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    return {t: int(open(f"/proc/self/task/{t}/schedstat").read().split()[0]) for t in tasks}

before = spent()
for _ in range(20):
    fast(x)
busy = {task for task, time in spent().items() if time - before[task] > 5e6}
print(bool(busy), busy <= threads)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True True\n"


def test_explain_needs_a_compiled_model():
    with pytest.raises(plait.InputError, match="ran no graph"):
        explain(layers(), torch.randn(3, 8))
