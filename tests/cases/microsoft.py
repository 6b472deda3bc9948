"""ONNX Runtime's own operators."""

import numpy as np

from tests.cases.table import case
from tests.models import noise


def i32(*values):
    return np.array(values, np.int32)


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


case(
    "y1 = microsoft.Gelu(x); y2 = microsoft.BiasGelu(x, B); y3 = microsoft.FastGelu(x, B);"
    " y4 = microsoft.FastGelu(x); y5 = microsoft.QuickGelu(x);"
    " y6 = microsoft.QuickGelu(x, alpha=1.0)",
    x=(2, 3, 5),
    B=(5,),
)
case("y = microsoft.FusedMatMul(x, W, alpha=0.5, transA=1, transB=1)", x=(2, 4, 3), W=(5, 4))
case(
    "y = microsoft.FusedMatMul(x, z, transBatchA=1, transBatchB=1, transB=1)",
    x=(3, 2, 6, 4),
    z=(5, 2, 6, 4),
)
case(
    "y1 = microsoft.FusedGemm(x, W, B, transB=1, beta=2.0, activation='HardSigmoid',"
    " activation_alpha=0.3, activation_beta=0.4);"
    " y2 = microsoft.FusedGemm(x, W, transB=1, activation='Selu',"
    " activation_alpha=1.5, activation_gamma=1.1)",
    x=(3, 4),
    W=(5, 4),
    B=(5,),
)
case(
    "y1 = microsoft.FusedConv(x, W, B, z, pads=[1, 1, 1, 1], activation='Clip',"
    " activation_params=[-1.0, 2.0]);"
    " y2 = microsoft.FusedConv(x, W, strides=[2, 1], activation='LeakyRelu',"
    " activation_params=[0.2])",
    x=(1, 2, 5, 4),
    W=(3, 2, 3, 3),
    B=(3,),
    z=(1, 3, 5, 4),
)

# Norms.
case(
    "y, y_mean, y_inverse, y_sum = microsoft.SkipLayerNormalization(x, z, G, S, B, epsilon=0.1)",
    x=(2, 3, 6),
    z=(3, 6),
    G=(6,),
    S=(6,),
    B=(6,),
)
case(
    "y, y_mean, y_inverse, y_sum = microsoft.SkipSimplifiedLayerNormalization(x, z, G, B,"
    " epsilon=0.1)",
    x=(2, 3, 6),
    z=(2, 3, 6),
    G=(6,),
    B=(6,),
)
case("y, y_inverse = SimplifiedLayerNormalization(x, G, axis=1)", x=(2, 3, 4), G=(3, 4))
EMBEDDING = {"ids": i32([1, 6, 0], [3, 3, 2]), "W": (7, 8), "P": (5, 8), "G": (8,), "B": (8,)}
case(
    "y, y_mask, y_sum = microsoft.EmbedLayerNormalization(ids, s, W, P, S, G, B, m)",
    **{"s": i32([0, 1, 1], [1, 0, 0]), "S": (2, 8), "m": i32([1, 1, 1], [1, 0, 0]), **EMBEDDING},
)
case(
    "y, y_mask = microsoft.EmbedLayerNormalization(ids, None, W, P, None, G, B, None, p)",
    **{"p": i32([4, 2, 3]), **EMBEDDING},
)

# Encoders' attention: lengths, ends and starts, and masks of two and three axes.
PROJECTION = {"x": (2, 4, 6), "W": noise(6, 24) / 2, "B": (24,)}
for mask in (i32(4, 2), i32(4, 3, 1, 2), i32([1, 0, 1, 1], [0, 1, 0, 0])):
    case("y = microsoft.Attention(x, W, B, m, num_heads=2)", m=mask, **PROJECTION)
case(
    "y = microsoft.Attention(x, W, B, m, None, a, num_heads=2, qkv_hidden_sizes=[6, 6, 12],"
    " scale=0.3, mask_filter_value=-2.0)",
    **{"m": noise(2, 4, 4, dtype="bool").astype(np.int32), "a": (1, 2, 4, 4), **PROJECTION},
)
case(
    "y, y_present = microsoft.Attention(x, W, B, None, p, num_heads=2, unidirectional=1)",
    **{"p": (2, 2, 2, 3, 4), **PROJECTION},
)
case(
    "y = microsoft.MultiHeadAttention(q, k, v, B, m, a, num_heads=2)",
    q=(2, 3, 8),
    k=(2, 5, 8),
    v=(2, 5, 6),
    B=(22,),
    m=i32(5, 2),
    a=(2, 1, 3, 5),
)
case(
    "y = microsoft.MultiHeadAttention(q, k, v, B, num_heads=2)",
    q=(2, 3, 8),
    k=(2, 2, 5, 4),
    v=(2, 2, 5, 4),
    B=(24,),
)
case(
    "y, y_k, y_v = microsoft.MultiHeadAttention(q, k, v, None, None, None, pk, pv, num_heads=2,"
    " unidirectional=1)",
    q=(2, 3, 8),
    k=(2, 3, 8),
    v=(2, 3, 8),
    pk=(2, 2, 5, 4),
    pv=(2, 2, 5, 4),
)
case(
    "y = microsoft.MultiHeadAttention(q, q, q, None, m, num_heads=1, mask_filter_value=-3e38)",
    q=noise(1, 2, 8, dtype="float16"),
    m=i32([0, 0]),
)
# Causal, with more keys than queries. A mask that is broadcast over the keys hides none.
case(
    "y1 = microsoft.MultiHeadAttention(x, k, k, num_heads=2, unidirectional=1);"
    " y2 = microsoft.MultiHeadAttention(q, k, k, num_heads=2, unidirectional=1);"
    " y3 = microsoft.Attention(x, W, B, M, num_heads=2)",
    **{"q": (2, 1, 6), "k": (2, 5, 6), "M": i32([0]), **PROJECTION},
)

# Decoders.
TABLES = {"C": (12, 8), "S": (12, 8)}
case("y = microsoft.RotaryEmbedding(x, p, C, S)", x=(2, 3, 32), p=np.array([4]), **TABLES)
case(
    "y = microsoft.RotaryEmbedding(x, p, C, S, interleaved=1, num_heads=2,"
    " rotary_embedding_dim=16)",
    **{"x": (2, 2, 3, 20), "p": np.array([[0, 1, 2], [11, 5, 7]]), **TABLES},
)
case(
    "y = microsoft.RotaryEmbedding(x, p, C, S, num_heads=2, rotary_embedding_dim=6, scale=2.0)",
    **{"x": (2, 3, 32), "p": np.array([4]), **TABLES},
)
GQA = "y, y_k, y_v = microsoft.GroupQueryAttention({}, num_heads=4, kv_num_heads=2{})"
# A first prompt, packed, with an empty cache.
case(
    GQA.format("q, None, None, pk, pv, n, t, C, S", ", do_rotary=1, local_window_size=2"),
    **{"q": (2, 5, 128), "pk": (2, 2, 0, 16), "pv": (2, 2, 0, 16), **TABLES},
    n=i32(4, 4),
    t=np.int32(5),
)
# One token for rows of different lengths, in a cache with room to spare.
case(
    GQA.format("q, k, v, pk, pv, n, t, C, S", ", do_rotary=1, rotary_interleaved=1, softcap=2.0"),
    q=(2, 1, 128),
    k=(2, 1, 64),
    v=(2, 1, 64),
    pk=(2, 2, 7, 32),
    pv=(2, 2, 7, 32),
    **{"n": i32(4, 2), "t": np.int32(5), **TABLES},
)
# A later prompt, in a cache that grows.
case(
    GQA.format("q, k, v, pk, pv, n, t, C, S, p, a", ", do_rotary=1, scale=0.1"),
    q=(1, 3, 64),
    k=(1, 3, 32),
    v=(1, 3, 32),
    pk=(1, 2, 4, 16),
    pv=(1, 2, 4, 16),
    **{"n": i32(6), "t": i32(7), "p": np.array([[9, 2, 5]]), "a": (1, 4, 3, 7), **TABLES},
)
# A first prompt with no cache, padded on the right.
case(
    GQA.format("q, k, v, None, None, n, t, C, S, p", ", do_rotary=1"),
    **{"q": (2, 3, 64), "k": (2, 3, 32), "v": (2, 3, 32), "n": i32(2, 1), "t": i32(3), **TABLES},
    p=np.array([[2, 9, 5], [0, 1, 1]]),
)
# A bias that hides every key from the first query.
case(
    GQA.format("q, k, k, None, None, n, t, None, None, None, a", ""),
    q=(1, 2, 32),
    k=(1, 2, 16),
    n=i32(1),
    t=i32(2),
    a=np.float32([[[[-np.inf, -np.inf], [0, 1]]]]),
)
# Sinks, and a smooth softmax that is not causal. There are more position ids than tokens.
STEP = {"pk": (1, 2, 2, 16), "pv": (1, 2, 2, 16), "n": i32(4), "t": i32(5), **TABLES}
case(
    GQA.format("q, None, None, pk, pv, n, t, C, S, p, None, H", ", do_rotary=1")
    + "; y1 = microsoft.GroupQueryAttention(q, None, None, None, None, N, T, num_heads=4,"
    " kv_num_heads=2, smooth_softmax=1, causal=0)",
    **{"q": (1, 3, 128), "p": np.array([[2, 3, 4, 5]]), "H": (4,), **STEP},
    N=i32(2),
    T=i32(3),
)
# A layer that reads another's cache, and adds nothing.
case(
    GQA.format("q, k, k, pk, pv, n, t, C, S", ", do_rotary=1, local_window_size=3"),
    **{"q": (1, 2, 64), "k": (1, 0, 32), **STEP, "pk": (1, 2, 5, 16), "pv": (1, 2, 5, 16)},
)

NBITS = "y = microsoft.MatMulNBits({}, K=40, N=3, block_size=16, bits={})"
SCALES = noise(3, 3) / 16
case(NBITS.format("x, W, S", 4), x=(2, 4, 40), W=octets(3, 3, 8), S=SCALES.ravel())
case(NBITS.format("x, W, S, Z", 2), x=(2, 40), W=octets(3, 3, 4), S=SCALES, Z=octets(3, 1))
case(NBITS.format("x, W, S, Z", 8), x=(2, 40), W=octets(3, 3, 16), S=SCALES / 16, Z=octets(3, 3))
case(NBITS.format("x, W, S, Z", 4), x=(2, 40), W=octets(3, 3, 8), S=SCALES, Z=(3, 3))
case(
    NBITS.format("x, w, s, z, None, B", 4),
    x=(2, 40),
    w=octets(3, 3, 8),
    s=SCALES,
    z=octets(3, 2),
    B=(3,),
)
