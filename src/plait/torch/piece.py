"""A group of ATen nodes in Plait's IR, and the program that it becomes with a set of weights.

A program's tensors are row-major. So one with another order of axes crosses as its transpose, and
a transpose within the program, which is only a view, turns it back.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import xxhash

from plait.frontends.torch.tensors import array_of, tensor_of
from plait.ir import BOOL, Array, Module, Value
from plait.loading.compile_cache import obtain
from plait.loading.serialisation import Encoder, decode
from plait.runtime.program import Program
from plait.support.cache_folder import key_of
from plait.support.host_memory import rare_collection
from plait.support.options import Options
from plait.torch.layouts import restrided


@dataclass(frozen=True)
class EncodedModule:
    """It is decoded only to be compiled, which a start from the cache is spared."""

    rows: bytes
    arrays: Sequence[Array]

    @staticmethod
    def of(module: Module) -> EncodedModule:
        encoder = Encoder({})
        encoder.encode(module)
        return EncodedModule(json.dumps(encoder.rows).encode(), encoder.arrays)

    def decoded(self) -> Module:
        module: Module = decode(json.loads(self.rows), self.arrays, {})
        return module


@dataclass(frozen=True)
class Piece:
    """It holds nothing of PyTorch's, so the cache can store it. Weights are still inputs."""

    module: EncodedModule
    pins: Mapping[str, str]  # Those that name one of its nodes.
    tensors: Sequence[tuple[str, tuple[int, ...]]]  # The name and the order of axes of each read.
    weights: Sequence[int]  # The positions among those of the parameters and buffers.
    sizes: Sequence[tuple[int, str]]  # Those of the graph's symbols that no tensor shows.
    results: Sequence[tuple[list[int], list[int]]]  # Transposes, and orders of strides.

    def compiled(self, weights: Mapping[int, torch.Tensor], options: Options) -> CompiledPiece:
        """The `weights` replace the reads at their positions."""
        reads = [(i, name, order) for i, (name, order) in enumerate(self.tensors)]
        constants = {
            name: array_of(weights[i]).transpose(order) for i, name, order in reads if i in weights
        }
        digest = self._digest(constants) if options.cache_dir else ""
        with rare_collection():
            read = partial(self._with_constants, constants)
            program = obtain(digest, read, None, replace(options, pin=self.pins)).program
        fed = [read for read in reads if read[0] not in weights]
        return CompiledPiece(program, fed, self.sizes, self.results)

    def _digest(self, constants: Mapping[str, Array]) -> str:
        """The rows hold the type and the shape of every array and input."""
        hasher = xxhash.xxh3_128(self.module.rows)
        for array in (*self.module.arrays, *constants.values()):
            hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return key_of(hasher.hexdigest(), list(constants))

    def _with_constants(self, constants: Mapping[str, Array]) -> Module:
        # Imported here, because a start from the cache does not need it.
        from plait.passes.rewrite import rewrite

        module = self.module.decoded()
        graph = module.graph
        given = {
            x: Value(x.type, data=constants[x.name]) for x in graph.inputs if x.name in constants
        }
        fed = tuple(x for x in graph.inputs if x not in given)
        # Guards keep a size of one as it is, so proving it to be the batch would gain nothing.
        is_one_row = all(x.shape[:1] in ((), (0,), (1,)) for x in (*fed, *graph.outputs))
        batching = "every call has one row" if is_one_row else None
        graph = replace(rewrite(graph, (), given), inputs=fed)
        return replace(module, graph=graph, batching=batching)


@dataclass(frozen=True)
class CompiledPiece:
    program: Program
    tensors: Sequence[tuple[int, str, tuple[int, ...]]]  # Positions, names and orders of axes.
    sizes: Sequence[tuple[int, str]]
    results: Sequence[tuple[list[int], list[int]]]  # Transposes, and orders of strides.

    def __call__(self, reads: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        feeds = {name: array_of(reads[i]).transpose(order) for i, name, order in self.tensors}
        for i, name in self.sizes:
            feeds[name] = np.empty((0, sizes[i]), BOOL)
        results = zip(self.program.run(feeds), self.results, strict=True)
        return [restrided(tensor_of(x.transpose(axes)), order) for x, (axes, order) in results]
