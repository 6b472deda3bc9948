"""An ONNX graph that is being edited, with its constants apart as arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from plait.compiler.pipeline import compile_module
from plait.frontends import import_model
from plait.ir import Array
from plait.model import Model
from plait.runtime.program import Program
from plait.support.options import Options

# Shape inference reads only the constants that are in the model itself.
INLINE_BYTES = 1024
_ALIGNMENT = 4096


@dataclass
class Network:
    """The `shell` has the inputs, the outputs, the opsets and the metadata."""

    shell: onnx.ModelProto
    nodes: list[onnx.NodeProto]
    constants: dict[str, Array]

    def __post_init__(self) -> None:
        self._taken = {*self.constants, *(each.name for each in self.shell.graph.input)}
        self._taken.update(name for node in flattened(self.nodes) for name in node.output)

    @property
    def outputs(self) -> list[str]:
        return [each.name for each in self.shell.graph.output]

    def copy(self) -> Network:
        """The arrays are shared, so they are replaced and never changed."""
        return Network(deepcopy(self.shell), deepcopy(self.nodes), dict(self.constants))

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, name: str, array: Array) -> str:
        self.constants[name := self.fresh(name)] = array
        return name

    def readers(self) -> defaultdict[str, list[onnx.NodeProto | None]]:
        """None stands for a reader that cannot be edited: the caller, or a subgraph."""
        readers: defaultdict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                readers[name].append(node)
            for name in _captured(node):
                readers[name].append(None)
        for name in self.outputs:
            readers[name].append(None)
        return readers

    def prune(self) -> None:
        """Drop what the outputs do not depend on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                kept.append(node)
                needed.update(filter(None, node.input), _captured(node))
        self.nodes = kept[::-1]
        self.constants = {name: x for name, x in self.constants.items() if name in needed}

    def proto(self) -> onnx.ModelProto:
        """Without its constants."""
        model = deepcopy(self.shell)
        model.graph.node.extend(self.nodes)
        return model

    def save(self, path: Path, data: Path | None) -> None:
        """Large constants go into `data`, if there is such a file, in the same folder."""
        model = self.proto()
        with ExitStack() as opened:
            file = opened.enter_context(data.open("wb")) if data else None
            for name, array in self.constants.items():
                if not (data and file) or array.nbytes <= INLINE_BYTES or not _is_flat(array):
                    model.graph.initializer.append(numpy_helper.from_array(array, name))
                    continue
                code = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = model.graph.initializer.add(name=name, data_type=code, dims=array.shape)
                tensor.data_location = tensor.EXTERNAL
                file.write(bytes(-file.tell() % _ALIGNMENT))
                place = {"location": data.name, "offset": file.tell(), "length": array.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(np.ascontiguousarray(array).data)
        path.write_bytes(model.SerializeToString())

    def compiled(self, options: Options, outputs: Sequence[str] = ()) -> Model:
        return Model(self.program(options, outputs))

    def program(self, options: Options, outputs: Sequence[str] = ()) -> Program:
        """By way of a file, since a message cannot pass 2 GB. No trial is worth caching."""
        with TemporaryDirectory(prefix="plait-") as folder:
            self.save(path := Path(folder, "model.onnx"), Path(folder, "data"))
            module = import_model(path, outputs)
            options = replace(options, cache_dir=None, signature=None, batch_axes=None)
            return compile_module(module, options).program


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def kind(node: onnx.NodeProto | None) -> str:
    """Its op type, if it is a standard one."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def flattened(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from flattened(graph.node)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _captured(node: onnx.NodeProto) -> Iterator[str]:
    for graph in subgraphs(node):
        yield from (each.name for each in graph.output)
        for inner in graph.node:
            yield from (*inner.input, *_captured(inner))


def _is_flat(array: Array) -> bool:
    """Whether its bytes in memory are those in a file."""
    return array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf"
