"""ONNX's own Attention."""

import numpy as np

from tests.cases.table import case
from tests.models import noise


def banded(q, k, v, counts):
    """Two keys back and one ahead, where the last query lines up with the last real key."""
    ahead = (
        np.arange(k.shape[2]) - (np.arange(q.shape[2]) + counts[:, None] - q.shape[2])[..., None]
    )
    seen = (ahead >= -2) & (ahead <= 1) & (np.arange(k.shape[2]) < counts[:, None, None])
    weights = np.exp(q @ k.swapaxes(2, 3) / 2) * seen[:, None]
    return np.nan_to_num(weights / weights.sum(3, keepdims=True)) @ v


case(
    "y = Attention(q, k, v, m)", opset=23, q=(2, 3, 4, 8), k=(2, 3, 5, 8), v=(2, 3, 5, 6), m=(4, 5)
)
case(
    "y, y_k, y_v = Attention(q, k, v, m, pk, pv, q_num_heads=6, kv_num_heads=2, is_causal=1)",
    opset=23,
    q=(2, 3, 24),
    k=(2, 3, 8),
    v=(2, 3, 10),
    m=(2, 6, 3, 7),
    pk=(2, 2, 4, 4),
    pv=(2, 2, 4, 5),
)
case(
    "y = Attention(q, k, v, m, softcap=1.5, scale=0.7)",
    opset=23,
    q=(1, 4, 3, 5),
    k=(1, 1, 6, 5),
    v=(1, 1, 6, 5),
    m=noise(3, 6, dtype="bool") | (np.arange(6) == 2),
)
case(
    "y = Attention(q, k, v, None, None, None, n, left_window_size=2, right_window_size=1)",
    opset=25,
    expect=banded,
    q=(2, 2, 4, 4),
    k=(2, 2, 7, 4),
    v=(2, 2, 7, 3),
    n=np.array([6, 1]),
)
# A mask that covers one key broadcasts in opset 23. Later it hides the others.
SHORT_MASK = {"q": np.zeros((1, 1, 2, 4), np.float32), "k": (1, 1, 3, 4), "m": (2, 1)}
case(
    "y = Attention(q, k, k, m)",
    opset=23,
    expect=lambda q, k, m: q + k.mean(2, keepdims=True),
    **SHORT_MASK,
)
case("y = Attention(q, k, k, m)", opset=24, expect=lambda q, k, m: q + k[:, :, :1], **SHORT_MASK)
# A NaN is passed on, even beside a query that sees no key.
WITH_NAN = np.where(np.arange(16).reshape(1, 2, 8), noise(1, 2, 8), np.nan)
case(
    "y = Attention(q, k, k, q_num_heads=2, kv_num_heads=2, is_causal=1);"
    " y1 = microsoft.MultiHeadAttention(q, k, k, num_heads=2)",
    opset=23,
    q=WITH_NAN,
    k=(1, 2, 8),
)
case(
    "y = Attention(q, k, k, m, q_num_heads=2, kv_num_heads=2)",
    opset=23,
    expect=lambda q, k, m: np.where(np.isnan(q[..., :1]) & (np.arange(8) < 4), np.nan, k * m),
    q=WITH_NAN,
    k=(1, 1, 8),
    m=np.array([[True], [False]]),
)
