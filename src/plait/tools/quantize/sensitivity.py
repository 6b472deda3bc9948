"""Ranks layers by how much their rounding harms the model's results.

A compilation for each layer would take too long. So there is one float model in which a further
input says how much of each tensor's rounding error is added to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from plait.ir import F32, Array
from plait.model import Model
from plait.support.options import Options
from plait.tools.quantize.calibration import Calibration
from plait.tools.quantize.layers import Layer
from plait.tools.quantize.network import Network
from plait.tools.quantize.placement import place
from plait.tools.quantize.qdq import round_trip


class _Gated(Model):
    """It takes the model's own inputs, and adds the `gates`."""

    gates: Mapping[str, Array]

    def run(self, feeds: Mapping[str, Any], **choices: Any) -> dict[str, Any]:
        return super().run({**feeds, **self.gates}, **choices)


def worst_first(
    calibration: Calibration, harm: Callable[[Model], float], options: Options
) -> list[Layer]:
    stored = place(calibration.network, calibration.layers).stored
    names = list(dict.fromkeys([*stored, *(layer.input for layer in calibration.layers)]))
    network, gate = _with_gates(calibration, names)
    harms = {}
    with _Gated(network.program(options)) as model:
        for layer in calibration.layers:
            gates = np.array([stored.get(name) is layer for name in names], F32)
            # The weights' error acts like more of the input's.
            ratio = calibration.weights[layer].noise_ratio
            gates[names.index(layer.input)] = math.sqrt(1 + ratio)
            model.gates = {gate: gates}
            harms[layer] = harm(model)
    return sorted(harms, key=harms.__getitem__, reverse=True)


def _with_gates(calibration: Calibration, names: Iterable[str]) -> tuple[Network, str]:
    network, numbers = calibration.network.copy(), {name: n for n, name in enumerate(names)}
    gates = network.fresh("gates")
    declared = helper.make_tensor_value_info(gates, TensorProto.FLOAT, [len(numbers)])
    network.shell.graph.input.append(declared)
    nodes, network.nodes = network.nodes, []
    noisy: dict[str, str] = {}

    def emit(op_type: str, *inputs: str) -> str:
        result = network.fresh(f"{inputs[0]}.{op_type}{len(network.nodes)}")
        network.nodes.append(helper.make_node(op_type, inputs, [result]))
        return result

    for node in nodes:
        for side, x in enumerate(node.input):
            if x in numbers and x not in noisy:
                rounded = network.fresh(f"{x}.rounded")
                network.nodes += round_trip(network, x, rounded, calibration.grids[x])
                gate = emit("Gather", gates, network.constant(f"{x}.gate", np.array(numbers[x])))
                noisy[x] = emit("Add", x, emit("Mul", emit("Sub", rounded, x), gate))
            node.input[side] = noisy.get(x, x)
        network.nodes.append(node)
    return network, gates
