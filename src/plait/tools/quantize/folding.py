"""Brings layers into one form: their own weights and bias, with any batch norm in them."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import numpy_helper

from plait.ir import F32, Array
from plait.tools.quantize.layers import Layer, layers_of
from plait.tools.quantize.network import Network, attribute, kind


def fold(network: Network) -> None:
    _fold_constants(network)
    readers = network.readers()
    for layer in layers_of(network):
        node = layer.node
        # Equalising changes them, so no other node may read the same ones.
        node.input[1] = network.constant(f"{layer.name}.weight", layer.weights)
        if node.op_type == "MatMul":
            continue
        bias = layer.bias * attribute(node, "beta", 1.0)
        node.input[2:] = [network.constant(f"{layer.name}.bias", bias)]
        layer.rescale(outputs=np.full(layer.channels, attribute(node, "alpha", 1.0), F32))
        network.constants[node.input[2]] = bias
        for each in [each for each in node.attribute if each.name in ("alpha", "beta")]:
            node.attribute.remove(each)
        while len(found := readers[node.output[0]]) == 1 and (after := found[0]) is not None:
            if (affine := _affine(after, layer)) is None:
                break
            layer.rescale(outputs=affine[0])
            network.constants[node.input[2]] = (layer.bias + affine[1]).astype(F32)
            node.output[0] = after.output[0]
            after.ClearField("output")
    network.prune()


def _fold_constants(network: Network) -> None:
    constants, outputs = network.constants, network.outputs
    for node in network.nodes:
        if not node.output or node.output[0] in outputs:
            continue
        source = constants.get(node.input[0]) if node.input else None
        if kind(node) == "Constant" and node.attribute[0].name == "value":
            value = numpy_helper.to_array(node.attribute[0].t)
        elif kind(node) == "Identity" and source is not None:
            value = source
        elif kind(node) == "Transpose" and source is not None:
            value = source.transpose(attribute(node, "perm", None))
        else:
            continue
        constants[node.output.pop()] = value
    network.prune()


def _affine(node: onnx.NodeProto, layer: Layer) -> tuple[Array, Array] | None:
    """The scale and the shift of each of the layer's channels, if that is all that `node` does."""
    constants, rank = layer.network.constants, layer.weights.ndim
    others = [constants.get(name) for name in node.input if name != layer.node.output[0]]
    known = [each for each in others if each is not None]
    if len(known) != len(node.input) - 1 or len(node.output) != 1:
        return None
    if kind(node) == "BatchNormalization" and not attribute(node, "training_mode", 0):
        gain, shift, mean, variance = known
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scale, shift - mean * scale
    if kind(node) not in ("Add", "Mul"):
        return None
    shape = (1,) * (rank - known[0].ndim) + known[0].shape
    if len(shape) > rank or known[0].size != shape[1] or shape[1] not in (1, layer.channels):
        return None
    vector = np.broadcast_to(known[0].ravel(), layer.channels)
    return (vector, 0 * vector) if kind(node) == "Mul" else (np.ones_like(vector), vector)
