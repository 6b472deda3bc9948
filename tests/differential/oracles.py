"""What a case's results should be, and how far rounding may move them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from plait.compiler.pipeline import compile_module
from plait.frontends import import_model
from plait.support.options import Options
from tests.differential import rounding
from tests.differential.case import HALVES
from tests.differential.rounding import Tolerance
from tests.models import run_onnxruntime

HALF_CODES = {helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in HALVES}


class Reference:
    """The reference backend, with no rewrites. It shares only the importer with the CPU backend."""

    name = "the reference"

    def __init__(self, case):
        self.case, self.source = case, self.model(case)
        options = Options(backends=("reference",))
        self.program = compile_module(import_model(self.source), options, optimise=False).program

    def model(self, case):
        return case.model()

    def run(self, feeds):
        return self.program.run(feeds)

    def tolerances(self, feeds):
        """One for each output, which holds its expected value."""
        return [Tolerance(expected) for expected in self.run(feeds)]

    def error_model(self):
        return rounding.error_beside_outliers if self.case.outlier else rounding.plait_error

    def disturbed_run(self, feeds, seed):
        with rounding.disturbed(seed, self.error_model()):
            return self.run(feeds)


class OnnxRuntime(Reference):
    """Its CPU provider gives the values. The reference only tells how sensitive each one is."""

    name = "ONNX Runtime"

    def tolerances(self, feeds):
        pairs = zip(run_onnxruntime(self.source, feeds), self.run(feeds), strict=True)
        return [Tolerance(*pair) for pair in pairs]

    def error_model(self):
        return rounding.onnxruntime_error


class Float32Twin(Reference):
    """The graph with float32 in place of float16 and bfloat16, to which only a cast rounds."""

    name = "the float32 twin"

    def model(self, case):
        steps = list(case.all_steps())
        parameters = (x for step in steps for region in step.regions for x in region.parameters)
        tensors = *case.inputs, *parameters, *(x for step in steps for x in step.results)
        source = case.model()
        _widen(source.graph, {x.name: x.dtype for x in tensors})
        return source

    def run(self, feeds):
        return super().run({name: _widened(x) for name, x in feeds.items()})

    def tolerances(self, feeds):
        pairs = zip(self.run(feeds), self.case.outputs, strict=True)
        return [Tolerance(y, stored=x.dtype if x.dtype in HALVES else None) for y, x in pairs]


def _widened(array):
    return array.astype(np.float32) if array.dtype.name in HALVES else array


def _widen(graph, dtypes):
    for info in graph.input:
        if info.type.tensor_type.elem_type in HALF_CODES:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in graph.initializer:
        array = _widened(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    nodes = [each for node in graph.node for each in _widened_node(node, dtypes)]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _widened_node(node, dtypes):
    for attribute in node.attribute:
        if attribute.HasField("g"):
            _widen(attribute.g, dtypes)
    target = None
    if node.op_type == "Cast":
        target = HALF_CODES.get(helper.get_node_attr_value(node, "to"))
    if node.op_type == "CastLike":
        target = dtypes[node.input[1]]
    if target not in HALVES:
        return [node]
    x, y = node.input[0], node.output[0]
    if dtypes.get(x) == target:
        return [helper.make_node("Identity", [x], [y])]
    code = helper.np_dtype_to_tensor_dtype(np.dtype(target))
    return [
        helper.make_node("Cast", [x], [f"{y}_rounded"], to=code),
        helper.make_node("Cast", [f"{y}_rounded"], [y], to=TensorProto.FLOAT),
    ]
