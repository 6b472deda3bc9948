"""Generated code in a Windows process: its convention, its stack, and the C library."""

import ctypes
import gc
import math

import numpy as np
import pytest

import plait
from plait.backends.cpu import jit, machine_code
from plait.backends.cpu.target import host_targets
from plait.support import win32
from tests.models import model

TARGET = host_targets()[0]


def loaded(source, result, *parameters):
    library = jit.Library([machine_code._compiled(source, TARGET)], ["f"])
    function = ctypes.CFUNCTYPE(result, *parameters)(library.address("f"))
    function.library = library
    return function


def test_arguments_come_in_registers_and_on_the_stack():
    source = """
        define i64 @f(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e) {
            %ab = sub i64 %a, %b
            %cd = udiv i64 %c, %d
            %all = mul i64 %ab, %cd
            %y = sub i64 %all, %e
            ret i64 %y
        }"""
    assert loaded(source, *[ctypes.c_int64] * 6)(2**40, 1, 21, 7, 5) == (2**40 - 1) * 3 - 5


def test_a_large_frame_is_probed():
    source = """
        define i64 @f(i64 %i, i64 %x) nounwind {
            %frame = alloca [40000 x i64], align 64
            %place = getelementptr i64, ptr %frame, i64 %i
            store volatile i64 %x, ptr %place
            %y = load volatile i64, ptr %place
            ret i64 %y
        }"""
    assert "__chkstk" in machine_code.assembly(source, TARGET)
    function = loaded(source, *[ctypes.c_int64] * 3)
    assert (function(0, 7), function(39_999, 8)) == (7, 8)


def test_a_switch_finds_its_table():
    arms = "\n".join(f"c{n}:\n store volatile i64 {n * n}, ptr %p\n ret void" for n in range(9))
    cases = " ".join(f"i64 {n}, label %c{n}" for n in range(8))
    source = f"define void @f(i64 %i, ptr %p) {{\n switch i64 %i, label %c8 [{cases}]\n{arms}\n}}"
    assert "JTI" in machine_code.assembly(source, TARGET)
    function, found = loaded(source, None, ctypes.c_int64, ctypes.c_void_p), ctypes.c_int64()
    for n in range(9):
        function(n, ctypes.byref(found))
        assert found.value == n * n


@pytest.mark.parametrize(
    "name", ["Sin", "Tan", "Acos", "Sinh", "Atanh", "Tanh", "Exp", "Log", "Erf"]
)
def test_the_c_library_is_pythons_own(name):
    x = np.linspace(0.01, 0.99, 37)
    y = plait.load(model(f"y = {name}(x)", 22, x="float64[n]"), strict=True)(x)
    np.testing.assert_allclose(y, list(map(getattr(math, name.lower()), x)), rtol=1e-15)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("declare void @g()\ndefine void @f() { call void @g() ret void }", "ucrtbase.dll lacks g"),
        ("@x = global i64 1\ndefine ptr @f() { ret ptr @x }", "writable section"),
        ("@x = constant ptr @f\ndefine ptr @f() { ret ptr @x }", "relocation of type 1"),
    ],
)
def test_what_cannot_be_linked_is_an_error(source, message):
    with pytest.raises(plait.BackendError, match=message):
        loaded(source.replace("@f()", "@f() nounwind"), None)


def test_the_oldest_cpus_round_by_the_c_library(monkeypatch):
    monkeypatch.setenv("PLAIT_CPU_TARGET", "sse2")
    for dtype in ("float32", "float64"):
        x = np.arange(-3, 3, 0.25, dtype)
        source = model("y0 = Floor(x); y1 = Ceil(x); y2 = Round(x)", x=f"{dtype}[n]")
        found = plait.load(source, strict=True)(x)
        np.testing.assert_array_equal(found, [np.floor(x), np.ceil(x), np.rint(x)])


def protection(address):
    record = (ctypes.c_uint32 * 12)()  # MEMORY_BASIC_INFORMATION
    size = ctypes.c_size_t(ctypes.sizeof(record))
    assert win32.kernel32.VirtualQuery(ctypes.c_void_p(address), record, size)
    return {0x01: "none", 0x20: "execute and read"}.get(record[9])


def test_code_is_not_writable_and_goes_with_its_library():
    gc.collect()
    code = machine_code._compiled("define void @f() { ret void }", TARGET)
    address = (library := jit.Library([code], ["f"])).address("f")
    assert protection(address) == "execute and read"
    del library
    assert protection(address) == "none"
