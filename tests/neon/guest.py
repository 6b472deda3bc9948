"""What runs under the emulator. It reads pickled calls of its functions, and answers each."""

import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from types import ModuleType

import numpy as np

import plait
from plait.backends.cpu import CpuBackend, executable
from plait.backends.cpu.target import chosen_target
from plait.backends.cpu.thread_pool import ThreadPool, shared_pool
from plait.backends.protocol import Roofline
from plait.ir import Sizes
from plait.loading.serialisation import decode
from plait.support.call_context import CallContext
from plait.support.host_memory import Blocks

# The tests' helpers import ONNX Runtime, which crashes under the emulator and is not needed here.
sys.modules["onnxruntime"] = ModuleType("onnxruntime")
from tests.backends.cpu.guards import fenced  # noqa: E402

_sides = itertools.cycle([True, False])


def _placed(array, at_end=True):
    copy = fenced(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


@lru_cache(maxsize=8)
def _loaded(records):
    rows, arrays = pickle.loads(records)
    supplied = {ThreadPool: shared_pool(), Blocks: Blocks(partial(executable.Memory, False))}
    return decode(rows, list(map(_placed, arrays)), supplied)


def features():
    return chosen_target().features


def run_cluster(records, sizes, inputs, output_types):
    """Calls take turns to have their tensors against a guard page at the end and at the start."""
    at_end = next(_sides)
    placed = [_placed(x, at_end) for x in inputs]
    outputs = [fenced(shape, dtype, at_end) for shape, dtype in output_types]
    usual, executable.allocate = executable.allocate, lambda size: fenced(size, np.uint8, at_end)
    try:
        _loaded(records).bind(Sizes(sizes))(placed, outputs, CallContext())
    finally:
        executable.allocate = usual
    assert [x.tobytes() for x in placed] == [x.tobytes() for x in inputs], "an input was written to"
    return outputs


def run_model(source, calls, cache_dir):
    """All of Plait, as on an AArch64 machine, with concurrent callers on four threads."""
    loaded = plait.load(source, strict=True, threads=4, cache_dir=cache_dir)
    CpuBackend.ceiling = lambda _: Roofline(1e9, 1e9)  # Measuring it would take half a minute.
    with ThreadPoolExecutor(3) as callers:
        results = list(callers.map(loaded.run, calls))
    return results, str(loaded.profile(calls[0]))


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = globals()[name](*arguments)
        except Exception as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
