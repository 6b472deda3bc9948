"""The training operators, each one step of an optimiser.

Their inputs are a learning rate, the number of steps so far, all the variables, all their
gradients, and then all of each kind of state. Their outputs come in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from plait import ops
from plait.frontends.onnx.operators.operands import one_of, sole
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import F64, Value
from plait.ops import Builder

_DOMAIN = "ai.onnx.preview.training"


@lowers(f"{_DOMAIN}.Adagrad")
def adagrad(
    b: Builder,
    rate: Value,
    count: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    rate, count = _schedule(b, rate, count)
    rate = rate / (count * decay_factor + 1)

    def update(x: Value, gradient: Value, squares: Value) -> Sequence[Value]:
        squares = squares + gradient * gradient
        return _descend(b, x, rate, gradient / (b.sqrt(squares) + epsilon)), squares

    return _each_variable(b, update, tensors, 3, norm_coefficient)


@lowers(f"{_DOMAIN}.Adam")
def adam(
    b: Builder,
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    rate, count = _schedule(b, rate, count)
    first, second = (1 - b.elementwise(ops.Pow(), decay, count) for decay in (alpha, beta))
    unbiased = rate * b.sqrt(second) / first
    rate = b.where(count > 0, unbiased, rate)

    def update(x: Value, gradient: Value, mean: Value, squares: Value) -> Sequence[Value]:
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        x = _descend(b, x, rate, mean / (b.sqrt(squares) + epsilon))
        return x * (1 - norm_coefficient_post), mean, squares

    return _each_variable(b, update, tensors, 4, norm_coefficient)


@lowers(f"{_DOMAIN}.Momentum")
def momentum(
    b: Builder,
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Value]:
    looks_ahead = one_of(b, "mode", mode, ("standard", "nesterov")) == "nesterov"
    rate, count = _schedule(b, rate, count)
    weight = b.where(count > 0, b.constant(beta, F64), 1)

    def update(x: Value, gradient: Value, velocity: Value) -> Sequence[Value]:
        velocity = velocity * alpha + gradient * b.cast(weight, x.dtype)
        direction = gradient + velocity * alpha if looks_ahead else velocity
        return _descend(b, x, rate, direction), velocity

    return _each_variable(b, update, tensors, 3, norm_coefficient)


def _schedule(b: Builder, rate: Value, count: Value) -> tuple[Value, Value]:
    """As doubles, since Adam's bias correction cancels in its early steps."""
    return b.cast(sole(b, rate, "R"), F64), b.cast(sole(b, count, "T"), F64)


def _descend(b: Builder, x: Value, rate: Value, direction: Value) -> Value:
    return x - direction * b.cast(rate, x.dtype)


def _each_variable(
    b: Builder,
    update: Callable[..., Sequence[Value]],
    tensors: Sequence[Value],
    kinds: int,
    weight_decay: float,
) -> list[Value]:
    """`update` takes a variable, its regularised gradient and its state, and gives both anew."""
    count, rest = divmod(len(tensors), kinds)
    b.need.that(
        not rest, f"expected {kinds} tensors for each variable, found {len(tensors)} in all"
    )
    b.need.kind("f", *(tensor.type for tensor in tensors))
    variables = (tensors[i::count] for i in range(count))
    updated = [update(x, x * weight_decay + g, *state) for x, g, *state in variables]
    return [value for kind in zip(*updated, strict=True) for value in kind]
