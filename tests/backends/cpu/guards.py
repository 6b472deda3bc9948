"""Runs the CPU backend with each input, output, weight and arena against a forbidden page.

A stray read or write then kills the process. Tensors inside an arena have no page between them, but
each call's is fresh and filled with NaN, so reading what was never written spoils the result.
"""

import ctypes
import mmap
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np

import plait
from plait.backends.cpu import executable
from plait.backends.cpu.memory import Weights
from plait.backends.device import HOST
from plait.runtime.vm import arena
from plait.support.host_memory import Blocks
from tests.models import model, noise

PAGE = mmap.PAGESIZE
_system = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)


def _forbid(page):
    span = ctypes.c_size_t(page), ctypes.c_size_t(PAGE)
    if sys.platform == "win32":
        page_noaccess, before = 1, ctypes.byref(ctypes.c_uint32())
        assert _system.VirtualProtect(*span, page_noaccess, before)
    else:
        assert _system.mprotect(*span, 0) == 0


def fenced(shape, dtype, at_end):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    memory[:] = 0xFF
    for fence in (0, PAGE + room):
        _forbid(memory.ctypes.data + fence)
    start = PAGE + (room - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


@contextmanager
def _fenced_allocations(at_end):
    with (
        mock.patch.object(HOST, "allocate", lambda shape, dtype: fenced(shape, dtype, at_end)),
        mock.patch.object(executable, "allocate", lambda size: fenced(size, np.uint8, at_end)),
        mock.patch.object(arena, "allocate", lambda size: fenced(size, np.uint8, at_end)),
        mock.patch.object(Blocks, "borrow", lambda blocks, size: (size, blocks._make(size))),
        mock.patch.object(Blocks, "give_back", lambda blocks, loan: None),
    ):
        yield


def load_guarded(source, threads=3, strict=True, **options):
    with mock.patch.object(Weights, "allocate", lambda _, size: fenced(size, np.uint8, True)):
        return plait.load(source, strict=strict, threads=threads, **options)


def run_guarded(loaded, feeds, at_end):
    placed = {name: fenced(x.shape, x.dtype, at_end) for name, x in feeds.items()}
    for name, x in feeds.items():
        placed[name][...] = x
    with _fenced_allocations(at_end):
        results = loaded.run(placed)
    for name, x in feeds.items():
        np.testing.assert_array_equal(placed[name], x, err_msg="an input was written to")
    return results


def assert_close(found, expected):
    """Sums may be taken in another order, so floats are judged against the largest of them."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * scale)
    else:
        np.testing.assert_array_equal(found, expected)


def check(text, sizes=({},), feeds=None, **tensors):
    """Compile once, and compare with the reference backend for each binding of the symbols."""
    source = model(text, **tensors)
    compiled, oracle = load_guarded(source), plait.load(source, backends=["reference"])
    for binding in sizes:
        inputs = {
            spec.name: noise(*(binding.get(n, n) for n in spec.shape), dtype=spec.dtype, seed=i)
            for i, spec in enumerate(compiled.inputs)
        }
        inputs.update(feeds(inputs) if feeds else {})
        expected = oracle.run(inputs)
        for at_end in (True, False):
            for name, found in run_guarded(compiled, inputs, at_end).items():
                assert_close(found, expected[name])


def grid(**choices):
    """Every binding of symbols to their choices."""
    bindings = [{}]
    for name, values in choices.items():
        bindings = [{**binding, name: value} for binding in bindings for value in values]
    return bindings
