"""Evens out the channels of activations, since all of a tensor's share one scale.

A channel is divided by a factor, and the weights that read it are multiplied by the same, so the
float model's results stay as they were. Between convolutions the factor goes into the weights
before (cross-layer equalisation). Before a GEMM it is a `Mul` (SmoothQuant).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from plait.ir import F32, Array
from plait.support.options import Options
from plait.tools.quantize.layers import Layer, layers_of
from plait.tools.quantize.network import Network, attribute, kind

# Scaling a channel of their inputs scales that of their result alike.
_PASSING = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "Add")
# A channel that the samples hardly excite may be larger on other inputs.
_FLOOR = 1 / 16
# How much of the unevenness goes into the weights, whose rounding errors can be made up for.
_STRENGTH = 0.8


@dataclass
class _Space:
    """Tensors whose channels must all be scaled alike."""

    tensors: list[str]
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    means: list[onnx.NodeProto] = field(default_factory=list)  # After which a `Mul` costs nothing.


def equalise(network: Network, feeds: Iterable[Mapping[str, Array]], options: Options) -> None:
    layers = layers_of(network)
    spaces = _spaces(network, layers)
    gemms: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        if not layer.is_conv:
            gemms[layer.input].append(layer)
    axes = {layer.input: 1 for space in spaces for layer in space.readers}
    axes = dict.fromkeys(gemms, -1) | axes
    if not axes:
        return
    peaks = _channel_peaks(network, axes, feeds, options)

    for space in spaces:
        factors = _factors(np.max([peaks[x.input] for x in space.readers], 0), space.readers)
        for layer in space.writers:
            layer.rescale(outputs=1 / factors)
        for layer in space.readers:
            layer.rescale(inputs=factors)
        for node in space.means:
            rank = space.writers[0].weights.ndim if attribute(node, "keepdims", 1) else 2
            name, node.output[0] = node.output[0], network.fresh(f"{node.output[0]}.equalised")
            undoing = factors.reshape(-1, *[1] * (rank - 2))
            _multiply(network, network.nodes.index(node) + 1, node.output[0], undoing, name)
    for name, readers in gemms.items():
        if axes[name] == -1:
            factors, even = _factors(peaks[name], readers), network.fresh(f"{name}.equalised")
            _multiply(network, network.nodes.index(readers[0].node), name, 1 / factors, even)
            for layer in readers:
                layer.rescale(inputs=factors)
                layer.node.input[0] = even


def _channel_peaks(
    network: Network, axes: dict[str, int], feeds: Iterable[Mapping[str, Array]], options: Options
) -> dict[str, Array]:
    peaks: dict[str, Array] = {}
    with network.compiled(options, list(axes)) as model:
        for each in feeds:
            for name, x in model.run(each).items():
                others = tuple(np.delete(np.arange(x.ndim), axes[name]))
                found = np.maximum(x.max(others, initial=0), -x.min(others, initial=0))
                peaks[name] = np.maximum(found, peaks.get(name, 0))
    return peaks


def _factors(peaks: Array, readers: Sequence[Layer]) -> Array:
    weights = np.max([_relative(layer.input_peaks()) for layer in readers], 0)
    return np.asarray(_relative(peaks) ** _STRENGTH / weights ** (1 - _STRENGTH), F32)


def _relative(peaks: Array) -> Array:
    if not 0 < peaks.max() < np.inf:
        return np.ones_like(peaks)
    return np.asarray(np.maximum(peaks / peaks.max(), _FLOOR))


def _multiply(network: Network, place: int, x: str, factors: Array, result: str) -> None:
    inputs = [x, network.constant(f"{result}.factors", factors)]
    network.nodes.insert(place, helper.make_node("Mul", inputs, [result]))


def _spaces(network: Network, layers: Sequence[Layer]) -> list[_Space]:
    """Those that only convolutions write, and that nothing reads which cannot be made up for."""
    convs = {layer.node.output[0]: layer for layer in layers if layer.is_conv}
    spaces = {name: _Space([name], [layer]) for name, layer in convs.items()}
    for node in network.nodes:
        if kind(node) in _PASSING and len(node.output) == 1 and set(node.input) <= spaces.keys():
            first, last = spaces[node.input[0]], spaces[node.input[-1]]
            if len({(x.writers[0].channels, x.writers[0].weights.ndim) for x in (first, last)}) > 1:
                continue
            if last is not first:
                first.tensors += last.tensors
                first.writers += last.writers
            first.tensors.append(node.output[0])
            spaces |= dict.fromkeys(first.tensors, first)

    readers = network.readers()

    def is_closed(space: _Space) -> bool:
        for node in (node for name in space.tensors for node in readers[name]):
            if node is None:
                return False
            if node.output[0] in convs:
                space.readers.append(convs[node.output[0]])
            elif _is_spatial_mean(network, node, space.writers[0].weights.ndim):
                space.means.append(node)
            elif node.output[0] not in space.tensors:
                return False
        return bool(space.readers)

    return list(filter(is_closed, {id(space): space for space in spaces.values()}.values()))


def _is_spatial_mean(network: Network, node: onnx.NodeProto, rank: int) -> bool:
    if kind(node) != "ReduceMean":
        return kind(node) == "GlobalAveragePool"
    axes = network.constants.get("".join(node.input[1:]), attribute(node, "axes", []))
    return sorted(int(axis) % rank for axis in axes) == list(range(2, rank))
