"""The CPU backend: vector code, generated through LLVM from kernels written in a Python DSL."""

from __future__ import annotations

import sys
from functools import partial
from typing import TYPE_CHECKING

import llvmlite

from plait.backends.cpu.executable import CpuExecutable, Memory
from plait.backends.cpu.kernel_cache import KernelCache
from plait.backends.cpu.target import chosen_target
from plait.backends.cpu.thread_pool import shared_pool
from plait.backends.protocol import Backend, Roofline
from plait.ir import Graph, Node
from plait.support.host_memory import Blocks
from plait.support.options import Options

if TYPE_CHECKING:
    from plait.backends.cpu.lowering import Schedule


class CpuBackend(Backend):
    """Its methods import the kernels, since a start from the cache needs none."""

    name = "cpu"
    follows_threads = is_storable = runs_quantised = widens_weights = updates_in_place = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.target = target = chosen_target()
        machine = f"{target.name}{target.features}, {target.l2_bytes} B of L2"
        machine += ", in halves" * target.splits_vectors
        # Object files and calling conventions differ between systems, which may share a cache.
        self.version = f"{machine}, {sys.platform}, llvmlite {llvmlite.__version__}"
        faster = {"bf16": target.dot("bfloat"), "int8": target.dot("i8") or target.dot("u8")}
        self.precisions = ("f32", *filter(faster.get, faster))
        # The model's clusters take turns with one arena, which then stays in the caches.
        self._frames = Blocks(partial(Memory, options.on_openmp))
        self._kernels = KernelCache(options, self.version)

    def supports(self, node: Node) -> bool | str:
        from plait.backends.cpu.support import refusal

        return refusal(node) or True

    def prepare(self, cluster: Graph) -> Schedule:
        from plait.backends.cpu.generate import scheduled

        return scheduled(cluster, self.target, self.precision)

    def compile(self, prepared: Schedule) -> CpuExecutable:
        from plait.backends.cpu.generate import generate

        executable = generate(prepared, self._frames, self._kernels)
        self._kernels.save()
        return executable

    def roofline(self) -> Roofline:
        from plait.backends.cpu.roofline import measure_roofline

        return measure_roofline(self.target, self.options.threads)

    def rest(self) -> None:
        shared_pool().rest()
