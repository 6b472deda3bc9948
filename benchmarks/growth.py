"""Graphs of any number of nodes, and what it costs a fresh process to load one and call it."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from pathlib import Path

import onnx

import plait
from tests.models import model, noise

WIDTH = 16


def chain(nodes: int) -> onnx.ModelProto:
    """Dense layers, one after another."""
    count = nodes // 3
    lines = [f"x{i + 1} = Tanh(x{i} @ W{i} + B{i})" for i in range(count)]
    return _with_weights([*lines, f"y = Neg(x{count})"], count)


def fan(nodes: int) -> onnx.ModelProto:
    """Dense layers that all read the input, and are then concatenated."""
    count = nodes // 3
    lines = [f"u{i} = Tanh(x0 @ W{i} + B{i})" for i in range(count)]
    parts = ", ".join(f"u{i}" for i in range(count))
    return _with_weights([*lines, f"y = Concat({parts}, axis=1)"], count)


def ladder(nodes: int) -> onnx.ModelProto:
    """Residual blocks, each of which adds to its own input."""
    count = nodes // 5
    lines = [f"x{i + 1} = x{i} + Tanh(Softmax(x{i}) @ W{i} + B{i})" for i in range(count)]
    return _with_weights([*lines, f"y = Neg(x{count})"], count)


def reshaping(nodes: int) -> onnx.ModelProto:
    """Layers that each work out the same shape again, as exporters write them."""
    count, target = nodes // 5, "Concat(Gather(Shape(x{}), [0]), [-1], axis=0)"
    lines = [f"x{i + 1} = Softmax(Reshape(x{i}, {target.format(i)}))" for i in range(count)]
    return _with_weights([*lines, f"y = Neg(x{count})"], 0)


SHAPES: dict[str, Callable[[int], onnx.ModelProto]] = {
    "Chain of layers": chain,
    "Wide fan-out": fan,
    "Residual ladder": ladder,
    "Repeated shapes": reshaping,
}


def _with_weights(lines: list[str], count: int) -> onnx.ModelProto:
    weights = {f"W{i}": noise(WIDTH, WIDTH, seed=i) for i in range(count)}
    biases = {f"B{i}": noise(WIDTH, seed=i) for i in range(count)}
    return model("\n".join(lines), x0=f"float32[n, {WIDTH}]", **weights, **biases)


def cost_of_loading(content: bytes) -> tuple[float, int]:
    """Seconds of CPU time, and the growth of the peak of memory in bytes, past a tiny model's."""
    _first_result(ladder(5).SerializeToString())
    started, before = time.process_time(), _peak_bytes()
    _first_result(content)
    return time.process_time() - started, _peak_bytes() - before


def _first_result(content: bytes) -> None:
    plait.load(content, threads=1, cache_dir=False)(noise(2, WIDTH))


def _peak_bytes() -> int:
    # The peak that `getrusage` gives starts at the parent's.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
