"""How far rounding alone may move each element of a result.

The reference runs again, and each op that rounds errs at random by as much as an honest kernel
may. Ill-conditioning, cancellation and jumps then show in just the elements that they reach. What
only moves, compares or counts gets no tolerance at all, and neither does exact arithmetic.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from plait import ops
from plait.ops import elementwise as ew
from plait.ops.cumulative import Cumulative
from plait.ops.indexing import Scatter
from plait.ops.reduce import Reduce, ReduceProd
from plait.ops.resize import Resample
from plait.ops.window import Filtering

# An element may be this many times as far off as the farthest of the disturbed runs.
MARGIN = 4

CORRECTLY_ROUNDED = ew.Add, ew.Sub, ew.Mul, ew.Div, ew.Sqrt
APPROXIMATED = ew.Exp, ew.Log, ew.Expm1, ew.Log1p, ew.Sin, ew.Cos, ew.Tanh, ew.Erf, ew.Pow
APPROXIMATED += ew.Trigonometric, ReduceProd
SUMS = ops.MatMul, Filtering, ops.ReduceSum, ops.ReduceMean, ops.AveragePool, Cumulative
SUMS += (Resample,)
EXTREMES = ew.Min, ew.Max, ops.ReduceMin, ops.ReduceMax, ops.MaxPool, Scatter

_run = ops.Primitive.run


@contextmanager
def disturbed(seed, bound_of):
    """`bound_of` is one of the error models below."""
    rng = np.random.default_rng(seed)

    def run(op, result, *inputs):
        y = _run(op, result, *inputs)
        if y.dtype.kind != "f" or not y.size:
            return y
        with np.errstate(all="ignore"):
            if isinstance(op, EXTREMES + SUMS):
                # Which of two zeros wins is left open.
                y = np.where((y == 0) & (rng.random(y.shape) < 0.5), -y, y)
            if isinstance(op, ops.ReduceMean) and rng.random() < 0.5:
                # The sum may overflow, though the mean would not.
                total = y * (inputs[0].size // y.size)
                y = np.where(np.isinf(total), total, y)
            bound = bound_of(op, result, inputs, y)
            # Terms may cancel exactly, which noise alone would never bring about.
            cancels = (abs(y) < bound) & (rng.random(y.shape) < 0.25)
            error = np.where(cancels, -y, bound * rng.uniform(-1, 1, y.shape))
            return np.where(np.isfinite(y) & (error != 0), y + error, y).astype(y.dtype)

    with mock.patch.object(ops.Primitive, "run", run):
        yield


def plait_error(op, result, inputs, y, loudest=np.inf):
    """Winograd's method may share the roundings of inputs up to the size `loudest`."""
    form, size = np.finfo(y.dtype), np.abs(y, dtype=np.float64)
    last_place, tiny = float(form.eps), float(form.tiny)
    # Float16 is only storage, so the error of an op on it is that of float32, and one rounding.
    working = min(last_place, float(np.finfo(np.float32).eps))
    if isinstance(op, CORRECTLY_ROUNDED):
        is_exact = op.evaluate(*(x.astype(np.longdouble) for x in inputs)) == y
        return np.where(is_exact, 0, last_place * (size + tiny))
    if isinstance(op, APPROXIMATED):
        # The documented bounds reach 5e-7, and inside softmax `exp` has no subnormals.
        return (4 * working + last_place) * size + 2 * tiny * isinstance(op, ew.Exp)
    if isinstance(op, SUMS):
        terms = _run(op, result, *(abs(x) if x.dtype.kind == "f" else x for x in inputs))
        terms = np.where(np.isfinite(y), terms, 0).astype(np.float64)
        if isinstance(op, ops.MatMul | Filtering) and _is_integer_product(inputs, terms):
            return 0.0
        if isinstance(op, ops.Conv) and all(sweep.size == 3 for sweep in op.window):
            # Winograd's method shares its roundings among neighbours.
            space, filters = tuple(range(2, y.ndim)), abs(inputs[1])
            limit = loudest * np.expand_dims(filters.sum((1, *space)), (0, *space))
            most = terms.max(space, keepdims=True)
            # It also mixes a filter's taps, so a small one does not spare its own window.
            level = np.broadcast_to(filters.max(space, keepdims=True), filters.shape)
            own = _run(op, result, abs(inputs[0]), level) if loudest < np.inf else 0
            terms = 2 * np.fmin(most, np.fmax(own, np.fmax(terms, limit)))
        length = inputs[0].size / y.size if isinstance(op, Reduce) else 1
        return working * (3 + length**0.5 / 2) * terms + last_place * (size + tiny * (size > 0))
    return 0.0


def error_beside_outliers(op, result, inputs, y):
    """Only the results whose windows hold an outlier may feel its rounding."""
    typical = np.median(abs(inputs[0])) if isinstance(op, ops.Conv) and inputs[0].size else 1
    return plait_error(op, result, inputs, y, loudest=2 * np.fmax(typical, 1))


def onnxruntime_error(op, result, inputs, y):
    """Its tanh, erf, expm1 and sigmoid have absolute errors, and it reorders exact arithmetic."""
    bound, last_place = plait_error(op, result, inputs, y), float(np.finfo(y.dtype).eps)
    if isinstance(op, CORRECTLY_ROUNDED):
        # Whole numbers stay exact, as quantisation casts them to integers.
        size = abs(inputs[0]) + abs(inputs[1]) if isinstance(op, ew.Add) else abs(y)
        bound = np.maximum(bound, last_place * np.where(y == np.rint(y), 0, size))
    if isinstance(op, ew.Div):
        # The last step of a sigmoid, or of x times one.
        bound = bound + 2 * last_place * np.where(inputs[1] >= 1, abs(inputs[0]), 0)
    return bound + 2 * last_place * isinstance(op, ew.Tanh | ew.Erf | ew.Expm1)


def _is_integer_product(inputs, terms):
    """The reference multiplies bytes as floats, in which every partial sum is then exact."""
    is_whole = all(x.dtype == np.float32 and (x == np.rint(x)).all() for x in inputs)
    return is_whole and terms.max() <= 2**24


class Tolerance:
    """Of one result. It starts at nothing, and widens with each disturbed run.

    Those runs are measured from the `undisturbed` one, where another runtime gave what is expected.
    A result that is `stored` in a narrower type must be the rounding of a value within the room.
    """

    def __init__(self, expected, undisturbed=None, stored=None):
        self.expected, self.is_shape_open = expected, False
        self.undisturbed = expected if undisturbed is None else undisturbed
        self.dtype = np.dtype(stored or expected.dtype)
        self.room = np.zeros(expected.shape)

    def widen(self, other):
        if other.shape != self.undisturbed.shape:
            self.is_shape_open = True
        elif other.shape == self.expected.shape:
            self.room = np.maximum(self.room, MARGIN * _distance(other, self.undisturbed))

    def complaint(self, found):
        expected = self.expected
        if found.dtype == self.dtype and self.is_shape_open:
            return None
        if (found.dtype, found.shape) != (self.dtype, expected.shape):
            return f"{found.dtype}{found.shape} is not {self.dtype}{expected.shape}"
        if not len(wrong := np.argwhere(self._is_wrong(found))):
            return None
        at = tuple(wrong[0].tolist())
        return (
            f"{len(wrong)} of {found.size} elements differ: at {at}, "
            f"{found[at]} is not {expected[at]} within {self.room[at]:.3g}"
        )

    def _is_wrong(self, found):
        expected, room = self.expected, self.room
        if self.dtype == expected.dtype:
            return _distance(found, expected) > room
        with np.errstate(all="ignore"):
            found = found.astype(expected.dtype)
            low, centre, high = (
                x.astype(expected.dtype).astype(self.dtype).astype(expected.dtype)
                for x in (expected - room, expected, expected + room)
            )
            return (_distance(found, centre) > room) & ~((low <= found) & (found <= high))


def _distance(a, b):
    """It is infinite between integers that differ, and between NaN or infinity and all else."""
    if a.dtype.kind != "f":
        return np.where(a == b, 0, np.inf)
    with np.errstate(all="ignore"):
        gap = np.abs(a.astype(np.float64) - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))
