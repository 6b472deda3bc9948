"""Graphs at the edges of what `torch.compile` captures."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from plait.torch import explain


def strictly(model, dynamic=None):
    return torch.compile(model, backend="plait", dynamic=dynamic, options={"strict": True})


def test_a_chain_of_views_is_longer_than_the_stack():
    def model(x):
        x = x + 1
        for _ in range(601):
            x = x.transpose(0, 1)
        return x * 2, x

    x = torch.randn(3, 4)
    assert_close(strictly(model)(x), model(x), check_stride=True)


@pytest.mark.parametrize("shape", [(0, 4, 2, 2), (2, 4, 1, 1), (2, 1, 3, 3)])
def test_axes_without_extent_have_the_strides_of_eager_mode(shape):
    def model(x):
        return x.clone(memory_format=torch.channels_last), x + 1

    x = torch.randn(shape)
    assert_close(strictly(model)(x), model(x), check_stride=True)


def test_strides_follow_an_input_whose_size_has_no_example():
    def model(x):
        return (x * 2).t() + 1

    x = torch.randn(3, 4)
    torch._dynamo.decorators.mark_unbacked(x, 0)
    assert_close((fast := torch.compile(model, backend="plait"))(x), model(x), check_stride=True)
    assert explain(fast, x).to_dict()["clusters"] == [{"mul.Tensor": 1, "add.Tensor": 1}]


@pytest.mark.parametrize("backend", ["cpu", "reference", "onnxruntime"])
def test_every_backend_gives_results_of_their_own(backend):
    def model(x):
        return x.t().contiguous(), x.expand(2, 3, 4).clone(), x.flip(0), x[:, ::2].clone()

    x, fast = (
        torch.randn(3, 4),
        torch.compile(model, backend="plait", options={"backends": backend}),
    )
    assert_close(found := fast(x), model(x), check_stride=True)
    assert x.data_ptr() not in [each.untyped_storage().data_ptr() for each in found]


def test_a_formula_that_was_one_when_traced():
    def model(x):
        return x.new_ones(x.shape[0] // 2, 4).t().clone()

    fast = strictly(model, dynamic=True)
    for x in (torch.randn(3, 4), torch.randn(8, 5)):
        assert_close(fast(x), model(x), check_stride=True)


@torch._dynamo.config.patch(force_parameter_static_shapes=False)
@torch._dynamo.config.patch(force_nn_module_property_static_shapes=False)
def test_a_weight_with_a_dynamic_size_shrinks_where_it_lies():
    model, x = nn.Linear(4, 9, bias=False), torch.randn(3, 4)
    torch._dynamo.maybe_mark_dynamic(model.weight, 0)
    fast = strictly(model)
    for rows in (9, 7):
        model.weight.data = model.weight.data[:rows]
        assert_close(fast(x), model(x))


def test_an_integer_argument_is_not_blamed_on_data():
    fast = torch.compile(lambda x, n: x + n, backend="plait", dynamic=True)
    assert "not known to be a size" in str(explain(fast, torch.ones(3), -3))


def test_a_number_read_from_a_tensor_is_reported():
    def model(x):
        return x * 2, (x > 0).sum().item()

    fast, x = torch.compile(model, backend="plait", fullgraph=True), torch.randn(5)
    assert_close(fast(x), model(x))
    assert "1 _local_scalar_dense: its result is a Python number" in str(explain(fast, x))


def test_an_assertion_on_a_tensor_still_fails():
    def model(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x + 1

    fast = torch.compile(model, backend="plait", fullgraph=True)
    fast(torch.ones(3))
    with pytest.raises(RuntimeError, match="not positive"):
        fast(-torch.ones(3))


def test_branches_and_loops_run_in_plait():
    def model(x):
        x = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x * 2,))
        start = (torch.tensor(0), x)
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), start)[1]

    fast = strictly(model)
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):
        assert_close(fast(x), (torch.sin if x.sum() > 0 else torch.cos)(x * 2) * 8)


def test_the_caller_may_write_to_equal_and_constant_results():
    def model(x):
        return x + 1, x + 1, x.clone(), torch.zeros(3), torch.tensor([1.0, 2.0])

    fast, x = strictly(model), torch.zeros(3)
    for _ in range(2):
        for found, wanted in zip(fast(x), model(torch.zeros(3)), strict=True):
            assert_close(found, wanted)
            found.add_(5)
