import numpy as np
import pytest
from flatbuffers import flexbuffers

import plait
from plait.frontends.tflite.importer import import_model
from tests.frontends.tflite.agreement import assert_agrees
from tests.frontends.tflite.cases import fed, floats
from tests.frontends.tflite.files import Graph, load, options


def handle(g, name="total"):
    table = options("VarHandle", container="", shared_name=name)
    return g.apply("VAR_HANDLE", [], table, "resource")


def add_to(g, variable, x):
    total = g.apply("ADD", [g.apply("READ_VARIABLE", [variable], shape=(3,)), x], shape=(3,))
    g.operator("ASSIGN_VARIABLE", [variable, total], [])
    return total


def initialised():
    """A graph whose variable starts as [2, 4, 6], which its initialiser computes."""
    g = Graph()
    start = Graph(g)
    first = start.apply("MUL", [start.constant([1.0, 2.0, 3.0]), start.constant(2.0)])
    start.operator("ASSIGN_VARIABLE", [handle(start), first], [])
    g.operator("CALL_ONCE", [], [], options("CallOnce", init_subgraph_index=start.number))
    return g


def counted(g, count, values, types, step):
    """`values = step(body, counter, *values)`, `count` times. `types` are shapes and dtypes."""
    types = [((), np.int32), ((), np.int32), *types]
    condition, body = Graph(g), Graph(g)
    i, n, *_ = [condition.input(*each) for each in types]
    condition.output(condition.apply("LESS", [i, n], dtype=np.bool_))
    i, n, *rest = [body.input(*each) for each in types]
    body.output(body.apply("ADD", [i, body.constant(1)], dtype=np.int32), n, *step(body, i, *rest))
    table = options("While", cond_subgraph_index=condition.number, body_subgraph_index=body.number)
    results = [g.tensor(*each) for each in types]
    return g.operator("WHILE", [g.constant(0), count, *values], results, table)[2:]


def if_options(then, otherwise):
    return options("If", then_subgraph_index=then.number, else_subgraph_index=otherwise.number)


def test_a_loop_runs_as_often_as_its_condition_says():
    def step(body, i, x, rows):
        begin = body.apply(
            "PACK", [i, body.constant(0)], options("Pack", values_count=2), np.int32, shape=(2,)
        )
        row = body.apply("SLICE", [rows, begin, body.constant([1, -1])])
        return body.apply("TANH", [body.apply("ADD", [x, row])], shape=(1, 3)), rows

    g, types = Graph(), [((1, 3), np.float32), ((4, 3), np.float32)]
    count, x = g.input((), np.int32), g.input((1, 3))
    g.output(counted(g, count, [x, g.constant(floats(4, 3))], types, step)[0])
    assert_agrees(g.content(), *([fed(n), floats(1, 3)] for n in (3, 0, 4)))


def test_a_loop_may_grow_what_it_carries():
    def step(body, _, x):
        return [body.apply("CONCATENATION", [x, x], options("Concatenation"), shape=(-1,))]

    g = Graph()
    g.output(*counted(g, g.input((), np.int32), [g.input((2,))], [((-1,), np.float32)], step))
    assert_agrees(g.content(), *([fed(n), floats(2)] for n in (3, 1)))


def test_a_variable_lasts_between_calls_until_it_is_reset():
    g = initialised()
    content = g.output(add_to(g, handle(g), g.input((3,)))).content()
    assert_agrees(content, *([floats(3)] for _ in range(3)))
    with load(content) as model:
        model(floats(3))
        model.reset()
        assert model(np.ones(3, np.float32)).tolist() == [3, 5, 7]


def test_a_variable_that_is_only_read_is_no_state():
    g = initialised()
    g.output(g.apply("ADD", [g.apply("READ_VARIABLE", [handle(g)], shape=(3,)), g.input((3,))]))
    assert import_model(g.content()).state == ()
    assert_agrees(g.content(), [floats(3)])


def test_state_passes_through_a_loop():
    def step(body, _, x):
        add_to(body, handle(body), x)
        return [body.apply("NEG", [x], shape=(3,))]

    g = initialised()
    counted(g, g.input((), np.int32), [g.input((3,))], [((3,), np.float32)], step)
    g.output(g.apply("READ_VARIABLE", [handle(g)], shape=(3,)))
    assert_agrees(g.content(), *([fed(n), floats(3)] for n in (3, 0, 1)))


def test_only_the_branch_that_is_taken_changes_state():
    g = initialised()
    then, otherwise = Graph(g), Graph(g)
    then.output(add_to(then, handle(then), then.input((3,))))
    otherwise.output(otherwise.apply("NEG", [otherwise.input((3,))], shape=(3,)))
    inputs = [g.input((1,), np.bool_), g.input((3,))]
    g.output(g.apply("IF", inputs, if_options(then, otherwise), shape=(3,)))
    assert_agrees(g.content(), *([fed([n], np.bool_), floats(3)] for n in (1, 0, 1)))


def test_a_composite_is_its_decomposition():
    g = Graph()
    inner = Graph(g)
    inner.output(inner.apply("SUB", [inner.input((3,)), inner.input((3,))], shape=(3,)))
    table = options("StableHLOComposite", name="a.b", decomposition_subgraph_index=inner.number)
    table.compositeAttributes = list(flexbuffers.Dumps({}))
    g.output(g.apply("STABLEHLO_COMPOSITE", [g.input((3,)), g.input((3,))], table, shape=(3,)))
    assert_agrees(g.content(), [floats(3), floats(3)])


def test_reading_a_variable_that_nothing_set_is_refused():
    g = Graph()
    g.output(add_to(g, handle(g), g.input((3,))))
    with pytest.raises(plait.UnsupportedError, match="neither CALL_ONCE nor this call"):
        import_model(g.content())


def test_a_variable_keeps_its_shape():
    g = initialised()
    g.operator("ASSIGN_VARIABLE", [handle(g), x := g.input((4,))], [])
    with pytest.raises(plait.UnsupportedError, match=r"from float32\[3\] to float32\[4\]"):
        import_model(g.output(x).content())


def test_a_subgraph_that_runs_itself_is_refused():
    g = Graph()
    g.output(g.apply("IF", [g.input((), np.bool_)], if_options(g, g)))
    with pytest.raises(plait.ModelError, match="runs itself"):
        import_model(g.content())


@pytest.mark.parametrize(("depth", "message"), [(20, "limit is 200,000"), (25, "nest more than")])
def test_subgraphs_that_unfold_too_far_are_refused(depth, message):
    g = outer = Graph()
    for _ in range(depth):
        inner = Graph(g)
        outer.output(outer.apply("IF", [outer.input((), np.bool_)], if_options(inner, inner)))
        outer = inner
    with pytest.raises(plait.UnsupportedError, match=message):
        import_model(g.content())
