"""What kernels may know about a CPU. Nothing else in the backend names an instruction set."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from plait.errors import BackendError
from plait.hardware import cache_bytes


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str  # LLVM's name for the baseline.
    needs: tuple[str, ...]  # The features that the baseline assumes.
    lanes: int  # Of 32 bits, in a vector register.
    registers: int
    spin_hint: tuple[str, tuple[int, ...]]  # An intrinsic and its arguments.
    l2_bytes: int = 512 << 10  # Small enough to be safe, where the system does not tell.


_PAUSE = ("llvm.x86.sse2.pause", ())
_V3 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Best first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", "x86_64", "x86-64-v4", _V4, 16, 32, _PAUSE),
        Target("avx2", "x86_64", "x86-64-v3", _V3, 8, 16, _PAUSE),
        Target("sse2", "x86_64", "x86-64", (), 4, 16, _PAUSE),
        Target("neon", "aarch64", "generic", (), 4, 32, ("llvm.aarch64.hint", (1,))),
    )
}


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this CPU can execute, best first."""
    ours = [t for t in TARGETS.values() if t.architecture == host_architecture()]
    features = llvm.get_host_cpu_features() if any(target.needs for target in ours) else {}
    runnable = (target for target in ours if all(features.get(name) for name in target.needs))
    return tuple(replace(t, l2_bytes=cache_bytes(2) or t.l2_bytes) for t in runnable)


def chosen_target() -> Target:
    """The best target, or the one that `PLAIT_CPU_TARGET` names."""
    targets = {target.name: target for target in host_targets()}
    if not targets:
        raise BackendError(f"the cpu backend has no target for {platform.machine()}")
    name = os.environ.get("PLAIT_CPU_TARGET", "").strip().lower() or next(iter(targets))
    if name not in targets:
        raise BackendError(f"PLAIT_CPU_TARGET is {name!r}, but this CPU runs {', '.join(targets)}")
    return targets[name]
