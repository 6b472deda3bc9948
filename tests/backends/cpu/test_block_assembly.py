"""The inner loops of the block-quantised GEMM and of paged attention, for the real targets."""

import re
from collections import Counter

import llvmlite.binding as llvm
import numpy as np
import pytest

from plait.backends.cpu import generate, machine_code
from plait.backends.cpu.dsl import module_text
from plait.backends.cpu.kernels.tiling import quantised_tiling
from plait.ir import F32, I64, TensorType, Value, dims
from plait.ops import Builder
from plait.ops.kv_cache import PAGE, PagedAttention
from tests.backends.cpu.test_blocks import random_matrix
from tests.backends.cpu.variants import VARIANTS

SPILL = re.compile(r"\(%rsp\).*mm|mm.*\(%rsp\)|[qd]\d+, \[sp")
MANY = dims.symbol("m")


def last_kernel(variant, b, inputs, result):
    target = VARIANTS[variant]
    routine = generate.scheduled(b.graph(inputs, [result]), target, "f32").steps[-1].routine
    return module_text({"kernel": routine.trace().code})


def gemm_source(variant, matrix, rows=MANY):
    x, b = Value(TensorType(F32, (rows, matrix.shape[1])), name="x"), Builder()
    with b.active():
        return last_kernel(variant, b, [x], matrix.apply(b, x))


def loops(variant, source, instruction):
    """The innermost that have the instruction, in the order of how many they have."""
    text = machine_code.assembly(source, VARIANTS[variant])
    bodies = re.findall(
        r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbn?z)\t(?:\w+, )?\1$", text, re.M
    )
    found = [body for _, body in bodies if counts(body)[instruction]]
    return sorted(found, key=lambda body: counts(body)[instruction])


def counts(body):
    return Counter(re.findall(r"^\t(?:\{vex\}\s)?(\w+)", body, re.M))


def vector_operations(body):
    """Other than loads and stores."""
    return len(re.findall(r"^\t(?!ld|st|vmov|vp?broadcast).*(?:mm\d|\bv\d)", body, re.M))


@pytest.mark.parametrize(
    ("variant", "name", "dot", "per_cell", "most_operations", "most_spills"),
    [
        ("avx512-vnni", "Q8_0", "vpdpbusd", 8, 12, 0),
        ("avx512-vnni", "Q4_1", "vpdpbusd", 8, 13, 0),
        ("avx512", "Q4_0", "vpmaddubsw", 8, 19, 0),
        ("avx-vnni", "Q8_0", "vpdpbusd", 8, 12, 0),
        ("avx2", "Q4_0", "vpmaddubsw", 8, 19, 0),
        ("neon-dot", "Q8_0", "sdot", 8, 12, 0),
        ("neon-dot", "Q4_1", "sdot", 8, 13, 0),
        ("neon", "Q4_0", "smlal", 14, 29, 0),
    ],
)
def test_the_tile_does_only_its_work(variant, name, dot, per_cell, most_operations, most_spills):
    matrix, _ = random_matrix(name, 64, 1024)
    tiling = quantised_tiling(VARIANTS[variant], matrix.encoding.layout)
    gemv, *_, tile = loops(variant, gemm_source(variant, matrix), dot)
    cells = tiling.rows * tiling.vectors
    assert (counts(gemv)[dot], counts(tile)[dot]) == (per_cell, per_cell * cells)
    assert vector_operations(tile) <= most_operations * cells
    assert len(SPILL.findall(tile)) <= most_spills
    assert not SPILL.search(gemv)


@pytest.mark.long
@pytest.mark.parametrize("system", ["pc-windows-msvc", "apple-darwin"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_pinned_sums_compile_for_other_systems(variant, system, monkeypatch):
    source = gemm_source(variant, random_matrix("Q4_0", 64, 1024)[0])
    machine_code._architecture(VARIANTS[variant].architecture)  # Starts LLVM's targets.
    monkeypatch.setattr(
        machine_code, "_architecture", lambda name: llvm.Target.from_triple(f"{name}-{system}")
    )
    assert machine_code.assembly(source, VARIANTS[variant])


def test_signed_bytes_go_straight_into_the_signed_dot_product():
    gemv, *_ = loops(
        "neon-dot", gemm_source("neon-dot", random_matrix("Q8_0", 64, 1024)[0]), "sdot"
    )
    assert len(re.findall(r"sdot.*\.4b\[\d\]", gemv)) == 8
    assert not {"and", "eor", "ushr", "dup"} & set(counts(gemv))


def test_the_gemv_splits_its_chain_of_dot_products():
    source = gemm_source("avx512-vnni", random_matrix("Q4_0", 64, 1024)[0])
    gemv, *_ = loops("avx512-vnni", source, "vpdpbusd")
    assert list(Counter(re.findall(r"vpdpbusd.*(%zmm\d+)$", gemv, re.M)).values()) == [4, 4]


@pytest.mark.parametrize("name", ["Q8_0", "Q4_1"])
def test_amx_is_pipelined(name):
    (loop,) = loops("amx", gemm_source("amx", random_matrix(name, 64, 1024)[0]), "tdpbsud")
    # In AT&T's order: the unsigned levels, the signed rows, and then the sums.
    assert re.findall(r"tdpbsud\t.*|tilestored\t%tmm\d", loop) == [
        "tdpbsud\t%tmm4, %tmm2, %tmm0",
        "tilestored\t%tmm1",
        "tdpbsud\t%tmm5, %tmm3, %tmm1",
        "tilestored\t%tmm0",
    ]
    assert counts(loop)["vcvtdq2ps"] == 2 * 16
    assert not counts(loop)["vpdpbusd"] + counts(loop)["vmovaps"]
    # LLVM passes the 16 sums between two sets of registers, and a few go by the stack.
    assert len(SPILL.findall(loop)) <= 6


@pytest.mark.parametrize(
    ("name", "rows", "depth", "is_used"),
    [
        ("Q4_0", 16, 512, True),
        ("Q4_0", 15, 512, False),
        ("Q4_0", MANY, 480, False),
        ("Q6_K", MANY, 512, False),
    ],
)
def test_amx_is_used_only_where_it_gains(name, rows, depth, is_used):
    assert ("ldtilecfg" in gemm_source("amx", random_matrix(name, 64, depth)[0], rows)) == is_used


@pytest.mark.parametrize(
    ("variant", "multiply", "widen"),
    [("avx512", "vfmadd231ps", "vcvtph2ps"), ("neon", "fmla", "fcvtl")],
)
def test_paged_attention_widens_in_registers(variant, multiply, widen):
    types = [
        TensorType(F32, (MANY, 2, 4, 128)),
        TensorType(np.dtype(np.float16), (9, 1, 2, 2, PAGE * 128)),
        TensorType(I64, (3, 3)),
        *[TensorType(I64, (MANY,))] * 3,
    ]
    inputs, b = [Value(each, name=f"x{i}") for i, each in enumerate(types)], Builder()
    with b.active():
        source = last_kernel(variant, b, inputs, b.apply(PagedAttention(0, 0.1), *inputs))
    tiles = loops(variant, source, widen)
    assert [counts(tile)[multiply] for tile in tiles].count(24) == 2  # Keys, and values.
    assert not any(map(SPILL.search, tiles))
