"""`plait.litert`, call by call against LiteRT."""

import inspect

import numpy as np
import pytest
from ai_edge_litert import interpreter as real

import plait
from plait import litert
from plait.compiler import pipeline
from tests.frontends.tflite.cases import floats
from tests.frontends.tflite.files import TANH, Graph, options
from tests.frontends.tflite.test_importer import sparse_weights
from tests.litert.twins import Twins, assert_same, error_of
from tests.tflite_models import FIRST, counter, unary

pytestmark = pytest.mark.usefixtures("each_text_compiled_once")

X, BIAS, SHIFTED, Y, AXES, TOTAL, PLACES, UNUSED = range(8)


def network(shape=(-1, 3)):
    """Its outputs are of the input's shape, of none, and of one that data decides."""
    g = Graph()
    x = g.input(shape, name="x")
    shifted = g.apply("ADD", [x, g.constant([1.0, 2.0, 3.0])], options("Add"), shape=shape)
    y = g.apply("NEG", [shifted], shape=shape)
    total = g.apply("SUM", [y, g.constant([0, 1])], options("Reducer"))
    places = g.apply("WHERE", [x], dtype=np.int64, shape=(-1, 2))
    g.tensor((2,))
    g.output(y, total, places).signature("main", {"in": x}, {"y": y, "sum": total, "at": places})
    return g.content()


def rnn():
    g = Graph()
    weights = [g.constant(floats(*shape)) for shape in [(4, 3), (4, 4), (4,)]]
    state, x = g.tensor((1, 4), variable=True), g.input((1, 3))
    fused = options("RNN", fused_activation_function=TANH)
    return g.output(g.apply("RNN", [x, *weights, state], fused, shape=(1, 4))).content(), state


def allocated(content, **choices):
    (twins := Twins(content, **choices)).allocate_tensors()
    return twins


@pytest.fixture
def compilations(monkeypatch):
    right, modules = pipeline.compile_module, []
    monkeypatch.setattr(pipeline, "compile_module", lambda m, o: modules.append(m) or right(m, o))
    return modules


@pytest.mark.parametrize("name", litert.interpreter.__all__)
def test_it_has_all_public_names_and_parameters(name):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(each.name, str(each.default)) for each in found]

    ours, theirs = getattr(litert, name), getattr(real, name)
    if name == "OpResolverType":
        assert {x.name: x.value for x in ours} == {x.name: x.value for x in theirs}
        return
    assert parameters(ours) == parameters(theirs)
    for key, member in vars(theirs).items():
        if not key.startswith("_") and callable(member):
            assert parameters(getattr(ours, key)) == parameters(member)


def test_a_whole_session():
    twins = Twins(network())
    for _ in range(2):
        assert len(twins.compare_tensor_details()) == 8
        twins.get_input_details(), twins.get_output_details(), twins._get_ops_details()
        twins.get_signature_list(), twins._get_full_signature_list(), twins.num_subgraphs()
        twins.get_tensor(BIAS), twins.reset_all_variables(), twins.allocate_tensors()
    for rows in (1, 5, 2):
        twins.resize_tensor_input(X, [rows, 3], strict=True)
        assert twins.get_output_details()[0]["shape"][0] != rows or rows == 1
        twins.allocate_tensors()
        assert twins.get_output_details()[0]["shape"][0] == rows
        twins.compare_tensor_details()
        y, total, places = twins.run(x := np.maximum(floats(rows, 3), 0))
        assert_same([y, total], [-(x + np.float32([1, 2, 3])), y.sum()])
        assert len(places) == np.count_nonzero(x)


def test_details_are_the_files_own():
    g = Graph()
    x = g.input((1,), np.float32, (0.5, 3))
    g.tensor((2, 2), np.int8, ([0.5, 0.25], [0, 1], 1), name="twice")
    g.tensor((2,), np.uint8, (0, 0), name="twice")
    for element in ("int4", "string", "float16", "bool", "complex64", "variant", "resource"):
        g.tensor((-1, 2), element)
    g.table.tensors[-1].name = None
    assert len(Twins(g.output(x).content()).compare_tensor_details()) == 10
    assert Twins(sparse_weights()).compare_tensor_details()[0]["sparsity_parameters"]
    Twins(counter()).compare_tensor_details(1)


def test_details_can_be_asked_for_again_and_again():
    interpreter = litert.Interpreter(model_content=unary(main="NEG"))
    interpreter.get_input_details()[0]["shape"][0] = 7
    assert all(interpreter.get_input_details()[0]["shape"][0] == 1 for _ in range(5000))


def test_values_are_copied_in_and_out():
    twins, x = allocated(network()), floats(1, 3)
    given = x.copy()
    twins.set_tensor(np.int32(X), [given[0]])
    given[:] = 0
    twins.invoke()
    twins.ours.get_tensor(Y)[:] = 0
    assert_same(twins.get_tensor(Y), -(x + np.float32([1, 2, 3])))
    twins.allocate_tensors(), twins.resize_tensor_input(X, (1, 3)), twins.invoke()
    assert_same(twins.get_tensor(X), x)


def test_views():
    def session(interpreter):
        x, y = interpreter.tensor(X), interpreter.tensor(Y)
        for value in (1, 2):
            first, second = x(), x()
            first[0, 0], second[0, 1:] = value, 7
            del first, second
            interpreter.invoke()
            yield y().copy(), interpreter.tensor(TOTAL)()
        held = x()
        interpreter.set_tensor(X, np.float32([[4, 5, 6]]))
        yield held.copy()

    twins = allocated(network())
    assert twins.do(lambda each: list(session(each)))[1][0].tolist() == [[-3, -9, -10]]
    held = [each.tensor(Y)()[0, 1:] for each in (twins.ours, twins.theirs)]
    assert "still in use" in twins.fail(lambda each: each.invoke())
    twins.fail(lambda each: each.allocate_tensors())
    twins.fail(lambda each: each.resize_tensor_input(X, [2, 3]))
    held.clear()
    twins.invoke()


@pytest.mark.parametrize("shape", [(4, 3), (2, 2, 3), (3, 1)])
def test_fixed_sizes_and_ranks_can_be_resized(shape):
    twins = Twins(network((1, 3)))
    assert "strict" in twins.fail(lambda each: each.resize_tensor_input(X, shape, strict=True))
    twins.resize_tensor_input(X, shape), twins.allocate_tensors()
    twins.run(floats(*shape))


def test_a_size_compiles_once_and_a_restart_not_at_all(compilations):
    for _ in range(2):
        interpreter = litert.Interpreter(model_content=network((1, 3)))
        for rows in (1, 2, 3, 1, 9):
            interpreter.resize_tensor_input(X, (rows, 3)), interpreter.allocate_tensors()
        assert len(compilations) == 2


def test_a_size_that_an_operator_needs_at_load():
    g = Graph()
    twins = Twins(g.output(g.apply("FILL", [g.input((1,), np.int32), g.input(())])).content())
    for sizes in ([2, 3], [2, 1, 2]):
        twins.resize_tensor_input(0, [len(sizes)]), twins.allocate_tensors()
        assert twins.run(np.int32(sizes), np.float32(7))[0].shape == tuple(sizes)


def test_intermediates_are_those_of_the_last_invocation(compilations):
    g = Graph()
    chain = [g.input((1, 3))]
    for name in ["NEG", "EXP", "SQRT", "SIN", "ABS", "COS"]:
        chain.append(g.apply(name, chain[-1:], shape=(1, 3)))
    twins = allocated(g.output(chain[-1]).content(), experimental_preserve_all_tensors=True)
    for _ in range(2):
        twins.run(floats(1, 3))
        twins.set_tensor(chain[0], floats(1, 3))
        for index in chain:
            twins.get_tensor(index)
    assert [len(module.output_names) for module in compilations] == [1, 2, 3, 6]


def test_variable_tensors():
    content, state = rnn()
    twins, x = allocated(content), floats(1, 3)
    first, second = twins.run(x), twins.run(x)
    assert not np.allclose(first, second)
    assert_same([twins.get_tensor(state)], second)
    twins.allocate_tensors()
    assert not np.allclose(twins.run(x), first)
    twins.reset_all_variables()
    assert_same(twins.run(x), first)
    assert_same(twins.run(x), second)
    twins.set_tensor(state, first[0])
    assert_same(twins.run(x), second)
    twins.do(lambda each: each.tensor(state)().fill(9))
    twins.reset_all_variables()
    assert_same(twins.run(x), first)


def test_resources_outlast_a_reset_a_resize_and_a_failure():
    twins, index = allocated(counter()), np.int32([[0]])
    twins.run(index), twins.reset_all_variables()
    twins.resize_tensor_input(0, [2, 1]), twins.resize_tensor_input(0, [1, 1])
    twins.allocate_tensors(), twins.set_tensor(0, index + 9)
    assert "out of range" in twins.fail(lambda each: each.invoke())
    assert twins.run(index)[0] == FIRST + 2


def test_signatures_share_their_variables():
    main = Graph()
    reader, setup = Graph(main), Graph(main)

    def handle(g):
        if g is not setup:
            g.operator("CALL_ONCE", [], [], options("CallOnce", init_subgraph_index=setup.number))
        return g.apply("VAR_HANDLE", [], options("VarHandle", shared_name="v"), "resource")

    setup.operator("ASSIGN_VARIABLE", [handle(setup), setup.constant([5.0])], [])
    main.operator("ASSIGN_VARIABLE", [handle(main), x := main.input((1,))], [])
    main.output(y := main.apply("NEG", [x], shape=(1,))).signature("set", {"x": x}, {"y": y})
    value = reader.apply("READ_VARIABLE", [handle(reader)], shape=(1,))
    reader.output(value).signature("get", {}, {"value": value})

    def session(interpreter):
        store, fetch = map(interpreter.get_signature_runner, ["set", "get"])
        return [fetch(), store(x=np.float32([8])), fetch()]

    before, _, after = Twins(main.content()).do(session)
    assert (before["value"], after["value"]) == (5, 8)


def test_signature_runners():
    twins = Twins(network())
    for x in (floats(2, 3), floats(4, 3)):
        assert twins.do(lambda each, x=x: each.get_signature_runner()(**{"in": x}))["y"].size
        twins.do(lambda each: each.get_signature_runner("main").get_input_details())
        twins.do(lambda each: each.get_signature_runner("main").get_output_details())
    for feeds in ({}, {"x": x}, {"in": x.astype(float)}, {"in": floats(2, 4)}):
        twins.fail(lambda each, feeds=feeds: each.get_signature_runner()(**feeds))

    twins, x = Twins(unary(negate="NEG", magnitude="ABS")), floats(1, 4)
    assert_same(twins.do(lambda each: each.get_signature_runner("magnitude")(x=x)), {"y": abs(x)})
    assert_same(twins.get_tensor(1, subgraph_index=1), abs(x))
    assert "['negate', 'magnitude']" in twins.fail(lambda each: each.get_signature_runner())
    twins.allocate_tensors()
    assert_same(twins.run(x), [-x])


MISTAKES = [
    ("get_tensor", (99,), "no tensor 99"),
    ("get_tensor", (-1,), "no tensor -1"),
    ("get_tensor", (1.0,), "integer"),
    ("get_tensor", (X, 1), "no subgraph 1"),
    ("get_tensor", (UNUSED,), "do not depend on it"),
    ("get_tensor", (PLACES,), "until invoke()"),
    ("get_tensor_details", (1,), "no subgraph 1"),
    ("set_tensor", (X, np.ones((1, 3))), "found float64[1, 3]"),
    ("set_tensor", (X, np.ones(3, np.float32)), "expected float32[1, 3]"),
    ("set_tensor", (X, np.ones((2, 3), np.float32)), "found float32[2, 3]"),
    ("set_tensor", (X, None), "found object"),
    ("resize_tensor_input", (99, [1]), "no tensor 99"),
    ("resize_tensor_input", (X, [[1, 3]]), "a list of sizes"),
    ("resize_tensor_input", (X, [-1, 3]), "negative"),
    ("resize_tensor_input", (BIAS, [4]), "a constant"),
    ("get_signature_runner", ("other",), "['main']"),
]


def test_mistakes_raise_the_same_types():
    twins = allocated(network())
    for method, arguments, message in MISTAKES:
        assert message in twins.fail(lambda each, m=method, a=arguments: getattr(each, m)(*a))
    twins.allocate_tensors()
    twins.run(floats(1, 3))
    with pytest.raises(ValueError, match="constant"):  # LiteRT would write into the model's bytes.
        twins.ours.set_tensor(BIAS, floats(3))
    assert not twins.ours.tensor(BIAS)().flags.writeable


def test_tensors_must_be_allocated():
    twins = Twins(network())
    for rows in (1, 2):
        twins.resize_tensor_input(X, [rows, 3])
        assert "allocate_tensors()" in twins.fail(lambda each: each.invoke())
        twins.fail(lambda each: each.get_tensor(X))
        twins.fail(lambda each: each.tensor(X)())
        twins.fail(lambda each, rows=rows: each.set_tensor(X, floats(rows, 3)))
        twins.allocate_tensors()
    twins.resize_tensor_input(X, [2, 4])
    assert "cannot broadcast 4 with 3" in twins.fail(lambda each: each.allocate_tensors())
    twins.resize_tensor_input(X, [2, 3]), twins.allocate_tensors(), twins.run(floats(2, 3))


def test_an_unknown_operator_fails_at_allocation():
    g = Graph()
    twins = Twins(g.output(g.apply("Mine", [g.input((1,))], b"")).content())
    assert "Mine (custom)" in twins.fail(lambda each: each.allocate_tensors())
    with pytest.warns(UserWarning, match="ignores custom_op_registerers"):
        litert.InterpreterWithCustomOps(["Register"], model_content=network())


def test_sizes_beyond_the_memory_limit_are_refused(monkeypatch):
    interpreter = litert.Interpreter(model_content=network())
    interpreter.resize_tensor_input(X, [2**31 - 1, 3])
    monkeypatch.setenv("PLAIT_MEMORY_GB", "1")
    with pytest.raises(RuntimeError, match="PLAIT_MEMORY_GB"):
        interpreter.allocate_tensors()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"model_path": "absent.tflite"},
        {"model_path": 3},
        {"model_path": "a.tflite", "model_content": network()},
        {"model_content": b"not a model at all"},
        {"model_content": network()[:100]},
        {"model_content": "text"},
        {"model_content": network(), "num_threads": 0},
        {"model_content": network(), "num_threads": 1.0},
        {"model_content": network(), "experimental_op_resolver_type": 1},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_bad_models_and_options(arguments):
    ours, theirs = (error_of(lambda x: x.Interpreter(**arguments), x) for x in (litert, real))
    assert isinstance(ours, type(theirs))


def test_a_file_is_read_once(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(unary(main="NEG"))
    interpreter = litert.Interpreter(path, num_threads=1)
    path.write_bytes(unary(main="ABS"))
    x = np.ones((1, 4), np.float32)
    assert_same(interpreter.get_signature_runner()(x=x), {"y": -x})
    assert_same(litert.Interpreter(str(path)).get_signature_runner()(x=x), {"y": x})


def test_delegates_fail_as_without_their_library_or_their_device():
    error = error_of(litert.load_delegate, "libedgetpu.so.1")
    assert all(isinstance(error, kind) for kind in (OSError, ValueError, plait.UnsupportedError))
    assert "libedgetpu.so.1" in str(error)
    with pytest.raises(ValueError, match="takes no delegates"):
        litert.Interpreter(model_content=network(), experimental_delegates=[object()])
    litert.Interpreter(model_content=network(), experimental_delegates=[])
