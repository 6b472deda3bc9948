"""Which tensors are rounded to uint8, for a given choice of int8 layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from plait.tools.quantize.layers import Layer
from plait.tools.quantize.network import Network, kind

_POOLS = ("MaxPool", "AveragePool")


@dataclass(frozen=True)
class Placement:
    """A layer's input that is not stored is rounded for int8 layers alone, as after a norm."""

    stored: dict[str, Layer]  # Those that exist only as uint8, each with the layer it is due to.
    same_grid: dict[str, str]  # Those that hold only values of another.
    partners: dict[str, str]  # For a term that only `Relu(term + partner)` reads.


def place(network: Network, layers: Sequence[Layer]) -> Placement:
    """Convolutions hand on uint8, and so do the pools and the residual sums between them."""
    readers = network.readers()
    convs = {layer.node.output[0]: layer for layer in layers if layer.is_conv}
    position = {layer: number for number, layer in enumerate(layers)}
    stored: dict[str, Layer] = {}
    same_grid: dict[str, str] = {}
    partners: dict[str, str] = {}
    for node in network.nodes:
        name = node.output[0]
        if name in convs:
            cause = convs[name]
        elif kind(node) in (*_POOLS, "Add", "Concat") and set(node.input) <= stored.keys():
            cause = max((stored[each] for each in node.input), key=position.__getitem__)
        else:
            continue
        if kind(node) == "MaxPool":
            same_grid[name] = same_grid.get(node.input[0], node.input[0])
        else:
            # An activation that only clips is a part of the rounding.
            after = readers[name][0] if len(readers[name]) == 1 else None
            if after is not None and kind(after) in ("Relu", "Clip"):
                name = after.output[0]
            if kind(node) == "Add" and kind(after) == "Relu":
                pairs = zip(node.input, node.input[::-1], strict=True)
                partners |= {a: b for a, b in pairs if len(readers[a]) == 1 and a in convs}
        if name not in network.outputs:
            stored[name] = cause
    return Placement(stored, same_grid, partners)
