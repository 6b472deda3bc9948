"""RNN, GRU and LSTM."""

import numpy as np

from tests.cases.table import case
from tests.models import model, noise, run_onnxruntime

SIZE, FEATURES = 5, 3
# A whole row, a short one and an empty one.
LENGTHS = np.array([4, 2, 0], np.int32)


def weights(gates, directions=1):
    shapes = {"W": (gates * SIZE, FEATURES), "R": (gates * SIZE, SIZE), "B": (2 * gates * SIZE,)}
    return {name: noise(directions, *shape) / 2 for name, shape in shapes.items()}


def batch_first(x, h, c, *parameters):
    """ONNX Runtime lacks `layout=1`, so it is given the transposed problem."""
    text = "y, y_h, y_c = LSTM(X, W, R, B, None, H, C, hidden_size=5, direction='bidirectional')"
    arrays = [*(array.swapaxes(0, 1) for array in (x, h, c)), *parameters]
    y, *finals = run_onnxruntime(model(text, **dict(zip("XHCWRB", arrays, strict=True))), {})
    return y.transpose(2, 0, 1, 3), *(final.swapaxes(0, 1) for final in finals)


case("y, y_h = RNN(x, W, R, hidden_size=5)", x=(4, 2, 3), W=(1, 5, 3), R=(1, 5, 5))
case(
    "y, y_h = RNN(x, W, R, B, n, h, hidden_size=5, direction='bidirectional', clip=0.75,"
    " activations=['Relu', 'Softsign'])",
    **{"x": (4, 3, 3), "n": LENGTHS, "h": (2, 3, 5), **weights(1, 2)},
)
case(
    "y, y_h = GRU(x, W, R, B, n, h, hidden_size=5, direction='bidirectional', clip=1.5)",
    **{"x": (4, 3, 3), "n": LENGTHS, "h": (2, 3, 5), **weights(3, 2)},
)
case(
    "y, y_h = GRU(x, W, R, B, hidden_size=5, direction='reverse', linear_before_reset=1)",
    **{"x": (3, 2, 3), **weights(3)},
)
case(
    "y, y_h, y_c = LSTM(x, W, R, B, n, h, c, P, hidden_size=5, direction='bidirectional',"
    " clip=0.75)",
    **{"x": (4, 3, 3), "n": LENGTHS, "h": (2, 3, 5), "c": (2, 3, 5), "P": (2, 15), **weights(4, 2)},
)
case(
    "y, y_h, y_c = LSTM(x, W, R, B, None, h, c, hidden_size=5, input_forget=1)",
    **{"x": (1, 2, 3), "h": (1, 2, 5), "c": (1, 2, 5), **weights(4)},
)
case(
    "y, y_h, y_c = LSTM(x, W, R, B, None, h, c, direction='bidirectional', layout=1)",
    expect=batch_first,
    **{"x": (3, 4, 3), "h": (3, 2, 5), "c": (3, 2, 5), **weights(4, 2)},
)
# Only the activations that have an alpha or a beta take one from its list.
case(
    "y = LSTM(x, W, R, B, hidden_size=5, direction='bidirectional',"
    " activations=['HardSigmoid', 'Softplus', 'ScaledTanh', 'LeakyRelu', 'Elu', 'Affine'],"
    " activation_alpha=[0.3, 0.9, 0.1, 0.7, 0.5], activation_beta=[0.4, 1.2, 0.1])",
    **{"x": (3, 2, 3), **weights(4, 2)},
)
