"""The DSL catches its own traps, and computes what it says."""

import ctypes
import operator

import pytest

from plait.backends.cpu.dsl import Function, Kernel, Layout, TraceError
from plait.backends.cpu.jit import Library
from plait.backends.cpu.machine_code import object_code
from plait.backends.cpu.target import host_targets
from plait.ir import F32, I64

TARGET = host_targets()[0]


@pytest.fixture
def f():
    return Function(TARGET, parameters=1)


def compiled(f):
    library = Library(object_code([("test", f.finish())], TARGET), ["test"])
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("test"))
    function.library = library
    return function


def test_loops_and_branches(f):
    total = f.variable(0)
    for i in f.range(2, f.parameters[0], 3):
        for even in f.branch(i % 2 == 0):
            total.value += i if even else -100
    f.leave(total.value)
    function = compiled(f)
    for n in (-1, 2, 3, 40):
        assert function(n) == sum(-100 if i % 2 else i for i in range(2, n, 3))


def test_a_rebound_name_cannot_leave_its_loop(f):
    total = f.parameters[0]
    for i in f.range(10):
        total = total + i
    with pytest.raises(TraceError, match="after its loop"):
        f.leave(total)


def test_nor_can_it_leave_a_loop_of_one_trip(f):
    total = f.parameters[0]
    for _ in f.range(1):
        total = total + 1
    with pytest.raises(TraceError, match="after its loop"):
        f.leave(total)


def test_a_value_has_no_truth(f):
    with pytest.raises(TraceError, match="not known"):
        bool(f.parameters[0] == 0)


def test_a_loop_left_by_break(f):
    for _ in f.range(10):
        break
    with pytest.raises(TraceError, match="break"):
        f.finish()


def test_types_do_not_mix(f):
    with pytest.raises(TraceError, match="expected int64, found float32"):
        f.parameters[0] + f.lift(1, F32)
    with pytest.raises(TraceError, match="does not fit int64"):
        f.parameters[0] * 0.5


def test_an_element_needs_an_index_for_each_axis():
    k = Kernel(TARGET, [Layout(F32, (2, 3), (3, 1))])
    with pytest.raises(TraceError, match="1 indices into a view of 2 axes"):
        k.operands[0][1]


def test_a_mask_takes_counts_past_32_bits(f):
    f.leave(f.across(f.first_lanes(f.parameters[0]).astype(I64), operator.add))
    function = compiled(f)
    for count in (-(2**32) + 1, -1, 0, 3, 2**31, 2**32 + 1):
        assert function(count) == min(max(count, 0), f.lanes)
