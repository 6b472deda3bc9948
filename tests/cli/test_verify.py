import json

import numpy as np
import onnx
import pytest
from onnx import helper

from plait import Model, ops
from plait.backends.cpu.kernels import elementwise
from tests.models import model, noise

NETWORK = """
    hidden = Tanh(x @ W + B)
    rows = Reshape(hidden, Concat(Shape(hidden, end=1), [2, 8], axis=0))
    scores = rows @ V
    gate = Erf(scores)
    y = Softmax(gate * scores)
"""
ORACLES = ["reference", "onnxruntime"]


@pytest.fixture
def verify(plait):
    def run(source, flags="", status=0, **feeds):
        onnx.save(source, "model.onnx")
        if feeds:
            np.savez("feeds.npz", **feeds)
            flags += " --inputs feeds.npz"
        return json.loads(plait(f"verify model.onnx --json {flags}", status=status).out)

    return run


@pytest.fixture
def plant(monkeypatch):
    """Passes the results of one of the CPU backend's element-wise ops through `spoil`."""

    def planted(kind, spoil):
        right = elementwise.LOWERINGS[kind]
        monkeypatch.setitem(elementwise.LOWERINGS, kind, lambda *a, **k: spoil(right(*a, **k)))

    return planted


@pytest.fixture
def plant_fused(monkeypatch):
    """Spoils only the loops that hold both of two ops."""

    def planted(*kinds, factor=1.01):
        right = elementwise.evaluate

        def evaluate(f, formula, inputs):
            result = right(f, formula, inputs)
            return result * factor if {type(t.op) for t in formula.terms} >= {*kinds} else result

        monkeypatch.setattr(elementwise, "evaluate", evaluate)

    return planted


def network():
    return model(NETWORK, x="float32[batch, 5]", W=noise(5, 16), B=noise(16), V=noise(8, 6))


def op_types(report):
    return [node["op_type"] for node in report["group"]]


@pytest.mark.parametrize("oracle", ORACLES)
def test_a_right_model_agrees(verify, oracle):
    report = verify(network(), f"--against {oracle} --shape x=7,5")
    assert (report["verdict"], report["node"], report["compared"]) == ("agrees", None, 10)
    assert report["shapes"] == {"x": [7, 5]}
    assert 0 < report["worst"]["error"] < 1e-5
    assert [output["tensor"] for output in report["outputs"]] == ["y"]


@pytest.mark.parametrize("oracle", ORACLES)
def test_a_wrong_kernel_is_named(verify, plant, oracle):
    plant(ops.Erf, lambda y: y * 1.01)
    report = verify(network(), f"--against {oracle}", status=1)
    assert (report["verdict"], report["node"]["name"]) == ("diverges", "gate")
    assert report["node"]["error"] == pytest.approx(0.01, rel=1e-3)
    assert op_types(report) == ["Erf"]


def test_the_first_of_two_is_named_in_words(plait, plant):
    plant(ops.Erf, lambda y: y * 2.0)
    plant(ops.Tanh, lambda y: y * 1.001)
    onnx.save(network(), "model.onnx")
    assert plait("verify model.onnx", status=1).out.endswith(
        "Node 'hidden' (Tanh) diverges: 'hidden' has an error of 1.0e-03, "
        "where 0.0001 is allowed.\n"
    )
    assert "Node 'gate' (Erf)" in plait("verify model.onnx --tolerance 0.05", status=1).out
    assert "Every tensor agrees" in plait("verify model.onnx --backends reference").out


def test_a_fault_that_the_outputs_hide(verify, plant):
    plant(ops.Erf, lambda y: y * 2.0)
    report = verify(model("e = Erf(x); y = ArgMax(e)", x="float32[9]"), status=1)
    assert (report["node"]["name"], report["outputs"][0]["error"]) == ("e", 0)


@pytest.mark.parametrize("oracle", ORACLES)
def test_a_fault_of_fusion_is_named_with_its_group(verify, plant_fused, oracle):
    plant_fused(ops.Erf, ops.Mul)
    report = verify(network(), f"--against {oracle}", status=1)
    assert report["worst"]["error"] < 1e-5
    assert op_types(report) == ["Erf", "Mul"]
    assert report["node"]["error"] == pytest.approx(0.01, rel=1e-3)


def test_a_fault_that_comes_with_warming_up(verify, monkeypatch):
    right = Model.run

    def run(self, feeds):
        results = right(self, feeds)
        return {k: v * 2 if k == "y" and hasattr(self, "warm") else v for k, v in results.items()}

    monkeypatch.setattr(Model, "warmup", lambda self, feeds: setattr(self, "warm", True))
    monkeypatch.setattr(Model, "run", run)
    assert op_types(verify(network(), status=1)) == ["Softmax"]


def test_a_fault_that_no_piece_shows_still_fails(plait, monkeypatch):
    right, spoilt = Model.run, []

    def run(self, feeds):
        results = right(self, feeds)
        if list(results) == ["y"] and not spoilt:
            spoilt.append(results["y"].fill(7))
        return results

    monkeypatch.setattr(Model, "run", run)
    onnx.save(network(), "model.onnx")
    assert "no part of the model" in plait("verify model.onnx", status=1).out


def test_nans_must_match(verify, plant):
    source = model("root = Sqrt(x); y = Erf(root)", x="float32[40]")
    assert verify(source)["verdict"] == "agrees"
    plant(ops.Sqrt, lambda y: y.f.select(y.is_nan(), y.f.lift(0.0, y.dtype).spread(y.f.lanes), y))
    node = verify(source, status=1)["node"]
    assert (node["name"], node["error"]) == ("root", None)
    assert "NaN" in node["detail"]


def test_integers_must_be_exact(verify, plant):
    plant(ops.Neg, lambda y: y + 1)
    report = verify(model("y = Neg(x)", x="int64[2]"), status=1, x=np.array([2**62, -(2**61)]))
    assert 0 < report["node"]["error"] < 1e-18


def test_a_wrong_value_that_a_later_node_refuses(verify, plant):
    plant(ops.Abs, lambda y: y + 100)
    source = model("index = Abs(i); y = Gather(T, index)", i="int64[3]", T=noise(4, 2))
    assert verify(source, status=1)["node"]["name"] == "index"


# The planted error is one unit in the last place, which is within any kernel's rights.
@pytest.mark.parametrize(
    ("text", "op_type"),
    [
        ("y = Floor(Abs(x) * 4.0) + 1.0", "Floor"),
        ("y = ArgMax(Concat(Abs(x), x, axis=0))", "ArgMax"),
        ("y1, y2 = TopK(Concat(Abs(x), x, axis=0), [3])", "TopK"),
        ("y = Exp((Abs(x) - x) * 1e6)", "Sub"),
        ("y = NonZero(Less(Abs(x), x))", "Less"),
    ],
)
def test_magnified_rounding_is_no_fault(verify, plant, text, op_type):
    plant(ops.Abs, lambda y: y * (1 - 2.0**-23))
    report = verify(model(text, x="float32[4]"), x=np.float32([0.25, 1.5, 2.75, 0.5]))
    assert (report["verdict"], report["node"]["op_type"]) == ("rounding", op_type)
    assert any(output["error"] != 0 for output in report["outputs"])


def test_a_sum_that_cancels_is_no_fault(verify):
    x = noise(4000)
    source = model("y = x @ W", x="float32[8000]", W=np.ones((8000, 3), np.float32))
    report = verify(source, x=np.append(x, np.sort(-x)))
    assert (report["verdict"], report["node"]["name"]) == ("rounding", "y")


def test_a_wrong_threshold_is_a_fault(verify, plant):
    plant(ops.Floor, lambda y: y + 1.0)
    report = verify(model("y = Floor(x)", x="float32[3]"), status=1, x=np.float32([1, 2, 3]))
    assert report["node"]["name"] == "y"


def test_rounding_does_not_hide_a_later_fault_of_fusion(verify, plant, plant_fused):
    plant(ops.Abs, lambda y: y * (1 - 2.0**-23))
    plant_fused(ops.Sin, ops.Cos)
    source = model("y = Cos(Sin(Floor(Abs(x) * 4.0)))", x="float32[2]")
    assert op_types(verify(source, status=1, x=np.float32([0.25, 1.5]))) == ["Sin", "Cos"]


@pytest.mark.parametrize("oracle", ORACLES)
def test_half_precision_gets_its_due(verify, plant, oracle):
    text = "y = Cast(Tanh(Cast(x, to=FLOAT16) @ W) @ W, to=FLOAT)"
    source = model(text, x="float32[9, 32]", W=noise(32, 32, dtype="float16") / 6)
    assert verify(source, f"--against {oracle}")["verdict"] == "agrees"
    plant(ops.Tanh, lambda y: y * 1.02)
    assert op_types(verify(source, f"--against {oracle}", status=1)) == ["Tanh"]


@pytest.mark.parametrize("oracle", ORACLES)
def test_sequences_and_regions(verify, plant, oracle):
    source = model(
        "part = SequenceAt(SplitToSequence(x), 1); y = If(Less(ReduceSum(part), 1e9))",
        x="float32[3, 4]",
    )
    for name, op_type in [("then_branch", "Erf"), ("else_branch", "Neg")]:
        result = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        branch = helper.make_graph(
            [helper.make_node(op_type, ["part"], [name])], name, [], [result]
        )
        source.graph.node[-1].attribute.append(helper.make_attribute(name, branch))
    assert verify(source, f"--against {oracle}")["verdict"] == "agrees"
    plant(ops.Erf, lambda y: y * 1.01)
    assert op_types(verify(source, f"--against {oracle}", status=1)) == ["If"]


@pytest.mark.parametrize("oracle", ORACLES)
def test_external_data_and_nodes_out_of_order(plait, plant_fused, tmp_path, oracle):
    source = network()
    source.graph.node.reverse()
    (tmp_path / "files").mkdir()
    onnx.save(source, "files/model.onnx", save_as_external_data=True, size_threshold=64)
    plant_fused(ops.Erf, ops.Mul)
    printed = plait(f"verify files/model.onnx --against {oracle}", status=1).out
    assert "compiled together with 'gate' (Erf)." in printed


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("y = Neg(x)", "--against openvino", "--against must be one of"),
        ("y = Neg(x)", "--tolerance nan", "--tolerance must be"),
        ("y = Neg(x)", "--shape x=4", "axis 0 must be 3"),
        ("y = x + RandomNormalLike(x)", "", "draws random numbers"),
        ("y = Gather(x, Cast(Abs(x) + 9.0, to=INT64))", "", "node 'y' (Gather)"),
        ("y = Erf(Cast(x, to=BFLOAT16))", "--against onnxruntime", "onnxruntime"),
    ],
)
def test_refusals(plait, text, flags, message):
    onnx.save(model(text, x="float32[3]"), "model.onnx")
    assert message in plait.error(f"verify model.onnx {flags}")
