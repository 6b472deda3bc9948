"""Graphs that are traced call by call, and those left to AOTAutograd, against eager mode."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import plait


def compiled(model, **settings):
    """Without the cache, which would spare the tracing, and without LLVM, which is slow."""
    options = {"cache_dir": False, "backends": "reference"}
    return torch.compile(model, backend="plait", options=options, **settings)


def sharing(tensors):
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    return [addresses.index(address) for address in addresses]


def check(model, make=lambda: (torch.arange(6.0).view(2, 3) - 2, torch.ones(2, 3))):
    """The results and the inputs afterwards: their values, their strides and their aliases."""
    found, expected = ([*f(*(inputs := make())), *inputs] for f in (compiled(model), model))
    assert_close(found, expected, check_stride=True)
    assert sharing(found) == sharing(expected)


def test_a_repeated_layer_is_traced_once(work):
    def traces(depth):
        torch.compiler.reset(), work.clear()
        blocks = (nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)) for _ in range(depth))
        model, x = nn.Sequential(*blocks), torch.randn(3, 4)
        assert_close(compiled(model)(x), model(x))
        return work["trace"], work["aot_autograd"]

    assert traces(1) == traces(8) == (2, 0)


def test_calls_that_python_takes_for_equal_are_traced_apart():
    def model(x, y):
        n = x.long()
        return n * 1, n * 1.0, (x > 0) * True, (x > 0) * 1, 1 / (y * 0.0), 1 / (y * -0.0)

    check(model)


def test_calls_on_other_strides_or_the_same_tensor_twice_are_traced_apart():
    def model(x, y):
        turned = x.t().contiguous().t()
        return x.reshape(6), turned.reshape(6), x - x, x - y, y - x

    check(model)


def another_name(x, y):
    z = x + y
    same = z.contiguous()
    z.relu_()
    return same, z


def before_and_after(x, y):
    z = x * 2
    before = z + 1
    z[:, 1:] = y[:, :2]
    z -= 3
    return before, z, z[0]


def other_type_and_strides(x, y):
    z = x.t().contiguous().t().half()
    z += y
    return (z,)


def a_copy_stays_apart(x, y):
    z = torch.empty_like(x).copy_(x)
    z += 1
    return z, x.roll(0).mul_(2)


def an_input(x, y):
    before = x * 2
    x.add_(y).mul_(3)
    y.copy_(before)
    return before, x


def an_out_argument(x, y):
    torch.add(x, 1, out=y)
    return (y * 2,)


def a_view_read_later(x, y):
    z = x + y
    row = z[0]
    z += 1
    return (row * 2,)


def through_a_view(x, y):
    z = x + y
    z[0].zero_()
    return (z,)


def through_a_view_of_an_input(x, y):
    x.t().add_(1)
    return (y + 1,)


def a_view_of_an_updated_input(x, y):
    return (x.add_(y)[1],)


def the_shape(x, y):
    return ((x + 1).unsqueeze_(0) + y,)


def a_place_in_the_storage(x, y):
    return (x[1].as_strided((2,), (1,)) + 1,)


PLAIN = [
    *(another_name, before_and_after, other_type_and_strides, a_copy_stays_apart),
    *(an_input, an_out_argument),
]
UNUSUAL = [
    *(a_view_read_later, through_a_view, through_a_view_of_an_input, a_view_of_an_updated_input),
    *(the_shape, a_place_in_the_storage),
]


@pytest.mark.parametrize("model", PLAIN + UNUSUAL)
def test_writes_in_place_and_aliases(work, model):
    check(model)
    assert work["aot_autograd"] == (model in UNUSUAL)


def test_batch_norm_in_training_updates_its_statistics():
    ours, theirs, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(5, 3)
    fast = compiled(ours)
    for _ in range(2):
        assert_close(fast(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_autocast_applies_where_it_does_in_eager_mode(work):
    def model(x, y):
        inside = x @ y.T
        with torch.autocast("cpu", enabled=False):
            return inside, x @ y.T, torch.linalg.matrix_exp(x @ y.T / 8)

    with torch.autocast("cpu"):
        check(model)
        assert torch.is_autocast_enabled("cpu")
    assert not work["aot_autograd"]


def test_a_block_without_gradients_leaves_the_mode_as_it_was(work):
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)

    def model(x):
        with torch.no_grad():
            return layer(x)

    with torch.enable_grad():
        found = compiled(model)(x)
        assert torch.is_grad_enabled() and not found.requires_grad
    assert_close(found, layer(x))
    assert not work["aot_autograd"]


def test_floats_that_vary(work):
    def model(x, scale, slope):
        return functional.leaky_relu(scale / x - scale, slope)

    fast, x = compiled(model, dynamic=True), torch.randn(2, 3)
    for floats in (0.5, 0.1), (-2.5, 0.1), (3.5, 0.3):
        assert_close(fast(x, *floats), model(x, *floats))
    assert (work["splice"], work["aot_autograd"]) == (2, 0)


def test_an_updated_input_that_only_a_later_call_aliases():
    def model(x, y):
        return x.add_(1) * y

    fast = compiled(model)
    strict = torch.compile(
        model, backend="plait", options={"backends": "reference", "strict": True}
    )
    for function in fast, strict:
        assert function(torch.ones(3), torch.ones(3)).tolist() == [2] * 3
    x = torch.ones(3)
    with pytest.warns(UserWarning, match="shares its memory"):
        assert (fast(x, x.view(3)).tolist(), x.tolist()) == ([4] * 3, [2] * 3)
    with pytest.raises(plait.UnsupportedError, match="shares its memory"):
        strict(x, x.view(3))


def test_a_later_alias_in_a_graph_that_aot_autograd_traces():
    def model(x, y):
        x.add_(1)
        return torch.cond(y.sum() > 0, lambda z: z * 2, lambda z: z * 3, [y])

    fast = compiled(model)
    assert fast(torch.ones(3), torch.ones(3)).tolist() == [2] * 3
    x = torch.ones(3)
    with pytest.warns(UserWarning, match="shares its memory"):
        assert fast(x, x.view(3)).tolist() == [4] * 3


@pytest.mark.parametrize(
    "dropout",
    [nn.Dropout().eval(), nn.Dropout1d(0), lambda x: torch.dropout(x, 0.5, train=False)],
)
def test_idle_dropout_gives_its_very_input(dropout):
    def model(x):
        hidden = x * 2
        dropout(dropout(hidden)).add_(1)
        return hidden, dropout(x)

    found, same = compiled(model)(x := torch.ones(1, 2, 1))
    assert found.flatten().tolist() == [3, 3] and same is x
