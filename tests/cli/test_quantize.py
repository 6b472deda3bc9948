"""`plait quantize`, against the real ONNX Runtime and NumPy."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from plait import load
from plait.support import real_onnxruntime
from plait.tools.quantize import output, samples
from tests.cli.text_models import configure, save_modules, save_tokenizer
from tests.models import model

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (scale * RANDOM.standard_normal(shape)).astype("f4")


RESIDUAL = """
a = MaxPool(Relu(Conv(x, A, bias, pads=[1, 1, 1, 1])), kernel_shape=[2, 2], strides=[2, 2])
b = Relu(BatchNormalization(Conv(a, B, group=16, pads=[1, 1, 1, 1]), gain, bias, bias, gain))
y = Gemm(Flatten(GlobalAveragePool(Relu(Conv(b, C) + a))), D, transB=1, alpha=0.5)
"""
WEIGHTS = {
    "A": normal(16, 3, 3, 3, scale=0.3),
    "B": normal(16, 1, 3, 3, scale=0.3),
    "C": normal(16, 16, 1, 1, scale=0.3),
    "D": normal(512, 16),
    "bias": normal(16, scale=0.1),
    "gain": np.exp(normal(16)),
}
FIRST, SECOND, ROWS = normal(64, 64, scale=0.1), normal(64, 64, scale=0.1), normal(90, 64)


def save_residual():
    proto = model(RESIDUAL, x="float32[batch, 3, 8, 8]", **WEIGHTS)
    onnx.save(onnx.shape_inference.infer_shapes(proto), "m.onnx")


def save_dense(text="y = MatMul(Relu(MatMul(x, A)), B)", opset=21, rows=ROWS, **more):
    weights = {"A": FIRST, "B": SECOND} | more
    onnx.save(model(text, opset, x=f"{rows.dtype}[batch, 64]", **weights), "m.onnx")
    np.save("x.npy", rows)


def on_onnxruntime(path, **feeds):
    return real_onnxruntime.load().InferenceSession(path).run(None, feeds)[0]


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def quantize(plait, line=""):
    return json.loads(plait(f"quantize m.onnx x.npy -o q.onnx --json {line}").out)


def test_a_residual_network_is_int8_throughout(plait):
    save_residual()
    np.save("x.npy", x := normal(60, 3, 8, 8))
    report = quantize(plait)
    assert (len(report["int8_layers"]), report["float_layers"]) == (4, [])
    assert report["int8_bytes"] == Path("q.onnx").stat().st_size
    onnx.checker.check_model("q.onnx", full_check=True)
    graph = onnx.load("q.onnx").graph
    makers = {node.output[0]: node.op_type for node in graph.node}
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "Add", "MaxPool"):
            assert {makers[name] for name in node.input} == {"DequantizeLinear"}

    ours, expected = load("q.onnx", strict=True)(x), on_onnxruntime("m.onnx", x=x)
    assert np.linalg.norm(ours - expected) < 0.03 * np.linalg.norm(expected)
    assert np.linalg.norm(ours - on_onnxruntime("q.onnx", x=x)) < 0.01 * np.linalg.norm(ours)
    held_out = samples.split(len(x)).held_out
    loss = 1 - cosines(ours.astype(float), expected.astype(float))[held_out].mean()
    assert report["quality"][0]["loss"] == pytest.approx(loss, rel=0.05)


def test_the_layer_that_loses_most_returns_to_float(plait):
    # Rows that differ in size by orders of magnitude fit no one grid.
    text = "y = MatMul(Relu(MatMul(x, A)), B) + MatMul(x * s, A) / s"
    save_dense(
        f"s = Exp(Gather(x, first, axis=1) * k)\n{text}", first=np.array([0]), k=np.float32(4)
    )
    report = quantize(plait)
    assert (len(report["int8_layers"]), len(report["float_layers"])) == (2, 1)
    assert cosines(*(on_onnxruntime(f"{name}.onnx", x=ROWS) for name in "qm")).mean() > 0.995


def test_held_out_samples_decide_nothing_but_the_verdict(plait):
    rows = ROWS.copy()
    rows[samples.split(len(rows)).held_out] *= 1e-3
    save_dense(rows=rows)
    assert "30 held-out samples" in plait("quantize m.onnx x.npy -o out", status=1).err
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "x.npy"]


def test_nodes_out_of_order(plait):
    save_dense()
    proto = onnx.load("m.onnx")
    proto.graph.node.reverse()
    onnx.save(proto, "m.onnx")
    assert len(quantize(plait)["int8_layers"]) == 2
    assert cosines(*(on_onnxruntime(f"{name}.onnx", x=ROWS) for name in "qm")).mean() > 0.995


def test_scores_of_a_fixed_batch(plait):
    text = "y = MatMul(Relu(MatMul(x, A)), B)"
    onnx.save(model(text, x="float32[3, 64]", A=FIRST, B=SECOND[:, :1]), "m.onnx")
    np.save("x.npy", ROWS)
    assert quantize(plait, "--max-loss 0.05")["quality"][0]["measure"] == "correlation"


def test_a_bound_that_cannot_be_met(plait):
    save_dense("y = MatMul(x, A)")
    printed = plait("quantize m.onnx x.npy -o q.onnx --max-loss 0", status=1)
    assert "only with every layer in float" in printed.err
    assert not Path("q.onnx").exists()


def test_an_old_opset_with_external_data(plait, monkeypatch):
    monkeypatch.setattr(output, "EXTERNAL_BYTES", 0)
    save_dense(opset=9)
    Path("q.onnx").write_text("old")
    assert "cosine 0.99" in plait("quantize m.onnx x.npy -o q.onnx --overwrite").out
    assert len(list(Path().glob("q.onnx.*.data"))) == 1
    assert cosines(on_onnxruntime("q.onnx", x=ROWS), load("m.onnx")(ROWS)).mean() > 0.99
    assert "quantised already" in plait.error("quantize q.onnx x.npy -o again.onnx")


@pytest.mark.long
def test_images_keep_their_labels_and_preparation(plait):
    save_residual()
    labels = {number: f"class {number}" for number in range(512)}
    configure("config", id2label=labels)
    configure("preprocessor_config", size={"height": 8, "width": 8})
    Path("photos").mkdir()
    for number in range(30):
        Image.fromarray(RANDOM.integers(256, size=(2, 2, 3), dtype="u1")).save(
            f"photos/{number}.png"
        )
    Path("photos/bad.png").write_text("no image")
    assert "--skip-errors" in plait.error("quantize m.onnx photos -o out")
    printed = plait("quantize m.onnx photos -o out --top 1 --max-loss 0.5 --skip-errors").out
    assert "agreement" in printed and "KL divergence" in printed
    plait("run out photos/0.png --top 1 -o labels.jsonl")
    assert json.loads(Path("labels.jsonl").read_text())["labels"][0].startswith("class ")


def test_texts_keep_their_tokenizer_and_pooling(plait):
    words = [f"w{number}" for number in range(20)]
    save_tokenizer(words, "w0")
    save_modules({"pooling_mode": "mean"}, "Normalize")
    inputs = dict.fromkeys(["input_ids", "attention_mask"], "int64[batch, length]")
    text = "y = MatMul(Gather(E, input_ids), A) + bias"
    onnx.save(model(text, E=ROWS[:20], A=FIRST, bias=ROWS[0], **inputs), "m.onnx")
    lines = [" ".join(RANDOM.choice(words, 4 + number % 5)) for number in range(40)]
    Path("t.txt").write_text("\n".join(lines * 2))
    report = json.loads(plait("quantize m.onnx t.txt -o out --json").out)
    assert sum(report["samples"].values()) == 40
    for source, name in ("m.onnx", "a.npz"), ("out", "b.npz"):
        plait(f"run {source} t.txt -o {name}")
    assert cosines(*(np.load(name)["embedding"] for name in ("a.npz", "b.npz"))).min() > 0.999


@pytest.mark.parametrize(
    ("choices", "line", "message"),
    [
        ({}, "-o m.onnx --overwrite", "is one of the inputs"),
        ({}, "-o taken.onnx", "pass --overwrite"),
        ({}, "-o other", "is not this model's"),
        ({}, "-o x.npy/q.onnx", "cannot write"),
        ({}, "-o q.onnx --max-loss nan", "from 0 to 1"),
        ({}, "-o q.onnx --crop 3", "is for images"),
        ({"rows": np.tile(ROWS[:5], (9, 1))}, "-o q.onnx", "found 5 distinct samples"),
        ({"rows": np.where(ROWS > 2, np.inf, ROWS)}, "-o q.onnx", "a NaN or an infinity"),
        ({"text": "y = Relu(x)"}, "-o q.onnx", "nothing to gain"),
        ({"text": "y = Softmax(MatMul(x, A), axis=0)"}, "-o q.onnx", "--batch-axes"),
        (
            {"text": "y = MatMul(x, A)", "A": FIRST.astype("f2"), "rows": ROWS.astype("f2")},
            "-o q.onnx",
            "16-bit floats",
        ),
    ],
)
def test_refusals(plait, choices, line, message):
    save_dense(**choices)
    Path("taken.onnx").write_text("mine")
    configure("other/config", model_type="another")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert message in plait(f"quantize m.onnx x.npy {line}", status=1).err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.long
def test_other_models_in_the_folder_come_to_no_harm(plait):
    save_dense()
    configure("config", model_type="mine")
    for folder, name in ("weights", "model.safetensors"), ("exported", "theirs.onnx"):
        configure(f"{folder}/config", model_type="theirs")
        Path(folder, name).write_text("theirs")
        assert repr(name) in plait(f"quantize m.onnx x.npy -o {folder} --overwrite", status=1).err
        assert "theirs" in Path(folder, "config.json").read_text()
        assert not Path(folder, "model.onnx").exists()


def test_an_exported_program(plait):
    nn, x = torch.nn, normal(40, 3, 8, 8)
    layers = (
        nn.Conv2d(3, 32, 3),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3),
    )
    network = nn.Sequential(*layers, nn.Flatten()).eval()
    shapes = [{0: torch.export.Dim("batch"), 2: torch.export.Dim.AUTO}]
    torch.export.save(
        torch.export.export(network, (torch.tensor(x),), None, dynamic_shapes=shapes), "m.pt2"
    )
    np.save("x.npy", x)
    plait("quantize m.pt2 x.npy -o q.onnx")
    kinds = {node.op_type for node in onnx.load("q.onnx").graph.node}
    assert not kinds & {"BatchNormalization", "AveragePool"}
    expected = network(torch.tensor(x)).detach().numpy()
    assert cosines(on_onnxruntime("q.onnx", input=x), expected).mean() > 0.995


def test_verify_allows_for_int8(plait):
    save_dense()
    assert "Every tensor agrees" in plait("verify m.onnx --precision int8").out


@pytest.mark.long
def test_bench_allows_for_int8(plait):
    save_dense()
    assert "Only Plait was asked for int8" in plait("bench m.onnx --precision int8").out
