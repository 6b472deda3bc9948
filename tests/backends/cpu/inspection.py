"""What the CPU backend makes of a model, short of running it."""

from plait import passes
from plait.backends.cpu import CpuBackend
from plait.formats.onnx import import_model
from plait.options import Options
from tests.models import model


def schedule(text, **tensors):
    graph = passes.simplified(import_model(model(text, **tensors)).graph)
    graph = passes.with_norms_absorbed(passes.with_composites(graph))
    return CpuBackend(Options(threads=2)).prepare(graph)


def kernels(text, **tensors):
    return [step.routine.kernel.__name__ for step in schedule(text, **tensors).steps]
