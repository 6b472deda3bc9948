import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import plait
from plait.frontends import is_tflite
from plait.frontends.tflite.importer import import_model
from tests.frontends.tflite.agreement import assert_agrees
from tests.frontends.tflite.cases import floats
from tests.frontends.tflite.files import Graph, load, options, run_plait


def two_signatures():
    first = Graph()
    x, y = first.input((-1, 2)), first.input((2,))
    first.output(difference := first.apply("SUB", [x, y]), total := first.apply("ADD", [x, y]))
    first.signature("pair", {"a": y, "b": x}, {"sum": total, "unlike": difference})
    second = Graph(first)
    second.output(result := second.apply("NEG", [z := second.input((1,))]))
    second.signature("negate", {"z": z}, {"minus_z": result})
    return first.content()


def test_a_signature_gives_its_names_in_the_order_of_the_subgraph():
    with load(two_signatures(), signature="pair") as model:
        assert [(spec.name, spec.shape) for spec in model.inputs] == [
            ("b", ("b[0]", 2)),
            ("a", (2,)),
        ]
        results = model.run({"a": np.float32([1, 2]), "b": np.float32([[5, 5]] * 3)})
    assert [(name, x[2].tolist()) for name, x in results.items()] == [
        ("unlike", [4, 3]),
        ("sum", [6, 7]),
    ]
    assert run_plait(two_signatures(), np.float32([2]), signature="negate") == [-2]


def test_an_output_may_have_the_name_of_an_input():
    g = Graph()
    g.output(y := g.apply("NEG", [x := g.input((1,))]))
    g.signature("step", {"cache": x}, {"cache": y})
    assert run_plait(g.content(), np.float32([2])) == [-2]


def test_a_variable_tensor_cannot_be_fed():
    g = Graph()
    g.output(g.apply("NEG", [x := g.input((1,))]))
    g.table.tensors[x].isVariable = True
    with pytest.raises(plait.UnsupportedError, match="also a variable"):
        import_model(g.content())


@pytest.mark.parametrize("signature", [None, "other"])
def test_one_of_several_signatures_must_be_chosen(signature):
    with pytest.raises(plait.InputError, match=r"\['pair', 'negate'\]"):
        import_model(two_signatures(), signature=signature)


def test_the_module_tells_of_scales_nodes_and_pins():
    g = Graph()
    x = g.input((2, 3), np.uint8, (0.5, 9), name="pixels")
    g.operator("RESHAPE", [x, g.constant([6])], [y := g.tensor((6,), np.uint8, (0.5, 9), "flat")])
    module = import_model(g.output(y).content(), pins={"RESHAPE": "reference"})
    assert [(d.scale, d.zero_point) for d in module.declared.values()] == [(0.5, 9)] * 2
    assert module.wiring == ((("flat", "RESHAPE", ""), ("pixels", "t1"), ("flat",)),)
    assert module.graph.nodes[0].sources == (("flat", "RESHAPE", "reference"),)


def with_unknown_operators():
    g = Graph()
    x = g.apply("NEG", [g.input((2,))])
    return g.output(g.apply("LSH_PROJECTION", [g.apply("FlexErf", [g.apply("Mine", [x], b"")])]))


def test_unknown_operators_are_listed_together():
    listing = r"(?s)Mine \(custom\).*FlexErf \(TensorFlow\).*LSH_PROJECTION"
    with pytest.raises(plait.UnsupportedError, match=listing):
        import_model(with_unknown_operators().content())


def test_an_inner_tensor_needs_only_the_operators_before_it():
    assert import_model(with_unknown_operators().content(), ["t1"]).output_names == ("t1",)


@pytest.mark.parametrize(("type_", "count"), [("MATRIX_DIAG", 1), ("PACK", 2)])
def test_quantised_integers_are_never_taken_for_plain_ones(type_, count):
    g = Graph()
    inputs = [g.input((2,), np.int8, (0.5, 3)) for _ in range(count)]
    g.output(g.apply(type_, inputs, None, np.int8, (0.25, 0)))
    with pytest.raises(plait.UnsupportedError, match="quantised"):
        import_model(g.content())


def sparse_weights(dtype=np.float32):
    """A 4 × 6 matrix in blocks of 2 × 3, of which three are stored."""

    def vector(values, kind):
        table = getattr(schema, f"{kind}VectorT")(values)
        return getattr(schema.SparseIndexVector, f"{kind}Vector"), table

    g, level = Graph(), schema.DimensionMetadataT
    stored = g.constant(np.arange(1, 19, dtype=dtype), shape=(4, 6))
    columns = level(1, 0, *vector([0, 1, 3], "Uint16"), *vector([1, 0, 1], "Uint8"))
    levels = [level(0, 2), columns, level(0, 2), level(0, 3)]
    g.table.tensors[stored].sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels)
    weights = g.apply("DENSIFY", [stored], dtype=dtype, shape=(4, 6))
    if dtype == np.float16:
        weights = g.apply("DEQUANTIZE", [weights], shape=(4, 6))
    inputs = [g.input((2, 6)), weights, None]
    return g.output(g.apply("FULLY_CONNECTED", inputs, options("FullyConnected"))).content()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_sparse_weights_are_made_dense(dtype):
    assert_agrees(sparse_weights(dtype), [floats(2, 6)])


def test_four_bit_integers_are_unpacked():
    g = Graph()
    packed = g.constant(np.uint8([0x7F, 0x38, 0x01]), dtype="int4", shape=(5,))
    assert_agrees(g.output(g.apply("CAST", [packed])).content(), [])


def test_a_buffer_may_lie_past_the_flatbuffer():
    g, data = Graph(), floats(3)
    g.output(g.apply("ADD", [g.input((3,)), g.constant(data)]))
    g.model.buffers[1] = schema.BufferT(offset=1024, size=data.nbytes)
    content = g.content().ljust(1024, b"\0") + data.tobytes()
    assert_agrees(content, [floats(3)])
    with pytest.raises(plait.ModelError, match="12 bytes at offset 1024"):
        import_model(content[:-1])


def test_the_first_bytes_tell_the_format():
    assert is_tflite(two_signatures()[:8])
    with pytest.raises(plait.ModelError, match="not a TFLite model"):
        import_model(b"\x08\x07\x12\x07pytorch")


def test_no_other_runtime_is_imported(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(sparse_weights())
    script = (
        "import sys, pathlib; from plait.frontends.tflite.importer import import_model;"
        "import_model(pathlib.Path(sys.argv[1]));"
        "assert not {'onnx', 'ai_edge_litert', 'tensorflow', 'ml_dtypes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
