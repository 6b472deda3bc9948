"""What the CPU backend makes of a model, short of running it."""

from plait.backends import cpu
from plait.backends.cpu import CpuBackend, machine_code
from plait.backends.cpu.dsl import module_text
from plait.backends.cpu.target import TARGETS
from plait.compiler.pipeline import Compiler
from plait.frontends.onnx import import_model
from plait.support.options import Options
from tests.models import model


def schedule(text, precision="f32", **tensors):
    options = Options(threads=2, precision=precision)
    compiler = Compiler([backend := CpuBackend(options)], options)
    graph = import_model(model(text, **tensors)).graph
    return backend.prepare(compiler.optimise(graph, compiler.policy))


def kernels(text, **tensors):
    return [step.routine.kernel.__name__ for step in schedule(text, **tensors).steps]


def assembly(monkeypatch, name, text, **tensors):
    target = TARGETS[name]
    monkeypatch.setattr(cpu, "chosen_target", lambda: target)
    routines = dict.fromkeys(step.routine for step in schedule(text, **tensors).steps)
    codes = {f"{r.kernel.__name__}{i}": r.trace().code for i, r in enumerate(routines)}
    return machine_code.assembly(module_text(codes), target)
