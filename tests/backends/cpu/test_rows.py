"""The kernels that are not products, at awkward sizes, on every target."""

import numpy as np
import pytest

import plait
from tests.backends.cpu.guards import check, grid, load_guarded, run_guarded
from tests.backends.cpu.inspection import kernels
from tests.models import model, noise

pytestmark = pytest.mark.usefixtures("target")

LENGTHS = [0, 1, 3, 4, 7, 9, 15, 16, 17, 131]
TYPES = ["bool", "int8", "uint16", "int32", "int64", "float16", "float32", "float64"]


def test_elementwise_chain_with_sizes_that_may_broadcast():
    sizes = [
        {"m": m, "n": n, "p": p, "q": q}
        for m in (0, 1, 5)
        for n in (*LENGTHS, 9001)
        for p in (1, m)
        for q in (1, n)
    ]
    check("y = Where(Less(a, b), Tanh(a), a * b)", sizes, a="float32[m, n]", b="float32[p, q]")


@pytest.mark.parametrize("dtype", TYPES)
def test_strided_copies(dtype):
    check(
        """
        y1 = Transpose(x, perm=[2, 0, 1])
        y2 = Slice(x, [-1, 1], [-1000, 1000], [2, 1], [-2, 3])
        y3 = Concat(x, Pad(x, [0, 0, 2, 0, 0, 1]), axis=2)
        y4 = Expand(x, [3, 1, 1, 1])
        """,
        grid(m=[0, 1, 17], n=LENGTHS),
        x=f"{dtype}[2, m, n]",
    )


@pytest.mark.parametrize("source", [t for t in TYPES if t != "float16"])
def test_casts(source):
    names = ["BOOL", "INT8", "UINT8", "INT16", "UINT32", "INT64", "UINT64", "FLOAT", "DOUBLE"]
    # A negative float has no unsigned value.
    names = [name for name in names if not (name[0] == "U" and "float" in source)]
    text = "; ".join(f"y{name} = Cast(x, to={name})" for name in names)
    check(text, grid(n=[37]), x=f"{source}[n]")


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint32"])
def test_integer_division_raises_no_signal(dtype):
    lowest = np.iinfo(dtype).min
    a = np.array([7, -7, 7, lowest, lowest]).astype(dtype)
    b = np.array([2, 2, -2, -1, 1]).astype(dtype)
    check("y = a / b", feeds=lambda _: {"a": a, "b": b}, a=f"{dtype}[5]", b=f"{dtype}[5]")


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Min"])
@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1, 2]])
def test_reductions(kind, axes):
    sizes = grid(m=[0, 1, 5], n=LENGTHS)
    check(f"y = Reduce{kind}(x + 3.0, {axes})", sizes, x="float32[3, m, n]")


def test_integer_reductions():
    text = "y1 = ReduceSum(x, [0]); y2 = ReduceMax(x, [1]); y3 = ReduceMin(x)"
    check(text, grid(n=LENGTHS), x="int64[3, n]")


def test_a_long_sum_keeps_growing():
    loaded = plait.load(model("y = ReduceSum(Expand(x, [20000000, 2]), [0])", x="float32[2]"))
    assert loaded([1.0, 2.0]).tolist() == [[2e7, 4e7]]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_and_layer_norm(axis):
    check(
        f"y1 = Softmax(x * 30.0, axis={axis}); y2 = LayerNormalization(x, g, g, axis={axis})",
        grid(m=[0, 1, 5], n=LENGTHS),
        x="float32[2, m, n]",
        g="float32[n]",
    )


def test_layer_norm_far_from_zero():
    x = (noise(4, 256) + 1000).astype(np.float64)
    source = model("y = LayerNormalization(x, G)", x="float32[4, 256]", G=np.ones(256, "float32"))
    expected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    np.testing.assert_allclose(plait.load(source)(x), expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "attributes",
    [
        "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]",
        "kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1",
        "kernel_shape=[2, 2], dilations=[2, 2], pads=[1, 0, 0, 1]",
        "kernel_shape=[3, 70], auto_pad='SAME_UPPER'",
    ],
)
def test_pools(kind, attributes):
    def feeds(inputs):
        inputs["x"][0, 0, 1, 1] = np.nan
        return inputs

    sizes = grid(c=[1, 19], h=[3, 8], w=[3, 4, 21])
    check(f"y = {kind}(x, {attributes}) * 2.0", sizes, feeds, x="float32[2, c, h, w]")


@pytest.mark.parametrize("axis", [0, 1])
def test_gather(axis):
    check(
        f"y = Gather(x, i, axis={axis})",
        grid(n=[10, 16, 37], p=[0, 1, 700]),
        x="float32[11, n]",
        i="int32[2, p]",
    )


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63), 2**63 - 1])
def test_an_index_out_of_range_is_an_error_and_the_model_lives_on(index):
    table = noise(5, 300)
    loaded = load_guarded(model("y = Gather(T, i)", T=table, i="int64[n]"))
    indices = np.zeros(5000, np.int64)
    indices[3777] = index
    with pytest.raises(plait.InputError, match=f"'y'.*index {index} is out of range.* 5"):
        run_guarded(loaded, {"i": indices}, at_end=True)
    np.testing.assert_array_equal(loaded([-5, 4]), table[[0, 4]])


@pytest.mark.parametrize("length", ["n", 1_000_000])
def test_long_rows_do_not_drift(length):
    x = np.full((1, 1_000_000), 0.7, np.float32)
    x[0, ::97] += 1
    text = "y1 = LayerNormalization(x, [1.0]); y2 = Softmax(x)"
    check(text, grid(n=[0]), lambda _: {"x": x}, x=f"float32[1, {length}]")


def test_a_size_that_divides_by_a_small_quotient():
    text = "y = Softmax(Reshape(x, Concat([0], Shape(x, start=1) / [256], [-1], axis=0)))"
    check(text, grid(a=[2], b=[512]), x="float32[a, b]")


def test_the_extremes_of_a_large_tensor_are_found_row_by_row(target):
    text, x = "y1 = ReduceMax(x); y2 = ReduceMin(Transpose(x), keepdims=0)", "float32[m, n, 300]"
    assert kernels(text, x=x) == ["reduce_along"] * 4
    check(text, grid(m=[0, 1, 9], n=[1, 5]), x=x)


def test_a_whole_mean_of_integers_over_a_large_image():
    x = noise(1, 21, 21, 256, dtype="int32")
    x[0, 0, 0] += 441 * 3 - x.sum(axis=(0, 1, 2), dtype="int32")
    found = plait.load(model("y = ReduceMean(x, [1, 2])", x="int32[1, 21, 21, 256]"))(x)
    assert (found == 3).all()
