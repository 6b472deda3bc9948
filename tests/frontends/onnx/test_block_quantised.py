"""Block-quantised weights as ONNX Runtime's tools write them: their results, and their size."""

import numpy as np
import pytest
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)

import plait
from plait.frontends.onnx import import_model
from plait.passes.batch.search import infer_batching
from plait.passes.decompose import decompose
from tests.backends.cpu.guards import assert_close
from tests.backends.cpu.inspection import schedule
from tests.cases.microsoft import octets
from tests.models import assert_agree, model, noise, run_onnxruntime

IDS = np.array([[3, 0, 49], [-1, 7, 7]])


@pytest.mark.parametrize(
    ("bits", "block", "is_symmetric", "level", "dtype"),
    [
        (4, 32, True, 0, "float32"),
        (4, 256, False, 4, "float32"),
        (4, 16, False, 1, "float16"),
        (4, 64, True, 4, "float16"),
        (2, 32, False, 0, "float32"),
        (8, 128, False, 4, "float32"),
    ],
)
def test_what_the_quantiser_writes_stays_packed(bits, block, is_symmetric, level, dtype):
    kinds = ("MatMul", "Gather") if bits == 4 else ("MatMul",)
    tensors = {"E": noise(50, 72, dtype=dtype), "W": noise(72, 21, dtype=dtype) / 8}
    source = model("y1 = Gather(E, i); y2 = x @ W", i="int64[b, m]", x=f"{dtype}[b, 72]", **tensors)
    config = DefaultWeightOnlyQuantConfig(
        block, is_symmetric, level, op_types_to_quantize=kinds, bits=bits
    )
    quantiser = MatMulNBitsQuantizer(source, algo_config=config)
    quantiser.process()
    source, feeds = quantiser.model.model, {"i": IDS, "x": noise(2, 72, dtype=dtype)}
    module = import_model(source)
    names = {node.op.name for node in module.graph.nodes}
    assert ("BlockMatMul" if level == 4 else "DequantisingMatMul") in names
    assert ("BlockGather" in names) == (bits == 4)
    assert not isinstance(infer_batching(module), str)
    assert_agree(
        plait.load(source, strict=True).run(feeds).values(), run_onnxruntime(source, feeds)
    )


def test_two_bits_under_int8_activations(backend):
    """Whole numbers that reach 127 in each block lose nothing by the rounding."""
    text = "y = microsoft.MatMulNBits(x, W, S, K=64, N=9, block_size=32, bits=2, accuracy_level={})"
    tensors = {"x": "float32[m, 64]", "W": octets(9, 2, 8), "S": noise(9, 2)}
    x = noise(5, 64, dtype="int32").astype(np.float32)
    x[:, ::32] = 127
    (expected,) = run_onnxruntime(model(text.format(0), **tensors), {"x": x})
    loaded = plait.load(model(text.format(4), **tensors), backends=[backend], strict=True)
    assert_close(loaded(x), expected)
    assert_close(loaded(x[:1]), expected[:1])


@pytest.mark.parametrize("is_scattered", [False, True])
def test_the_groups_of_gptq(is_scattered):
    groups = np.arange(96, dtype=np.int32) // 32
    if is_scattered:
        np.random.default_rng(0).shuffle(groups)
    text = "y = microsoft.MatMulNBits(x, W, S, {}, G, K=96, N=9, block_size=32, accuracy_level=4)"
    tensors = {"x": "float32[m, 96]", "W": octets(9, 3, 16), "S": noise(9, 3), "Z": octets(9, 2)}
    plain, shifted = (model(text.format(points), G=groups, **tensors) for points in (None, "Z"))
    x = noise(3, 96)
    (expected,) = run_onnxruntime(plain, {"x": x})
    assert_close(plait.load(plain, strict=True)(x), expected)
    # ONNX Runtime's CPU kernel ignores packed zero points when there is a g_idx.
    points = np.stack([tensors["Z"] & 15, tensors["Z"] >> 4], 2).reshape(9, 4)[:, :3]
    shifts = (8 - points.astype(np.float32)) * tensors["S"]
    assert_close(plait.load(shifted, strict=True)(x), expected + x @ shifts[:, groups].T)
    with pytest.raises(plait.UnsupportedError, match="not whole blocks"):
        plait.load(model(text.format(None), G=groups // 2, **tensors), strict=True)


def tied(level, dtype="float32"):
    text = f"""
        x = microsoft.GatherBlockQuantized(Reshape(W, [512, 64]), i, S, Z, block_size=32)
        y = microsoft.MatMulNBits(x, W, S, Z, K=128, N=512, block_size=32, accuracy_level={level})
    """
    scales = noise(512, 4, dtype=dtype) / 16
    return text, {"i": "int64[b, m]", "W": octets(512, 4, 16), "S": scales, "Z": octets(512, 2)}


@pytest.mark.parametrize(("level", "dtype"), [(0, "float16"), (4, "float32")])
def test_tied_weights_are_held_once(level, dtype):
    text, tensors = tied(level, dtype)
    buffers = {x.buffer for step in schedule(text, **tensors).steps for x in step.operands}
    sizes = [buffer.size for buffer in buffers if buffer.data is not None and buffer.size > 64]
    assert sizes == [512 * 4 * (16 + 1 + np.dtype(dtype).itemsize)]


def test_the_cache_holds_them_packed(tmp_path):
    text, tensors = tied(0)
    source = model(text, **tensors)
    for _ in range(2):
        loaded = plait.load(source.SerializeToString(), cache_dir=tmp_path, strict=True)
        assert_close(loaded(IDS), *run_onnxruntime(source, {"i": IDS}))
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert 0 < stored < 512 * 128 * 2


def test_a_backend_without_the_kernel_gets_floats_at_load():
    text = "y = microsoft.MatMulNBits(x, W, S, K=1024, N=100, block_size=32)"
    source = model(text, x="float32[m, 1024]", W=octets(100, 32, 16), S=noise(100, 32))
    assert [node.op.name for node in decompose(import_model(source).graph).nodes] == ["MatMul"]
    x = noise(3, 1024)
    assert_close(plait.load(source, backends=["reference"])(x), *run_onnxruntime(source, {"x": x}))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("GatherBlockQuantized(W, i, S, block_size=16)", "size of 2 on axis 1 of scales"),
        ("GatherBlockQuantized(W, i, S, W, block_size=32)", "axis 1 of zero_points"),
        ("GatherBlockQuantized(W, i, S, S, block_size=32)", "zero points of float32"),
        ("GatherBlockQuantized(W, i, S, block_size=24)", "power of 2"),
        ("GatherBlockQuantized(W, i, S, bits=3)", "3 bits"),
        ("GatherBlockQuantized(W, i, S, gather_axis=1)", "gathered along another"),
        ("GatherBlockQuantized(S, i, S)", "cannot dequantise float32"),
        ("MatMulBnb4(S, W, S, K=32, N=4, block_size=32, quant_type=2)", "quant_type"),
        ("MatMulBnb4(S, W, S, K=32, N=4, block_size=16, quant_type=0)", "8 elements in absmax"),
        ("MatMulNBits(S, W, S, K=32, N=4, block_size=32)", "inner sizes"),
    ],
)
def test_a_malformed_node_is_a_model_error(call, complaint):
    source = model(f"y = microsoft.{call}", i="int64[n]", W=octets(4, 16), S=noise(4, 1))
    with pytest.raises(plait.ModelError, match=f"node 'y'.*{complaint}"):
        plait.load(source)
