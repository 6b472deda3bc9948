"""The long tail of operators, which `onnx.reference` runs one node at a time.

It has faults, so it gets only what the tests compare with something independent. The rest is
declined, as is any operator that a later `onnx` package adds without a function body.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import onnx

from plait.frontends.onnx.operators.registry import NoLowering
from plait.frontends.onnx.structure import domain_of, names_read
from plait.ir import BOX, Value
from plait.ops import Builder
from plait.ops.host import Opaque
from plait.support.interrupts import reraise_interrupt

CHECKED = frozenset({"DequantizePacked", "Det", "MelWeightMatrix"})
_MOVEMENTS = """Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Pad
Reshape ReverseSequence ScatterElements ScatterND Shape Size Slice SpaceToDepth Split Squeeze Tile
Transpose Trilu Unsqueeze Where"""
CHECKED_ON_COMPLEX = frozenset(_MOVEMENTS.split())


def is_implemented(node: onnx.NodeProto, opsets: Mapping[str, int]) -> bool:
    if domain_of(node.domain) or node.op_type not in CHECKED:
        return False
    try:
        _evaluator(node, opsets)
    except NotImplementedError:
        return False
    except (RuntimeError, TypeError, ValueError):
        pass  # The node is malformed, which the check against its schema will say better.
    return True


def lower(
    b: Builder,
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    scope: Mapping[str, Value],
    reason: str,
) -> Sequence[Value]:
    """Its results are boxes, so whatever reads them is typed by what they turn out to be."""
    inputs = [scope[name] for name in names_read(node)]
    checked = CHECKED_ON_COMPLEX if any(x.dtype.kind == "c" for x in inputs) else CHECKED
    if domain_of(node.domain) or node.op_type not in checked:
        raise NoLowering(reason)
    try:
        run = _Evaluation(node, dict(opsets))
    except (RuntimeError, TypeError, ValueError):
        raise NoLowering(reason) from None
    op = Opaque((BOX,) * len(node.output), label=node.op_type, function=run, reason=reason)
    return b.host(op, *inputs)


class _Evaluation:
    def __init__(self, node: onnx.NodeProto, opsets: dict[str, int]) -> None:
        self._node, self._opsets = deepcopy(node), opsets
        self._evaluator = _evaluator(node, opsets)
        self._names, self._outputs = names_read(node), list(node.output)
        # An evaluator keeps state while it runs.
        self._lock = threading.Lock()

    def __call__(self, *values: Any) -> list[Any]:
        # Some of its operators write to their inputs.
        feeds = {
            name: v.copy() if hasattr(v, "copy") else v
            for name, v in zip(self._names, values, strict=True)
        }
        try:
            with self._lock, np.errstate(all="ignore"):
                results = iter(self._run(feeds))
        except MemoryError:
            raise
        except Exception as error:
            reraise_interrupt(error)
            raise ValueError(f"onnx.reference failed: {error.__cause__ or error}") from None
        return [next(results) if name else None for name in self._outputs]

    def _run(self, feeds: dict[str, Any]) -> list[Any]:
        names = list(filter(None, self._outputs))
        if self._node.op_type == "Det" and (x := feeds[self._names[0]]).itemsize == 2:
            # NumPy's `det` takes no 16-bit floats, and older releases of onnx hand them to it.
            (y,) = self._evaluator.run(names, {self._names[0]: x.astype(np.float32)})
            return [np.asarray(y, x.dtype)]
        return list(self._evaluator.run(names, feeds))

    def recipe(self) -> Sequence[object]:
        return _Evaluation, self._node, self._opsets


def _evaluator(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Any:
    # Imported here, because it is slow to load and few models need it.
    from onnx.reference import ReferenceEvaluator

    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
        for names in (names_read(node), node.output)
    )
    graph = onnx.helper.make_graph([node], "opaque", inputs, outputs)
    graph.node[0].domain = domain_of(node.domain)
    return ReferenceEvaluator(graph, dict(opsets))
