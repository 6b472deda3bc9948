"""Functions of tensors that give many results each, by family, with the inputs that they take.

An input is a tensor, or a shape for random floats. `N` and `M` are sizes that a symbolic graph is
run with other values of.
"""

import math

import torch
from torch.nn import functional as F

aten = torch.ops.aten
N, M = "N", "M"
INF = math.inf
CASES = {}
SPECIAL = torch.tensor([0, -0.0, 1, -1, 0.5, -2.5, 0.1, 8, 1000, INF, -INF, math.nan])
WHOLE = torch.tensor([1, -1, 2, -3, 7, -7, 100, -128])


def case(*inputs):
    def register(function):
        CASES[function.__name__] = function, inputs
        return function

    return register


def each(names, *arguments, **options):
    return [getattr(torch, name)(*arguments, **options) for name in names.split()]


@case((N, M, 4), (3, 4), (3,))
def products(x, w, bias):
    rows, nan = x[0], torch.full_like(bias, math.nan)
    return [
        F.linear(x, w, bias),
        F.linear(rows[0], w),
        x @ x.mT,
        torch.addmm(bias, rows, w.T, beta=0.5, alpha=2),
        torch.addmm(nan, rows, w.T, beta=0),
        torch.addmv(bias, w, rows[0]),
        torch.baddbmm(bias[0], x, x.mT, alpha=-1),
    ]


@case((2, 4, N, 8), (2, 4, M, 8), (N, M))
def attention(q, k, bias):
    attend = F.scaled_dot_product_attention
    visible = (bias > 0) & (torch.arange(q.shape[2])[:, None] != 1)
    hiding = bias.masked_fill(~visible, -INF)
    return [
        attend(q, k, -k),
        attend(q, k, -k, visible),
        attend(q, k, -k, hiding, scale=0.3),
        attend(q, k, -k, is_causal=True),
        attend(q, k[:, :2], k[:, 2:], hiding, enable_gqa=True),
        attend(q, k[:, :2], k[:, 2:], bias * q[..., :1], enable_gqa=True),
        attend(q[0], k[0], k[1, ..., :3], visible),
        aten._safe_softmax(hiding, -1),
    ]


@case((2, 4, N, M), (6, 2, 3, 2), (6,))
def convolutions(x, w, bias):
    return [
        F.conv2d(x, w, bias, stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        F.conv1d(x[:, :2, 0], w[..., 0], padding=2),
        F.conv3d(x[:, :2, None], w[:, :, None], bias),
        F.conv_transpose2d(x, w[:4], bias[:4], 2, 1, (1, 0), groups=2),
    ]


@case((2, N, M, 3))
def adaptive_pools(x):
    return [
        F.adaptive_avg_pool1d(x[0], 1),
        F.adaptive_avg_pool1d(x[0, 0].T, 3),
        F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), (1, 2)),
        F.adaptive_avg_pool3d(x.permute(3, 0, 1, 2), (1, 2, 2)),
    ]


@case((2, 3, N, M))
def pools(x):
    return [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x[0], 2, 3, 1, dilation=2, ceil_mode=True),
        F.max_pool1d(x[0, ..., :6], 2),
        F.max_pool3d(x, 2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (3, 11)),
        F.adaptive_avg_pool2d(x[..., :4, :6], 2),
        F.adaptive_max_pool2d(x, (4, 2)),
    ]


@case((N, 4, M), (4,), (4,))
def norms(x, weight, bias):
    return [
        torch.native_layer_norm(x.mT, (4,), weight, bias, 1e-3),
        F.layer_norm(x, x.shape[1:]),
        F.group_norm(x, 2, weight, bias),
        F.rms_norm(x.mT, (4,), weight),
        F.batch_norm(x, bias, weight.abs(), weight, bias, eps=0.1),
        F.instance_norm(x, weight=weight),
        F.normalize(x),
        each("softmax log_softmax", x, 1),
        x[0, 0, 0].softmax(0),
    ]


@case(SPECIAL)
def functions_of_special_values(x):
    return [
        each("abs neg sign signbit floor ceil round trunc sqrt rsqrt reciprocal isnan isinf", x),
        each("exp exp2 expm1 log log2 log10 log1p erf sigmoid tanh asinh atan relu", x),
        [x**n for n in (0.5, -0.5, 2, -1, 0)],
        [F.leaky_relu(x, 0.2), F.elu(x, 0.5), F.hardtanh(x), F.softplus(x), x.clamp(2, 1)],
    ]


@case(SPECIAL[:, None], SPECIAL)
def pairs_of_special_values(x, y):
    names = "add mul div pow fmod remainder floor_divide atan2 copysign maximum minimum fmax fmin"
    return each(f"{names} eq ne lt le gt ge", x, y), torch.div(x, y, rounding_mode="trunc")


@case((N, M))
def activations(x):
    return F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.hardswish(x), F.selu(x)


@case(WHOLE[:, None], WHOLE.to(torch.int8))
def integers(x, y):
    return [
        each("add sub mul div fmod remainder floor_divide bitwise_and bitwise_or eq lt", x, y),
        [torch.div(x, y, rounding_mode="trunc"), torch.sub(x, y, alpha=3), x // -2, x % 3, x**2],
        [x << 2, y >> 1, ~y, x ^ 5, -y.byte(), ~y.byte(), y.floor(), y.sign(), y.sqrt()],
    ]


@case(WHOLE.int(), torch.tensor(2.5, dtype=torch.float64), (8,))
def promotion(whole, scalar, x):
    yes, no = whole > 0, x > 0
    return [
        [whole + 0.5, whole * scalar, x * scalar, whole < 1.5, whole.char() == 257, x + whole],
        [yes + no, yes * no, yes + 1, yes < no, yes.sum(), torch.logical_xor(x, whole), ~yes],
        [torch.where(yes, whole, x), torch.where(no, 1, 0.5), x.to(torch.int16), x.bool()],
        x.view(torch.int32),
    ]


@case((N, M))
def sizes_as_numbers(x):
    n, m = x.shape
    counts = torch.arange(n)
    return [
        [x * n, x / m, counts % m, counts < m - 4, torch.full((m,), n), counts.clamp(max=m - 3)],
        [x * (n / m), x - m**-0.5, counts * (0.5 * n + 1), x / torch.sym_sqrt(n)],
    ]


@case((N, 3, M))
def reductions(x):
    return [
        each("sum mean prod max min argmax argmin var", x),
        each("sum mean amax amin var_mean", x, (0, -1), keepdim=True),
        each("max min argmax prod cumsum cumprod", x, 1),
        each("sum amax max argmax cumsum sort", x[0, 0, 0], 0),
        [x.sum([]), x.var(1, correction=0), x.sum(1, dtype=torch.float64), (x > 0).cumsum(2)],
        [each("any all", x > 1, 1), each("any all", x > 1, ()), x.any(), x[:0].all(), x[:0].sum(0)],
        [torch.linalg.vector_norm(x, order, 2) for order in (0, 1, 2, 3, INF, -INF)],
        [x.topk(2), x.topk(3, 0, largest=False), x.round().sort(stable=True, descending=True)],
    ]


@case(SPECIAL)
def order_of_special_values(x):
    return each("max min sort", x, 0), x.topk(4), x[2:-1].argmax()


@case((N, 4, M))
def views(x):
    return [
        [
            x.view(-1, 2),
            x.permute(2, 0, -2),
            x[:, :1].squeeze(1),
            x[:, None].expand(2, -1, 3, 4, -1),
        ],
        [
            x.repeat(2, 1, 2, 1),
            x.flip(0, -1),
            x.roll(1, 1),
            x.tril(1),
            x.triu(-1),
            x.unfold(2, 3, 2),
        ],
        x[:3, :, :4].diagonal(1, 2, 1),
    ]


@case((N, 4, M))
def slices(x):
    n = x.shape[0]
    return [
        [
            x[1:],
            x[-3:],
            x[:-1],
            x[::2],
            x[..., 1:-1:3],
            x[3:1],
            x[:, -9:9],
            x[n - 2 :],
            x[-n + 1 :],
        ],
        [x[-1], x.select(0, n - 2), x[:, 1], x.split(3, 1), x.split([1, n - 1]), x.unbind(1)],
        [torch.cat([x, torch.empty(0), x[1:].double()]), torch.stack([x, -x], -1)],
        [
            F.pad(x, (1, 2, -1, 1), value=3),
            F.pad(x, (2, 3), "reflect"),
            F.pad(x, (1, 2), "circular"),
        ],
        F.pad(x, (2, -1, 1, 5), "replicate"),
    ]


@case((N, 4, M))
def updates(x):
    y = x.clone()
    y[1:3] = x[0]
    y[-1] = 2
    y[..., ::2] += 1
    y[x > 1] = 0.5
    y[:, 1].copy_(x[:, 0].int())
    y[:3, :, :4].diagonal(1, 2, 1).mul_(3)
    return y


@case((N, 4, M), torch.tensor([[3, 0, 1], [2, 2, 0]]))
def indexing(x, i):
    deep = i[:, :, None]
    return [
        [F.embedding(i, x[0]), F.embedding(i.int(), x[0], 0), x.index_select(1, i[0])],
        [x[i - 2], x[:, i], x[i, -i], x[:, i, i[0]], x[i, :, i[0]], x[None][:, i, :, i]],
        [x.gather(1, deep), x.scatter(1, deep[:1], -x), x.scatter(0, deep, 7)],
        [x.scatter_add(1, deep, x), x.index_add(1, i[1], x[:, :3]), x.masked_scatter(x > 0, -x)],
        [
            x.scatter_reduce(1, deep, -x, name, include_self=include_self)
            for name in ("sum", "prod", "mean", "amax", "amin")
            for include_self in (False, True)
        ],
        [x.index_put((i, i), x[0, 0], accumulate=True), aten.index_put(x, [None, i[0]], x[:, :3])],
        aten.index_put(x[None], [None, i[0], None, i[1]], x[:3, None, :, 0]),
    ]


@case((N, M))
def generators(x):
    n = x.shape[0]
    return [
        [torch.arange(2, n), torch.arange(n, 0, -2), torch.arange(0.5, 2, 0.3), torch.eye(3)],
        [torch.zeros_like(x), x.new_ones(n, dtype=torch.bool), torch.full((n, 2), 1.5)],
        [x + torch.tensor([2.0]), torch.scalar_tensor(3), torch.linspace(0, 1, 5)],
    ]


@case((2, 3, N, M))
def upsampling(x):
    return [
        [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")],
        [F.interpolate(x, (4, 13), mode=mode) for mode in ("nearest", "nearest-exact", "bicubic")],
        [
            F.interpolate(x, (1, 13), mode=mode, align_corners=True)
            for mode in ("bilinear", "bicubic")
        ],
        [
            F.interpolate(x[0], 4, mode="linear"),
            F.interpolate(x[None], (5, 4, 3), mode="trilinear"),
        ],
    ]


@case((1, 2, 5, 7))
def upsampling_by_fractions(x):
    return [F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear")]


@case((2, 3, N, M), (2, 4, 5, 2))
def grids(x, grid):
    return [
        F.grid_sample(x, grid, mode, padding, align_corners)
        for mode, padding, align_corners in [
            ("bilinear", "zeros", False),
            ("nearest", "reflection", True),
            ("bicubic", "border", False),
        ]
    ]
