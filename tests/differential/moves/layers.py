"""Products, windows and norms, and the idioms that the passes look for."""

from tests.differential.draft import SIZES, largest
from tests.differential.moves.arithmetic import bounded, number

CHANNELS = (1, 2, 3, 4, 7, 8, 9, 16, 17, 20, 24, 33, 40)


def product(d):
    x = d.value("if", range(1, 5), d.pick(d.float, d.float, d.float, None))
    depth, columns = x.shape[-1], d.size(symbolic=0.15)
    batch = [n if d.maybe(0.7) else 1 for n in x.shape[:-2]] if d.maybe(0.3) else []
    scale = largest([depth]) ** -0.5 if x.kind == "f" else None
    if x.rank == 2 and x.kind == "f" and d.maybe():
        b, bias = d.operand(x.dtype, [columns, depth], scale), d.operand(x.dtype, [columns])
        d.add(f"Gemm({x}, {b}, {bias}, transB=1, alpha={d.pick(1.0, 0.5)})")
    elif x.rank > 1 and d.maybe(0.2):
        d.add(f"{d.operand(x.dtype, [*batch, columns, x.shape[-2]], scale)} @ {x}")
    else:
        d.add(f"{x} @ {d.operand(x.dtype, [*batch, depth, columns], scale)}")


def image(d):
    if d.values:
        return d.value("f", (3, 4, 4, 5), d.float)
    space = [d.size((3, 5, 6, 7, 8, 13, 25, 30)) for _ in range(d.pick(1, 2, 2, 2))]
    return d.input(d.float, [d.size((1, 1, 2, 3)), d.pick(*CHANNELS), *space])


def sweep(d, x, dilates=True):
    """A window's sizes, and its other attributes."""
    sizes = [d.pick(1, 2, 3, 3, 5) for _ in x.shape[2:]]
    pads = [d.chance.randrange(size) for size in sizes * 2]
    options = f"strides={[d.pick(1, 1, 2, 3) for _ in sizes]}"
    if d.maybe(0.2):
        return sizes, f"{options}, auto_pad='SAME_{d.pick('UPPER', 'LOWER')}'"
    options += f", pads={pads}"
    return sizes, options + f", dilations={[d.pick(1, 1, 1, 2) for _ in sizes]}" * dilates


def filtered(d, name, x, shape, outputs, options):
    scale = largest(shape[1:]) ** -0.5
    filters = (d.weight if d.maybe(0.9) else d.operand)(d.float, shape, scale)
    bias = d.weight(d.float, [outputs]) if d.maybe() else None
    y = d.add(f"{name}({x}, {filters}, {bias}, {options})")
    if d.maybe(0.25):
        scale, shift, mean, spread = (d.weight(d.float, [outputs]) for _ in range(4))
        spread = f"Abs({spread}) + {number(0.1, y)}"
        d.add(f"BatchNormalization({y}, {scale}, {shift}, {mean}, {spread})")
    if d.maybe(0.4):
        d.add(f"Relu({d.values[-1]})")


def convolve(d):
    x = image(d)
    channels, (sizes, options) = x.shape[1], sweep(d, x)
    d.require(isinstance(channels, int) and channels)
    groups = d.pick(1, 1, 1, channels, 2 - channels % 2)
    outputs = d.pick(*CHANNELS) if groups == 1 else groups * d.pick(1, 1, 1, 2, 5)
    options += f", group={groups}"
    if d.maybe(0.2):
        filtered(d, "ConvTranspose", x, [channels, outputs // groups, *sizes], outputs, options)
    else:
        filtered(d, "Conv", x, [outputs, channels // groups, *sizes], outputs, options)


def convolve_widely(d):
    """Large enough for Winograd's method to pay."""
    wide = [
        x for x in d.values if x.dtype == d.float and x.rank == 4 and x.shape[1] in range(12, 50)
    ]
    d.require(wide or not d.values)
    space = [d.size((11, 13, 16, 18, 23, 26), symbolic=0.3) for _ in range(2)]
    x = wide[-1] if wide else d.input(d.float, [d.size((1, 2)), d.pick(16, 17, 24, 32, 40), *space])
    outputs, pads = d.pick(16, 19, 24, 32, 40, 56), [d.pick(1, 1, 1, 0, 2) for _ in range(4)]
    filtered(d, "Conv", x, [outputs, x.shape[1], 3, 3], outputs, f"pads={pads}")


def convolve_channels_last(d):
    """As models from TensorFlow have it, with padding and transposes of their own."""
    x, outputs = d.value("f", (4,), d.float), d.pick(*CHANNELS)
    x = d.add(f"Pad({x}, [0, 1, 0, 0, 0, 1, 2, 0])") if d.maybe() else x
    x = d.add(f"Transpose({x}, perm=[0, 3, 1, 2])")
    sizes, options = sweep(d, x)
    filtered(d, "Conv", x, [outputs, x.shape[1], *sizes], outputs, options)
    d.add(f"Transpose({d.values[-1]}, perm=[0, 2, 3, 1])")


def contract(d):
    x = d.value("f", (2, 3, 4), d.float)
    sizes = dict(zip("abcd", x.shape, strict=False)) | {"z": d.size(SIZES[:17])}
    theirs, kept = (d.chance.sample(list(sizes), d.pick(1, 2, 3)) for _ in range(2))
    ours = "abcd"[: x.rank]
    kept = [letter for letter in kept if letter in [*ours, *theirs]]
    other = d.operand(d.float, [sizes[letter] for letter in theirs])
    d.add(f"Einsum({x}, {other}, equation='{ours},{''.join(theirs)}->{''.join(kept)}')")


def sample(d):
    x = d.value("f", (4,), d.float)
    grid = d.operand(d.float, [x.shape[0], d.size(SIZES[:17]), d.size(SIZES[:17]), 2])
    options = f"padding_mode='{d.pick('zeros', 'border', 'reflection')}'"
    options += f", mode='{d.pick('nearest', 'linear')}', align_corners={d.pick(0, 1)}"
    d.add(f"GridSample({x}, {bounded(grid, -2, 2)}, {options})")


def normalise_channels(d):
    x = image(d)
    operands = f"{x}, {d.operand(d.float, x.shape[1:2])}, {d.operand(d.float, x.shape[1:2])}"
    grouped = f"GroupNormalization({operands}, num_groups={d.pick(1, 2, 4)})"
    d.add(d.pick(f"InstanceNormalization({operands})", grouped))


def pool(d):
    x, name = image(d), d.pick("Max", "Average")
    sizes, options = sweep(d, x, dilates=False)
    options += f", count_include_pad={d.pick(0, 1)}" * (name == "Average")
    windowed = f"{name}Pool({x}, kernel_shape={sizes}, {options}, ceil_mode={d.pick(0, 0, 1)})"
    d.add(d.pick(windowed, windowed, windowed, f"Global{name}Pool({x})"))


def resize(d):
    x, mode = image(d), d.pick("nearest", "linear", "cubic")
    scales = [1.0, 1.0, *(d.pick(0.5, 1.0, 1.5, 2.0, 2.0) for _ in x.shape[2:])]
    alignment = d.pick("half_pixel", "asymmetric", "align_corners")
    options = f"mode='{mode}', coordinate_transformation_mode='{alignment}'"
    d.add(f"Resize({x}, None, {scales}, {options})")


def softmax(d):
    x = d.value("f", range(1, 6))
    d.add(f"{d.pick('Softmax', 'Softmax', 'LogSoftmax')}({x}, axis={d.pick(-1, d.axis(x))})")


def normalise(d):
    x = d.value("f", range(1, 6))
    axis = d.pick(-1, -1, d.axis(x))
    if d.maybe():
        scale, shift = (d.operand(x.dtype, x.shape[axis:]) for _ in range(2))
        d.add(f"LayerNormalization({x}, {scale}, {shift}, axis={axis})")
        return
    x = d.add(f"{x} - ReduceMean({x}, [{axis}])") if d.maybe() else x
    variance = d.add(f"ReduceMean(Pow({x}, {number(2, x)}), [{axis}])")
    d.add(f"{x} / Sqrt({variance} + {number(0.001, x)})")


def gelu(d):
    x = d.value("f", dtype=d.float)
    step, half = d.add(f"Erf({x} / {number(1.4142135, x)}) + {number(1, x)}"), number(0.5, x)
    d.add(d.pick(f"{x} * {step} * {half}", f"{x} * {half} * {step}"))


def attend(d):
    q = d.value("f", (2, 3, 4), d.float)
    *batch, _, depth = q.shape
    batch, keys = [n if d.maybe(0.8) else 1 for n in batch], d.size()
    k, v = (d.operand(d.float, [*batch, keys, n]) for n in (depth, d.pick(depth, d.size())))
    swap = [*range(q.rank - 2), q.rank - 1, q.rank - 2]
    scores = d.add(f"{q} @ Transpose({k}, perm={swap}) * {number(0.25, q)}")
    if d.maybe(0.4):
        visible = d.partner(scores, "bool")
        scores = d.add(f"Where({visible}, {scores}, {number(d.pick('-inf', -9.0), q)})")
    if d.maybe(0.3):
        scores = d.add(f"{scores} + {d.partner(scores)}")
    d.add(f"Softmax({scores}) @ {v}")


def quantised(d):
    def requantised(x):
        scale = number(d.pick(0.031, 0.11), x)
        coding = f"{scale}, array({d.pick(0, 3, 100)}, '{d.pick('int8', 'uint8')}')"
        return d.add(f"DequantizeLinear(QuantizeLinear({bounded(x, -50, 50)}, {coding}), {coding})")

    x, outputs = requantised(image(d)), d.pick(*CHANNELS)
    step = number(0.013, x)
    if d.maybe():
        (sizes, options), groups = sweep(d, x), d.pick(1, 1, x.shape[1])
        shape = [outputs, x.shape[1], *sizes] if groups == 1 else [groups, 1, *sizes]
        weights = f"DequantizeLinear({d.weight('int8', shape)}, {step}, array(0, 'int8'))"
        y = d.add(f"Conv({x}, {weights}, {options}, group={groups})")
    else:
        weights = d.weight("int8", [x.shape[-1], outputs])
        y = d.add(f"{x} @ DequantizeLinear({weights}, {step}, array({d.pick(0, 2)}, 'int8'))")
    if d.maybe():
        requantised(y)


def integer_product(d):
    x, dtype = d.value("iu", (2, 3, 4), d.pick("int8", "uint8")), d.pick("int8", "uint8")
    b = d.operand(dtype, [x.shape[-1], d.size()])
    d.add(f"MatMulInteger({x}, {b}, {d.operand(x.dtype, [])}, {d.operand(dtype, [])})")


def recur(d):
    x, width = d.value("f", (3,), d.float), d.pick(*SIZES[:12])
    name, gates = d.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    w, r = (d.weight(d.float, [1, gates * width, n], 0.2) for n in (x.shape[2], width))
    direction = d.pick("forward", "reverse")
    d.add(f"{name}({x}, {w}, {r}, hidden_size={width}, direction='{direction}')", results=2)


MOVES = (
    *[product, convolve, convolve_widely] * 4,
    *[pool, resize, softmax, normalise, gelu, attend],
    *[convolve_channels_last, contract, sample, normalise_channels],
    *[quantised, integer_product, recur],
)
