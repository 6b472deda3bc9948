"""Traces a function of tensors to an ATen graph, and compiles that whole."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._pytree import tree_leaves

from plait.compiler.pipeline import compile_module
from plait.frontends.torch.scope import AtenScope, decompositions
from plait.frontends.torch.sizes import Symbols
from plait.frontends.torch.tensors import array_of, tensor_of
from plait.ir import Module, Value, dims
from plait.ops import Builder
from plait.support.options import Options

DECOMPOSITIONS = decompositions()


def traced(function, inputs, symbolic=()):
    """Axes whose size is among the `symbolic` ones get symbols."""
    mode = FakeTensorMode(shape_env=ShapeEnv())

    def fake(x):
        kinds = [DimDynamic.DUCK if size in symbolic else DimDynamic.STATIC for size in x.shape]
        return mode.from_tensor(x, symbolic_context=StatelessSymbolicContext(kinds))

    functional = dispatch_functionalize(
        lambda *xs: tree_leaves(function(*xs)), FunctionalTensorMode()
    )
    graph = make_fx(functional, DECOMPOSITIONS, "symbolic")(*map(fake, inputs))
    graph.graph.eliminate_dead_code()
    return graph


def exported(function, inputs):
    """Unlike a trace, it keeps the composite operators that have a lowering."""
    module = type("Case", (torch.nn.Module,), {"forward": lambda _, *xs: function(*xs)})()
    program = torch.export.export(module, tuple(inputs))
    return program.run_decompositions(DECOMPOSITIONS).graph_module


def imported(graph):
    examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    sizes = [size for x in examples for size in x.shape if isinstance(size, torch.SymInt)]
    names = {symbol.name for size in sizes for symbol in size.node.expr.free_symbols}
    b, symbols = Builder(), Symbols({name: dims.symbol(name) for name in names})
    inputs = [Value(symbols.type_of(x), name=f"x{i}") for i, x in enumerate(examples)]
    results = tree_leaves(AtenScope(b, symbols).run(graph, inputs))
    return Module(b.graph(inputs, results), tuple(f"y{i}" for i in range(len(results))))


def compiled(graph, backend="reference"):
    options = Options(backends=(backend,), strict=True, threads=1)
    program = compile_module(imported(graph), options).program

    def run(*inputs):
        return list(
            map(tensor_of, program.run({f"x{i}": array_of(x) for i, x in enumerate(inputs)}))
        )

    return run
