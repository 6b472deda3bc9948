"""The stages that make one element from each of their input's, in the background if that pays."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from plait.data.background import Slot, StageThreads
from plait.data.elements import size_of
from plait.data.node import Knobs
from plait.data.settings import Cardinality
from plait.data.stage import Item, Stage, StageContext, State, position
from plait.data.stages.function import Function
from plait.data.stages.sources import Unreplayable
from plait.support.errors import InputError, UnsupportedError
from plait.support.resources import allowed_threads
from plait.support.stateful_calls import stateful_calls

MOST_THREADS = 128
# How many elements may overtake a slow one. Each is a number in the state.
_MOST_OVERTAKING = 256
# In place of an element that had overtaken others before the checkpoint.
_GIVEN = object()
_STATE_IS_OUTSIDE = "infer runs a stateful model, whose state a checkpoint does not hold"


class _OneForOne(Stage):
    """A state is the input's, up to which all was given, and the later positions that were too."""

    input: Stage
    ratio, ordered = 1, True

    @property
    def cardinality(self) -> Cardinality:
        return self.input.cardinality

    def function(self, scope: StageContext) -> Callable[[Any], Any]:
        return lambda element: element

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        base, listed = state or (None, ())
        given, states = set(listed), dict[int, State]()
        in_order, node = self.ordered or scope.in_order, scope.node
        source = scope.input(base, in_order=scope.in_order or not self.ordered)
        apply: Callable[[Item], Any] = partial(node.timed, partial(self.call, self.function(scope)))

        def apply_once(item: Item) -> Any:
            return _GIVEN if item[1][0] in listed else apply(item)

        with _Mappers(scope, source, apply_once if listed else apply) as mappers:
            while True:
                overtakes = not in_order and len(given) < _MOST_OVERTAKING
                is_shared = mappers.is_active or (node.threads and not scope.is_brief)
                if not (is_shared and (slot := mappers.take(overtakes))):
                    if not (item := next(source, None)):
                        return
                    element, after = mappers.apply(item), item[1]
                elif not slot.error:
                    element, after = slot.element, slot.state
                elif isinstance(slot.error, StopIteration):
                    return
                else:
                    raise slot.error
                slot = item = None
                if in_order and not given:
                    base = after
                    yield element, (after, ())
                    continue
                given.add(after[0])
                states[after[0]] = after
                while (following := position(base) + 1) in states:
                    base = states.pop(following)
                    given.remove(following)
                if element is not _GIVEN:
                    yield element, (base, sorted(given))


class _Mappers(StageThreads):
    """Each thread reads an element of the input, in turn, and then works on it."""

    def __init__(
        self, scope: StageContext, source: Iterator[Item], apply: Callable[[Item], Any]
    ) -> None:
        super().__init__(scope)
        self._stage, self._source, self.apply = scope.stage, source, apply
        self._is_tuned = bool(scope.stage.knobs and scope.stage.knobs.threads is None)
        self._slots: deque[Slot] = deque()
        self.is_active = self._is_reading = self._has_ended = False

    def take(self, overtakes: bool) -> Slot | None:
        """None hands the input back to the consumer."""
        slots = self._slots
        while True:
            with self.lock:
                self.is_active = bool(slots or self.node.threads)
                if not self.is_active:
                    return None
                if slots and slots[0].is_done:
                    slot: Slot | None = slots[0]
                else:
                    slot = next(filter(_has_succeeded, slots), None) if overtakes else None
                if slot:
                    slots.remove(slot)
                    self.release(slot)
                    return slot
                self.recruit()
            self.wait()

    def has_job(self) -> bool:
        if not self.is_active or self._is_reading or self._has_ended:
            return False
        held = len(self._slots)
        return not held or (held < self.node.threads + self.node.buffer and self.has_room())

    def claim(self) -> Callable[[], None]:
        self._is_reading = True
        return partial(self._make, self.reserve(self._slots))

    def _make(self, slot: Slot) -> None:
        try:
            item = next(self._source)
            assert self.node.input
            self.node.input.note_size(source_size := size_of(item[0]))
            with self.lock:
                slot.state, self._is_reading = item[1], False
                self.recruit()
            calls, element = stateful_calls.count, self.apply(item)
            if stateful_calls.count != calls and self._is_tuned:
                raise self._out_of_turn(item)
            del item
            size = size_of(element)
        except BaseException as error:
            self._has_ended = True
            self.finish(slot, None, error=error)
        else:
            with self.lock:
                self.node.note_source_size(source_size)
                self.finish(slot, element, size)

    def _out_of_turn(self, item: Item) -> InputError:
        error = InputError(
            "the function first called a stateful model after the tuner had given it threads, "
            "so the calls may be out of order: pass parallelism=1"
        )
        self._stage.blame(error, f"on element {item[1][0] - 1} of its input")
        return error


def _has_succeeded(slot: Slot) -> bool:
    return slot.is_done and not slot.error


class Map(_OneForOne):
    def __init__(
        self,
        input: Stage,
        function: Callable[[Any], Any],
        parallelism: int | None,
        ordered: bool,
        processes: bool,
    ) -> None:
        self.input, self._function, self.ordered = input, Function(function), ordered
        self.label = f"map({self._function.name})"
        most = 2 * allowed_threads() if processes else MOST_THREADS
        threads = 0 if parallelism == 1 else parallelism
        self.knobs = Knobs(threads, most, is_remote=processes)

    def function(self, scope: StageContext) -> Callable[[Any], Any]:
        if not (self.knobs and self.knobs.is_remote):
            return self._function.call
        from plait.data.remote import Processes

        with scope.run.lock:
            pool = scope.run.resources.setdefault(scope.node, Processes(scope.node))
        return partial(pool.apply, pool.pickled(self._function))


class Prefetch(_OneForOne):
    label = "prefetch"

    def __init__(self, input: Stage, size: int | None) -> None:
        self.input, self.knobs = input, Knobs(1, 1, size and size - 1)


class Infer(_OneForOne):
    label = "infer"

    def __init__(self, input: Stage, model: Any) -> None:
        needed = "run", "inputs", "outputs", "threads", "workers"
        if not all(hasattr(model, name) for name in needed):
            raise InputError(f"infer needs a model from plait.load, found {type(model).__name__}")
        self.input, self._model, replicas = input, model, model.workers or 1
        cores = max(model.threads / replicas, 1)
        self.knobs = Knobs(None, replicas, cores=cores, is_remote=bool(model.workers))

    def function(self, scope: StageContext) -> Callable[[Any], Any]:
        model, names = self._model, {spec.name for spec in self._model.inputs}
        results = {spec.name for spec in model.outputs}

        def infer(element: Any) -> Any:
            if not isinstance(element, Mapping):
                return model(*element) if isinstance(element, tuple) else model(element)
            others = {key: value for key, value in element.items() if key not in names}
            if clashes := results & others.keys():
                raise InputError(
                    f"the model's output {min(clashes)!r} would replace the element's own entry "
                    "of that name: rename or drop the entry in a map before infer"
                )
            return others | model.run({key: element[key] for key in names.intersection(element)})

        return infer


class InferInTurn(Infer):
    """For a stateful model: one element at a time, in order, and only when it is asked for."""

    def __init__(self, input: Stage, model: Any) -> None:
        super().__init__(input, model)
        assert self.knobs
        self.knobs = replace(self.knobs, threads=0, most_threads=1)

    def identity(self) -> str:
        raise Unreplayable(_STATE_IS_OUTSIDE)

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        if scope.in_lane:
            raise UnsupportedError(
                "a stateful model cannot run inside interleave, whose datasets would mix their "
                "elements in its one state: use flat_map"
            )
        refusal = Unreplayable(_STATE_IS_OUTSIDE)
        for element, _ in super().items(replace(scope, in_order=True), state):
            yield element, refusal
