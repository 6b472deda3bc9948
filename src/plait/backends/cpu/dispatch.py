"""The native side of the thread pool: code that runs a whole plan without returning to Python.

A caller offers its frame to idle workers, and starts on the steps at once. Each step's items are
divided into one lane per thread. A thread drains its own lane, which keeps it on the rows that it
wrote in the step before, and then steals from the others. A step ends when its items are done,
not when all threads have arrived, so a worker that is late, or busy elsewhere, stalls nobody.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from plait.backends.cpu.dsl import Atomic, Code, Expr, Function, Index, View
from plait.backends.cpu.target import Target

WORD = 8

# An idle worker sleeps after this many spins, which is a fraction of a millisecond.
IDLE_SPINS = 8192
# Within a call, a thread that has waited this long offers its core to the one it waits for.
PATIENT_SPINS = 1024


class Plan(IntEnum):
    """The header of a plan: words that all calls with one signature share. The steps follow."""

    STEP_COUNT = 0
    LANES = 1
    COUNTERS = 2  # Where in the frame they start, in words.
    COUNTER_ROW = 3  # Words. Row 0 counts each step's finished items, and row 1 + i is lane i's.
    SCRATCH = 4  # Where in the frame it starts, in bytes.
    SCRATCH_PER_LANE = 5
    STEPS = 6


class Step(IntEnum):
    KERNEL = 0
    ARGUMENTS = 1  # Where in the plan they start, in words.
    ITEMS = 2
    GRAIN = 3  # The items in one claim. Zero keeps the whole step on the calling thread.
    SIZE = 4


class Frame(IntEnum):
    """The header of one call's memory. Its counters, scratch and arena follow."""

    PLAN = 0
    STATUS = 1  # Zero, or one more than the step that failed. Anything else also stops the call.
    FAULT = 2  # Two words.
    JOINED = 8
    LEFT = 9
    BASES = 16  # The addresses that operands are relative to.


class Pool(IntEnum):
    WORKER_COUNT = 0
    ACQUIRE = 1
    RELEASE = 2
    YIELD = 3
    TAKE_PART = 4
    WORKERS = 16


class Worker(IntEnum):
    STATE = 0  # A `State`, or the address of a frame on offer.
    LOCK = 1
    POOL = 2
    SIZE = 16


class State(IntEnum):
    IDLE = 0
    ASLEEP = 1
    BUSY = 2


def functions(target: Target) -> dict[str, Code]:
    codes = {}
    for body, arity in ((run, 2), (take_part, 3), (serve, 1)):
        f = Function(target, arity)
        body(f, *f.parameters)
        codes[body.__name__] = f.finish()
    return codes


def run(f: Function, pool_address: Expr, frame_address: Expr) -> None:
    """Run a frame's plan, and return its status once no worker refers to the frame."""
    pool, frame = View.words(pool_address), View.words(frame_address)
    plan = View.words(frame[Frame.PLAN])
    lanes, counters = plan[Plan.LANES], frame.offset(plan[Plan.COUNTERS])
    for word in f.range((lanes + 1) * plan[Plan.COUNTER_ROW]):
        counters[word] = 0
    frame[Frame.STATUS] = frame[Frame.JOINED] = frame[Frame.LEFT] = 0

    offers, asked = f.variable(0), f.variable(0)
    worker_count = Atomic(pool, Pool.WORKER_COUNT).read()
    for _ in f.as_long_as(lambda: (offers.value < lanes - 1) & (asked.value < worker_count)):
        worker = pool.offset(asked.value * Worker.SIZE + Pool.WORKERS)
        state = Atomic(worker, Worker.STATE)
        for was_idle in f.branch(state.replace(State.IDLE, frame_address)):
            if was_idle:
                offers.value += 1
                continue
            with f.when(state.replace(State.ASLEEP, frame_address)):
                f.call(pool[Pool.RELEASE], worker[Worker.LOCK])
                offers.value += 1
        asked.value += 1

    f.call(pool[Pool.TAKE_PART], pool_address, frame_address, 0)

    for number in f.range(asked.value):
        state = Atomic(pool, number * Worker.SIZE + Pool.WORKERS + Worker.STATE)
        with f.when(state.replace(frame_address, State.IDLE)):
            offers.value -= 1
    _wait_while(f, pool, lambda: Atomic(frame, Frame.LEFT).read() < offers.value)
    f.leave(frame[Frame.STATUS])


def take_part(f: Function, pool_address: Expr, frame_address: Expr, lane: Expr) -> None:
    """Go through the steps, doing whatever is left of each."""
    pool, frame = View.words(pool_address), View.words(frame_address)
    plan, status = View.words(frame[Frame.PLAN]), Atomic(frame, Frame.STATUS)
    lanes, counters, row = (
        plan[Plan.LANES],
        frame.offset(plan[Plan.COUNTERS]),
        plan[Plan.COUNTER_ROW],
    )
    scratch = frame_address + plan[Plan.SCRATCH] + lane * plan[Plan.SCRATCH_PER_LANE]

    def execute(number: Index, step: View, begin: Index, end: Index) -> None:
        arguments, bases = plan.offset(step[Step.ARGUMENTS]), frame.offset(Frame.BASES)
        with f.when(
            f.call(step[Step.KERNEL], arguments.address, bases.address, begin, end, scratch) != 0
        ):
            with f.when(status.replace(0, number + 1)):
                for word in range(2):
                    frame[Frame.FAULT + word] = View.words(scratch)[word]
            f.leave()

    def drain(number: Index, step: View, owner: Expr) -> Expr:
        items, grain = step[Step.ITEMS], step[Step.GRAIN]
        first, end = owner * items // lanes, (owner + 1) * items // lanes
        claimed, finished = Atomic(counters, (owner + 1) * row + number), f.variable(0)
        for _ in f.as_long_as(lambda: first + claimed.read() < end):
            begin = first + claimed.add(grain)
            with f.when(begin < end):
                stop = f.minimum(begin + grain, end)
                execute(number, step, begin, stop)
                finished.value += stop - begin
        return finished.value

    def do_step(number: Index) -> None:
        step = plan.offset(number * Step.SIZE + Plan.STEPS)
        items, done = step[Step.ITEMS], Atomic(counters, number)
        for shared in f.branch(step[Step.GRAIN] > 0):
            if not shared:
                with f.when(lane == 0):
                    execute(number, step, 0, items)
                    done.write(items)
                continue
            for turn in f.range(lanes):
                with f.when(done.read() < items):
                    finished = drain(number, step, (lane + turn) % lanes)
                    with f.when(finished > 0):
                        done.add(finished)
        _wait_while(f, pool, lambda: (done.read() < items) & (status.read() == 0))

    for number in f.range(plan[Plan.STEP_COUNT]):
        with f.when(status.read() != 0):
            f.leave()
        do_step(number)


def serve(f: Function, worker_address: Expr) -> None:
    """A worker's whole life."""
    worker = View.words(worker_address)
    pool, state = View.words(worker[Worker.POOL]), Atomic(worker, Worker.STATE)
    spins = f.variable(0)
    for _ in f.as_long_as(lambda: f.lift(1) > 0):
        offer = state.read()
        for offered in f.branch(offer > State.BUSY):
            if offered:
                with f.when(state.replace(offer, State.BUSY)):
                    frame = View.words(offer)
                    lane = Atomic(frame, Frame.JOINED).add(1) + 1
                    f.call(pool[Pool.TAKE_PART], pool.address, offer, lane)
                    # Idle before leaving, so that the caller's next call finds this worker free.
                    state.write(State.IDLE)
                    Atomic(frame, Frame.LEFT).add(1)
                spins.value = 0
                continue
            f.spin_hint()
            spins.value += 1
            with f.when(spins.value > IDLE_SPINS):
                # Whoever replaces ASLEEP releases the lock once, so no wake-up is lost.
                with f.when(state.replace(State.IDLE, State.ASLEEP)):
                    f.call(pool[Pool.ACQUIRE], worker[Worker.LOCK], 1)
                spins.value = 0


def _wait_while(f: Function, pool: View, condition: Callable[[], Expr]) -> None:
    spins = f.variable(0)
    for _ in f.as_long_as(condition):
        f.spin_hint()
        spins.value += 1
        with f.when(spins.value > PATIENT_SPINS):
            f.call(pool[Pool.YIELD])
