"""The arena planner."""

from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from plait.plan.memory import ALIGNMENT, ArenaPlanner, Lifetime, aligned


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 4), st.integers(0, 500)), max_size=16))
def test_live_buffers_never_overlap(buffers):
    lifetimes = [Lifetime(first, first + length) for first, length, _ in buffers]
    sizes = [size for _, _, size in buffers]
    offsets, total = ArenaPlanner(lifetimes).place(sizes)
    spans = [range(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
    assert all(span.start % ALIGNMENT == 0 and span.stop <= total for span in spans)
    assert total <= sum(map(aligned, sizes))
    for (a, here), (b, there) in combinations(zip(lifetimes, spans, strict=True), 2):
        if a.first <= b.last and b.first <= a.last:
            assert set(here).isdisjoint(there)


def test_a_chain_needs_two_buffers():
    _, total = ArenaPlanner([Lifetime(i, i + 1) for i in range(10)]).place([640] * 10)
    assert total == 1280
