"""What a stage is, and how one opens another.

Each element travels with a state: plain data from which the stage, and all before it, would go on
just after that element. So a checkpoint is the state of the last element that the consumer got, and
nothing that is buffered or in flight needs saving. States are never changed, and share their parts.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar, Protocol, TypeAlias

from plait.data.elements import size_of
from plait.data.node import Knobs, StageNode
from plait.data.settings import Cardinality
from plait.support.interrupts import Alarm, in_background, reraise_interrupt
from plait.support.stateful_calls import stateful_calls

# How many elements a stage has given, and the rest of its state. None is its start.
State: TypeAlias = Any
Item: TypeAlias = tuple[Any, State]

_SIZE_PERIOD = 32
_PRUNING_PERIOD = 32
_BLAME = "in the pipeline's stage"


def position(state: State) -> int:
    return state[0] if state else 0


def close_items(items: Iterator[Item]) -> None:
    """Left to the collector, a generator's clean-up would print an interrupt and drop it."""
    try:
        if isinstance(items, Generator):
            items.close()
    except ValueError as error:  # Another thread is inside, and is about to leave.
        reraise_interrupt(error)


class Stopped(BaseException):
    """The iterator was closed while this thread was making an element."""


class Stage(ABC):
    """Immutable. `label` has all the arguments that affect which elements it gives."""

    label: str
    input: Stage | None = None
    ratio: float | None = None  # Elements consumed for each one made, if that is fixed.
    knobs: Knobs | None = None  # One that has them times its own work.
    # Whether it resumes by reading some of its input again, which must then come in the same order.
    rereads: ClassVar[bool] = False

    @abstractmethod
    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        """Go on from one of the states that it has yielded, or from None."""

    @property
    def cardinality(self) -> Cardinality:
        return None

    def identity(self) -> str:
        """What a checkpoint must agree on."""
        return self.label

    def accepts(self, identity: str, seed: int) -> bool:
        """Whether it can go on from a checkpoint of that stage. `seed` is the checkpoint's."""
        return identity == self.identity()

    def chain(self) -> list[Stage]:
        """From the source to this stage."""
        return [*(self.input.chain() if self.input else ()), self]

    def blame(self, error: BaseException, place: str) -> None:
        if not any(note.startswith(_BLAME) for note in getattr(error, "__notes__", ())):
            error.add_note(f"{_BLAME} {self.label}, {place}")

    def call(self, function: Callable[[Any], Any], item: Item) -> Any:
        """Apply a user's function to an element of the input."""
        try:
            return function(item[0])
        except StopIteration as error:
            failure = RuntimeError("the function raised StopIteration")
            self.blame(failure, f"on element {item[1][0] - 1} of its input")
            raise failure from error
        except Exception as error:
            self.blame(error, f"on element {item[1][0] - 1} of its input")
            raise


class Described:
    """A dataset, as the stages know it."""

    _stage: Stage


class Background(Protocol):
    def recruit(self) -> None:
        """Start or dismiss threads, as the settings now say. The run's lock is held."""

    def stop(self) -> None:
        """The run's lock is held."""


class Run:
    """What all the stages of one iterator share."""

    def __init__(self, seed: int, ram_budget: float) -> None:
        self.seed = seed  # For the shuffles that were given none.
        # It is reentrant, since the collector may close a stage on any thread at any time.
        self.lock = threading.RLock()
        self.ram_budget, self.buffered, self.most_buffered = ram_budget, 0.0, 0.0
        self.is_closed = self.has_warned = False
        self.alarm = Alarm()  # Wakes the tuner.
        self.backgrounds: set[Background] = set()
        self.threads: list[threading.Thread] = []
        self.resources: dict[StageNode, Any] = {}  # Each has `close`.

    def start(self, thread: threading.Thread, on_failure: Callable[[RuntimeError], None]) -> None:
        """Start it soon, unless the run is closed by then."""

        def start() -> None:
            with self.lock:
                try:
                    if not self.is_closed:
                        thread.start()
                        self.threads = [thread, *filter(threading.Thread.is_alive, self.threads)]
                except RuntimeError as error:
                    on_failure(error)

        in_background(start)

    def keep_in_turn(self, node: StageNode) -> None:
        """Take a stage's threads out of the tuner's hands, and leave it none."""
        with self.lock:
            assert node.knobs
            node.knobs, node.threads = replace(node.knobs, threads=0), 0

    def hold(self, size: float) -> None:
        """Count bytes into the buffers, or out of them. The lock is held."""
        self.buffered += size
        if self.buffered > self.most_buffered:
            self.most_buffered = self.buffered

    def node(self, stage: Stage, in_lane: bool = False) -> StageNode:
        """The lanes of an `interleave` are what runs in parallel, and not the stages in them."""
        knobs = stage.knobs
        if in_lane and knobs and knobs.threads is None:
            knobs = replace(knobs, threads=0)
        node = StageNode(stage.label, knobs, self.alarm.ring)
        node.ratio = stage.ratio
        node.input = self.node(stage.input, in_lane) if stage.input else None
        return node


@dataclass(frozen=True)
class StageContext:
    """One opening of a stage."""

    run: Run
    stage: Stage
    node: StageNode
    epoch: tuple[int, ...] = ()  # Which turn this is of each `repeat` and `flat_map` around it.
    in_order: bool = False  # Whether a later stage relies on the order, whatever `ordered` says.
    is_sharded: bool = False  # Whether other processes must get the same order, too.
    outer: tuple[StageNode, ...] = ()  # The inputs of the `flat_map` and `interleave` around it.
    in_lane: bool = False
    is_brief: bool = False  # Only an element or two are wanted, so nothing should read ahead.
    opened: list[Any] = field(default_factory=list)  # Generators, which end with this opening.

    def input(self, state: State, **changes: Any) -> Generator[Item, None, None]:
        assert self.stage.input and self.node.input
        changes.setdefault("in_order", self.in_order or self.stage.rereads)
        return self._open_other(state, stage=self.stage.input, node=self.node.input, **changes)

    def inner(self, stage: Stage, state: State, number: int) -> Generator[Item, None, None]:
        """A dataset that this stage's function has returned. Those of one form share nodes."""
        form = tuple((type(each), each.knobs, each.ratio) for each in stage.chain())
        in_lane = self.in_lane or self.stage.knobs is not None
        node = self.node.inner.get(form)
        node = node or self.node.inner.setdefault(form, self.run.node(stage, in_lane))
        assert self.node.input
        epoch, outer = (*self.epoch, number), (*self.outer, self.node.input)
        changes = {"epoch": epoch, "outer": outer, "in_lane": in_lane}
        return self._open_other(state, stage=stage, node=node, **changes)

    def open(self, state: State) -> Generator[Item, None, None]:
        run, stage, node = self.run, self.stage, self.node
        count, own = state or (0, None)
        items = stage.items(self, own)
        advance: Callable[[Iterator[Item]], Item] = (
            next if stage.knobs else partial(node.timed, next)
        )
        if node.knobs and node.knobs.threads is None:
            advance = self._advance_tunable
        try:
            while not run.is_closed:
                try:
                    element, own = advance(items)
                except StopIteration:
                    return
                except Exception as error:
                    stage.blame(error, f"making its element {count}")
                    raise
                if not node.delivered % _SIZE_PERIOD:
                    node.note_size(size_of(element))
                node.delivered += 1
                count += 1
                yield element, (count, own)
                del element
            raise Stopped
        finally:
            for each in (*self.opened, items):
                close_items(each)

    def _open_other(self, state: State, **changes: Any) -> Generator[Item, None, None]:
        items = replace(self, opened=[], **changes).open(state)
        with self.run.lock:
            if len(self.opened) % _PRUNING_PERIOD == 0:
                self.opened[:] = filter(attrgetter("gi_frame"), self.opened)
            self.opened.append(items)
        return items

    def _advance_tunable(self, items: Iterator[Item]) -> Item:
        """Threads would call a stateful model, in this stage or before it, ahead of its turn."""
        calls, item = stateful_calls.count, next(items)
        if stateful_calls.count != calls:
            self.run.keep_in_turn(self.node)
        return item
