import numpy as np
import onnx
import pytest

from plait import BackendError
from plait.cli.messages import as_flags
from plait.compiler import pipeline
from plait.tools.bench import engines
from plait.tools.bench.worker import Worker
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

    monkeypatch.setattr(pipeline, "compile_module", compile_module)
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


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        (f"{COMMANDS[0]} --output=z.npz", "--output"),
        (f"{COMMANDS[0]} --pool mean --pool cls", "--pool"),
        (f"{COMMANDS[0]} --ray --ray auto", "--ray"),
        *[
            (f"{name} model.onnx --backends cpu --backends reference", "--backends")
            for name in ("bench", "explain", "profile", "verify", "compile")
        ],
        ("cache info --cache-dir a --cache-dir b", "--cache-dir"),
    ],
)
def test_a_second_value_does_not_replace_the_first(plait, command, flag):
    assert f"{flag} takes one value, but was given" in plait(command, status=2).err


def test_a_flag_may_say_the_same_twice(plait):
    plait(f"{COMMANDS[0]} -o y.npz --overwrite --overwrite")
    axes = "--batch-axes x=0 --batch-axes x=none"
    assert "gives 'x' two different axes" in plait.error(f"{COMMANDS[0]} {axes}")


def test_arguments_become_flags_except_in_the_users_own_text():
    message = "the model's 'a `b=`.csv' needs `max_length=`, or `delimiter=';'`"
    assert as_flags(message) == "the model's 'a `b=`.csv' needs --max-length, or --delimiter ';'"
