"""From a cluster to a schedule of kernels, and from that to an executable."""

from __future__ import annotations

from plait import passes
from plait.backends.cpu.dsl import Code, module_text
from plait.backends.cpu.executable import CpuExecutable, Facts, Guarded, Memory
from plait.backends.cpu.fuse import fuse
from plait.backends.cpu.jit import Library, object_code
from plait.backends.cpu.plan import Launch, Operand, PlanTemplate
from plait.backends.cpu.pool import shared_pool
from plait.backends.cpu.shapes import Schedule, fix_shapes
from plait.backends.cpu.storage import Storage
from plait.backends.cpu.support import runs_whole
from plait.backends.cpu.target import Target
from plait.backends.memory import Blocks
from plait.ir import Graph, dims, show
from plait.ir.printer import dump, dumping
from plait.ops.quantise import Dequantise
from plait.passes.decompose import decompose


def scheduled(cluster: Graph, target: Target) -> Schedule:
    if any(isinstance(node.op, Dequantise) for node in cluster.all_nodes()):
        cluster = passes.simplified(cluster)  # Weights may have been kept for another backend.
    fused = fuse(decompose(cluster, keep=runs_whole))
    if dumping():
        dump("fused.txt", show(fused))
    return fix_shapes(fused, target)


def generate(schedule: Schedule, frames: Blocks[Memory]) -> CpuExecutable:
    routines = dict.fromkeys(step.routine for step in schedule.steps)
    traced = {routine: routine.trace(schedule.target) for routine in routines}
    numbers: dict[Code, int] = {}
    functions: dict[str, Code] = {}
    for kernel in traced.values():
        if kernel.code not in numbers:
            numbers[kernel.code] = number = len(numbers)
            functions[f"{kernel.name}{number}"] = kernel.code
    code = object_code(module_text(functions), schedule.target) if functions else None

    storage = Storage(schedule)
    launches = [
        Launch(
            numbers[traced[step.routine].code],
            traced[step.routine],
            dims.product(step.operands[0].shape),
            tuple(
                Operand(home.base, storage.slot_of(home), x.offset * x.dtype.itemsize)
                for home, x in zip(homes, step.operands, strict=True)
            ),
        )
        for step, homes in zip(schedule.steps, storage.homes, strict=True)
    ]
    facts = {r: Facts(k.name, k.flops, k.touched, k.fault) for r, k in traced.items()}
    return CpuExecutable(
        Library(code, functions) if code else None,
        storage,
        PlanTemplate(launches, schedule.jumps, storage.base_count),
        [Guarded(r.steps, r.checks, storage.sizes_within(r.steps)) for r in schedule.regions],
        [(step.sources, facts[step.routine]) for step in schedule.steps],
        shared_pool(),
        frames,
    )
