"""The lowerings of ATen operators, against PyTorch's eager mode."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import plait
from plait import ops
from tests.frontends.torch.cases import CASES, M, N, each
from tests.frontends.torch.lowered import compiled, exported, imported, traced

TRACED, OTHER = {N: 7, M: 9}, {N: 10, M: 12}
SYMBOLIC = [
    name for name, (_, inputs) in CASES.items() if any(N in x for x in inputs if type(x) is tuple)
]


def made(inputs, sizes=TRACED):
    torch.manual_seed(0)
    return [
        x.clone() if torch.is_tensor(x) else torch.randn([sizes.get(n, n) for n in x])
        for x in inputs
    ]


def check(run, function, inputs, tolerance=2e-5):
    found, expected = run(*inputs), tree_leaves(function(*inputs))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_fixed_sizes(name):
    function, inputs = CASES[name]
    check(compiled(traced(function, made(inputs)), "cpu"), function, made(inputs))


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_sizes(name):
    function, inputs = CASES[name]
    run = compiled(traced(function, made(inputs), TRACED.values()))
    for sizes in (TRACED, OTHER):
        check(run, function, made(inputs, sizes))


@pytest.mark.parametrize(
    "name",
    [
        "products",
        "attention",
        "norms",
        "upsampling",
        "upsampling_by_fractions",
        "adaptive_pools",
    ],
)
def test_operators_that_only_an_export_keeps_whole(name):
    function, inputs = CASES[name]
    check(compiled(exported(function, made(inputs))), function, made(inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_ties_between_neighbours_fall_as_in_eager_mode(mode, dtype):
    def function(line, image, last):
        sizes = (41, 82, 141, 164)
        lines = [F.interpolate(line, size, mode=mode) for size in sizes]
        return lines + [F.interpolate(x, (2, n), mode=mode) for x in (image, last) for n in sizes]

    image = torch.randn(1, 4, 2, 2, dtype=dtype)
    inputs = [image[:, :, 0], image, image.contiguous(memory_format=torch.channels_last)]
    check(compiled(exported(function, inputs)), function, inputs)


def test_an_exported_global_pool_whose_channels_lie_last():
    def function(x):
        return F.adaptive_avg_pool1d(x[0].mT, 1), F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1)

    inputs = made([(2, 4, 5, 3)])
    check(compiled(exported(function, inputs)), function, inputs)


def test_a_product_that_is_scaled_by_zero_is_not_read():
    def function(bias, x):
        return torch.addmm(bias, x, x, alpha=0)

    inputs = [torch.ones(3), torch.full((3, 3), math.nan)]
    check(compiled(traced(function, inputs)), function, inputs)


@pytest.mark.parametrize(
    "how", ["bilinear zeros", "bilinear border", "nearest zeros", "bicubic zeros", "bicubic border"]
)
def test_a_grid_that_is_not_finite(how):
    def function(x, grid):
        return F.grid_sample(x, grid, *how.split(), align_corners=True)

    points = torch.tensor([math.nan, math.inf, -math.inf, 1e30, 0.3])
    inputs = [torch.randn(1, 2, 3, 3), torch.cartesian_prod(points, points)[None, None]]
    check(compiled(traced(function, inputs)), function, inputs)


def test_a_far_point_is_reflected_into_the_image():
    def function(x, grid):
        return F.grid_sample(x, grid, padding_mode="reflection", align_corners=True)

    inputs = [torch.ones(1, 1, 3, 3), torch.tensor([[[[1e30, 0], [0, -1e9], [math.inf, 0]]]])]
    check(compiled(traced(function, inputs)), function, inputs)


def test_a_scale_that_only_some_kernels_heed_is_declined():
    graph = exported(lambda x: F.interpolate(x, scale_factor=1.1), made([(1, 1, 4, 4)]))
    with pytest.raises(plait.UnsupportedError, match="not the ratio"):
        imported(graph)


def test_layers_reach_the_ir_whole():
    def layers(x, w):
        y = F.gelu(F.layer_norm(F.conv2d(x, w), (5,)))
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)

    graph = imported(traced(layers, made([(1, 2, 5, 5), (2, 2, 1, 1)]))).graph
    assert {ops.Conv, ops.LayerNorm, ops.Gelu, ops.Attention} <= {type(n.op) for n in graph.nodes}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_round_where_pytorch_rounds(dtype):
    def function(x, scalar):
        names = "add sub mul div remainder floor_divide lt"
        cut = [torch.div(x[:, None], by, rounding_mode="trunc") for by in (x, 0.1)]
        return each(names, x, 0.1), each(names, x, scalar), cut, x * 1e-5 * 1e5, x.sum(), x.mean()

    inputs = [torch.linspace(-3, 5, 64).to(dtype), torch.tensor(0.3)]
    check(compiled(traced(function, inputs)), function, inputs, tolerance=0)


def test_only_a_mean_keeps_its_elements_wide():
    def function(x):
        return each("mean sum", x, dtype=torch.float16)

    inputs = [torch.tensor([1e5, -1e5, 3])]
    check(compiled(traced(function, inputs)), function, inputs, tolerance=0)


def test_a_number_beyond_int64():
    (y,) = compiled(traced(lambda: torch.full((1,), 2**63 + 5, dtype=torch.uint64), []))()
    assert y.tolist() == [2**63 + 5]


def test_a_mask_does_not_hide_a_nan():
    def function(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, mask)

    q, k, mask = made([(1, 3, 4), (1, 5, 4), (3, 5)])
    q[0, 0, 0], mask[1] = math.nan, -math.inf
    (y,) = compiled(traced(function, [q, k, mask]), "cpu")(q, k, mask)
    assert y[0, 0].isnan().all()
    assert (y[0, 1] == 0).all()


@pytest.mark.parametrize(
    ("function", "wrong"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x.index_select(0, i), -3),
        (lambda x, i: x.gather(0, i[None]), -1),
        (lambda x, i: x.scatter(0, i[None], 1), -1),
        (lambda x, i: x[i], 3),
        (lambda x, i: x.long() // i, 0),
        (lambda x, i: x.long() % i, 0),
        (lambda x, i: x.masked_scatter(x < 9 * (i - 1), x[:2].flatten()), 2),
    ],
)
def test_data_that_pytorch_refuses_is_an_error(function, wrong):
    x, good, bad = torch.ones(3, 1), torch.tensor([1]), torch.tensor([wrong])
    run = compiled(traced(function, [x, good]), "cpu")
    check(run, function, [x, good])
    with pytest.raises((RuntimeError, IndexError)):
        function(x, bad)
    with pytest.raises(plait.PlaitError, match=r"out of range|divided by zero"):
        run(x, bad)


@pytest.mark.parametrize("function", [lambda x: x[3], lambda x: x[-4], lambda x: x.narrow(0, 1, 3)])
def test_a_size_that_tracing_ruled_out_is_an_error(function):
    run = compiled(traced(function, [torch.ones(7)], symbolic=[7]), "cpu")
    with pytest.raises(plait.PlaitError, match=r"an index needs|expects a slice"):
        run(torch.ones(3))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.rand_like, "random"),
        (lambda x: F.dropout(x, 0.5), "random"),
        (lambda x: x.as_strided((2,), (2,)), "lies in memory"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), "result 1"),
        (lambda x: x.topk(2, sorted=False), "own algorithm"),
        (lambda x: x.long() // 0, "by zero"),
        (lambda x: x.long() ** -1, "negative power"),
        (lambda x: x.char().clamp(max=300), "beyond the range"),
        (lambda x: x.index_put((x[:, 0, 0, 0] > 0,), x[0]), "data decides"),
    ],
)
def test_what_is_declined_says_why(function, reason):
    with pytest.raises(plait.UnsupportedError, match=reason):
        imported(traced(function, made([(1, 2, 4, 4)])))
