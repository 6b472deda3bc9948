import numpy as np
import onnx
import pytest

from plait import BackendError, compiler
from plait.cli.comparison import engines
from plait.cli.comparison.worker import Worker
from tests.models import model, noise

COMMANDS = ["run model.onnx x.npy -o y.npz", "bench model.onnx --against onnxruntime"]


@pytest.fixture(autouse=True)
def files(plait):
    onnx.save(model("y = Neg(x)", x="float32[3]"), "model.onnx")
    np.save("x.npy", noise(3))


@pytest.mark.parametrize("command", COMMANDS)
def test_options_reach_the_compiler(plait, monkeypatch, command):
    seen = []

    def compile_module(module, options):
        seen.append(options)
        raise BackendError("far enough")

    monkeypatch.setattr(compiler, "compile_module", compile_module)
    monkeypatch.setattr(Worker, "load", lambda worker, job: engines.start(worker.name, job))
    pins = "--pin /a/b=1,c=reference --pin Neg=cpu"
    plait.error(f"{command} {pins} --placement measured --executor dataflow --threads 3")
    (options,) = seen
    assert options.pin == {"/a/b=1,c": "reference", "Neg": "cpu"}
    assert (options.placement, options.executor, options.threads) == ("measured", "dataflow", 3)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pin Neg", "expected a pin like"),
        ("--pin Neg=", "expected a pin like"),
        ("--pin Neg=cpu --pin Neg=reference", "to both 'cpu' and 'reference'"),
        ("--placement best", "placement must be one of"),
        ("--executor eager", "executor must be one of"),
    ],
)
def test_refusals(plait, command, flags, message):
    assert message in plait.error(f"{command} {flags}")
