"""From the DSL's functions to object code, on as many threads as the process may use."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from ctypes import string_at
from functools import cache, partial
from itertools import takewhile
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from plait.backends.cpu.dsl import Code, module_text
from plait.backends.cpu.kernel_cache import KernelCache
from plait.backends.cpu.target import Target, host_architecture
from plait.ir.printer import dump, dumping
from plait.support.interrupts import shielded
from plait.support.resources import allowed_threads
from plait.support.thread_map import thread_map

_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A fork waits until no other thread is inside LLVM, whose state the child could not mend.
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


def object_code(
    functions: Iterable[tuple[str, Code]], target: Target, kernels: KernelCache | None = None
) -> list[bytes]:
    """An object for each function. The first are compiled while the rest are still being traced."""
    interrupts: list[bool] = []

    def obtain(function: tuple[str, Code]) -> bytes:
        source = module_text(dict([function]))
        if kernels:
            return kernels.object_code(source, target, _compiled)
        return _compiled(source, target)

    def obtain_all() -> list[bytes]:
        wanted: Iterable[tuple[str, Code]] = takewhile(lambda _: not interrupts, functions)
        with _compiling:
            if dumping():
                wanted = list(wanted)
                dump("kernels.s", assembly(module_text(dict(wanted)), target))
            return thread_map(obtain, wanted, allowed_threads())

    # An interrupt could leave llvmlite's lock held.
    return shielded(obtain_all, partial(interrupts.append, True))


def assembly(source: str, target: Target) -> str:
    """The code for any target, whether or not this CPU can run it."""
    with _compiling:
        machine = _machine(target)
        return str(machine.emit_assembly(_optimised(source, machine)))


def _compiled(source: str, target: Target) -> bytes:
    machine, emit = _machine(target), _unlocked(ffi.lib.LLVMPY_TargetMachineEmitToMemory)
    module = _optimised(source, machine)
    with ffi.OutputString() as error:
        if not (memory := emit(machine, module, True, error)):
            raise RuntimeError(str(error))
    try:
        return string_at(
            ffi.lib.LLVMPY_GetBufferStart(memory), ffi.lib.LLVMPY_GetBufferSize(memory)
        )
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(memory)


def _optimised(source: str, machine: Any) -> Any:
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are vectorised and unrolled as they are written, so only clean-up is left.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    _unlocked(ffi.lib.LLVMPY_RunNewModulePassManager)(passes, module, builder)
    return module


def _unlocked(function: Any) -> Any:
    """llvmlite takes one lock around every call, though LLVM needs none between its contexts."""
    return getattr(function, "_cfn", function)


def _machine(target: Target) -> Any:
    """Each module has its own, since one keeps state while it compiles."""
    return _architecture(target.architecture).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _architecture(name: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    native = name == host_architecture()
    triple = llvm.get_process_triple() if native else f"{name}-unknown-linux-gnu"
    return llvm.Target.from_triple(triple)
