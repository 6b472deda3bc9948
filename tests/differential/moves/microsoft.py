"""ONNX Runtime's own operators on floats, in the forms that both runtimes take."""

import numpy as np

from tests.differential.draft import SIZES, largest
from tests.differential.moves import layers
from tests.differential.moves.arithmetic import number

ACTIVATIONS = {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.1], "HardSigmoid": [0.3, 0.4]}
LENGTHS = SIZES[:17]


def optional(d, operand, probability=0.5):
    return operand if d.maybe(probability) else None


def listed(*operands):
    return ", ".join(map(str, operands))


def matrix(d, x, columns):
    return d.operand(d.float, [x.shape[-1], columns], largest(x.shape[-1:]) ** -0.5)


def projected(d, x, width):
    return d.add(f"{x} @ {matrix(d, x, width)}")


def within(d, shape, low, count, dtype="int32"):
    """`count` integers from `low` on, which come from data."""
    return f"Mod({d.input(dtype, shape)}, {count}) + array({low}, '{dtype}')"


def extent(x, axis):
    return f"Cast(Gather(Shape({x}), {axis}), to=INT32)"


def gelu(d):
    x = d.value("f", range(1, 6), d.float)
    bias = d.operand(d.float, x.shape[-1:])
    calls = f"Gelu({x})", f"BiasGelu({x}, {bias})", f"FastGelu({x}, {optional(d, bias)})"
    d.add("microsoft." + d.pick(*calls, f"QuickGelu({x})", f"QuickGelu({x}, alpha=0.7)"))


def fused_matmul(d):
    x = d.value("f", (2, 3, 4), d.float)
    swaps = d.pick(0, 1), d.pick(0, 1)
    batched = [int(x.rank > 2 and d.maybe(0.25)) for _ in range(2)]
    shape = [*x.shape[1:-1], x.shape[0], x.shape[-1]] if batched[0] else list(x.shape)
    depth, batch = shape[-2 if swaps[0] else -1], shape[:-2] if any(batched) or d.maybe() else []
    other = [*batch, *[depth, d.size()][:: -1 if swaps[1] else 1]]
    other = [other[-2], *other[:-2], other[-1]] if batched[1] else other
    options = f"alpha={d.pick(1.0, 0.3)}, transA={swaps[0]}, transB={swaps[1]}"
    options += f", transBatchA={batched[0]}, transBatchB={batched[1]}"
    y = d.operand(d.float, other, largest([depth]) ** -0.5)
    d.add(f"microsoft.FusedMatMul({x}, {y}, {options})")


def fused_gemm(d):
    x, columns, swaps = d.value("f", (2,), d.float), d.size(), (d.pick(0, 1), d.pick(0, 1))
    rows, depth = x.shape[:: -1 if swaps[0] else 1]
    y = d.operand(d.float, [depth, columns][:: -1 if swaps[1] else 1], largest([depth]) ** -0.5)
    bias = optional(d, d.operand(d.float, d.pick([columns], [rows, 1], [rows, columns], [])))
    name, parameters = d.pick(*ACTIVATIONS.items(), ("Elu", [0.8]), ("ThresholdedRelu", [0.4]))
    options = f"transA={swaps[0]}, transB={swaps[1]}, alpha={d.pick(1.0, 0.3)}"
    options += f", beta={d.pick(1.0, 0.0, 2.0)}, activation='{name}'"
    for key, value in zip(("alpha", "beta"), parameters, strict=False):
        options += f", activation_{key}={value}"
    d.add(f"microsoft.FusedGemm({x}, {y}, {bias}, {options})")


def fused_conv(d):
    x = layers.image(d)
    channels, (sizes, options) = x.shape[1], layers.sweep(d, x)
    groups = d.pick(1, 1, channels)
    d.require(isinstance(channels, int) and channels)
    outputs = d.pick(*layers.CHANNELS) if groups == 1 else groups * d.pick(1, 2)
    shape = [outputs, channels // groups, *sizes]
    filters = d.weight(d.float, shape, largest(shape[1:]) ** -0.5)
    operands = listed(x, filters, optional(d, d.weight(d.float, [outputs])))
    options += f", group={groups}"
    if d.maybe(0.3):
        operands += f", {d.operand(d.float, d.add(f'Conv({operands}, {options})').shape)}"
    name, parameters = d.pick(*ACTIVATIONS.items(), ("Clip", [-0.5, 1.5]))
    options += f", activation='{name}'" + f", activation_params={parameters}" * bool(parameters)
    d.add(f"microsoft.FusedConv({operands}, {options})")


def skip_norm(d):
    x = d.value("f", (2, 3, 3), d.float)
    skip = d.operand(d.float, d.pick(x.shape, x.shape, x.shape[-2:], (1, *x.shape[1:])[: x.rank]))
    d.require(skip.shape[-2:] == x.shape[-2:])
    scale, shift, bias = (d.operand(d.float, x.shape[-1:]) for _ in range(3))
    rest = f"{optional(d, bias)}, epsilon={d.pick(1e-5, 1e-3, 0.1)}"
    calls = (
        f"SkipLayerNormalization({x}, {skip}, {scale}, {optional(d, shift)}, {rest})",
        f"SkipSimplifiedLayerNormalization({x}, {skip}, {scale}, {rest})",
    )
    d.add(f"microsoft.{d.pick(*calls)}", results=d.pick(1, 1, 4))


def rms_norm(d):
    x = d.value("f", range(1, 5), d.float)
    axis = d.pick(-1, d.axis(x))
    scale = d.operand(d.float, x.shape[axis:])
    d.add(f"SimplifiedLayerNormalization({x}, {scale}, axis={axis}, epsilon={d.pick(1e-5, 0.1)})")


def embed(d):
    shape, width = [d.size(SIZES[:8]), d.size(LENGTHS)], d.pick(*SIZES[4:])
    words, positions, segments = (d.weight(d.float, [rows, width]) for rows in (50, 20, 2))
    ids, kinds, mask = (within(d, shape, 0, f"array({n}, 'int32')") for n in (50, 2, 2))
    kinds, segments = d.pick((kinds, segments), (None, None))
    places = within(d, d.pick(shape, [1, shape[1]]), 0, "array(20, 'int32')")
    scale, shift = (d.weight(d.float, [width]) for _ in range(2))
    operands = listed(ids, kinds, words, positions, segments, scale, shift)
    operands += f", {optional(d, mask)}, {optional(d, places)}"
    d.add(f"microsoft.EmbedLayerNormalization({operands}, epsilon=1e-5)", results=d.pick(2, 3))


def total(first, second):
    """The sum of two sizes, either of which may differ between the calls."""
    if isinstance(first, int) and isinstance(second, int):
        return first + second
    return tuple(np.add(first, second).tolist())


def key_mask(d, batch, queries, keys, starts=True):
    """Flags for each key or each pair, or where each row's keys end, and perhaps start."""
    two, most = "array(2, 'int32')", f"array({np.min(keys)}, 'int32')"
    ends = within(d, [batch], 1, most)
    spans = f"Concat({ends}, {within(d, [batch], 0, two)}, axis=0)"
    flags = within(d, [batch, keys], 0, two), within(d, [batch, queries, keys], 0, two)
    return d.pick(None, None, ends, spans if starts else ends, *flags)


def score_bias(d, batch, heads, queries, keys):
    if d.maybe(0.7):
        return None
    return d.operand(d.float, [d.pick(batch, 1), d.pick(heads, 1), queries, keys])


def encoder_options(d, heads, causal):
    options = f"num_heads={heads}, unidirectional={int(causal)}"
    return options + d.pick("", ", scale=0.2") + d.pick("", "", ", mask_filter_value=-3.0")


def attention(d):
    x, heads, size = d.value("f", (3,), d.float), d.pick(1, 2, 3), d.pick(*SIZES[2:16])
    batch, length, _ = x.shape
    held = d.size(LENGTHS) if d.maybe(0.3) else None
    widths = [heads * size] * 2 + [heads * (size if held else d.pick(size, size, 5))]
    keys = total(length, held or 0)
    past = d.operand(d.float, [2, batch, heads, held, size]) if held else None
    operands = listed(x, matrix(d, x, sum(widths)), d.operand(d.float, [sum(widths)]))
    bias = None if past else score_bias(d, batch, heads, length, keys)
    operands += f", {key_mask(d, batch, length, keys)}, {past}, {bias}"
    options = encoder_options(d, heads, d.maybe(0.3))
    options += f", qkv_hidden_sizes={widths}" * (widths[0] != widths[2])
    d.add(f"microsoft.Attention({operands}, {options})", results=2 if past else 1)


def multi_head_attention(d):
    x, heads, size = d.value("f", (3,), d.float), d.pick(1, 2, 3), d.pick(*SIZES[2:16])
    (batch, length, _), causal, cached = x.shape, d.maybe(0.3), d.maybe(0.15)
    new = length if causal else d.pick(length, d.size())
    value_size = size if cached else d.pick(size, size, 5)
    held = d.size(LENGTHS) if value_size == size and not cached and d.maybe(0.3) else None
    k, v = (
        d.operand(d.float, [batch, heads, new, n] if cached else [batch, new, heads * n])
        for n in (size, value_size)
    )
    keys, shifts = total(new, held or 0), d.operand(d.float, [heads * (2 * size + value_size)])
    operands = listed(projected(d, x, heads * size), k, v, optional(d, shifts))
    mask = key_mask(d, batch, length, keys, starts=False)
    operands += f", {mask}, {score_bias(d, batch, heads, length, keys)}"
    for _ in range(2 * bool(held)):
        operands += f", {d.operand(d.float, [batch, heads, held, size])}"
    options = encoder_options(d, heads, causal)
    d.add(f"microsoft.MultiHeadAttention({operands}, {options})", results=3 if held else 1)


def rotation_tables(d, pairs):
    angles = np.arange(100)[:, None] * 0.7 ** np.arange(pairs)
    return listed(*(d.constant(turn(angles).astype(d.float)) for turn in (np.cos, np.sin)))


def rotary_embedding(d):
    x, heads, size = d.value("f", (3,), d.float), d.pick(1, 2, 3), d.pick(2, 4, 8, 16, 20, 34)
    batch, length, _ = x.shape
    d.require(largest([length]) < 90)
    x, turned = (
        projected(d, x, heads * size),
        d.pick(size, size, 2 * d.chance.randint(1, size // 2)),
    )
    if d.maybe(0.3):
        split = f"Reshape({x}, Concat(Shape({x}, end=2), [{heads}, {size}], axis=0), allowzero=1)"
        x = d.add(f"Transpose({split}, perm=[0, 2, 1, 3])")
    ids = d.pick(within(d, [1], 0, 10, "int64"), within(d, [batch, length], 0, 100, "int64"))
    options = f"interleaved={d.pick(0, 1)}"
    options += f", num_heads={heads}, rotary_embedding_dim={turned}" * (turned < size or d.maybe())
    d.add(f"microsoft.RotaryEmbedding({x}, {ids}, {rotation_tables(d, turned // 2)}, {options})")


def group_query_attention(d):
    """A first prompt, one more token for each row, or a later prompt for a single row."""
    x, groups, size = d.value("f", (3,), d.float), d.pick(1, 2), d.pick(16, 16, 32)
    heads, stage = groups * d.pick(1, 2, 3), d.pick("first", "token", "later")
    x = d.add(f"Slice({x}, [0], [1], [{int(stage == 'token')}])") if stage != "first" else x
    batch, length, _ = x.shape
    d.require(np.all(batch) and np.all(length) and largest([length]) < 70)
    if d.maybe(0.3):
        operands = f"{projected(d, x, (heads + 2 * groups) * size)}, None, None"
    else:
        operands = listed(*(projected(d, x, count * size) for count in (heads, groups, groups)))
    held = 0 if stage == "first" else d.pick(*LENGTHS)
    past = [d.operand(d.float, [batch, groups, held, size]) if held else None for _ in range(2)]
    whole = f"{extent(x, 1)} + array({held}, 'int32')"
    last = f"Expand({whole} - array(1, 'int32'), Shape({x}, end=1))"
    if stage == "token" and d.maybe():
        last = within(d, [batch], 1, f"array({held}, 'int32')")
    operands += f", {listed(*past)}, {last}, {whole}"
    options = f"num_heads={heads}, kv_num_heads={groups}" + d.pick("", ", scale=0.1")
    options += d.pick("", "", ", softcap=1.5") + d.pick("", "", ", local_window_size=3")
    if d.maybe():
        operands += f", {rotation_tables(d, d.pick(8, size // 2))}"
        options += f", do_rotary=1, rotary_interleaved={d.pick(0, 1)}"
    d.add(f"microsoft.GroupQueryAttention({operands}, {options})", results=3)


def matmul_nbits(d):
    x, columns = d.value("f", (2, 3, 3, 4), d.float), d.pick(*SIZES)
    x = projected(d, x, d.pick(32, 48, 100, 128)) if d.maybe(0.4) else x
    depth, bits, block = x.shape[-1], d.pick(4, 4, 8, 2), d.pick(16, 32, 64)
    d.require(isinstance(depth, int) and depth)
    blocks = -(-depth // block)
    packed = d.codes("uint8", [columns, blocks, block * bits // 8])
    scales = d.weight(d.float, [columns, blocks], 2.0**-bits)
    zeros = [None, d.codes("uint8", [columns, -(-blocks * bits // 8)])]
    zeros += [d.weight(d.float, [columns, blocks], 3)] * (bits == 4)
    bias = optional(d, d.weight(d.float, [columns]))
    operands = listed(x, packed, scales, d.pick(*zeros), None, bias)
    options = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
    d.add(f"microsoft.MatMulNBits({operands}, {options})")


def matmul_bnb4(d):
    x, columns, block = d.value("f", (2, 3, 3, 4), d.float), d.pick(*SIZES), d.pick(16, 32, 64)
    d.require(isinstance(depth := x.shape[-1], int) and depth and columns)
    codes = d.codes("uint8", [-(-columns * depth // 2)])
    absmax = d.weight(d.float, [-(-columns * depth // block)])
    options = f"K={depth}, N={columns}, block_size={block}, quant_type={d.pick(0, 1)}"
    d.add(f"microsoft.MatMulBnb4({x}, {codes}, {absmax}, {options})")


def gather_blocks(d):
    rows, blocks, bits, block = d.pick(1, 7, 33), d.pick(1, 2, 3), d.pick(4, 8), d.pick(16, 32)
    table = d.codes("uint8", [rows, blocks * block * bits // 8])
    ids = d.codes("int64", [d.pick(1, 3), d.pick(1, 5)], -rows, rows - 1)
    zeros = optional(d, d.codes("uint8", [rows, -(-blocks * bits // 8)]))
    operands = listed(table, ids, d.operand(d.float, [rows, blocks], 2.0**-bits), zeros)
    d.add(f"microsoft.GatherBlockQuantized({operands}, bits={bits}, block_size={block})")


def residual(d):
    x = d.value("f", dtype=d.float)
    d.add(d.pick(f"{x} + {d.partner(x)}", f"{x} * {d.partner(x)}", f"{x} * {number(0.5, x)}"))


def dense(d):
    projected(d, d.value("f", range(1, 5), d.float), d.size())


MOVES = (
    *[gelu, fused_matmul, fused_gemm, fused_conv, skip_norm, rms_norm, embed, matmul_nbits],
    *[attention, multi_head_attention, rotary_embedding, group_query_attention],
    *[matmul_bnb4, gather_blocks],
)
# Standard operators that ONNX Runtime is sure to have, for the passes to fuse with the others.
GLUE = (residual, residual, dense, layers.softmax)
