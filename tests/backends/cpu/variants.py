"""Each target with and without its optional instructions, on this CPU or else emulated."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

from plait.backends import cpu
from plait.backends.cpu.target import TARGETS, host_targets
from tests.backends.cpu.xeon import XEON, emulated


def _baseline(name):
    return replace(TARGETS[name], dots=tuple(dot for dot in TARGETS[name].dots if not dot.feature))


VARIANTS = {
    "amx": XEON,
    "avx512-vnni": TARGETS["avx512"],
    "avx512": _baseline("avx512"),
    "avx-vnni": TARGETS["avx2"],
    "avx2": _baseline("avx2"),
    "sse2": TARGETS["sse2"],
    "neon-dot": TARGETS["neon"],
    "neon": _baseline("neon"),
}
# On x86, `make test-neon` runs the others.
RUNNABLE = [
    name for name, x in VARIANTS.items() if x.architecture == host_targets()[0].architecture
]


def _is_native(target):
    return any(
        host.name == target.name
        and set(host.dots) >= set(target.dots)
        and host.has_matrix_unit >= target.has_matrix_unit
        for host in host_targets()
    )


@contextmanager
def compiling_for(name, **changes):
    wanted = VARIANTS[name]
    with (
        nullcontext(wanted) if _is_native(wanted) else emulated(wanted) as target,
        mock.patch.object(cpu, "chosen_target", lambda: replace(target, **changes)),
    ):
        yield
