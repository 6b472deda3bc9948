"""Small ONNX models from a line of text, and the means to judge their results.

The text has Python's syntax, as in `y = Softmax(x @ W * 0.5, axis=1)`. A call is a node, and its
keywords are attributes. Literals are float32 or int64 constants, and `None` omits an input. The
names that start with `y` are the outputs. A node is named after its first result. ONNX Runtime's
own operators are written as in `microsoft.Gelu(x)`, and those of version 3 of `ai.onnx.ml` as in
`ml3.Scaler(x)`.
"""

import ast
import textwrap
from itertools import count

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

INFIX = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.MatMult: "MatMul"}
LITERALS = {
    "inf": np.inf,
    "nan": np.nan,
    "array": np.array,
    **dict(onnx.TensorProto.DataType.items()),
}
TOLERANCES = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-12}
AWKWARD_NAME = 'awkward\x1b[2J\x9b\u202e[/bold]"{0}%s\r\n; )'


def model(text, opset=21, **tensors):
    """Arrays among `tensors` are weights. The others are inputs, such as `"float32[batch, 3]"`."""
    graph = helper.make_graph([], "test", [], [])
    numbers, versions = count(), {"": opset}

    def weight(name, array):
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def emit(tree, names=None):
        domain = None
        match tree:
            case ast.Name(name) if name not in LITERALS:
                return name
            case ast.Constant(None):
                return ""
            case ast.BinOp(left, operator, right):
                op_type, operands, keywords = INFIX[type(operator)], [left, right], []
            case ast.Call(ast.Name(op_type), operands, keywords) if op_type != "array":
                pass
            case ast.Call(ast.Attribute(ast.Name("microsoft"), op_type), operands, keywords):
                domain = "com.microsoft"
            case ast.Call(ast.Attribute(ast.Name(prefix), op_type), operands, keywords):
                domain, versions["ai.onnx.ml"] = "ai.onnx.ml", int(prefix.removeprefix("ml"))
            case _:
                array = np.asarray(_literal(tree))
                if array.dtype == np.float64 and not isinstance(tree, ast.Call):
                    array = array.astype(np.float32 if array.size else np.int64)
                return weight(f"c{next(numbers)}", array)
        inputs = [emit(operand) for operand in operands]
        names = names or [f"t{next(numbers)}"]
        attributes = {keyword.arg: _attribute(keyword.value) for keyword in keywords}
        node = helper.make_node(op_type, inputs, names, names[0], domain=domain, **attributes)
        graph.node.append(node)
        return names[0]

    for name, tensor in tensors.items():
        if isinstance(tensor, str):
            graph.input.append(_declared(name, tensor))
        else:
            weight(name, tensor)
    for statement in ast.parse(textwrap.dedent(text)).body:
        (target,) = statement.targets
        names = [name.id for name in getattr(target, "elts", [target])]
        emit(statement.value, names)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name[0] == "y")
    versions = {node.domain: 1 for node in graph.node} | versions
    imports = [helper.make_opsetid(*pair) for pair in sorted(versions.items())]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


def _literal(tree):
    return eval(ast.unparse(tree), dict(LITERALS))


def _attribute(tree):
    value = _literal(tree)
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value


def _declared(name, text):
    dtype, _, sizes = text.rstrip("]").partition("[")
    shape = [int(n) if n.lstrip("-").isdigit() else n for n in sizes.replace(",", " ").split()]
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)


def noise(*shape, dtype="float32", seed=0):
    """Numbers that depend on the arguments alone."""
    rng = np.random.default_rng([seed, *shape])
    kind = np.dtype(dtype).kind
    if kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    low, high = {"b": (0, 2), "u": (0, 20), "i": (-9, 10)}[kind]
    return np.asarray(rng.integers(low, high, shape)).astype(dtype)


def run_onnxruntime(source, feeds):
    """ONNX Runtime's results, with each node run as it is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    content = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def assert_agree(found, expected):
    """Types and shapes are equal, and so are all elements but finite floats, which are close."""
    for result, wanted in zip(found, map(np.asarray, expected), strict=True):
        assert isinstance(result, np.ndarray)
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if tolerance := TOLERANCES.get(wanted.dtype.name):
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(result, wanted)


def awkwardly_named():
    """`-abs(x)`, in which every name would mean something to a terminal, to LLVM or to Python."""
    source = model("a = Abs(x); y = Neg(a)", x="float32[n, m]")
    graph = source.graph
    for node in graph.node:
        node.name += AWKWARD_NAME
        node.input[0] += AWKWARD_NAME
        node.output[0] += AWKWARD_NAME
    for info in (*graph.input, *graph.output):
        info.name += AWKWARD_NAME
        for size in info.type.tensor_type.shape.dim:
            size.dim_param += AWKWARD_NAME
    return source
