"""From a cluster to a schedule of kernels, and from that to an executable."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import xxhash

from plait import passes
from plait.backends.cpu.dsl import Code, Traced
from plait.backends.cpu.executable import CpuExecutable, Facts, Guarded, Memory
from plait.backends.cpu.fuse import fuse
from plait.backends.cpu.jit import Library
from plait.backends.cpu.kernel_cache import KernelCache
from plait.backends.cpu.low_precision import bfloat16, dynamic, int8
from plait.backends.cpu.lowering import KernelSpec, Schedule, fix_shapes
from plait.backends.cpu.machine_code import object_code
from plait.backends.cpu.step_table import Launch, Operand, TableTemplate
from plait.backends.cpu.storage import Storage
from plait.backends.cpu.support import runs_whole
from plait.backends.cpu.target import Target
from plait.backends.cpu.thread_pool import shared_pool
from plait.backends.packed_weights import while_saving
from plait.ir import Graph, dims, show
from plait.ir.printer import dump, dumping
from plait.ops.integer import IntegerProduct
from plait.ops.quantise import Dequantise
from plait.passes import simplify
from plait.passes.decompose import decompose
from plait.passes.rewrite import rewrite
from plait.support.host_memory import Blocks


def scheduled(cluster: Graph, target: Target, precision: str) -> Schedule:
    if any(isinstance(node.op, Dequantise | IntegerProduct) for node in cluster.all_nodes()):
        cluster = passes.with_integer_products(cluster)
        cluster = rewrite(cluster, (*int8.rules(target), *simplify.RULES))
    # Before any product of bytes is decomposed into one of floats, which must stay exact.
    if precision == "bf16":
        cluster = rewrite(cluster, bfloat16.RULES)
    if precision == "int8":
        cluster = rewrite(cluster, dynamic.rules(target))
    fused = fuse(decompose(cluster, keep=runs_whole))
    if dumping():
        dump("fused.txt", show(fused))
    return fix_shapes(fused, target)


def generate(
    schedule: Schedule, frames: Blocks[Memory], kernels: KernelCache | None = None
) -> CpuExecutable:
    traced: dict[KernelSpec, Traced] = {}
    numbers: dict[Code, int] = {}
    names: list[str] = []

    def functions() -> Iterator[tuple[str, Code]]:
        for routine in dict.fromkeys(step.routine for step in schedule.steps):
            kernel = traced[routine] = routine.trace()
            if numbers.setdefault(kernel.code, len(names)) == len(names):
                # By its content, so that it is the same in any cluster.
                names.append(f"{kernel.name}_{xxhash.xxh3_64_hexdigest(kernel.code.text.encode())}")
                yield names[-1], kernel.code

    storage = Storage(schedule)
    compile_all = partial(object_code, functions(), schedule.target, kernels)
    objects = while_saving(storage.constants, compile_all)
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
        Library(objects, names) if objects else None,
        storage,
        TableTemplate(launches, schedule.jumps, storage.base_count),
        [Guarded(r.steps, r.checks, storage.sizes_within(r.steps)) for r in schedule.regions],
        [(step.sources, facts[step.routine]) for step in schedule.steps],
        shared_pool(kernels=kernels),
        frames,
    )
