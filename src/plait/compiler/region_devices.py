"""Where the tensors lie that enter and leave the host's branches and loops.

The host steers, but it need not see what it passes on. So what an accelerator reads or writes in
a region stays there, from one iteration to the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plait.backends.device import HOST, Device
from plait.compiler.placement import Policy
from plait.ir import BOX, Graph, Node, TensorType, Value
from plait.ops.control import Loop, Nested


class Ends(NamedTuple):
    inputs: Sequence[Device]
    outputs: Sequence[Device]

    @staticmethod
    def on_host(inputs: Sequence[Value], outputs: Sequence[Value]) -> Ends:
        return Ends([HOST] * len(inputs), [HOST] * len(outputs))


class Borders(NamedTuple):
    outer: Ends  # Of the node.
    regions: Sequence[Ends]


def borders(node: Node, policy: Policy) -> Borders:
    op, policy = node.op, policy.within(node)
    if not isinstance(op, Nested) or not policy.accelerator:
        regions = [Ends.on_host(region.inputs, region.outputs) for region in op.regions]
        return Borders(Ends.on_host(node.inputs, node.outputs), regions)

    touched = {value for region in op.regions for value in _touched(region, policy)}

    def home(type_: TensorType, *values: Value) -> Device:
        assert policy.accelerator
        stays = type_ != BOX and not touched.isdisjoint(values)
        return policy.accelerator.device(type_) if stays else HOST

    captures = [
        [home(x.type, x) for x in region.inputs[op.own_parameters + op.carried :]]
        for region in op.regions
    ]
    if isinstance(op, Loop):
        (body,), count = op.regions, op.carried
        pairs = zip(body.inputs[1 : 1 + count], body.outputs[1:], strict=False)
        carried = [home(before.type, before, after) for before, after in pairs]
        results = [*carried, *[HOST] * (len(node.outputs) - count)]
        inner = Ends([HOST, *carried, *captures[0]], [HOST, *results])
        return Borders(Ends([HOST, *inner.inputs], results), [inner])
    arms = zip(op.results, *(region.outputs for region in op.regions), strict=True)
    results = [home(*arm) for arm in arms]
    outer = Ends([HOST, *captures[0], *captures[1]], results)
    return Borders(outer, [Ends(each, results) for each in captures])


def _touched(region: Graph, policy: Policy) -> set[Value]:
    """What the accelerator reads and writes there."""
    touched: set[Value] = set()
    for node, place in policy.place(region).items():
        values = node.inputs + node.outputs
        if place.backend is policy.accelerator:
            touched.update(values)
        elif not place.backend and node.op.regions:
            ends = borders(node, policy).outer
            devices = zip(values, (*ends.inputs, *ends.outputs), strict=True)
            touched.update(value for value, device in devices if device is not HOST)
    return touched
