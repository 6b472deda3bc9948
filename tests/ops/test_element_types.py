"""The types that NumPy or the CPU lack: stored, fed, moved, cast and computed in."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import np_dtype_to_tensor_dtype as code_of

import plait
from plait.ir import elements
from tests.backends.cpu.guards import load_guarded, run_guarded
from tests.models import model

FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
FLOATS = ("float16", "bfloat16", *FLOAT8, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")
INTEGERS = ("int4", "uint4", "int2", "uint2")
NARROW = (*FLOATS, *INTEGERS, "float8_e8m0fnu")


def every(name):
    dtype = np.dtype(name)
    return np.arange(1 << elements.bit_width(dtype)).astype(elements.bits(dtype)).view(dtype)


def cast(x, name, backend, attributes=""):
    text = f"y = Cast(x, to={code_of(np.dtype(name))}, {attributes})"
    return plait.load(model(text, 28, x=f"{x.dtype}[n]"), backends=[backend], strict=True)(x)


def assert_identical(found, expected):
    assert found.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        found, expected = found.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("name", NARROW)
def test_every_code_widens_exactly(name, backend):
    assert_identical(cast(every(name), "float32", backend), every(name).astype(np.float32))


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("name", FLOATS)
def test_narrowing_rounds_once_to_even(name, source, backend):
    form = elements.float_format(np.dtype(name))
    assert form.largest == float(ml_dtypes.finfo(name).max)
    codes = every(name)[: form.largest_code + 1]
    values = codes.astype(source)
    ties = values[:-1] + np.diff(values) / 2
    below, above = np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)
    to_even = codes[(np.arange(len(ties)) + 1) // 2 * 2]
    edges = np.array([np.nan, np.inf, 3.4e38, 1e-45, form.largest * 1.002], source)
    x = np.concatenate([values, below, above, ties, edges])
    with np.errstate(all="ignore"):
        expected = np.concatenate([codes, codes[:-1], codes[1:], to_even, edges.astype(name)])
        negated = np.append(-expected[: -len(edges)], (-edges).astype(name))
    found = cast(np.append(x, -x), name, backend, "saturate=0")
    assert_identical(found, np.append(expected, negated))


@pytest.mark.parametrize("name", FLOAT8)
def test_saturation(name, backend):
    top = float(ml_dtypes.finfo(name).max)
    found = cast(np.float32([np.inf, -1e9, np.nan, 1]), name, backend)
    assert_identical(found, np.array([top, -top, np.nan, 1], name))
    assert_identical(cast(np.array([2**40, -3]), name, backend), np.array([top, -3], name))


@pytest.mark.parametrize("name", INTEGERS)
def test_small_integers_wrap_around(name, backend):
    x = np.arange(-20, 20)
    assert_identical(cast(x, name, backend), x.astype(name))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("", [2, 4, 4, 4, 2.0**-127, 2.0**127, np.nan]),
        ("round_mode='down'", [2, 2, 2, 2, 2.0**-127, 2.0**127, np.nan]),
        ("round_mode='nearest', saturate=0", [2, 2, 4, 4, np.nan, np.nan, np.nan]),
    ],
)
def test_rounding_to_a_power_of_two(attributes, expected, backend):
    x = np.float32([2, 2.9, 3, 3.9, 0, np.inf, np.nan])
    found = cast(x, "float8_e8m0fnu", backend, attributes)
    assert_identical(found, np.array(expected, "float8_e8m0fnu"))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float6_e2m3fn", "int4", "uint2"])
@pytest.mark.parametrize("external", [False, True])
def test_weights_are_read_and_moved(name, external, tmp_path):
    weights = np.resize(every(name), (7, 3))
    text = "y = Transpose(Concat(x, W, axis=0)); y1 = Where(c, x, Gather(W, i))"
    source = model(text, 28, x=f"{name}[n, 3]", c="bool[3]", i="int64[]", W=weights)
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)
    feeds = {"x": weights[:1:-1].copy(), "c": np.array([True, False, True]), "i": np.array(1)}
    results = run_guarded(load_guarded(tmp_path / "m.onnx"), feeds, at_end=True)
    assert_identical(results["y"], np.concatenate([feeds["x"], weights]).T)
    assert_identical(results["y1"], np.where(feeds["c"], feeds["x"], weights[1]))


@pytest.mark.parametrize("name", ["int4", "int8", "int16"])
def test_nan_is_quantised_to_the_lowest_integer(name, backend):
    """As in ONNX Runtime."""
    source = model("y = QuantizeLinear(x, 0.5, Z)", x="float32[2]", Z=np.asarray(3, name))
    found = plait.load(source, backends=[backend], strict=True)(np.array([np.nan, 1], "f"))
    assert found.tolist() == [ml_dtypes.iinfo(name).min, 5]


@pytest.mark.parametrize("name", ["float8_e5m2", "int4"])
def test_storage_types_have_no_arithmetic(name):
    with pytest.raises(plait.ModelError, match=f"node 'y'.*{name} has no arithmetic"):
        plait.load(model("y = x + x", x=f"{name}[2]"))


@pytest.mark.filterwarnings("ignore:these nodes run on")
@pytest.mark.parametrize(
    ("name", "fits", "does_not_fit"),
    [
        ("bfloat16", [0.1, np.nan, -np.inf], [1e300]),
        ("bfloat16", [256], [257]),
        ("float8_e4m3fn", [448.0], [np.inf]),
        ("float4_e2m1fn", [-6.0], [100.0]),
        ("float8_e8m0fnu", [0.25], [-1.0]),
        ("int4", [-8, 7], [8]),
        ("complex64", [1j, 2], [1e300j]),
        ("float32", np.array([0.5], "bfloat16"), [1j]),
        ("uint8", np.array([7], "int4"), np.array([-1], "int4")),
    ],
)
def test_inputs_are_converted_if_they_fit(name, fits, does_not_fit):
    identity = plait.load(model("y = Identity(x)", x=f"{name}[n]"))
    assert identity(fits).tobytes() == np.asarray(fits).astype(name).tobytes()
    with pytest.raises(plait.InputError, match=f"expected {name}"):
        identity(does_not_fit)


def test_importing_plait_does_not_import_ml_dtypes():
    script = "import sys, plait, plait.backends.cpu; sys.exit('ml_dtypes' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_results_near_zero_keep_their_digits(backend):
    text = "y = LogSoftmax(x); y1 = ReduceLogSumExp(x, [1]); y2 = Softplus(x); y3 = Elu(y)"
    loaded = plait.load(model(text, x="float32[1, 2]"), backends=[backend], strict=True)
    log_softmax, log_sum, softplus, elu = loaded([[0.0, -30.0]])
    found = [-log_softmax[0, 0], log_sum[0, 0], softplus[0, 1], -elu[0, 0]]
    np.testing.assert_allclose(found, np.exp(-30), rtol=1e-6)
