"""Small TFLite files, for the tests of what lies between the importer and the user."""

import numpy as np

from tests.frontends.tflite.files import Graph, options

FIRST = 100


def counter():
    """It adds `index + 1` to a total that starts at FIRST, and gives that.

    An index above 7 fails, but only once the model is running.
    """
    main = Graph()
    setup = Graph(main)

    def handle(graph):
        named = options("VarHandle", shared_name="total", container="")
        return graph.apply("VAR_HANDLE", [], named, "resource")

    first = setup.constant(np.full((1, 1), FIRST, np.float32))
    setup.operator("ASSIGN_VARIABLE", [handle(setup), first], [])
    index = main.input((1, 1), np.int32, name="index")
    main.operator("CALL_ONCE", [], [], options("CallOnce", init_subgraph_index=setup.number))
    variable = handle(main)
    before = main.apply("READ_VARIABLE", [variable], shape=(1, 1))
    steps = main.constant(np.arange(1, 9, dtype=np.float32))
    step = main.tensor((1, 1), name="step")
    main.operator("GATHER", [steps, index], [step], options("Gather"))
    total = main.tensor((1, 1), name="total")
    main.operator("ADD", [before, step], [total], options("Add"))
    main.operator("ASSIGN_VARIABLE", [variable, total], [])
    return main.output(total).content()


def flattener(shape, dtype, quantised=None):
    """Its output `y` is its input `x`, as one row."""
    graph, flat = Graph(), (1, int(np.prod(shape)))
    x = graph.input(shape, dtype, quantised, "x")
    y = graph.tensor(flat, dtype, quantised, "y")
    graph.operator("RESHAPE", [x, graph.constant(flat)], [y])
    return graph.output(y).content()


def unary(**signatures):
    """Each signature applies an operator to `x`, for `y`. Its tensors have other names."""
    main = None
    for key, operator in signatures.items():
        graph = Graph(main)
        main = main or graph
        x = graph.input((1, 4))
        y = graph.apply(operator, [x], shape=(1, 4))
        graph.output(y).signature(key, {"x": x}, {"y": y})
    return main.content()
