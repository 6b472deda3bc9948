"""What fusion, the shape fixer and the storage plan save."""

from plait.backends.cpu.storage import Storage
from plait.ir import Sizes
from tests.backends.cpu.inspection import kernels, schedule
from tests.models import noise

X = "float32[n, 64]"


def arena_bytes(text, **tensors):
    return Storage(schedule(text, **tensors)).place(Sizes({"n": 100}))[1]


def test_a_chain_with_diamonds_is_one_loop():
    text = "t = Sigmoid(x) * x; y = Where(Less(t, 0.0), Cast(Cast(t, to=INT32), to=FLOAT), Exp(t))"
    assert kernels(text, x=X) == ["elementwise"]


def test_a_chain_joins_the_product_before_it():
    assert kernels("y = Gelu(x @ W + B) + x", x=X, W=noise(64, 64), B=noise(64)) == ["gemm"]


def test_a_value_that_others_read_is_not_fused_away():
    assert kernels("y1 = x @ W; y2 = Relu(y1)", x=X, W=noise(64, 64)) == ["gemm", "elementwise"]


def test_work_on_a_broadcast_operand_is_done_once():
    assert kernels("y = x + Exp(b)", x=X, b="float32[64]") == ["elementwise", "elementwise"]


def test_channels_stay_last_from_the_first_convolution_to_the_end():
    found = kernels(
        """
        a = MaxPool(Relu(Conv(x, A, strides=[2, 2])), kernel_shape=[2, 2])
        b = Relu(Conv(Relu(Conv(a, B, group=32, pads=[1, 1, 1, 1])), C) + a)
        y = Flatten(GlobalAveragePool(b)) @ D
        """,
        x="float32[n, 3, h, w]",
        A=noise(32, 3, 3, 3),
        B=noise(32, 1, 3, 3),
        C=noise(32, 32, 1, 1),
        D=noise(32, 10),
    )
    windows = ["sliding_window"] * 2
    assert found == ["gemm", *windows, "gemm", *["reduce_across"] * 2, "gemm"]


def test_heads_are_split_and_merged_without_copies():
    text = """
        h = Transpose(Reshape(x, [0, 0, 4, 16]), perm=[0, 2, 1, 3])
        a = Softmax(h @ Transpose(h, perm=[0, 1, 3, 2])) @ h
        y = Reshape(Transpose(a, perm=[0, 2, 1, 3]), [0, 0, 64])
    """
    assert kernels(text, x="float32[b, s, 64]") == ["attention"]


def test_parts_are_written_into_their_slices_of_a_concatenation():
    text = "y = Concat(Concat(x @ W, Exp(x), axis=1), Neg(x), axis=1)"
    assert kernels(text, x=X, W=noise(64, 5)) == ["gemm", "elementwise", "elementwise"]
    assert arena_bytes(text, x=X, W=noise(64, 5)) == 0


def test_a_part_that_is_used_twice_is_copied():
    assert kernels("t = Exp(x); y = Concat(t, t, axis=0)", x=X) == ["elementwise"] * 3


def test_inputs_and_outputs_need_no_arena_even_through_reshapes():
    assert arena_bytes("y = Reshape(Softmax(Reshape(x, [-1, 8])), [-1])", x=X) == 0


def test_an_elementwise_op_overwrites_an_input_that_is_spent():
    text = "y = ReduceSum(Exp(Softmax(x)), [1])"
    assert arena_bytes(text, x=X) == 100 * 64 * 4


def test_a_chain_of_products_alternates_between_two_buffers():
    assert arena_bytes("y = x @ W @ W @ W @ W @ W", x=X, W=noise(64, 64)) == 2 * 100 * 64 * 4


def test_weights_that_are_used_twice_are_packed_once():
    first, second = schedule("y = x @ W @ W", x=X, W=noise(64, 64)).steps
    assert first.operands[2].buffer is second.operands[2].buffer
