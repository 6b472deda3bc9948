"""ONNX Runtime's block-quantised tables, and its product with the weights of bitsandbytes."""

import ml_dtypes
import numpy as np

from tests.cases.microsoft import octets
from tests.cases.table import case
from tests.models import noise


def nibbles(kind, *shape):
    return (octets(*shape).astype(np.int16) % 16 - 8 * (kind == "int4")).astype(
        getattr(ml_dtypes, kind)
    )


def gather(inputs, options, **tensors):
    case(f"y = microsoft.GatherBlockQuantized({inputs}, block_size=16, {options})", **tensors)


# The last two are out of range, and give zeros.
IDS = np.array([[4, 0, -1], [-5, 5, -6]])
S = noise(5, 3) / 16

gather("W, i, S", "bits=4", W=octets(5, 24), i=IDS, S=S)
gather("W, i, S, Z", "bits=2", W=octets(5, 10), i=np.int32([3, 1]), S=S, Z=octets(5, 1))
gather("W, i, S, Z", "bits=8", W=octets(5, 41), i=np.int64(2), S=S / 16, Z=octets(5, 3))
gather("W, i, S, Z", "bits=4", W=octets(5, 24), i=IDS, S=S.astype("f2"), Z=octets(5, 2))
gather("w, i, s, z", "bits=4", w=octets(5, 20), i=IDS, s=S, z=octets(5, 2))
gather("W, i, S", "quantize_axis=-1", W=octets(5, 2, 16), i=IDS, S=noise(5, 2, 2))
gather("W, i, S", "bits=4", W=nibbles("int4", 5, 37), i=IDS, S=S)
gather("W, i, S", "bits=4", W=nibbles("uint4", 5, 48), i=IDS, S=S)
gather("W, i, S, Z", "bits=4", W=nibbles("int4", 5, 37), i=IDS, S=S, Z=nibbles("int4", 5, 3))
gather(
    "W, i, S, Z",
    "gather_axis=1, quantize_axis=0",
    W=nibbles("uint4", 37, 5),
    i=IDS,
    S=S.T,
    Z=nibbles("uint4", 3, 5),
)
gather(
    "W, i, S, Z",
    "gather_axis=-1, quantize_axis=1",
    W=nibbles("int4", 5, 37),
    i=np.array([[36, -1], [-37, 16], [15, 37]]),
    S=S,
    Z=nibbles("int4", 5, 3),
)
gather("W, i, S", "quantize_axis=1", W=nibbles("int4", 5, 20, 3), i=IDS, S=noise(5, 2, 3))
gather("W, i, S", "bits=4", W=noise(5, 37).astype(ml_dtypes.float8_e4m3fn), i=IDS, S=S[:1])
case(
    "y = microsoft.GatherBlockQuantized(W, i, S, block_size=0)",
    W=noise(5, 37).astype(ml_dtypes.float8_e5m2),
    i=IDS,
    S=S[:, :1],
)

BNB4 = "y = microsoft.MatMulBnb4(x, W, S, K=21, N=5, block_size=16, {})"
case(BNB4.format("quant_type=0"), x=(2, 3, 21), W=octets(53), S=(7,))
case(BNB4.format("quant_type=1"), x=(2, 21), W=octets(53), S=(7,))
case(
    BNB4.format("quant_type=0, transB=0"),
    x=(2, 5),
    W=np.full(53, 0x3B, np.uint8),
    S=np.ones(7, np.float32),
    expect=lambda x, *_: x @ np.resize(np.float32([1, -1]), (5, 21)),
)
