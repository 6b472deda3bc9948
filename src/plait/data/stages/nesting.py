"""The stages whose function turns each element into many: a dataset, or any iterable."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from plait.data.background import Slot, StageThreads
from plait.data.elements import size_of
from plait.data.node import Knobs
from plait.data.stage import Described, Item, Stage, StageContext, State, close_items, position
from plait.data.stages.function import Function
from plait.support.errors import InputError
from plait.support.interrupts import reraise_interrupt

# Text and mappings are single elements, and a set's order differs from process to process.
_NOT_LISTS = str, bytes, Mapping, set, frozenset


class _Nesting(Stage):
    rereads = True

    def __init__(self, input: Stage, function: Callable[[Any], Iterable[Any]]) -> None:
        self.input, self._function = input, Function(function)

    def _expanded(self, scope: StageContext, item: Item, state: State) -> Iterator[Item]:
        """An iterable resumes by being made again, and losing what it had given."""
        many = self.call(self._function.call, item)
        try:
            if isinstance(many, Described):
                yield from scope.inner(many._stage, state, item[1][0])
            elif isinstance(many, Iterable) and not isinstance(many, _NOT_LISTS):
                for count, element in islice(enumerate(many, 1), position(state), None):
                    yield element, (count, None)
            else:
                raise InputError(
                    f"expected a dataset or a list of elements, found {type(many).__name__}"
                )
        except Exception as error:
            error.add_note(f"within {self.label}, on element {item[1][0] - 1} of its input")
            raise


class FlatMap(_Nesting):
    def __init__(self, input: Stage, function: Callable[[Any], Iterable[Any]]) -> None:
        super().__init__(input, function)
        self.label = f"flat_map({self._function.name})"

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        before, inner = state or (None, None)
        for item in scope.input(before):
            for element, after in self._expanded(scope, item, inner):
                yield element, (before, after)
            before, inner = item[1], None


class _Lane:
    """One element of the input, as it is being expanded."""

    def __init__(self, items: Iterator[Item], state: Any) -> None:
        """`state` is the input's before that element and the expansion's, or empty if unread."""
        self.items, self.state = items, state
        self.slots: deque[Slot] = deque()
        self.is_free = True  # Nobody is reading it, and it has not ended.


class Interleave(_Nesting):
    """A state is the input's, whose turn it is and how much of that is spent, and each lane's."""

    def __init__(
        self,
        input: Stage,
        function: Callable[[Any], Iterable[Any]],
        cycle: int,
        block: int,
        parallelism: int | None,
        ordered: bool,
    ) -> None:
        super().__init__(input, function)
        self._cycle, self._block, self._ordered = cycle, block, ordered
        self.label = f"interleave({self._function.name}, {cycle}, {block})"
        self.knobs = Knobs(0 if parallelism == 1 else parallelism, cycle)

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        last, turn, spent, states = state or (None, 0, 0, [()] * self._cycle)
        source, overtakes = scope.input(last), not (self._ordered or scope.in_order)

        failure: Exception | None = None

        def following() -> _Lane | None:
            """An error of the input is raised in this lane's turn, after all that comes before."""
            nonlocal last, failure
            try:
                item = None if failure else next(source, None)
            except Exception as error:
                reraise_interrupt(error)
                failure = error
            if failure:
                return _Lane(_raising(failure), ())
            if not item:
                return None
            before, last = last, item[1]
            return _Lane(self._expanded(scope, item, None), (before, None))

        lanes = self._reopened(scope, states)
        for number in (*range(turn, len(lanes)), *range(turn)):
            if states[number] is not None and not states[number]:
                lanes[number] = following()
        with _Readers(scope, lanes) as readers:
            while any(lanes):
                chosen, item = readers.take(turn, overtakes) if lanes[turn] else (turn, None)
                spent = spent + 1 if chosen == turn else 1
                if lane := lanes[chosen]:
                    if item:
                        lane.state = lane.state[0], item[1]
                    else:
                        lanes[chosen] = following()
                turn = chosen
                if not item or spent >= self._block:
                    turn, spent = (turn + 1) % len(lanes), 0
                if item:
                    yield item[0], (last, turn, spent, [lane and lane.state for lane in lanes])

    def _reopened(self, scope: StageContext, states: Sequence[Any]) -> list[_Lane | None]:
        """Their elements are read again in one pass, unless they lie far apart."""
        lanes: list[_Lane | None] = [None] * len(states)
        source: Iterator[Item] = iter(())
        reached = -self._cycle - 1
        for start, number in sorted((position(s[0]), n) for n, s in enumerate(states) if s):
            before, inner = states[number]
            if start - reached > self._cycle:
                close_items(source)
                source, reached = scope.input(before, is_brief=True), start
            item, reached = next(islice(source, start - reached, None)), start + 1
            lanes[number] = _Lane(self._expanded(scope, item, inner), (before, inner))
        close_items(source)
        return lanes


def _raising(error: Exception) -> Iterator[Item]:
    raise error
    yield


class _Readers(StageThreads):
    """Each thread reads the lane whose next element is needed soonest."""

    def __init__(self, scope: StageContext, lanes: list[_Lane | None]) -> None:
        super().__init__(scope)
        self._lanes, self._turn, self._is_brief = lanes, 0, scope.is_brief

    def take(self, turn: int, overtakes: bool) -> tuple[int, Item | None]:
        """The lane's number, and its next item unless it has ended."""
        lane = self._lanes[turn]
        assert lane
        while True:
            with self.lock:
                self._turn = turn
                if not (lane.slots or (self.node.threads and not self._is_brief)):
                    lane.is_free = False
                    break
                if arrived := self._arrived(turn, overtakes):
                    return arrived
                self.recruit()
            self.wait()
        try:
            item = self.node.timed(next, lane.items)
        except StopIteration:
            return turn, None
        lane.is_free = True
        return turn, item

    def has_job(self) -> bool:
        return not self._is_brief and self._neediest() is not None

    def claim(self) -> Callable[[], None]:
        lane = self._neediest()
        assert lane
        lane.is_free, slot = False, self.reserve(lane.slots)
        self.recruit()
        return partial(self._read, lane, slot)

    def _arrived(self, turn: int, overtakes: bool) -> tuple[int, Item | None] | None:
        for number, lane in self._in_turn() if overtakes else [(turn, self._lanes[turn])]:
            if lane and lane.slots and lane.slots[0].is_done:
                self.release(slot := lane.slots.popleft())
                if slot.error and not isinstance(slot.error, StopIteration):
                    raise slot.error
                return number, None if slot.error else (slot.element, slot.state)
        return None

    def _in_turn(self) -> list[tuple[int, _Lane]]:
        numbered = list(enumerate(self._lanes))
        return [(n, lane) for n, lane in numbered[self._turn :] + numbered[: self._turn] if lane]

    def _neediest(self) -> _Lane | None:
        lanes = [lane for _, lane in self._in_turn()]
        free = (lane for lane in lanes if lane.is_free)
        lane = min(free, key=lambda lane: len(lane.slots), default=None)
        if lane is None or (lane is self._lanes[self._turn] and not lane.slots):
            return lane
        held = sum(len(lane.slots) for lane in lanes)
        return lane if held < self.node.threads + self.node.buffer and self.has_room() else None

    def _read(self, lane: _Lane, slot: Slot) -> None:
        try:
            element, slot.state = self.node.timed(next, lane.items)
            size = size_of(element)
        except BaseException as error:
            self.finish(slot, None, error=error)
        else:
            with self.lock:
                lane.is_free = True
                self.finish(slot, element, size)
