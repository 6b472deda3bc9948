"""Writes the QDQ form: float operators between `DequantizeLinear` and `QuantizeLinear`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from plait.ir import F32, Array
from plait.tools.quantize.calibration import Calibration
from plait.tools.quantize.layers import Layer
from plait.tools.quantize.network import Network, kind
from plait.tools.quantize.placement import place
from plait.tools.quantize.ranges import Grid


def quantised(calibration: Calibration, layers: Sequence[Layer]) -> Network:
    """With these layers in int8, and the others in float."""
    network, grids = calibration.network.copy(), calibration.grids
    stored, readers = place(calibration.network, layers).stored, network.readers()
    chosen = {layer.node.output[0]: layer for layer in layers}
    nodes, network.nodes = network.nodes, []
    rounded = {name: name for name in stored}
    for node in nodes:
        name, after = node.output[0], []
        if layer := chosen.get(name):
            if (x := layer.input) not in rounded:
                rounded[x] = network.fresh(f"{x}.rounded")
                network.nodes += round_trip(network, x, rounded[x], grids[x])
            node.input[0], own = rounded[x], calibration.weights[layer]
            node.input[1] = _constant(network, node.input[1], own.levels, own.scales, layer.axis)
            if node.op_type == "MatMul":
                after = _corrected(network, node, readers[name], own.correction)
            else:
                scales = own.scales * F32.type(grids[x].scale)
                levels = np.rint((layer.bias + own.correction) / scales.astype(float))
                node.input[2] = _constant(network, node.input[2], levels.astype("i4"), scales, 0)
        if name in stored:
            node.output[0] = network.fresh(f"{name}.float")
            after = round_trip(network, node.output[0], name, grids[name])
        network.nodes += [node, *after]
    network.prune()
    return network


def round_trip(network: Network, x: str, result: str, grid: Grid) -> list[onnx.NodeProto]:
    scale = network.constant(f"{result}.scale", np.array(grid.scale, F32))
    zero = network.constant(f"{result}.zero", np.array(grid.zero, np.uint8))
    levels = network.fresh(f"{result}.uint8")
    return [
        helper.make_node("QuantizeLinear", [x, scale, zero], [levels]),
        helper.make_node("DequantizeLinear", [levels, scale, zero], [result]),
    ]


def _constant(network: Network, name: str, levels: Array, scales: Array, axis: int) -> str:
    parts = {
        levels.dtype.name: levels,
        "scale": scales,
        "zero": np.zeros_like(scales, levels.dtype),
    }
    inputs = [network.constant(f"{name}.{part}", array) for part, array in parts.items()]
    result = network.fresh(f"{name}.rounded")
    network.nodes.append(helper.make_node("DequantizeLinear", inputs, [result], axis=axis))
    return result


def _corrected(
    network: Network, node: onnx.NodeProto, readers: Sequence[onnx.NodeProto | None], by: Array
) -> list[onnx.NodeProto]:
    """A `MatMul` has its bias in the `Add` after it. Gives that node, if there was none."""
    name, (after, *others) = node.output[0], readers
    if after is not None and kind(after) == "Add" and not others:
        for side, bias in enumerate(after.input):
            if bias in network.constants:
                after.input[side] = network.constant(f"{name}.bias", network.constants[bias] + by)
                return []
    node.output[0] = network.fresh(f"{name}.unbiased")
    return [helper.make_node("Add", [node.output[0], network.constant(f"{name}.bias", by)], [name])]
