"""Operators that move elements, which the CPU backend turns into strides where it can."""

from tests.differential.draft import SIZES
from tests.differential.moves.arithmetic import number

AXES = range(1, 6)


def extent(x, axis):
    return f"Gather(Shape({x}), [{axis}])"


def transpose(d):
    x = d.value(ranks=range(2, 6))
    d.add(f"Transpose({x}, perm={d.chance.sample(range(x.rank), x.rank)})")


def reshape(d):
    x = d.value(ranks=AXES)
    axis = d.axis(x) % x.rank
    before, after = f"Shape({x}, end={axis})", f"Shape({x}, start={axis + 1})"
    part, size = d.pick(2, 3, 4), extent(x, axis)
    merged = f"{size} * ReduceProd(Shape({x}, start={axis + 1}, end={axis + 2}))"
    target = d.pick(
        f"{before}, [{part}], {size} / {part}, {after}",
        f"{before}, {size} / {part}, [{part}], {after}",
        f"{before}, {merged}, Shape({x}, start={axis + 2})",
        f"{after}, {size}, {before}",
    )
    reshaped = f"Reshape({x}, Concat({target}, axis=0), allowzero=1)"
    others = f"Flatten({x}, axis={axis})", f"Unsqueeze({x}, [{axis}])", f"Squeeze({x}, [{axis}])"
    d.add(d.pick(reshaped, reshaped, reshaped, *others))


def cut(d):
    x, step = d.value(ranks=AXES), d.pick(1, 1, 1, 2, 3, -1, -2)
    ends = d.pick(0, 0, 1, 2, -3), d.pick(-1, 2, 5, 2**63 - 1, 2**63 - 1)
    start, stop = ends if step > 0 else (ends[1], d.pick(0, -(2**63)))
    d.add(f"Slice({x}, [{start}], [{stop}], [{d.axis(x)}], [{step}])")


def split(d):
    x, parts = d.value(ranks=AXES), d.pick(2, 2, 3)
    d.add(f"Split({x}, axis={d.axis(x)}, num_outputs={parts})", results=parts)


def concatenate(d):
    x = d.value(ranks=AXES)
    axis, parts = d.axis(x) % x.rank, [x]
    for _ in range(d.pick(1, 1, 2, 3)):
        size = d.pick(x.shape[axis], d.size(SIZES[:17], symbolic=0.5))
        part = d.operand(x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
        # A part that is computed may be written straight into its slice.
        parts.append(d.add(f"Abs({part})") if x.kind != "b" and d.maybe() else part)
    d.chance.shuffle(parts)
    d.add(f"Concat({', '.join(map(str, parts))}, axis={axis})")


def pad(d):
    x, mode = d.value("iuf", AXES), d.pick("constant", "constant", "edge", "reflect", "wrap")
    amounts = [d.pick(0, 0, 0, 1, 2, -(mode == "constant")) for _ in range(2 * x.rank)]
    d.add(f"Pad({x}, {amounts}, {number(d.pick(0, 0, 3), x)}, mode='{mode}')")


def repeat(d):
    x = d.value(ranks=AXES)
    tiled = f"Tile({x}, {[d.pick(1, 1, 2, 3) for _ in x.shape]})"
    d.add(d.pick(tiled, f"Expand({x}, Shape({d.partner(x)}))"))


def positions(d, x, axis, shape):
    """Indices that come from data, from either end of the axis."""
    size = x.shape[axis]
    d.require(all(size) if isinstance(size, tuple) else size)
    size = f"Gather(Shape({x}), {axis})"
    return f"Mod({d.operand('int64', shape)}, {size} * 2) - {size}"


def gather(d):
    x = d.value(ranks=AXES)
    axis, shape = d.axis(x), [d.size(SIZES[:12]) for _ in range(d.pick(0, 1, 1, 2))]
    if d.maybe(0.2):
        d.add(f"GatherND({x}, {positions(d, x, 0, [*shape, 1])})")
    else:
        d.add(f"Gather({x}, {positions(d, x, axis, shape)}, axis={axis})")


def by_elements(d):
    x = d.value("iuf", AXES)
    axis, shape = d.axis(x), list(x.shape)
    shape[axis] = d.size(SIZES[:12])
    index, reduction = positions(d, x, axis, shape), d.pick("none", "add", "max", "min")
    options = f"axis={axis}, reduction='{reduction}'"
    scatter = f"ScatterElements({x}, {index}, {d.operand(x.dtype, shape)}, {options})"
    d.add(d.pick(scatter, f"GatherElements({x}, {index}, axis={axis})"))


def scatter_rows(d):
    x, rows = d.value("iuf", AXES), d.size(SIZES[:12])
    index, updates = positions(d, x, 0, [rows, 1]), d.operand(x.dtype, [rows, *x.shape[1:]])
    d.add(f"ScatterND({x}, {index}, {updates}, reduction='{d.pick('none', 'add', 'max')}')")


def rearrange(d):
    x = d.value(ranks=range(2, 6))
    if x.rank == 4 and isinstance(x.shape[1], int) and x.shape[1] % 4 == 0:
        d.add(f"DepthToSpace({x}, blocksize=2, mode='{d.pick('DCR', 'CRD')}')")
    else:
        d.add(f"Trilu({x}, {d.pick(0, 1, -2)}, upper={d.pick(0, 1)})")


def sized_by_data(d):
    x = d.value("iuf", AXES)
    kept = f"Greater(Reshape({x}, [-1]), {number(0, x)})"
    d.add(d.pick(f"NonZero({x})", f"Abs(Compress({x}, {kept}))"))


def count_up(d):
    x = d.value("if", AXES)
    d.add(f"{x} + CastLike(Range(0, Gather(Shape({x}), -1), 1), {x})")


MOVES = (
    *[transpose, reshape, concatenate] * 3,
    *[cut, cut, split, pad, pad, repeat, gather, by_elements, scatter_rows],
    *[rearrange, sized_by_data, count_up],
)
