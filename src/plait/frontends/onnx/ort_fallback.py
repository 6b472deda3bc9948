"""The last resort for a node that Plait cannot import: a session of the real ONNX Runtime's.

The node is a model of its own, in the types that the file gives its tensors. Its constant inputs
are that model's weights, so that ONNX Runtime can pack them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from plait.frontends.onnx import files, float16
from plait.frontends.onnx.structure import domain_of, names_read
from plait.ir import BOX, Array, DType, TensorType, Value, dims
from plait.ops import Builder
from plait.ops.host import OnOnnxRuntime
from plait.support import real_onnxruntime
from plait.support.errors import UnsupportedError
from plait.support.interrupts import reraise_interrupt

_PROVIDER = "CPUExecutionProvider"
_FATAL_ONLY = 4
_IR_VERSION = 10  # The first with 4-bit integers. An older ONNX Runtime would refuse the newest.


def has_kernel(node: onnx.NodeProto) -> bool:
    try:
        return (domain_of(node.domain), node.op_type) in kernels(real_onnxruntime.load())
    except ImportError:
        return False


@cache
def kernels(ort: ModuleType) -> frozenset[tuple[str, str]]:
    """The domain and the name of each operator that it runs on the CPU."""
    found = ort.capi._pybind_state.get_all_opkernel_def()
    return frozenset((each.domain, each.op_name) for each in found if each.provider == _PROVIDER)


def advice() -> str:
    """The end of a message about operators that nothing runs."""
    hint = ". After `pip install onnxruntime`, Plait leaves to that the operators that it has"
    return "" if real_onnxruntime.is_installed() else hint


def lower(
    b: Builder,
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    scope: Mapping[str, Value],
    reason: str,
) -> list[Value]:
    """`reason` says why Plait cannot import it."""
    read = {name: scope[name] for name in names_read(node)}
    known = {name: float16.folded(b, x).data for name, x in read.items()}
    weights = {n: x.astype(read[n].dtype, copy=False) for n, x in known.items() if x is not None}
    fed = {name: x for name, x in read.items() if name not in weights}
    if not all(x.type != BOX and _can_cross(x.dtype) for x in fed.values()):
        raise UnsupportedError(reason)
    try:
        content = _model(node, opsets, fed, weights).SerializeToString()
    except (EncodeError, ValueError):
        raise UnsupportedError(f"{reason}, and is too large for ONNX Runtime to be given") from None
    try:
        inferred = {y.name: y for y in _started(content, 1).get_outputs()}
    except Exception as error:  # Its errors have no base of their own.
        reraise_interrupt(error)
        raise UnsupportedError(f"{reason}, and ONNX Runtime refuses it: {error}") from None
    results = tuple(_result_type(inferred[name], reason) for name in node.output if name)
    sizes = tuple(str(size) for each in results if each != BOX for size in each.shape)
    run = _Session(content, tuple(fed), tuple(each.rank for each in results))
    op = OnOnnxRuntime(results, sizes, label=node.op_type, function=run, reason=reason)
    outputs = iter(b.host(op, *fed.values()))
    return [next(outputs) if name else Value(BOX) for name in node.output]


def _can_cross(dtype: DType) -> bool:
    """Its Python interface takes and gives only NumPy's own types."""
    return dtype.isbuiltin != 2


def _model(
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    fed: Mapping[str, Value],
    weights: Mapping[str, Array],
) -> onnx.ModelProto:
    def declared(name: str, x: Value) -> onnx.ValueInfoProto:
        shape = [size if isinstance(size, int) else None for size in x.shape]
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        return onnx.helper.make_tensor_value_info(name, code, shape)

    graph = onnx.helper.make_graph(
        [node],
        node.op_type,
        [declared(*each) for each in fed.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    imports = [onnx.helper.make_opsetid(*each) for each in opsets.items()]
    return onnx.helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=imports)


def _result_type(inferred: Any, reason: str) -> TensorType:
    """Each size is a new symbol, since ONNX Runtime only guesses some, such as a cache's length."""
    kind, _, name = inferred.type.rstrip(")").partition("(")
    if kind != "tensor":
        return BOX
    dtype = files.element_type(onnx.TensorProto.DataType.Value(name.upper()))
    if not _can_cross(dtype):
        raise UnsupportedError(reason)
    # It reports an unknown rank as that of a scalar.
    return TensorType(dtype, tuple(dims.fresh() for _ in inferred.shape)) if inferred.shape else BOX


def _started(content: bytes, threads: int) -> Any:
    ort = real_onnxruntime.load()
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    # Plait's own threads need the cores as soon as the node is done.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(content, options, [_PROVIDER], enable_fallback=0)


class _Session:
    """It starts at the first call, which tells the number of threads."""

    def __init__(self, content: bytes, names: Sequence[str], ranks: Sequence[int]) -> None:
        # A cached program is of no use once ONNX Runtime is gone, and fails to load here.
        self._quiet = real_onnxruntime.load().RunOptions()
        self._quiet.log_severity_level = _FATAL_ONLY
        self._content, self._names, self._ranks = content, names, ranks
        self._started = cache(_started)

    def __call__(self, threads: int, *inputs: Array) -> list[Any]:
        feeds = dict(zip(self._names, inputs, strict=True))
        try:
            results = self._started(self._content, threads).run(None, feeds, self._quiet)
        except MemoryError:
            raise
        except Exception as error:
            reraise_interrupt(error)
            raise ValueError(f"ONNX Runtime failed: {error}") from None
        for y, rank in zip(results, self._ranks, strict=True):
            if rank and np.ndim(y) != rank:
                raise ValueError(f"ONNX Runtime inferred {rank} axes, and gave {np.ndim(y)}")
        return list(results)

    def recipe(self) -> Sequence[object]:
        return _Session, self._content, self._names, self._ranks
