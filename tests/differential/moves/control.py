"""Branches and loops, whose regions are random graphs that read the values around them."""

from tests.differential.case import Region
from tests.differential.draft import Draft
from tests.differential.moves.arithmetic import number


def inside(d, x):
    d.require(d.depth < 2)
    inner = Draft(d.chance, d.family, d)
    inner.values.append(x)
    return inner


def like(inner, x):
    """A result of the type of x that depends on the region's newest value."""
    newest = inner.values[-1]
    if (newest.dtype, newest.shape) == (x.dtype, x.shape):
        return inner.add(f"Identity({newest})")
    inner.require(newest.kind != "b")
    return inner.add(
        f"Where(Greater(ReduceMax({newest}, keepdims=0), {number(1, newest)}), {x}, {x} + {x})"
    )


def region(inner, parameters, outputs):
    return Region(inner.name("g"), tuple(parameters), tuple(inner.steps), tuple(outputs))


def branch(d):
    x, regions = d.value("iuf"), []
    for _ in range(2):
        inner = inside(d, x)
        inner.grow(d.pick(0, 1, 1))
        regions.append(region(inner, (), [like(inner, x)]))
    from_data = f"Greater(ReduceMin({x}, keepdims=0), {number(0, x)})"
    test = d.pick(d.input("bool", ()), from_data, f"Less(Size({x}), 60)")
    options = f"then_branch='{regions[0].name}', else_branch='{regions[1].name}'"
    d.add(f"If({test}, {options})", regions=tuple(regions))


def loop(d):
    x = d.value("iuf")
    trip, go = d.declare("int64", ()), d.declare("bool", ())
    first, second = d.declare(x.dtype, x.shape), d.declare(x.dtype, x.shape)
    inner = inside(d, first)
    if d.maybe(0.3):
        inner.add(f"{first} + CastLike({trip}, {first})")
    inner.grow(d.pick(1, 1, 2))
    stacked = [inner.add(f"Identity({inner.values[-1]})")] if d.maybe(0.4) else []
    # Values that swap places must not overwrite one another.
    carried = d.chance.sample([like(inner, first), d.pick(first, second)], 2)
    more = inner.add(d.pick(f"Identity({go})", f"Less({trip}, 1)"))
    body = region(inner, (trip, go, first, second), [more, *carried, *stacked])
    trips = d.pick(1, 2, 3, f"Mod({d.input('int64', ())}, 4)", f"Mod(Size({x}), 3) + 1")
    operands = f"{trips}, True, {x}, {d.operand(x.dtype, x.shape)}"
    d.add(f"Loop({operands}, body='{body.name}')", 2 + len(stacked), (body,))


def growing_loop(d):
    x = d.value("iuf", range(1, 4))
    trip, go, total = d.declare("int64", ()), d.declare("bool", ()), d.declare(x.dtype, x.shape)
    inner = inside(d, total)
    longer = inner.add(f"Concat({total}, Abs({x}), axis={d.axis(x)})")
    body = region(inner, (trip, go, total), [go, longer])
    d.add(f"Loop({d.pick(0, 1, 3)}, True, {x}, body='{body.name}')", regions=(body,))


def sliding_loop(d):
    """Its slice moves with the counter, and may be cut short by the end of the axis."""
    x = d.value("iuf", range(1, 4))
    trip, go, total = d.declare("int64", ()), d.declare("bool", ()), d.declare(x.dtype, x.shape)
    inner, axis, width = inside(d, total), d.axis(x), d.pick(1, 2, 5)
    start = f"Unsqueeze({trip}, [0]) * {d.pick(1, width)}"
    window = f"Slice({x}, {start}, {start} + {width}, [{axis}])"
    more = inner.add(f"{total} + ReduceSum({window}, [{axis}])")
    body = region(inner, (trip, go, total), [go, more])
    trips = d.pick(2, 3, f"Min(Size({x}) / 7, 20)")
    d.add(f"Loop({trips}, True, {x}, body='{body.name}')", regions=(body,))


def scan(d):
    x = d.value("iuf", range(1, 5))
    axis = d.axis(x) % x.rank
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    state, row = d.declare(x.dtype, shape), d.declare(x.dtype, shape)
    inner = inside(d, row)
    total = inner.add(f"Max({state}, {row})")
    inner.grow(d.pick(0, 1))
    stacked = inner.add(f"Identity({inner.values[-1]})")
    body = region(inner, (state, row), [total, stacked])
    options = f"scan_input_axes=[{axis}], scan_input_directions=[{d.pick(0, 1)}]"
    operands = f"{d.operand(x.dtype, shape)}, {x}, num_scan_inputs=1"
    d.add(f"Scan({operands}, {options}, body='{body.name}')", 2, (body,))


MOVES = (branch, loop, growing_loop, sliding_loop, scan)
