"""What kernels may know about a CPU. Nothing else in the backend names an instruction set."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import llvmlite.binding as llvm
import numpy as np

from plait.ir import DType
from plait.support.errors import BackendError
from plait.support.hardware import l2_bytes
from plait.support.interrupts import shielded

# Half vectors take twice the instructions.
_PRICE_OF_HALVES = 1.06


@dataclass(frozen=True)
class Dot:
    """An instruction that sums, in each lane of 32 bits, the products of its int8 or bfloat16."""

    element: Literal["i8", "i16", "bfloat", "u8"]  # As LLVM spells it. "u8" sums only pairs.
    intrinsic: str
    feature: str = ""  # If the baseline lacks it.
    accumulates: bool = True
    unsigned_left: bool = False
    takes_words: bool = False  # As LLVM 20 declares it. LLVM 22 upgrades that form as it parses.


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str  # LLVM's name for the baseline.
    needs: tuple[str, ...]  # The features that the baseline assumes.
    lanes: int  # Of 32 bits, in a vector register.
    registers: int
    spin_hint: tuple[str, tuple[int, ...]]  # An intrinsic and its arguments.
    dots: tuple[Dot, ...]
    l2_bytes: int = 512 << 10  # Small enough to be safe, where the system does not tell.
    # Whether a whole vector takes two turns, so that half of one costs half as much.
    splits_vectors: bool = False
    has_matrix_unit: bool = False

    def for_width(self, elements: int) -> Target:
        """For rows of so many floats: with half the lanes, if that leaves enough fewer idle."""
        half = self.lanes // 2
        whole, halves = (-(-elements // lanes) * lanes for lanes in (self.lanes, half))
        saves = whole > halves * _PRICE_OF_HALVES
        return replace(self, lanes=half, dots=()) if self.splits_vectors and saves else self

    @property
    def features(self) -> str:
        """Beyond the baseline, in LLVM's notation."""
        names = [*(dot.feature for dot in self.dots), *_AMX * self.has_matrix_unit]
        return ",".join(f"+{name}" for name in names if name)

    @property
    def register_class(self) -> str:
        """Of vectors, as a constraint of inline assembly."""
        return "w" if self.architecture == "aarch64" else "v"

    @property
    def has_masks(self) -> bool:
        """Whether a store of some of a vector's lanes costs no more than one of them all."""
        return "avx512f" in self.needs

    @property
    def converts_float16(self) -> bool:
        return self.architecture == "aarch64" or "f16c" in self.needs

    def dot(self, element: str) -> Dot | None:
        return next((dot for dot in self.dots if dot.element == element), None)

    @property
    def sums_pairs(self) -> bool:
        """Whether its best product of bytes is summed in 16 bits, which must not overflow."""
        return self.dot("u8") is not None and self.dot("i8") is None

    def multiplies_matrices(self, dtype: DType) -> bool:
        """Of bytes or of bfloat16. The unit reads them as the dot product does."""
        element = {1: "i8", 2: "bfloat"}.get(dtype.itemsize, "")
        return self.has_matrix_unit and self.dot(element) is not None

    def byte_type(self, stored: DType) -> DType:
        """What the GEMM reads a byte as. If that is the other type, it is offset by 128 to fit."""
        dot = self.dot("i8") or self.dot("u8")
        return np.dtype(np.uint8 if dot.unsigned_left else np.int8) if dot else stored


_PAUSE = ("llvm.x86.sse2.pause", ())
_V3 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_AMX = ("amx-tile", "amx-int8", "amx-bf16")
_DOTS_512 = (
    Dot("i8", "llvm.x86.avx512.vpdpbusd.512", "avx512vnni", unsigned_left=True, takes_words=True),
    Dot("i16", "llvm.x86.avx512.pmaddw.d.512", accumulates=False),
    Dot("u8", "llvm.x86.avx512.pmaddubs.w.512", accumulates=False, unsigned_left=True),
    Dot("bfloat", "llvm.x86.avx512bf16.dpbf16ps.512", "avx512bf16"),
)
_DOTS_256 = (
    Dot("i8", "llvm.x86.avx512.vpdpbusd.256", "avxvnni", unsigned_left=True, takes_words=True),
    Dot("i16", "llvm.x86.avx2.pmadd.wd", accumulates=False),
    Dot("u8", "llvm.x86.avx2.pmadd.ub.sw", accumulates=False, unsigned_left=True),
)
_DOTS_128 = (Dot("i16", "llvm.x86.sse2.pmadd.wd", accumulates=False),)
_DOTS_NEON = (Dot("i8", "llvm.aarch64.neon.sdot.v4i32.v16i8", "dotprod"),)

# Best first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", "x86_64", "x86-64-v4", _V4, 16, 32, _PAUSE, _DOTS_512),
        Target("avx2", "x86_64", "x86-64-v3", _V3, 8, 16, _PAUSE, _DOTS_256),
        Target("sse2", "x86_64", "x86-64", (), 4, 16, _PAUSE, _DOTS_128),
        Target("neon", "aarch64", "generic", (), 4, 32, ("llvm.aarch64.hint", (1,)), _DOTS_NEON),
    )
}


@cache
def host_architecture() -> str:
    """Of the process. On Windows, `platform` tells the CPU's even where that emulates another."""
    name = str(shielded(llvm.get_process_triple)).partition("-")[0]
    return "aarch64" if name == "arm64" else name


@cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this CPU can execute, best first."""
    return shielded(_host_targets)  # An interrupt could leave llvmlite's lock held.


def _host_targets() -> tuple[Target, ...]:
    ours = [t for t in TARGETS.values() if t.architecture == host_architecture()]
    features = {""}
    with suppress(RuntimeError):  # LLVM cannot tell them on every system.
        features.update(name for name, has in llvm.get_host_cpu_features().items() if has)
    if host_architecture() == "aarch64" and _has_arm_dot():
        features.add("dotprod")
    return tuple(
        replace(
            target,
            dots=tuple(dot for dot in target.dots if dot.feature in features),
            l2_bytes=l2_bytes() or target.l2_bytes,
            splits_vectors=target.lanes == 16 and llvm.get_host_cpu_name() == "znver4",
            has_matrix_unit=target.lanes == 16 and features.issuperset(_AMX) and _may_use_amx(),
        )
        for target in ours
        if features.issuperset(target.needs)
    )


def _may_use_amx() -> bool:
    """The system lets a process use the registers only once it has asked."""
    if sys.platform == "win32":
        from plait.support import win32

        return win32.enable_amx()
    if sys.platform != "linux":
        return False
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def _has_arm_dot() -> bool:
    """LLVM's list of the host's features leaves this one out."""
    if sys.platform == "linux":
        at_hwcap, hwcap_asimddp = 16, 1 << 20
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(at_hwcap)) & hwcap_asimddp)
    return sys.platform == "darwin"  # Every Mac with such a CPU has it.


def chosen_target() -> Target:
    """The best target, or the one that `PLAIT_CPU_TARGET` names."""
    targets = {target.name: target for target in host_targets()}
    if sys.platform == "win32" and host_architecture() != "x86_64":
        raise BackendError("on Windows, the cpu backend needs a Python for x86-64, also on Arm")
    if not targets:
        raise BackendError(f"the cpu backend has no target for {host_architecture()}")
    name = os.environ.get("PLAIT_CPU_TARGET", "").strip().lower() or next(iter(targets))
    if name not in targets:
        raise BackendError(f"PLAIT_CPU_TARGET is {name!r}, but this CPU runs {', '.join(targets)}")
    return targets[name]
