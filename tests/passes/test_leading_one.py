"""A leading 1 is a batch, unless the graph treats that axis as time or space."""

import numpy as np
import pytest
import torch

import plait
from tests.models import assert_agree, model, noise, run_onnxruntime
from tests.ops.test_control_flow import parse

WEIGHTS = {
    "W": noise(1, 12, 4),
    "R": noise(1, 12, 3),
    "G": noise(1, 9, 4),
    "H": noise(1, 9, 3),
    "M": noise(4, 4),
    "F": noise(2, 4, 3),
    "P": noise(2, 4, 1, 3),
}
LSTM = "LSTM({}, W, R, hidden_size=3)"
CONV = "c = Conv(Unsqueeze(Transpose({}), [0]), F, pads=[2, 0]); y = Transpose(c, perm=[2, 0, 1])"


def assert_stacks_single_runs(source, x):
    singles = [run_onnxruntime(source, {"x": row[None]})[0] for row in x]
    assert_agree([plait.load(source, backends=["cpu"])(x)], [np.concatenate(singles)])


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("y = " + LSTM.format("x"), (1, 1, 4)),
        ("y = " + LSTM.format("x"), (1, 2, 4)),
        ("y = GRU(Tanh(x @ M), G, H, hidden_size=3, direction='reverse')", (1, 1, 4)),
        ("y = " + LSTM.format("Unsqueeze(x, [1])"), (1, 4)),
        ("y = " + LSTM.format("Reshape(Reshape(x, [2, 4]) @ M, [1, 2, 4])"), (1, 2, 4)),
        ("y = " + LSTM.format("Gather(M, Cast(Abs(x), to=INT64))"), (1, 1)),
        (CONV.format("x"), (1, 4)),
        (CONV.format("Pad(x, [1, 0, 0, 0])").replace("[2, 0]", "[1, 0]"), (1, 4)),
        ("y = CumSum(x, 0)", (1, 4)),
        ("y = x - Slice(Pad(x, [1, 0, 0, 0]), [0], [-1], [0])", (1, 4)),
        ("y = x - Slice(Concat(Slice(M, [0], [1]), x, axis=0), [0], [-1], [0])", (1, 4)),
        ("y = x - Gather(x, [-1])", (1, 4)),
        ("y = x @ (Transpose(x) @ x)", (1, 4)),
        ("y = x + Cast(ArgMax(x, axis=0), to=FLOAT)", (1, 4)),
        ("y = Softmax(x @ M, axis=0)", (1, 4)),
        ("y = x - ReduceMean(x, [0])", (1, 4)),
        (
            "q = Transpose(Reshape(x, [1, 2, 2]), perm=[1, 0, 2])\n"
            "w = Softmax(q @ Transpose(q, perm=[0, 2, 1]))\n"
            "y = Reshape(Transpose(w @ q, perm=[1, 0, 2]), [1, 1, 4])",
            (1, 1, 4),
        ),
    ],
)
def test_rows_are_not_stacked_along_time(text, shape):
    loaded = plait.load(model(text, x=f"float32{list(shape)}", **WEIGHTS))
    with pytest.raises(plait.InputError, match="'x'"):
        loaded(noise(5, *shape[1:]))


@pytest.mark.parametrize(
    "text",
    [
        "y = " + LSTM.format("Unsqueeze(x, [0])"),
        "y = " + LSTM.format("Transpose(Unsqueeze(x, [1]) @ M, perm=[1, 0, 2])"),
        "y = Conv(Reshape(x, [1, 4, 1, 1]), P, pads=[0, 1, 0, 1])",
        "y = Unsqueeze(Softmax(Squeeze(x, [0]), axis=0), [0])",
        "y = Reshape(CumSum(Reshape(x, [4, 1]), 0), [1, 4])",
        "y = Resize(Reshape(x, [1, 1, 1, 4]), None, [1.0, 3.0, 3.0, 1.0])",
        "y = ReduceMean(Reshape(x, [1, 1, 4]), [1])",
        "y = x / ReduceMax(Abs(x))",
        "y = ReduceMean(Concat(x, Abs(x), axis=0) @ M, [0])",
        "y = ReduceSum(Softmax(Concat(Unsqueeze(x, [0]), Unsqueeze(x @ M, [0]), axis=0)), [0])",
    ],
)
def test_a_batch_of_one_still_takes_any_batch(text):
    text = text.replace("y =", "t =") + "; y = Reshape(t, [1, -1])"
    assert_stacks_single_runs(model(text, x="float32[1, 4]", **WEIGHTS), noise(5, 4))


def test_a_streaming_layer_takes_its_batch_on_the_second_axis():
    text = "y, y1 = GRU(x, G, H, None, None, h, hidden_size=3)"
    fixed, free = (
        model(text, x=f"float32[1, {n}, 4]", h=f"float32[1, {n}, 3]", **WEIGHTS) for n in "1n"
    )
    feeds = {"x": noise(1, 5, 4), "h": noise(1, 5, 3)}
    assert_agree(plait.load(fixed)(**feeds), run_onnxruntime(free, feeds))


def looped(step):
    return parse(f"""(float[1,4] x) => (float[1,4] y) {{
        zero = Constant<value = float[4] {{0, 0, 0, 0}}>()
        last, y = Scan(zero, x) <num_scan_inputs = 1, body = g (float[4] s, float[4] row)
            => (float[4] next, float[4] out) {{ next = {step} out = Neg(next) }}> }}""")


def test_a_loop_that_computes_on_its_state_runs_over_time():
    with pytest.raises(plait.InputError, match=r"\(Scan\) treats that axis as time"):
        plait.load(looped("Add(s, row)"))(noise(5, 4))


def test_a_loop_that_maps_the_rows_does_not():
    assert_stacks_single_runs(looped("Abs(row)"), noise(5, 4))


class _Outputs(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        is_attention = isinstance(self.layer, torch.nn.MultiheadAttention)
        y = self.layer(x, x, x) if is_attention else self.layer(x)
        return y[0] if isinstance(y, tuple) else y


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("layer", ["LSTM", "GRU", "MultiheadAttention", "TransformerEncoderLayer"])
def test_exported_layers(layer, batch_first):
    module = _Outputs(getattr(torch.nn, layer)(4, 2, batch_first=batch_first)).eval()
    loaded = plait.load(torch.export.export(module, (torch.zeros(1, 1, 4),)))
    x = noise(5, 1, 4)
    if batch_first:
        assert_agree([loaded(x)], [module(torch.from_numpy(x)).detach().numpy()])
    else:
        with pytest.raises(plait.InputError, match="'x'"):
            loaded(x)
