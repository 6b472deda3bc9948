"""Mends the operations of a model that OpenVINO has read, where their results would be wrong.

Networks are full of them, so refusing them would leave little to delegate.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from plait.backends.delegates.openvino import library

# These give a number for NaN.
_FORGETFUL = ("Relu", "Clamp", "Maximum", "Minimum", "HardSigmoid", "Exp")
_CONVOLUTIONS = ("Convolution", "GroupConvolution")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_INFINITY = np.float32(math.inf)


def repair(model: Any) -> None:
    mender = _Mender(model)
    for node in model.get_ordered_ops():
        mender.note(node)
        mender.mend_operands(node)
        if node.get_input_size() and (_gives_floats(node) or node.get_type_name() == "IsNaN"):
            readers = node.output(0).get_target_inputs()
            if (mended := mender.replacement(node, readers)) is not None:
                if mender.varies(node):
                    mender.varying.add(mended.get_name())
                for reader in readers:
                    reader.replace_source_output(mended.output(0))


class _Mender:
    """It is shown each node after those that feed it."""

    def __init__(self, model: Any) -> None:
        self._opset = library.load().opset13
        # The nodes that cannot be folded into constants, even for fixed shapes.
        self.varying: set[str] = set()
        # Along a chain such as min(max(x, 0), 6), it is enough to bring NaN back at the end.
        self._owed: dict[str, list[Any]] = {}
        self._returned = _viewed(result.input_value(0) for result in model.get_results())

    def note(self, node: Any) -> None:
        kind, feeders = node.get_type_name(), (x.get_node() for x in node.input_values())
        if kind == "Parameter" or (kind != "ShapeOf" and any(map(self.varies, feeders))):
            self.varying.add(node.get_name())

    def varies(self, node: Any) -> bool:
        return node.get_name() in self.varying

    def mend_operands(self, node: Any) -> None:
        match node.get_type_name():
            case "Divide":
                self._keep_division(node)
            case "Transpose" if self._transposes_a_result(node):
                # As a mere change of layout, it would read where the result never was. So it gets
                # a copy, in a form that OpenVINO does not optimise away.
                x = node.input_value(0)
                node.input(0).replace_source_output(self._or_nan(x, x).output(0))

    def replacement(self, node: Any, readers: Any) -> Any:
        """The node that its readers should read instead, if any."""
        opset, x = self._opset, node.input_value(0)
        match node.get_type_name():
            case "Relu" if _ends_convolution(x):
                # This keeps NaN and still fuses. The like for a clamp is slower than a second pass.
                return opset.abs(opset.elu(x, 0.0))
            case kind if kind in _FORGETFUL:
                return self._with_nan_restored(node, readers)
            case "IsNaN":  # Without AVX-512, it overwrites its operand within a fused kernel.
                return opset.not_equal(x, x)
            case "MatMul" if self._has_constant_stack(node):
                # Its kernel for three axes mishandles broadcasts. With four it takes another.
                stack = opset.unsqueeze(node.input_value(1), [0])
                return opset.squeeze(opset.matmul(x, stack, False, False), [0])
            case "Gelu":  # It gives NaN for infinity.
                return opset.select(opset.equal(x, _INFINITY), x, node)
            case "ReduceMax" | "ReduceMin" as kind:
                # It gives the greatest finite number for infinity. Only that overflows if doubled.
                extreme = opset.reduce_max if kind == "ReduceMax" else opset.reduce_min
                halves = opset.multiply(x, np.float32(0.5))
                half = extreme(halves, node.input_value(1), node.get_keep_dims())
                whole = opset.add(half, half)
                return opset.select(opset.equal(opset.abs(whole), _INFINITY), whole, node)
            case "Softmax" if not _only_mixed(node, readers):
                # Beside a NaN it may give zeros, where the whole row should be NaN.
                axes = [node.get_attributes()["axis"]]
                return self._or_nan(node, opset.reduce_sum(node, axes, keep_dims=True))
        return None

    def _or_nan(self, y: Any, suspect: Any) -> Any:
        return self._opset.select(self._opset.not_equal(suspect, suspect), suspect, y)

    def _with_nan_restored(self, node: Any, readers: Any) -> Any:
        suspects = [
            origin
            for operand in node.input_values()
            for origin in self._owed.pop(operand.get_node().get_name(), [operand])
            if _may_be_nan(origin)
        ]
        kinds = [reader.get_node().get_type_name() for reader in readers]
        if len(kinds) == 1 and kinds[0] in _FORGETFUL:
            self._owed[node.get_name()] = suspects
            return None
        return reduce(self._or_nan, suspects, node)

    def _keep_division(self, node: Any) -> None:
        # As a product with the reciprocal, 41 / 41 would not be 1.
        node.get_rt_info()["nonconvertable_divide_0"] = True
        # Fused into the kernel that makes x, c / x would become x / c, and x / c of integers would
        # be rounded, not truncated. So c must depend on x.
        operands = node.input_values()
        for i in (0,) if _gives_floats(node) else (0, 1):
            c, x = operands[i], operands[1 - i]
            if self.varies(x.get_node()) and not self.varies(c.get_node()):
                node.input(i).replace_source_output(self._or_nan(c, x).output(0))

    def _transposes_a_result(self, node: Any) -> bool:
        """Products take their transposes in, as attention needs them to."""
        readers = {each.get_node().get_type_name() for each in node.output(0).get_target_inputs()}
        return readers != {"MatMul"} and bool(_viewed([node.input_value(0)]) & self._returned)

    def _has_constant_stack(self, product: Any) -> bool:
        weights = product.input_value(1)
        ranks = len(weights.get_partial_shape()), len(product.get_output_partial_shape(0))
        return ranks == (3, 3) and not self.varies(weights.get_node())


def _gives_floats(node: Any) -> bool:
    return bool(node.get_output_element_type(0) == library.load().Type.f32)


def _viewed(ports: Iterable[Any]) -> set[str]:
    """The names of the nodes whose memory these may share."""
    names, waiting = set(), list(ports)
    while waiting:
        node = waiting.pop().get_node()
        if node.get_name() not in names:
            names.add(node.get_name())
            if node.get_type_name() == "Concat":
                waiting += node.input_values()
            elif node.get_type_name() in _RESHAPES:
                waiting.append(node.input_value(0))
    return names


def _ends_convolution(port: Any, sums: int = 2) -> bool:
    """Whether it is the result of a convolution, perhaps with a bias and a residual added."""
    node = port.get_node()
    if sums and node.get_type_name() == "Add":
        return any(_ends_convolution(operand, sums - 1) for operand in node.input_values())
    return node.get_type_name() in _CONVOLUTIONS


def _may_be_nan(port: Any) -> bool:
    node = port.get_node()
    return node.get_type_name() != "Constant" or bool(np.isnan(node.data).any())


def _only_mixed(softmax: Any, readers: Any) -> bool:
    """As in attention, which must stay fusable: a product spreads a NaN over the row by itself."""
    rank = len(softmax.get_output_partial_shape(0))
    return softmax.get_attributes()["axis"] % rank == rank - 1 and all(
        (reader.get_node().get_type_name(), reader.get_index()) == ("MatMul", 0)
        for reader in readers
    )
