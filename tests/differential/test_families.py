"""A sample of each family but the plain one, and proof that its oracle would notice a fault."""

import re
from contextlib import closing
from itertools import product

import numpy as np
import pytest

from plait import ops
from plait.frontends.onnx import float16
from plait.frontends.onnx.operators import microsoft_quantised, operator_names
from tests.differential import comparison
from tests.differential.case import HALVES, OUTLIERS, Case, Settings, Step, Tensor
from tests.differential.comparison import compare, compare_seed
from tests.differential.families import FAMILIES
from tests.differential.generator import generate
from tests.differential.sandbox import Sandbox
from tests.models import noise


@pytest.mark.long
def test_a_sample_of_each():
    sample = product(sorted(FAMILIES.keys() - {"plain"}), range(12))
    with closing(Sandbox()) as sandbox:
        complaints = {(name, seed): sandbox.run(compare_seed, seed, name) for name, seed in sample}
    assert not {key: complaint for key, complaint in complaints.items() if complaint}


# These have only fixed cases, as do those of the domain com.microsoft.nchwc.
NOT_DRAWN = """
    BiasAdd BiasSplitGelu CDist ConvTransposeWithDynamicPads CropAndResize DynamicQuantizeLSTM
    ExpandDims GatedAdd GatedRMSNorm GatherND GemmFastGelu GridSample GroupNorm Inverse
    LinearAttentionGate MatMulInteger16 MurmurHash3 NhwcConv NhwcFusedConv NhwcMaxPool Pad
    QAttention QEmbedLayerNormalization QLinearConv Range RelativePositionBias SampleOp ScaledSiLU
    SkipGroupNorm Tokenizer TransposeMatMul Trilu UnfoldTensor Unique WordConvEmbedding
"""


def test_every_operator_of_onnxruntime_s_is_drawn():
    missing = {name[4:] for name in operator_names() if re.fullmatch(r"com\.microsoft\.\w+", name)}
    missing -= {f"microsoft.{name}" for name in NOT_DRAWN.split()}
    for seed in range(1000):
        missing -= set(re.findall(r"microsoft\.\w+", str(generate(seed, "microsoft"))))
        if not missing:
            return
    pytest.fail(f"never drawn: {missing}")


def single(expression, x, y, family, weights=None, outlier=None):
    """One step from the input v0, whose type and shape are `x`, to a result of the type `y`."""
    result = Tensor("v1", y, None)
    graph = (Tensor("v0", *x),), weights or {}, (Step(f"v1 = {expression}", (result,)),), (result,)
    return Case(*graph, Settings(calls=(0,)), 0, family, outlier)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_rounding_between_operators_is_noticed(monkeypatch, dtype):
    case = single("Exp(v0) * v0", (dtype, (9, 40)), dtype, "halves")
    assert compare(case) is None
    monkeypatch.setattr(float16, "unrounded", float16.widened)
    assert "float32 twin" in compare(case)


def test_the_twin_rounds_at_a_cast():
    case = single("Cast(Cast(v0, to=FLOAT16), to=FLOAT)", ("float32", (9,)), "float32", "halves")
    (twin,) = (make(case) for make in FAMILIES["halves"].oracles)
    (tolerance,), x = twin.tolerances(feeds := case.feeds(0)), feeds["v0"]
    assert tolerance.complaint(x)
    assert not tolerance.complaint(x.astype(np.float16).astype(np.float32))


@pytest.mark.parametrize("outlier", OUTLIERS)
def test_an_outlier_that_spreads_is_noticed(monkeypatch, outlier):
    weights, x = {"W0": noise(16, 16, 3, 3) / 12}, ("float32", (1, 16, 12, 12))
    case = single("Conv(v0, W0)", x, "float32", "outliers", weights, outlier)
    (row,), run_guarded = np.nonzero(case.feeds(0)["v0"] == outlier)[2], comparison.run_guarded

    def run_faultily(*arguments):
        results = run_guarded(*arguments)
        results["v1"][0, 0, row + 1 if row < 9 else row - 3, 5] += 1.5e-4
        return results

    assert compare(case) is None
    monkeypatch.setattr(comparison, "run_guarded", run_faultily)
    assert "1 of " in compare(case)


def test_a_fault_that_all_backends_share_is_noticed(monkeypatch):
    zero = "array(0, 'int8')"
    options = "kernel_shape=[3], pads=[1, 1], count_include_pad=1"
    call = f"microsoft.QLinearAveragePool(v0, 0.031, {zero}, 0.017, {zero}, {options})"
    case = single(call, ("int8", (2, 3, 8)), "int8", "microsoft")
    assert compare(case) is None
    monkeypatch.setattr(
        microsoft_quantised, "whole_window_mean", lambda b, x, w: b.apply(ops.AveragePool(w), x)
    )
    assert "ONNX Runtime" in compare(case)
