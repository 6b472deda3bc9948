"""What a call accepts as an input, and how it refuses the rest."""

import numpy as np
import pytest
import torch

import plait
from tests.models import assert_agree, model, noise

X = noise(4, 3)


def echo(declared, backend="reference"):
    return plait.load(model("y = Max(x, x)", x=declared), backends=[backend])


def unaligned(array):
    result = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


@pytest.mark.parametrize(
    "given",
    [
        pytest.param(X.tolist(), id="lists"),
        pytest.param(tuple(X), id="tuple of rows"),
        pytest.param(np.asfortranarray(X), id="column-major"),
        pytest.param(np.repeat(X, 2, axis=1)[:, ::2], id="strided"),
        pytest.param(X[::-1].copy()[::-1], id="reversed"),
        pytest.param(unaligned(X), id="unaligned"),
        pytest.param(X.astype(X.dtype.newbyteorder()), id="byte-swapped"),
        pytest.param(np.frombuffer(X.tobytes(), X.dtype).reshape(4, 3), id="read-only"),
        pytest.param(X.astype(np.float64), id="float64"),
        pytest.param(np.ma.array(X), id="subclass"),
        pytest.param(memoryview(X), id="buffer"),
        pytest.param(torch.tensor(X), id="torch"),
        pytest.param(torch.tensor(X.T.copy()).T, id="torch transposed"),
        pytest.param(torch.tensor(X * -1j).conj().imag, id="torch lazily negated"),
    ],
)
def test_any_form_of_an_array(given, backend):
    assert_agree([echo("float32[n, 3]", backend)(given)], [X])


@pytest.mark.parametrize(
    ("declared", "given"),
    [
        ("float32[]", 0.1),
        ("float32[]", 2**24),
        ("float32[]", np.float16(2)),
        ("float32[n]", [np.inf, np.nan, 1e-60]),
        ("float32[n]", [-(2**63), True]),
        ("int64[]", 2**63 - 1),
        ("int64[n]", np.array([1, 2], np.uint64)),
        ("int64[n]", [True, False]),
        ("int64[n]", []),
        ("int32[n]", range(3)),
        ("uint8[n]", [0, 255]),
    ],
)
def test_conversions_that_lose_nothing(declared, given, backend):
    dtype = declared.partition("[")[0]
    assert_agree([echo(declared, backend)(given)], [np.array(given, dtype)])


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ("int64[n]", [1.0], "expected int64, found float64"),
        ("int64[n]", [2**63], "9223372036854775808, which does not fit"),
        ("int64[n]", [1, 2**70], "does not fit"),
        ("int32[n]", [0, 2**31], "2147483648, which does not fit"),
        ("uint8[]", -1, "-1, which does not fit"),
        ("uint64[n]", [-1], "does not fit"),
        ("float32[]", 1e39, "does not fit"),
        ("float32[n]", [2**24 + 1], "16777217, which does not fit"),
        ("float64[n]", [2**63 - 1], "does not fit"),
        ("float16[n]", [-(2**63)], "does not fit"),
        ("float32[n]", [1j], "found complex128"),
        ("float32[n]", ["1"], "expected float32"),
        ("float32[n]", None, "found object"),
        ("float32[n]", {1.0}, "found object"),
        ("float32[n]", np.ma.array([1, 2], mask=[0, 1]), "masked"),
        ("float32[n, m]", [[1, 2], [3]], "cannot be read as an array"),
        ("float32[n]", torch.ones(2, requires_grad=True), "cannot be read as an array"),
        ("float32[n]", torch.ones(2, dtype=torch.bfloat16), "cannot be read as an array"),
        ("float32[n, 3]", [1, 2, 3], r"\[n, 3\], found \[3\].* of rank 2"),
        ("float32[n, 3]", [[1, 2]], "axis 1 must be 3"),
    ],
)
def test_an_input_that_does_not_fit(declared, given, message):
    with pytest.raises(plait.InputError, match=f"input 'x'.*{message}"):
        echo(declared)(given)


def test_a_mask_may_be_given_as_zeros_and_ones():
    loaded = plait.load(model("y = Not(x)", x="bool[n]"), backends=["reference"])
    assert loaded([0, 1]).tolist() == [True, False]
    with pytest.raises(plait.InputError, match="value 2"):
        loaded([0, 2])


def test_a_batch_that_disagrees_is_broadcast_if_it_can_be(backend):
    loaded = plait.load(
        model("y = a + b", a="float32[batch]", b="float32[batch]"), backends=[backend]
    )
    with pytest.raises(plait.InputError, match=r"input 'b'.*batch is 2 in input 'a'"):
        loaded([1, 2], [1, 2, 3])
    assert loaded([1, 2], [10]).tolist() == [11, 12]


@pytest.mark.parametrize("size", ["-1", "?"])
def test_each_unnamed_size_is_its_own(size, backend):
    declared = f"float32[{size}]"
    loaded = plait.load(model("y = a + b", a=declared, b=declared), backends=[backend])
    assert loaded([1, 2], [10]).tolist() == loaded([10], [1, 2]).tolist() == [11, 12]
    with pytest.raises(plait.InputError, match=r"'y' \(Add\): cannot broadcast 2 with 3"):
        loaded([1, 2], [1, 2, 3])


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        ("y = Reshape(x, [2, -1])", 3, "cannot reshape 3 elements"),
        ("y = x @ [1.0, 2.0]", 3, "3 and 2"),
        ("y = x + Slice([1.0, 2.0], [0], Shape(x))", 3, "cannot broadcast 3 with 2"),
        ("y = Gather(x, 3)", 3, "index 3 is out of range for an axis of size 3"),
        ("y = Gather(x, -1)", 0, "index -1 is out of range for an axis of size 0"),
        ("y = MaxPool(Unsqueeze(x, [0, 1]), kernel_shape=[4])", 3, "4 does not fit into 3"),
        ("y = 6 / Size(x)", 0, "by zero"),
        ("y = Size(x) / Size(x)", 0, "by zero"),
        ("y = Mod(6, Size(x))", 0, "by zero"),
        ("y = 6 / (Cast(x, to=INT64) - 1)", 3, "an integer is divided by zero"),
        ("y = Mod(6, Cast(x, to=INT64) - 1)", 3, "an integer is divided by zero"),
        ("y = Size(x) * 4611686018427387904", 3, "is more than"),
        ("y = ConstantOfShape(Shape(x) * 1152921504606846976)", 3, "too large"),
    ],
)
def test_a_size_that_a_node_cannot_take(text, size, message, backend):
    loaded = plait.load(model(text, x="float32[n]"), backends=[backend])
    with pytest.raises(plait.InputError, match=f"node .*{message}"):
        loaded(np.ones(size))


@pytest.mark.parametrize("index", [4, -5, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("text", ["y = Gather(W, ids)", "y = GatherND(W, ids)"])
def test_an_id_out_of_range_is_an_error_and_the_model_lives_on(text, index, backend):
    loaded = plait.load(model(text, W=X, ids="int64[n, 1]"), backends=[backend], strict=True)
    with pytest.raises(plait.InputError, match=f"'y'.*index {index} is out of range"):
        loaded([[0], [index]])
    assert_agree([loaded([[3], [-4]]).reshape(2, 3)], [X[[3, 0]]])
