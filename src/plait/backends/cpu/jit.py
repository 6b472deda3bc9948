"""From LLVM IR to machine code in this process."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from plait.backends.cpu.target import Target, host_architecture
from plait.ir.printer import dump, dumping

# All modules share LLVM's global context, and llvmlite locks only one call at a time.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A fork waits until no other thread is inside LLVM, whose state the child could not mend.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
_library_numbers = itertools.count()


def object_code(source: str, target: Target) -> bytes:
    with lock:
        if dumping():
            dump("kernels.s", assembly(source, target))
        return bytes(_machine(target).emit_object(_optimised(source, target)))


class Library:
    """Loaded machine code, which is unloaded when this object goes."""

    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        self.code, names = code, list(names)
        with lock:
            # The process supplies what LLVM calls on older CPUs, such as `floorf`.
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in names:
                builder.export_symbol(name)
            self._tracker = builder.link(_linker(), f"plait{next(_library_numbers)}")
        weakref.finalize(self, _unload, self._tracker).atexit = False
        self._names = names
        self.addresses = np.array([self.address(name) for name in names], np.int64)

    def recipe(self) -> Sequence[object]:
        return Library, self.code, self._names

    def address(self, name: str) -> int:
        return int(self._tracker[name])


def _unload(tracker: Any) -> None:
    with lock:
        tracker.close()


def assembly(source: str, target: Target) -> str:
    """The code for any target, whether or not this CPU can run it."""
    with lock:
        return str(_machine(target).emit_assembly(_optimised(source, target)))


def _optimised(source: str, target: Target) -> Any:
    machine = _machine(target)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are vectorised and unrolled as they are written, so only clean-up is left.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    native = target.architecture == host_architecture()
    triple = llvm.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()
