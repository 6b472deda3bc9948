"""RNN, GRU and LSTM, as loops.

The inputs of all steps are projected by one product before the loop, which leaves each step a
product with the recurrent weights and element-wise gates. The state keeps its type from step to
step, so a backend can run the loop whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from plait import ops
from plait.frontends.common.movement import flipped, pieces, stack, zeros
from plait.frontends.onnx.operators.named_activations import Activation, named
from plait.frontends.onnx.operators.operands import below, layer, shaped
from plait.frontends.onnx.operators.registry import lowers, passes_on
from plait.ir import Dim, Value
from plait.ops import Builder
from plait.ops.control import Iteration, loop

# For each direction, whether it runs backwards.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

# From a step's projected input and the state, the next state. Its first part is the output.
Step: TypeAlias = Callable[..., Sequence[Value]]
# From rows, a direction's weights and that direction's index, their product.
Product: TypeAlias = Callable[[Builder, Value, Value, int], Value]


def _plain(b: Builder, x: Value, weights: Value, direction: int) -> Value:
    return x @ weights


@dataclass(frozen=True)
class _Direction:
    """What one direction of a layer has to itself."""

    index: int
    count: int  # Of the layer's directions.
    size: Dim
    recurrence: Value  # [size, gates * size]
    input_bias: Value
    recurrent_bias: Value
    activations: Sequence[Activation]
    clip: float | None

    def gate(self, b: Builder, activation: int, x: Value) -> Value:
        if self.clip is not None:
            x = b.minimum(b.maximum(x, -self.clip), self.clip)
        return self.activations[activation](b, x)


# Gives the bias of a direction's projection, and its step.
Cell: TypeAlias = Callable[[_Direction], tuple[Value, Step]]


def _recur(
    b: Builder,
    cell: Cell,
    gates: int,
    usual: list[str],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    project: Product = _plain,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    """The outputs of all steps, and then each part of the final state."""
    functions = _activations(b, activations, usual, activation_alpha, activation_beta, direction)
    b.need.that(layout in (0, 1), f"{layout} is not a layout")
    b.need.that(clip is None or clip > 0, f"cannot clip to {clip}")
    b.need.kind("f", *(value.type for value in (x, bias, *initial) if value))

    def batch_second(name: str, value: Value) -> Value:
        value = shaped(b, name, value, None, None, None)
        return b.transpose(value, (1, 0, 2)) if layout else value

    x, count = batch_second("X", x), len(functions)
    steps, batch, features = x.shape
    size = shaped(b, "R", r, count, None, hidden_size).shape[2]
    width = gates * size
    r, w = shaped(b, "R", r, count, width, size), shaped(b, "W", w, count, width, None)
    b.need.equal(w.shape[2], features, "expected {} input features, found {}")
    bias = shaped(b, "B", bias, count, 2 * width) if bias else zeros(b, x, count, 2 * width)
    states = [
        shaped(b, "a state", batch_second("a state", state), count, batch, size)
        if state
        else zeros(b, x, count, batch, size)
        for state in initial
    ]
    if lengths:
        lengths = below(b, shaped(b, "sequence_lens", lengths, batch), steps + 1)
        lengths = b.reshape(lengths, (batch, 1))

    runs = []
    for i, backwards in enumerate(_DIRECTIONS[direction]):
        projection, recurrence = (b.transpose_matrices(layer(b, m, i)) for m in (w, r))
        first, second = pieces(b, layer(b, bias, i), [width] * 2)
        shift, step = cell(
            _Direction(i, count, size, recurrence, first, second, functions[i], clip)
        )
        projected = project(b, x, projection, i) + shift
        state = [layer(b, part, i) for part in states]
        runs.append(_run(b, step, projected, state, lengths, backwards))
    outputs, *finals = zip(*runs, strict=True)
    y = b.transpose(stack(b, outputs, 1), (2, 0, 1, 3) if layout else range(4))
    return [y, *(stack(b, final, layout) for final in finals)]


@lowers("RNN")
@passes_on(_recur)
def rnn(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activations: Sequence[str] = (),
    direction: str = "forward",
    **attributes: Any,
) -> list[Value]:
    """As in ONNX Runtime, a sequence of length 0 ends in a state of zeros."""

    def cell(d: _Direction) -> tuple[Value, Step]:
        def step(b: Builder, projected: Value, h: Value) -> list[Value]:
            return [d.gate(b, 0, h @ d.recurrence + projected)]

        return d.input_bias + d.recurrent_bias, step

    # The schema's default names two activations, whatever the direction.
    if direction != "bidirectional" and len(activations) == 2:
        activations = activations[:1]
    attributes.update(activations=activations, direction=direction)
    return _recur(b, cell, 1, ["Tanh"], x, w, r, bias, lengths, [initial_h], **attributes)


@lowers("GRU")
@passes_on(_recur)
def gru(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    """As in ONNX Runtime, a sequence of length 0 ends in a state of zeros."""

    def cell(d: _Direction) -> tuple[Value, Step]:
        parts = [2 * d.size, d.size]
        gate_weights, candidate_weights = pieces(b, d.recurrence, parts)

        def step(b: Builder, projected: Value, h: Value) -> list[Value]:
            gates, candidate = pieces(b, projected, parts)
            if linear_before_reset:
                recalled = h @ d.recurrence + d.recurrent_bias
                for_gates, for_candidate = pieces(b, recalled, parts)
            else:
                for_gates = h @ gate_weights
            update, reset = pieces(b, d.gate(b, 0, for_gates + gates), [d.size] * 2)
            if linear_before_reset:
                for_candidate = reset * for_candidate
            else:
                for_candidate = (reset * h) @ candidate_weights
            candidate = d.gate(b, 1, for_candidate + candidate)
            return [(1 - update) * candidate + update * h]

        return d.input_bias if linear_before_reset else d.input_bias + d.recurrent_bias, step

    usual = ["Sigmoid", "Tanh"]
    return _recur(b, cell, 3, usual, x, w, r, bias, lengths, [initial_h], **attributes)


@passes_on(_recur)
def lstm_by(
    b: Builder,
    products: tuple[Product, Product],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    peepholes: Value | None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    """An LSTM that multiplies by `w` and by `r` in the given ways."""
    project, recall = products

    def cell(d: _Direction) -> tuple[Value, Step]:
        holes: list[Value] = []
        if peepholes:
            both = shaped(b, "P", peepholes, d.count, 3 * d.size)
            holes = pieces(b, layer(b, both, d.index), [d.size] * 3)

        def step(b: Builder, projected: Value, h: Value, c: Value) -> list[Value]:
            sums = pieces(b, recall(b, h, d.recurrence, d.index) + projected, [d.size] * 4)

            def gate(i: int, seen: Value) -> Value:
                return d.gate(b, 0, sums[i] + holes[i] * seen if holes else sums[i])

            # ONNX's order is input, output, forget, candidate.
            admit = gate(0, c)
            keep = 1 - admit if input_forget else gate(2, c)
            c = keep * c + admit * d.gate(b, 1, sums[3])
            return [gate(1, c) * d.activations[2](b, c), c]

        return d.input_bias + d.recurrent_bias, step

    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _recur(b, cell, 4, usual, x, w, r, bias, lengths, initial, project, **attributes)


@lowers("LSTM")
@passes_on(lstm_by)
def lstm(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    """As in ONNX Runtime, `clip` spares the cell state, and an empty sequence ends in zeros."""
    initial = initial_h, initial_c
    return lstm_by(b, (_plain, _plain), x, w, r, bias, lengths, initial, peepholes, **attributes)


def _activations(
    b: Builder,
    names: Sequence[str],
    usual: list[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    direction: str,
) -> list[list[Activation]]:
    """The activations of each direction."""
    b.need.that(direction in _DIRECTIONS, f"{direction!r} is not a direction")
    expected = usual * len(_DIRECTIONS[direction])
    names = names or expected
    b.need.that(len(names) == len(expected), f"expected {len(expected)} activations, found {names}")
    parameters = iter(alphas), iter(betas)
    functions = [named(name, *parameters) for name in names]
    return [functions[i : i + len(usual)] for i in range(0, len(names), len(usual))]


def _run(
    b: Builder,
    step: Step,
    projected: Value,
    initial: Sequence[Value],
    lengths: Value | None,
    backwards: bool,
) -> list[Value]:
    """A row stands still at the steps past its length, which come first when running backwards."""
    steps = projected.shape[0]

    def iterate(inner: Builder, iteration: Value, *state: Value) -> Iteration:
        time = b.extents(steps - 1) - iteration if backwards else iteration
        if steps == 1:
            now = inner.squeeze(projected, 0, drops_time=True)
        else:
            now = inner.apply(ops.Gather(0), projected, time)
        after = step(inner, now, *state)
        if lengths is None:
            return Iteration(after, after[:1])
        live = time < lengths
        held = [inner.where(live, *pair) for pair in zip(after, state, strict=True)]
        return Iteration(held, [inner.where(live, after[0], 0)])

    if steps == 1:  # A streaming model takes one step a call.
        finals, (output,), _ = iterate(b, b.extents(0), *initial)
        outputs = stack(b, [output], 0)
    else:
        finals, (outputs,) = loop(b, steps, initial, iterate)
    if lengths:
        finals = [b.where(lengths > 0, part, 0) for part in finals]
    return [flipped(b, outputs, 0) if backwards else outputs, *finals]
