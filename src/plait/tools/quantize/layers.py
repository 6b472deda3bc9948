"""The nodes that can run in int8, each seen as GEMMs: one for each of a convolution's groups."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx

from plait.ir import F32, Array
from plait.tools.quantize.network import Network, attribute, kind

# Sums of more int8 products may not fit int32.
_DEEPEST = 2**31 // 255**2


@dataclass(frozen=True, eq=False)
class Layer:
    network: Network
    node: onnx.NodeProto
    name: str

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def weights(self) -> Array:
        return self.network.constants[self.node.input[1]]

    @property
    def axis(self) -> int:
        """That of the output channels, in the weights."""
        return 0 if self.is_conv or attribute(self.node, "transB", 0) else 1

    @property
    def channels(self) -> int:
        return int(self.weights.shape[self.axis])

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def run(self) -> int:
        """The input channels of one group."""
        return int(self.weights.shape[1 - self.axis])

    @property
    def bias(self) -> Array:
        name = "".join(self.node.input[2:])
        given = self.network.constants[name].ravel() if name else np.zeros(1, F32)
        return np.broadcast_to(given, self.channels).copy()

    def matrices(self) -> Array:
        """[groups, outputs, depth]. Channels are innermost in the depth, as in the kernels."""
        ordered = np.moveaxis(self.weights, 1 - self.axis, -1)
        return ordered.reshape(self.groups, self.channels // self.groups, -1)

    def as_weights(self, matrices: Array) -> Array:
        shape = np.moveaxis(self.weights, 1 - self.axis, -1).shape
        return np.ascontiguousarray(np.moveaxis(matrices.reshape(shape), -1, 1 - self.axis))

    def input_peaks(self) -> Array:
        """The largest weight that multiplies each input channel."""
        by_channel = np.abs(self.matrices()).reshape(self.groups, -1, self.run)
        return np.asarray(by_channel.max(1).ravel())

    def rescale(self, inputs: Array | None = None, outputs: Array | None = None) -> None:
        """Multiply the weights of each input channel, or the result of each output channel."""
        matrices, constants = self.matrices(), self.network.constants
        if inputs is not None:
            taps = matrices.shape[2] // self.run
            matrices = matrices * np.tile(inputs.reshape(self.groups, 1, -1), taps)
        if outputs is not None:
            matrices = matrices * outputs.reshape(self.groups, -1, 1)
            constants[self.node.input[2]] = (self.bias * outputs).astype(F32)
        constants[self.node.input[1]] = self.as_weights(matrices.astype(F32))

    def rows(self, x: Array, most: int, random: np.random.Generator) -> Array:
        """[groups, rows, depth]: some of the rows that the GEMMs multiply for this input."""
        if not self.is_conv:
            rows = x.reshape(-1, self.run)
            return rows[None, random.permutation(len(rows))[:most]]
        windows = self._windows(x)
        places = windows.shape[: x.ndim - 1]
        chosen = windows[np.unravel_index(random.permutation(np.prod(places))[:most], places)]
        grouped = chosen.reshape(len(chosen), self.groups, self.run, -1)
        return grouped.transpose(1, 0, 3, 2).reshape(self.groups, len(chosen), -1)

    def _windows(self, x: Array) -> Array:
        """A view of [batch, *positions, channels, *taps]."""
        node, taps = self.node, np.array(self.weights.shape[2:])
        ones, rank = [1] * len(taps), len(taps)
        strides, dilations = attribute(node, "strides", ones), attribute(node, "dilations", ones)
        spans = (taps - 1) * dilations + 1
        pads = attribute(node, "pads", [0] * 2 * rank)
        if (mode := attribute(node, "auto_pad", b"")).startswith(b"SAME"):
            sizes = np.array(x.shape[2:])
            total = np.maximum((sizes - 1) // strides * strides + spans - sizes, 0)
            before = (total + (mode == b"SAME_LOWER")) // 2
            pads = [*before, *(total - before)]
        if any(pads):
            x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        axes = tuple(range(2, x.ndim))
        view = np.lib.stride_tricks.sliding_window_view(x, tuple(spans), axes)
        steps = (slice(None, None, step) for step in (1, 1, *strides, *dilations))
        return np.moveaxis(view[tuple(steps)], 1, rank + 1)


def layers_of(network: Network) -> list[Layer]:
    layers: dict[str, Layer] = {}
    for node in network.nodes:
        if kind(node) in ("Conv", "Gemm", "MatMul"):
            name = node.name if node.name and node.name not in layers else node.output[0]
            if _suits(layer := Layer(network, node, name)):
                layers[name] = layer
    return list(layers.values())


def _suits(layer: Layer) -> bool:
    node, constants = layer.node, layer.network.constants
    if layer.input in constants or any(name not in constants for name in node.input[1:] if name):
        return False
    weights = layer.weights
    if weights.dtype != F32 or not weights.size or attribute(node, "transA", 0):
        return False
    if not layer.is_conv and weights.ndim != 2:
        return False
    biases = [constants[name] for name in node.input[2:] if name]
    if any(bias.shape[:-1] not in ((), (1,)) for bias in biases):
        return False
    is_finite = all(np.isfinite(each).all() for each in (weights, *biases))
    return is_finite and weights.size // layer.channels <= _DEEPEST
