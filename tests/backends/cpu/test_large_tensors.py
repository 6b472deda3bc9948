"""Positions and offsets past 32 bits. The inputs are mostly zero pages, which take no memory."""

import numpy as np
import onnx
import pytest

import plait
from plait.frontends import import_model
from plait.support.limits import memory_limit
from tests.models import model

pytestmark = pytest.mark.skipif(memory_limit() < 6e9, reason="a result takes 2 GB")

ROWS, COLUMNS = 2**15 + 1, 2**16
SIZE, FAR = ROWS * COLUMNS, 2**31 + 7
MARKS = {0: 1, 2**31 - 1: 3, 2**31: 4, FAR: 9, SIZE - 1: 6}


@pytest.fixture(scope="module")
def x():
    array = np.zeros(SIZE, np.uint8)
    array[list(MARKS)] = list(MARKS.values())
    return array


def run(text, x, shape="[n]"):
    with plait.load(model(text, x=f"uint8{shape}"), strict=True) as loaded:
        return loaded(x)


@pytest.mark.parametrize("shape", ["[n]", f"[{SIZE}]"])
def test_small_results_of_a_large_tensor(x, shape):
    expected = {
        "ArgMax(x)": [FAR],
        "ReduceMax(x)": [9],
        f"Gather(x, [{FAR}, -1])": [9, 6],
        f"GatherElements(x, [{FAR}, -1])": [9, 6],
        f"Slice(x, [{FAR - 1}], [{FAR + 1}])": [0, 9],
    }
    text = "\n".join(f"y{i} = {each}" for i, each in enumerate(expected))
    assert [y.tolist() for y in run(text, x, shape)] == list(expected.values())


def test_a_transposed_view(x):
    y = run("y = ReduceMax(Transpose(x), [0])", x.reshape(ROWS, COLUMNS), [ROWS, COLUMNS])
    assert y.tolist() == [[1, *[0] * (ROWS - 3), 3, 9]]


def test_a_step_past_32_bits(x):
    text = f"y = Slice(x, [0], [{2**63 - 1}], [0], [{FAR}])"
    assert run(text, x, f"[{SIZE}]").tolist() == [1, 9]
    with pytest.raises(plait.InputError, match="longer than the step"):
        run(text, x)


def test_a_large_result(x):
    y = run("y = Concat(array([7], 'u1'), x + x, axis=0)", x)
    assert (y.shape, np.count_nonzero(y)) == ((SIZE + 1,), len(MARKS) + 1)
    assert y[1:][list(MARKS)].tolist() == [2 * mark for mark in MARKS.values()]


def test_external_data_past_4_gb_into_its_file(tmp_path):
    source = model("y = x + W", x="uint8[1]")
    weight = source.graph.initializer.add(name="W", data_type=onnx.TensorProto.UINT8, dims=[3])
    weight.data_location = weight.EXTERNAL
    weight.external_data.add(key="location", value="data")
    weight.external_data.add(key="offset", value=str(2**32 + 1))
    with (tmp_path / "data").open("wb") as file:
        file.seek(2**32 + 1)
        file.write(bytes([1, 2, 3]))
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    (node,) = import_model(tmp_path / "model.onnx").graph.nodes
    assert node.inputs[1].data.tolist() == [1, 2, 3]
