"""Hands clusters to ONNX Runtime's CPU provider."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from plait import real_onnxruntime
from plait.backends.delegation import Guards, check_types, run_watched
from plait.backends.protocol import Backend, Bound, Executable
from plait.backends.watch import Watch
from plait.errors import BackendError, PlaitError
from plait.formats.onnx.export import OPSET, Exported, Operator, export, operators
from plait.ir import I64, Array, DType, Graph, Node, Sizes
from plait.options import Options

_PROVIDER = "CPUExecutionProvider"
_FATAL_ONLY = 4
_SETTINGS = {
    # Its threads spin between the nodes of a run, but not while another backend needs the cores.
    "session.force_spinning_stop": "1",
}


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        try:
            self._ort = real_onnxruntime.load()
        except ImportError as error:
            raise BackendError(
                f"the backend 'onnxruntime' cannot start ({error}): "
                "install it with `pip install 'plait[onnxruntime]'`"
            ) from error
        self._ort.disable_telemetry_events()
        self.version = self._ort.__version__

    def supports(self, node: Node) -> bool | str:
        written = operators(node)
        if isinstance(written, str):
            return written
        return next(filter(None, (_missing_kernel(self._ort, each) for each in written)), True)

    def prepare(self, cluster: Graph) -> tuple[Exported, list[DType]]:
        return export(cluster), [value.dtype for value in cluster.inputs + cluster.outputs]

    def compile(self, prepared: tuple[Exported, list[DType]]) -> Session:
        return Session(self._ort, *prepared, self.options.threads)


class Session(Executable):
    """One session serves all sizes and all threads."""

    def __init__(
        self, ort: ModuleType, exported: Exported, dtypes: Sequence[DType], threads: int
    ) -> None:
        self._ort = ort
        self._native = native = ort.capi._pybind_state
        self._dtypes = dtypes
        self._sizes, self._guards = tuple(exported.sizes.values()), exported.guards
        self._feeds = [*exported.inputs, *exported.sizes]
        self._fetches = [*exported.outputs, *filter(None, [exported.faults])]
        cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
        self._devices = [cpu] * len(self._fetches)
        self._unwatched = self._run_options()
        try:
            self._session = _started(ort, exported, threads)
        except Exception as error:
            raise BackendError(f"onnxruntime cannot compile it: {error}") from error

    def bind(self, sizes: Sizes) -> Bound:
        given = [np.array([sizes(size)], I64) for size in self._sizes]
        return partial(self._run, given, Guards(self._guards, sizes) if self._guards else None)

    def _run(
        self,
        given: Sequence[Array],
        guards: Guards | None,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        watch: Watch,
    ) -> None:
        check_types("onnxruntime", [*inputs, *outputs], self._dtypes)
        if guards:
            guards.before()
            outputs = [*outputs, guards.allocate()]
        feeds, fetches = self._wrapped([*inputs, *given]), self._wrapped(outputs)
        tensors = self._feeds, feeds, self._fetches, fetches, self._devices
        if watch.probe:
            watch.probe.set_up()
        try:
            if watch.is_armed:
                options = self._run_options()
                work = partial(self._session.run_with_ortvaluevector, options, *tensors)
                run_watched(work, partial(setattr, options, "terminate", True), watch)
            else:
                self._session.run_with_ortvaluevector(self._unwatched, *tensors)
        except PlaitError:
            raise
        except Exception as error:
            raise BackendError(f"onnxruntime failed: {error}") from error
        if guards:
            guards.after(outputs[-1])

    def _wrapped(self, arrays: Sequence[Array]) -> Any:
        vector = self._native.OrtValueVector()
        for array in arrays:
            vector.push_back(_value(self._native, array))
        return vector

    def _run_options(self) -> Any:
        options = self._ort.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        return options


_code = cache(onnx.helper.np_dtype_to_tensor_dtype)


def _value(native: ModuleType, array: Array) -> Any:
    """The array's own memory as a tensor. Whoever asks must keep the array alive."""
    return native.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _code(array.dtype))


def _started(ort: ModuleType, exported: Exported, threads: int) -> Any:
    native, options = ort.capi._pybind_state, ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    for pair in _SETTINGS.items():
        options.add_session_config_entry(*pair)
    if files := [array.reshape(-1).view(np.uint8) for array in exported.weights.values()]:
        lengths = [file.size for file in files]
        options.add_external_initializers_from_files_in_memory([*exported.weights], files, lengths)
    session = native.InferenceSession(options, exported.model.SerializeToString(), False, False)
    session.initialize_session([_PROVIDER], [{}], set())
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
