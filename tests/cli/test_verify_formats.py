"""`plait verify` and `plait bench` on TFLite, .pt2, safetensors and GGUF."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from plait import ops
from plait.tools.bench import engines
from tests.cli.test_verify import op_types, plant, plant_fused  # noqa: F401
from tests.frontends.architectures import tiny
from tests.frontends.tflite.cases import floats
from tests.frontends.tflite.files import Graph, options
from tests.frontends.torch.programs import module_of
from tests.tasks.generation.language_models import save_tiny, write_gguf
from tests.tflite_models import counter, unary

# ruff: noqa: F811  The fixtures are imported.
pytestmark = pytest.mark.usefixtures("each_text_compiled_once")
ORACLES = ["reference", "litert"]


@pytest.fixture
def verify(plait):
    return lambda line, status=0: json.loads(plait(f"verify {line} --json", status=status).out)


def save(content):
    Path("model.tflite").write_bytes(content)


def tflite_network():
    """With weights in float16, and a shape that is computed."""
    g = Graph()
    x = g.input((-1, 5), name="x")
    weights = g.apply("DEQUANTIZE", [g.constant(floats(6, 5).astype(np.float16))], shape=(6, 5))
    hidden = g.apply("FULLY_CONNECTED", [x, weights, None], options("FullyConnected"))
    shape = g.apply("SHAPE", [hidden], options("Shape", out_type=2), np.int32, shape=(2,))
    waves = g.apply("COS", [g.apply("SIN", [hidden])])
    y = g.apply("RESHAPE", [g.apply("NEG", [waves]), shape])
    g.output(y).signature("main", {"features": x}, {"scores": y})
    return g.content()


@pytest.mark.parametrize("oracle", ORACLES)
def test_tflite(verify, plant, oracle):
    save(tflite_network())
    line = f"model.tflite --against {oracle} --shape features=3,5"
    report = verify(line)
    assert (report["verdict"], report["compared"]) == ("agrees", 7)
    plant(ops.Cos, lambda y: y * 1.01)
    report = verify(line, status=1)
    assert op_types(report) == ["COS"]
    assert report["node"]["error"] == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("oracle", ORACLES)
def test_a_fault_of_fusion_in_tflite(verify, plant_fused, oracle):
    save(tflite_network())
    plant_fused(ops.Cos, ops.Neg)
    assert op_types(verify(f"model.tflite --against {oracle}", status=1)) == ["COS", "NEG"]


def test_only_litert_shows_a_fault_of_the_importer(verify, monkeypatch):
    from plait.frontends.tflite import importer  # noqa: F401  It fills the table.
    from plait.frontends.tflite.registry import LOWERINGS

    save(unary(negate="NEG", magnitude="ABS"))
    monkeypatch.setitem(LOWERINGS, "ABS", {"plain": lambda op: -op.input(0)})
    assert verify("model.tflite --signature magnitude")["verdict"] == "agrees"
    assert verify("model.tflite --signature negate --against litert")["verdict"] == "agrees"
    report = verify("model.tflite --signature magnitude --against litert", status=1)
    assert op_types(report) == ["ABS"]


@pytest.mark.parametrize("oracle", ORACLES)
def test_a_stateful_model_is_judged_on_its_first_call(verify, plant, oracle):
    save(counter())
    assert verify(f"model.tflite --against {oracle}")["verdict"] == "agrees"
    plant(ops.Add, lambda y: y * 1.01 if y.dtype.kind == "f" else y)
    assert verify(f"model.tflite --against {oracle}", status=1)["node"]["name"] == "total"


def test_one_step_from_litert_is_rounding_and_two_are_a_fault(verify, monkeypatch):
    from plait.tools.verify.litert_oracle import LiteRt

    g, quantised = Graph(), (0.1, 0)
    x = g.input((1, 64), np.int8, quantised)
    save(g.output(g.apply("RELU6", [x], dtype=np.int8, quantised=quantised)).content())
    right = LiteRt.__call__
    for steps, verdict in enumerate(["agrees", "rounding", "diverges"]):

        def shifted(self, piece, steps=steps):
            return {name: array + steps for name, array in right(self, piece).items()}

        monkeypatch.setattr(LiteRt, "__call__", shifted)
        assert verify("model.tflite --against litert", int(steps > 1))["verdict"] == verdict


def save_program():
    """It has a constant argument, a buffer that it updates, and nested results."""

    def forward(self, x, scale):
        self.calls.add_(1)
        hidden = torch.tanh(x @ self.weight) * self.calls
        return {"waves": torch.cos(torch.sin(hidden)) * scale, "total": [hidden.sum(1)]}

    module = module_of(forward, weight=torch.randn(5, 6, generator=torch.manual_seed(0)))
    module.register_buffer("calls", torch.zeros(1))
    sizes = {"x": {0: torch.export.Dim("rows")}, "scale": None}
    program = torch.export.export(module, (torch.ones(4, 5), 2.0), dynamic_shapes=sizes)
    torch.export.save(program, "model.pt2")


@pytest.mark.long
def test_an_exported_program(plait, verify, plant, plant_fused, monkeypatch):
    save_program()
    line = "model.pt2 --shape x=3,5"
    assert verify(line)["verdict"] == "agrees"
    assert "choose reference" in plait.error(f"verify {line} --against onnxruntime")
    plant_fused(ops.Sin, ops.Cos)
    assert [node["name"] for node in verify(line, status=1)["group"]] == ["sin", "cos"]
    plant(ops.Tanh, lambda y: y * 1.01)
    assert verify(line, status=1)["node"]["name"] == "tanh"


def test_safetensors(verify, plant):
    tiny.saved(Path("bert"), head="sequence", num_hidden_layers=1)
    line = "bert --shape input_ids=2,9"
    report = verify(line)
    assert (report["verdict"], report["outputs"][0]["tensor"]) == ("agrees", "logits")
    plant(ops.Tanh, lambda y: y * 1.01)
    assert verify(line, status=1)["node"]["name"] == "pooler.dense"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"), num_hidden_layers=1)
    write_gguf(folder, folder / "model.gguf", "Q8_0")
    return folder


def test_a_language_model(verify, plant, llama):
    report = verify(f"{llama}/model.gguf")
    assert report["verdict"] != "diverges"
    assert (report["shapes"]["tokens"], report["compared"] > 8) == ([20], True)
    plant(ops.Sin, lambda y: y * 1.1)
    assert verify(f"{llama} --signature decoder", status=1)["node"]["name"] == "blk.0.attention"


def test_bench_times_a_step_alone(plait, llama):
    printed = plait(f"bench {llama}/model.gguf --task none --shape tokens=4")
    assert "results are not checked" in printed.err
    assert "unchecked" in printed.out
    assert printed.out.splitlines()[-1].split()[0] == "plait"
    named = f"bench {llama}/model.gguf --task none --against torch"
    assert "leave out --against" in plait.error(named)


def errors_of(plait, line):
    report = json.loads(plait(f"bench {line} --json").out)
    return {name: row["error"] for name, row in report["engines"].items()}


@pytest.mark.long
def test_bench_compares_an_exported_program_with_pytorch(plait):
    save_program()
    errors = errors_of(plait, "model.pt2 --shape x=3,5")
    assert errors == {"plait": pytest.approx(0, abs=1e-5), "torch": 0}


@pytest.mark.long
@pytest.mark.parametrize("flags", ["", "--signature first_token --precision int8"])
def test_bench_compares_safetensors_with_transformers(plait, flags):
    np.savez("feeds.npz", **tiny.feeds_for(tiny.saved(Path("bert"))))
    errors = errors_of(plait, f"bert --inputs feeds.npz {flags}")
    assert errors == {"plait": pytest.approx(0, abs=0.05 if flags else 1e-5), "transformers": 0}


@pytest.mark.long
def test_bench_needs_no_pytorch_for_safetensors(plait, monkeypatch):
    tiny.saved(Path("bert"), num_hidden_layers=1)
    monkeypatch.setattr(engines, "installed_peers", tuple)
    printed = plait("bench bert --shape input_ids=1,5 --json")
    assert "pip install torch transformers" in printed.err
    assert json.loads(printed.out)["engines"]["plait"]["error"] is None
