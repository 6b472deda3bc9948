"""Builds small .tflite files, and runs them under LiteRT's reference kernels and under Plait."""

import re
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import plait

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


class Quantised(NamedTuple):
    """One scale and zero point, or one of each for every position along `axis`."""

    scale: object
    zero_point: object = 0
    axis: int = 0


def options(table, **fields):
    """`options("Conv2D", stride_w=1)` is a Conv2DOptions table, with the schema's field names."""
    made = getattr(schema, f"{table}OptionsT")()
    for name, value in fields.items():
        camel = re.sub("_(.)", lambda match: match[1].upper(), name)
        assert hasattr(made, camel), f"{table}Options has no {name}"
        setattr(made, camel, value)
    return made


class Graph:
    """A subgraph. Tensors go by their numbers. A type is a dtype, or a name such as "int4"."""

    def __init__(self, parent=None):
        self.model = parent.model if parent else schema.ModelT()
        if not parent:
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.subgraphs, self.model.operatorCodes, self.model.signatureDefs = [], [], []
        self.number, self.table = len(self.model.subgraphs), schema.SubGraphT()
        self.table.tensors, self.table.operators = [], []
        self.table.inputs, self.table.outputs = [], []
        self.model.subgraphs.append(self.table)

    def tensor(self, shape=(), dtype=np.float32, quantised=None, name=None, variable=False):
        """A size of -1 is dynamic. LiteRT works out the shapes of most operators' results."""
        tensor, number = schema.TensorT(), len(self.table.tensors)
        tensor.name, tensor.isVariable = name or f"t{number}", variable
        element = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        tensor.type = getattr(schema.TensorType, element.upper())
        tensor.shape = [1 if size < 0 else size for size in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        if quantised:
            scale, zero_point, axis = Quantised(*quantised)
            tensor.quantization = parameters = schema.QuantizationParametersT()
            parameters.scale = np.ravel(scale).astype(np.float32)
            parameters.zeroPoint = np.resize(zero_point, np.size(scale)).astype(np.int64)
            parameters.quantizedDimension = axis
        self.table.tensors.append(tensor)
        return number

    def input(self, shape, dtype=np.float32, quantised=None, name=None):
        self.table.inputs.append(self.tensor(shape, dtype, quantised, name))
        return self.table.inputs[-1]

    def constant(self, data, quantised=None, dtype=None, shape=None):
        """Python's numbers become int32 and float32. `dtype` and `shape` describe packed data."""
        if not isinstance(data, np.ndarray | np.generic):
            data = np.asarray(data)
            data = data.astype({"i": np.int32, "f": np.float32}.get(data.dtype.kind, data.dtype))
        number = self.tensor(data.shape if shape is None else shape, dtype or data.dtype, quantised)
        self.table.tensors[number].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer := schema.BufferT())
        buffer.data = np.frombuffer(data.tobytes(), np.uint8)
        return number

    def operator(self, type_, inputs, outputs, options=None, intermediates=None, version=1):
        """None is an absent input. `options` is a table, or the bytes of a custom operator's."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, type_, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), version
        code.customCode = None if hasattr(schema.BuiltinOperator, type_) else type_
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs = [-1 if number is None else number for number in inputs]
        operator.outputs, operator.intermediates = list(outputs), intermediates
        table = type(options).__name__[:-1]
        if isinstance(options, bytes):
            operator.customOptions = np.frombuffer(options, np.uint8)
        elif hasattr(schema.BuiltinOptions, table):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = options
        elif options:
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, table)
            operator.builtinOptions2 = options
        self.model.operatorCodes.append(code)
        self.table.operators.append(operator)
        return operator.outputs

    def apply(self, type_, inputs, options=None, dtype=np.float32, quantised=None, shape=()):
        """An operator with one new result."""
        return self.operator(type_, inputs, [self.tensor(shape, dtype, quantised)], options)[0]

    def output(self, *tensors):
        self.table.outputs += tensors
        return self

    def signature(self, key, inputs, outputs):
        def named(tensors):
            return [schema.TensorMapT(name, number) for name, number in tensors.items()]

        made = schema.SignatureDefT(named(inputs), named(outputs), key, self.number)
        self.model.signatureDefs.append(made)

    def content(self):
        """The whole file."""
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


class Reference:
    """LiteRT's reference kernels. It keeps its state between calls."""

    def __init__(self, content, resolver=OpResolverType.BUILTIN_REF, **choices):
        self.interpreter = Interpreter(
            model_content=content, experimental_op_resolver_type=resolver, **choices
        )
        self._allocated = False

    def __call__(self, *inputs):
        """Inputs and outputs are in the order of the first subgraph's."""
        lite = self.interpreter
        pairs = list(zip(lite.get_input_details(), inputs, strict=True))
        for detail, array in pairs:
            if tuple(detail["shape"]) != array.shape:
                lite.resize_tensor_input(detail["index"], array.shape)
                self._allocated = False
        if not self._allocated:
            lite.allocate_tensors()
            self._allocated = True
        for detail, array in pairs:
            lite.set_tensor(detail["index"], array)
        lite.invoke()
        return [lite.get_tensor(detail["index"]) for detail in lite.get_output_details()]


def run_litert(content, *inputs):
    return Reference(content)(*inputs)


def load(content, **choices):
    return plait.load(content, **{"strict": True, "cache_dir": False, **choices})


def outputs_of(model, *inputs):
    feeds = {spec.name: array for spec, array in zip(model.inputs, inputs, strict=True)}
    return list(model.run(feeds).values())


def run_plait(content, *inputs, **choices):
    with load(content, **choices) as model:
        return outputs_of(model, *inputs)
