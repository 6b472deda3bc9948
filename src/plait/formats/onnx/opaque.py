"""The long tail of operators, which `onnx.reference` runs one node at a time."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from plait.errors import UnsupportedError
from plait.formats.onnx.structure import names_read
from plait.ir import BOX, Value
from plait.ops import Builder
from plait.ops.host import Opaque


def is_implemented(node: onnx.NodeProto, opsets: Mapping[str, int]) -> bool:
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
    try:
        evaluator = _evaluator(node, opsets)
    except (RuntimeError, TypeError, ValueError):
        raise UnsupportedError(reason) from None
    names, outputs = names_read(node), list(node.output)
    # An evaluator keeps state while it runs.
    lock = threading.Lock()

    def run(*values: Any) -> list[Any]:
        # Some of its operators write to their inputs.
        feeds = {
            name: v.copy() if hasattr(v, "copy") else v
            for name, v in zip(names, values, strict=True)
        }
        try:
            with lock, np.errstate(all="ignore"):
                results = iter(evaluator.run([name for name in outputs if name], feeds))
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"onnx.reference failed: {error.__cause__ or error}") from None
        return [next(results) if name else None for name in outputs]

    op = Opaque((BOX,) * len(outputs), label=node.op_type, function=run, reason=reason)
    return b.host(op, *(scope[name] for name in names))


def _evaluator(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Any:
    # Imported here, because it is slow to load and few models need it.
    from onnx.reference import ReferenceEvaluator

    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
        for names in (names_read(node), node.output)
    )
    return ReferenceEvaluator(
        onnx.helper.make_graph([node], "opaque", inputs, outputs), dict(opsets)
    )
