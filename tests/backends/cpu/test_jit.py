"""Loading machine code into a process whose address space is in pieces."""

import mmap
import subprocess
import sys

import llvmlite.binding as llvm

from plait.backends.cpu import jit, machine_code
from plait.backends.cpu.target import host_targets


def calling_libm(padding, constants):
    source = f"""
        @table = private constant [{constants} x float] zeroinitializer, align 64
        declare float @sinf(float)
        define float @kernel(i64 %i) {{
            call void asm sideeffect ".fill {padding}, 1, 0", ""()
            %place = getelementptr float, ptr @table, i64 %i
            %x = load volatile float, ptr %place
            %y = call float @sinf(float %x)
            ret float %y
        }}
    """
    return machine_code._compiled(source, host_targets()[0])


def reserved(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0)


def link_into_holes():
    """Each object all but fills its pages, and each free range lies gigabytes from the next."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmparser()
    objects = [calling_libm(padding, 16) for padding in range(3900, 4110, 12)]
    objects += [calling_libm(8, constants) for constants in range(940, 1030, 4)]
    kept = [jit.Library(objects[:1], ["kernel"])]
    kept += [reserved(size) for size in (1 << 22, 1 << 16, mmap.PAGESIZE) for _ in range(5000)]
    for pages in range(1, 7):
        pairs = [(reserved(pages * mmap.PAGESIZE), reserved(8 << 30)) for _ in range(150)]
        kept += [pairs, *(reserved(mmap.PAGESIZE) for _ in range(100))]
        for hole, _ in pairs:
            hole.close()
        kept += [jit.Library([code], ["kernel"]) for code in objects]


def test_an_objects_sections_stay_within_reach():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    link_into_holes()
