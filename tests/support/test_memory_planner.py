"""The arena planner."""

from itertools import combinations
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from plait.support import memory_planner
from plait.support.memory_planner import (
    ALIGNMENT,
    ArenaPlanner,
    Lifetime,
    aligned,
    conflicts_in_any_order,
    conflicts_in_sequence,
    peak_of_live,
)


def spans_of(sizes, conflicts):
    offsets, total = ArenaPlanner(len(sizes), conflicts).place(sizes)
    spans = [range(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
    assert all(span.start % ALIGNMENT == 0 and span.stop <= total for span in spans)
    assert total <= sum(map(aligned, sizes))
    return spans, total


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 4), st.integers(0, 500)), max_size=16))
def test_live_buffers_never_overlap(buffers):
    lifetimes = [Lifetime(first, first + length) for first, length, _ in buffers]
    sizes = [size for _, _, size in buffers]
    spans, total = spans_of(sizes, conflicts_in_sequence(lifetimes))
    for (a, here), (b, there) in combinations(zip(lifetimes, spans, strict=True), 2):
        if a.first <= b.last and b.first <= a.last:
            assert set(here).isdisjoint(there)
    levels = [
        sum(
            size for (first, last), size in zip(lifetimes, sizes, strict=True) if first <= i <= last
        )
        for i in range(13)
    ]
    assert peak_of_live(lifetimes, sizes) == max(levels) <= total


@st.composite
def task_graphs(draw):
    """For each task those before it, and for each buffer its writer and its readers."""
    after, users = [], []
    for task in range(draw(st.integers(1, 9))):
        reads = draw(st.sets(st.sampled_from(range(len(users))), max_size=3)) if users else set()
        others = draw(st.sets(st.sampled_from(range(task)), max_size=1)) if task else set()
        after.append(sorted({users[buffer][0] for buffer in reads} | others))
        for buffer in reads:
            users[buffer].append(task)
        users += ([task] for _ in range(draw(st.integers(0, 2))))
    return after, users


def moments(after):
    """Every state that any executor can reach: the tasks that are done, and all that may run."""
    seen, frontier = set(), {frozenset()}
    while frontier:
        seen.add(done := frontier.pop())
        ready = {task for task, earlier in enumerate(after) if done.issuperset(earlier)} - done
        yield done, ready
        frontier |= {done | {task} for task in ready} - seen


@settings(max_examples=300)
@given(task_graphs(), st.data())
def test_buffers_conflict_exactly_if_some_legal_order_has_both_alive(graph, data):
    after, users = graph
    together = set()
    for done, running in moments(after):
        alive = [i for i, tasks in enumerate(users) if tasks[0] in done | running]
        together.update(combinations([i for i in alive if not done.issuperset(users[i])], 2))
    conflicts = list(conflicts_in_any_order(users, after))
    assert sorted(conflicts) == sorted(together)
    spans, _ = spans_of([data.draw(st.integers(1, 300)) for _ in users], conflicts)
    assert all(set(spans[a]).isdisjoint(spans[b]) for a, b in together)


def test_a_chain_needs_two_buffers():
    count = 10
    in_order = conflicts_in_sequence([Lifetime(i, i + 1) for i in range(count)])
    after = [[], *([i] for i in range(count))]
    in_any = conflicts_in_any_order([[i, i + 1] for i in range(count)], after)
    assert [spans_of([640] * count, each)[1] for each in (in_order, in_any)] == [1280, 1280]


@given(task_graphs())
def test_a_crowd_gets_memory_of_its_own_and_still_never_overlaps(graph):
    after, users = graph
    lifetimes, sizes = [Lifetime(tasks[0], tasks[-1]) for tasks in users], [64] * len(users)
    for find in (
        lambda: conflicts_in_any_order(users, after),
        lambda: conflicts_in_sequence(lifetimes),
    ):
        together = list(find())
        with patch.object(memory_planner, "CROWD", 2):
            conflicts = list(find())
        assert len(conflicts) <= 3 * len(users)
        spans, _ = spans_of(sizes, conflicts)
        assert all(set(spans[a]).isdisjoint(spans[b]) for a, b in together)


def test_growing_buffers_are_seldom_placed_again():
    planner, placements = ArenaPlanner(3, [(0, 1), (1, 2)]), set()
    for length in [*range(1000, 1200), 10]:
        sizes = [256 * length, 4096, 128 * length]
        offsets, total = planner.place(sizes)
        for a, b in (0, 1), (1, 2):
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]
        assert max(map(sum, zip(offsets, sizes, strict=True))) <= total <= 1.13 * sum(sizes[:2])
        placements.add(total)
    assert len(placements) == 4
