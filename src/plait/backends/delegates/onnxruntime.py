"""Hands clusters to ONNX Runtime's CPU provider."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from plait import ops
from plait.backends.delegates.base import Guards, check_types, run_interruptibly, run_watched
from plait.backends.delegates.export import OPSET, Exported, Operator, export, operators
from plait.backends.protocol import Backend, Bound, Executable
from plait.ir import I64, Array, Dim, DType, Graph, Node, Sizes, dims
from plait.ops.quantise import Dequantise
from plait.support import real_onnxruntime
from plait.support.call_context import CallContext
from plait.support.errors import BackendError, PlaitError
from plait.support.options import Options

_PROVIDER = "CPUExecutionProvider"
_FATAL_ONLY = 4
_SETTINGS = {
    # Its threads spin between the nodes of a run, but not while another backend needs the cores.
    "session.force_spinning_stop": "1",
    "session.use_external_initializer_file_buffers_directly": "1",
    # By default it lets products of bytes saturate on x86 without VNNI, quantises the activations
    # beside quantised weights, and merges two quantisations into one.
    "session.x64quantprecision": "1",
    "session.qdq_matmulnbits_accuracy_level": "1",
    "session.disable_double_qdq_remover": "1",
}
# It would quantise float weights that lie between quantised tensors.
_INEXACT_OPTIMISERS = {"WeightBiasQuantization"}

_code = cache(onnx.helper.np_dtype_to_tensor_dtype)


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    runs_quantised = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        try:
            self._ort = real_onnxruntime.load()
        except ImportError as error:
            raise BackendError(
                f"the backend 'onnxruntime' cannot start ({error}): "
                "install it with `pip install onnxruntime`"
            ) from error
        self._ort.disable_telemetry_events()
        self.version = self._ort.__version__

    def supports(self, node: Node) -> bool | str:
        written = operators(node)
        if isinstance(written, str):
            return written
        return next(filter(None, (_missing_kernel(self._ort, each) for each in written)), True)

    def compile(self, prepared: Graph) -> Session:
        return Session(self._ort, prepared, self.options.threads)


class Session(Executable):
    """One session serves all sizes and all threads.

    It uses the native classes, whose Python wrappers would cost more than the rest of a call.
    """

    def __init__(self, ort: ModuleType, graph: Graph, threads: int, *, fuses: bool = True) -> None:
        self._native = ort.capi._pybind_state
        # The session reads the weights in place, so they are kept.
        self._exported = exported = export(graph)
        self._dtypes = [value.dtype for value in graph.inputs + graph.outputs]
        self._feeds = [*exported.inputs, *exported.sizes]
        self._fetches = [*exported.outputs, *filter(None, [exported.faults])]
        self._unwatched = self._run_options()
        # Its products of bytes leave their results unwritten if they have no depth.
        self._depths = _quantised_depths(graph) if fuses else set()
        self._unfused = cache(partial(Session, ort, graph, threads, fuses=False))
        try:
            self._session = _started(self._native, exported, threads, fuses)
        except Exception as error:  # Its errors have no base of their own.
            raise BackendError(f"onnxruntime cannot compile it: {error}") from error

    def bind(self, sizes: Sizes) -> Bound:
        if not all(map(sizes, self._depths)):
            return self._unfused().bind(sizes)
        given = [np.array([sizes(size)], I64) for size in self._exported.sizes.values()]
        guards = self._exported.guards
        return partial(self._run, given, Guards(guards, sizes) if guards else None)

    def _run(
        self,
        given: Sequence[Array],
        guards: Guards | None,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        context: CallContext,
    ) -> None:
        check_types("onnxruntime", [*inputs, *outputs], self._dtypes)
        if guards:
            guards.before()
            outputs = [*outputs, guards.allocate()]
        try:
            binding = self._binding([*inputs, *given], outputs)
            if context.probe:
                context.probe.set_up()
            self._execute(binding, context)
        except PlaitError:
            raise
        except Exception as error:
            raise BackendError(f"onnxruntime failed: {error}") from error
        if guards:
            guards.after(outputs[-1])

    def _binding(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Any:
        """It points at the arrays' own memory, and so must not outlive them."""
        binding = self._native.SessionIOBinding(self._session)
        tensor = self._native.OrtValue.ortvalue_from_numpy_with_onnx_type
        for name, array in zip(self._feeds, inputs, strict=True):
            binding.bind_ortvalue_input(name, tensor(array, _code(array.dtype)))
        for name, array in zip(self._fetches, outputs, strict=True):
            binding.bind_ortvalue_output(name, tensor(array, _code(array.dtype)))
        return binding

    def _execute(self, binding: Any, context: CallContext) -> None:
        if not (context.is_armed or self._exported.loops):
            self._session.run_with_iobinding(binding, self._unwatched)
            return
        options = self._run_options()
        work = partial(self._session.run_with_iobinding, binding, options)
        supervise = run_interruptibly if self._exported.loops else run_watched
        supervise(work, partial(setattr, options, "terminate", True), context)

    def _run_options(self) -> Any:
        options = self._native.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        return options


def _quantised_depths(graph: Graph) -> set[Dim]:
    nodes = list(graph.all_nodes())
    if not any(isinstance(node.op, Dequantise) for node in nodes):
        return set()
    depths = {node.inputs[0].shape[-1] for node in nodes if isinstance(node.op, ops.MatMul)}
    known = graph.symbols
    return {depth for depth in depths if dims.symbols(depth) <= known}


def _started(native: ModuleType, exported: Exported, threads: int, fuses: bool) -> Any:
    options = native.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    if not fuses:
        options.graph_optimization_level = native.GraphOptimizationLevel.ORT_DISABLE_ALL
    for pair in _SETTINGS.items():
        options.add_session_config_entry(*pair)
    if files := [array.reshape(-1).view(np.uint8) for array in exported.weights.values()]:
        lengths = [file.size for file in files]
        options.add_external_initializers_from_files_in_memory([*exported.weights], files, lengths)
    session = native.InferenceSession(options, exported.model.SerializeToString(), False, False)
    session.initialize_session([_PROVIDER], [{}], _INEXACT_OPTIMISERS)
    return session


@cache
def _kernels(ort: ModuleType) -> dict[str, list[dict[str, list[str]]]]:
    """For each operator, the types that each of its kernels allows for its type parameters."""
    kernels = defaultdict(list)
    for kernel in ort.capi._pybind_state.get_all_opkernel_def():
        first, last = kernel.version_range
        if (kernel.provider, kernel.domain) == (_PROVIDER, "") and first <= OPSET <= last:
            kernels[kernel.op_name].append(kernel.type_constraints)
    return dict(kernels)


def _missing_kernel(ort: ModuleType, operator: Operator) -> str | None:
    inputs = tuple(tensor and tensor.dtype for tensor in operator.inputs)
    return _missing(ort, operator.op_type, inputs, tuple(y.dtype for y in operator.outputs))


@cache
def _missing(
    ort: ModuleType, op_type: str, inputs: tuple[DType | None, ...], outputs: tuple[DType, ...]
) -> str | None:
    schema = onnx.defs.get_schema(op_type, OPSET)
    pairs = [*zip(schema.inputs, inputs, strict=False), *zip(schema.outputs, outputs, strict=False)]
    wanted = {formal.type_str: _type_name(dtype) for formal, dtype in pairs if dtype is not None}
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    for kernel in _kernels(ort).get(op_type, ()):
        limits = (allowed, kernel)
        if all(name in each.get(key, [name]) for key, name in wanted.items() for each in limits):
            return None
    return f"it has no kernel for {op_type} on {inputs[0]}"


def _type_name(dtype: DType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(_code(dtype)).lower()})"
