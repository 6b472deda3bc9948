"""The CPU backend: vector code, generated through LLVM from kernels written in a Python DSL."""

from __future__ import annotations

import llvmlite

from plait import passes
from plait.backends.cpu import support
from plait.backends.cpu.ceiling import measure_ceiling
from plait.backends.cpu.executable import CpuExecutable, Memory
from plait.backends.cpu.fuse import fuse
from plait.backends.cpu.pool import shared_pool
from plait.backends.cpu.shapes import Schedule, fix_shapes
from plait.backends.cpu.target import chosen_target
from plait.backends.memory import Blocks
from plait.backends.protocol import Backend, Ceiling
from plait.ir import Graph, Node, show
from plait.ir.printer import dump, dumping
from plait.ops.quantise import Dequantise
from plait.options import Options
from plait.passes.decompose import decompose


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.target = chosen_target()
        self.version = f"{self.target.name}, llvmlite {llvmlite.__version__}"
        # The model's clusters take turns with one arena, which then stays in the caches.
        self._frames = Blocks(Memory)

    def supports(self, node: Node) -> bool | str:
        return support.refusal(node) or True

    def prepare(self, cluster: Graph) -> Schedule:
        if any(isinstance(node.op, Dequantise) for node in cluster.all_nodes()):
            cluster = passes.simplified(cluster)  # Weights may have been kept for another backend.
        fused = fuse(decompose(cluster, keep=support.runs_whole))
        if dumping():
            dump("fused.txt", show(fused))
        return fix_shapes(fused, self.target)

    def compile(self, prepared: Schedule) -> CpuExecutable:
        return CpuExecutable(prepared, self.options.threads, self._frames)

    def ceiling(self) -> Ceiling:
        return measure_ceiling(self.target, self.options.threads)

    def rest(self) -> None:
        shared_pool().rest()
