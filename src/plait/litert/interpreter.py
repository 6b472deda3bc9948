"""What `ai_edge_litert.interpreter` and `tflite_runtime.interpreter` hold."""

from __future__ import annotations

import enum
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from plait.frontends.tflite.contents import Signature, Tensor
from plait.frontends.tflite.reader import content_of, read
from plait.ir import Array
from plait.litert.details import Details, element_type, tensor_tables
from plait.litert.errors import ArgumentError, DelegateError, RunError, raising
from plait.litert.programs import Programs
from plait.litert.subgraph import Memory, Subgraph
from plait.loading.digest import identify
from plait.support.errors import warn
from plait.support.options import Options
from plait.support.permissions import is_public
from plait.support.resources import MAX_THREADS

__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "load_delegate",
]


class OpResolverType(enum.Enum):
    """Plait has one set of kernels, whichever is asked for."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Delegate:
    """It fails as on a machine without the accelerator, so a program takes its path for the CPU."""

    def __init__(self, library: str, options: Mapping[str, Any] | None = None) -> None:
        load_delegate(library, options)


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> NoReturn:
    raise DelegateError(f"cannot load the delegate {library}: Plait runs models on its own kernels")


class Interpreter:
    """As in LiteRT, one thread at a time may use it."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Iterable[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        """The experimental switches have no effect. Intermediate tensors can always be read."""
        if not isinstance(experimental_op_resolver_type, OpResolverType):
            raise ArgumentError(f"{experimental_op_resolver_type!r} is not an OpResolverType")
        if experimental_delegates:
            raise DelegateError("Plait runs models on its own kernels, and takes no delegates")
        if bool(model_path) == bool(model_content):
            raise ArgumentError("expected one of model_path and model_content")
        if not isinstance(model_content, bytes | None):
            raise TypeError(f"model_content must be bytes, found {type(model_content).__name__}")
        options = Options.of(threads=_threads(num_threads))
        with raising(ArgumentError):
            content = content_of(model_content or Path(os.fsdecode(model_path or "")))
            contents = read(content)
        if model_path:
            options = replace(options, is_model_public=is_public(Path(os.fsdecode(model_path))))

        # All names are mangled, so that subclasses, written for another base, cannot clash.
        digest, memory = identify(content, None).digest, Memory()
        self.__subgraphs = [
            Subgraph(contents, number, tables, Programs(contents, number, digest, options), memory)
            for number, tables in enumerate(tensor_tables(content))
        ]
        self.__main = self.__subgraphs[0]
        self.__signatures = {
            each.key: (each, self.__subgraphs[contents.subgraphs.index(each.subgraph)])
            for each in contents.signatures
        }
        self.__leases: weakref.WeakSet[_Lease] = weakref.WeakSet()
        self.__compresses = experimental_compress_quantization_zero_points

    @property
    def experimental_compress_quantization_zero_points(self) -> bool:
        return self.__compresses

    def allocate_tensors(self) -> None:
        """Compile the model, unless a program for such shapes is at hand."""
        self._ensure_safe()
        self.__main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        """With `strict`, only the sizes that are -1 in the `shape_signature` may change."""
        self._ensure_safe()
        sizes = np.array(tensor_size, np.int32)
        if sizes.ndim != 1:
            raise ArgumentError(f"tensor_size must be a list of sizes, found {tensor_size!r}")
        with raising(RunError):
            tensor = self.__main.tensor(input_index)
        self.__main.resize(tensor, tuple(sizes.tolist()), strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy in a value, which must have the tensor's very type and shape."""
        self.__main.write(self.__main.tensor(tensor_index), value)

    def invoke(self) -> None:
        self._ensure_safe()
        self.__main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy of its value."""
        subgraph = self.__subgraph(subgraph_index)
        return _returned(subgraph.read(subgraph.tensor(tensor_index)).copy())

    def tensor(self, tensor_index: int) -> Callable[[], Any]:
        """A function that gives a view of the tensor, which must be gone by the next `invoke`."""

        def view() -> Any:
            array = self.__main.view(self.__main.tensor(tensor_index))
            self.__leases.add(lease := _Lease(array))
            return _returned(np.asarray(lease).view(array.dtype))

        return view

    def reset_all_variables(self) -> None:
        self.__main.reset_variables()

    def get_input_details(self) -> list[Details]:
        return list(map(self.__main.details, self.__main.stored.inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self.__main.details, self.__main.stored.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        subgraph = self.__subgraph(subgraph_index)
        return [subgraph.details(t) for t in subgraph.stored.tensors if element_type(t.element)]

    def num_subgraphs(self) -> int:
        return len(self.__subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {side: list(names) for side, names in sides.items()}
            for key, sides in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if the model has just one signature."""
        return SignatureRunner(self, signature_key)

    # Libraries call the next ones, private though they are.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {
                side: {name: subgraph.indices[tensor] for name, tensor in _sorted(tensors)}
                for side, tensors in [("inputs", each.inputs), ("outputs", each.outputs)]
            }
            for key, (each, subgraph) in self.__signatures.items()
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        subgraph = self.__subgraph(int(subgraph_index))
        return subgraph.details(subgraph.tensor(int(tensor_index)))

    def _get_op_details(self, op_index: int) -> Details:
        operators, indices = self.__main.stored.operators, self.__main.indices
        if not 0 <= op_index < len(operators):
            raise ArgumentError(f"there is no operator {op_index}: the model has {len(operators)}")
        inputs, outputs = operators[op_index].inputs, operators[op_index].outputs
        return {
            "index": int(op_index),
            "op_name": operators[op_index].type,
            "inputs": np.array([indices[t] if t else -1 for t in inputs], np.int32),
            "outputs": np.array([indices[t] for t in outputs], np.int32),
            "operand_types": [element_type(t.element) for t in inputs if t],
            "result_types": [element_type(t.element) for t in outputs],
        }

    def _get_ops_details(self) -> list[Details]:
        return list(map(self._get_op_details, range(len(self.__main.stored.operators))))

    def _safe_to_run(self) -> bool:
        return not self.__leases

    def _ensure_safe(self) -> None:
        if self.__leases:
            raise RunError(
                "an array from tensor() is still in use, and would go stale: "
                "keep the function that tensor() gives, and call it each time"
            )

    def _signature(self, key: str | None) -> tuple[Signature, Subgraph]:
        keys = list(self.__signatures)
        if key is None and len(keys) == 1:
            key = keys[0]
        if key is None or key not in keys:
            raise ArgumentError(f"signature_key is {key!r}, and the model has {keys or 'none'}")
        return self.__signatures[key]

    def __subgraph(self, number: int) -> Subgraph:
        if not 0 <= operator.index(number) < (count := len(self.__subgraphs)):
            raise ArgumentError(f"there is no subgraph {number}: the model has {count}")
        return self.__subgraphs[number]


class InterpreterWithCustomOps(Interpreter):
    def __init__(self, custom_op_registerers: Iterable[Any] | None = None, **kwargs: Any) -> None:
        if custom_op_registerers:
            warn("Plait ignores custom_op_registerers, and has only its own custom operators")
        super().__init__(**kwargs)


class SignatureRunner:
    """Calling it resizes, allocates, sets the inputs, invokes, and gives the outputs by name."""

    def __init__(
        self, interpreter: Interpreter | None = None, signature_key: str | None = None
    ) -> None:
        if interpreter is None:
            raise ArgumentError("a signature runner needs an interpreter")
        signature, self._subgraph = interpreter._signature(signature_key)
        self._interpreter = interpreter
        self._inputs, self._outputs = _sorted(signature.inputs), _sorted(signature.outputs)

    def __call__(self, /, **kwargs: Any) -> dict[str, Any]:
        subgraph, names = self._subgraph, [name for name, _ in self._inputs]
        if sorted(kwargs) != names:
            raise ArgumentError(f"expected the inputs {names}, found {list(kwargs)}")
        given = [(tensor, np.asarray(kwargs[name])) for name, tensor in self._inputs]
        for tensor, value in given:
            subgraph.resize(tensor, value.shape)
        subgraph.allocate()
        for tensor, value in given:
            subgraph.write(tensor, value)
        subgraph.invoke()
        return {name: _returned(subgraph.read(tensor).copy()) for name, tensor in self._outputs}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(tensor) for name, tensor in self._inputs}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(tensor) for name, tensor in self._outputs}


class _Lease:
    """The base of a view, and so of every slice of it. It lives as long as any of them."""

    def __init__(self, array: Array) -> None:
        self._array, self.__array_interface__ = array, array.__array_interface__


def _threads(asked: object) -> int | None:
    if asked is None:
        return None
    if not isinstance(asked, int) or asked < 1:
        raise ArgumentError(f"num_threads must be an int of at least 1, found {asked!r}")
    return min(int(asked), MAX_THREADS)


def _sorted(tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    return sorted(tensors.items(), key=operator.itemgetter(0))


def _returned(array: Array) -> Any:
    """LiteRT gives one of NumPy's scalars for a tensor without axes."""
    return array if array.ndim else array[()]
