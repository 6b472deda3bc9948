"""The native side of a call: code that runs a whole plan, branches and loops included.

The calling thread walks the steps. For a span of steps that are worth sharing it offers its frame
to idle workers, and starts at once. Each step's items are divided into one lane per thread. A
thread drains its own lane, which keeps it on the rows that it wrote in the step before, and then
steals from the others. A step ends when its items are done, not when all threads have arrived, so
a worker that is late, or busy elsewhere, stalls nobody.

When its budget of work is spent, the walk pauses, so that Python can notice Ctrl-C or a deadline.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from plait.backends.cpu.dsl import Atomic, Code, Expr, Function, Index, Outcome, View
from plait.backends.cpu.target import Target

WORD = 8

# An idle worker sleeps after this many spins, which is a fraction of a millisecond.
IDLE_SPINS = 8192
# Within a call, a thread that has waited this long offers its core to the one it waits for.
PATIENT_SPINS = 1024


class TableField(IntEnum):
    """The header of a plan: words that all calls with one signature share. The steps follow."""

    STEP_COUNT = 0
    LANES = 1
    COUNTERS = 2  # Where in the frame they start, in words.
    COUNTER_ROW = 3  # Words. Row 0 counts each step's finished items, and row 1 + i is lane i's.
    SCRATCH = 4  # Where in the frame it starts, in bytes.
    SCRATCH_PER_LANE = 5
    STEPS = 6


class StepField(IntEnum):
    KERNEL = 0
    ARGUMENTS = 1  # Where in the plan they start, in words.
    FIRST_ITEM = 2
    ITEMS = 3
    GRAIN = 4  # The items in one claim. Zero keeps the whole step on the calling thread.
    CYCLES = 5  # An estimate. The first step of a span has the whole span's.
    SPAN = 6  # If not zero, this many steps from here on are shared. None of them jumps.
    TARGET = 7  # The step that follows if the kernel jumps.
    SIZE = 8


class FrameField(IntEnum):
    """The header of one call's memory. Its counters, scratch and arena follow."""

    PLAN = 0
    POSITION = 1  # The next step, or the first of the span that is being shared.
    BUDGET = 2  # In cycles.
    FAILED = 3  # Zero, or one more than the step that failed.
    FAULT = 4  # Two words.
    RECORD = 6  # The address of the stamps' record, in a call that is profiled.
    OPENMP = 7  # Zero, or the address of `GOMP_parallel`, whose threads then replace the pool's.
    JOINED = 8
    LEFT = 9
    POOL = 10
    BASES = 16  # The addresses that operands are relative to.


class StampField(IntEnum):
    """A row of the record, for each step of a plan. Row zero tells of the last stamp."""

    TICKS = 0
    RUNS = 1  # In row zero, the row of the step that is running.
    FIRST_TICK = 2
    SIZE = 3


class Status(IntEnum):
    FINISHED = 0
    FAILED = 1
    PAUSED = 2


class PoolField(IntEnum):
    WORKER_COUNT = 0
    ACQUIRE = 1
    RELEASE = 2
    YIELD = 3
    TAKE_PART = 4
    JOIN = 5
    RESTING = 8
    WORKERS = 16


class WorkerField(IntEnum):
    STATE = 0  # A `WorkerState`, or the address of a frame on offer.
    LOCK = 1
    POOL = 2
    SIZE = 16


class WorkerState(IntEnum):
    IDLE = 0
    ASLEEP = 1
    BUSY = 2


def functions(target: Target) -> dict[str, Code]:
    codes = {}
    arities: dict[Callable[..., None], int]
    arities = {run: 2, take_part: 3, serve: 1, join: 1, trap: 0, stamp: 3, ticks: 0}
    for body, arity in arities.items():
        f = Function(target, arity)
        body(f, *f.parameters)
        codes[body.__name__] = f.finish()
    return codes


class _Call:
    """One thread's view of a call."""

    def __init__(self, f: Function, pool: Expr, frame: Expr, lane: Index) -> None:
        self.f = f
        self.pool, self.frame = View.words(pool), View.words(frame)
        self.plan = plan = View.words(self.frame[FrameField.PLAN])
        self.lanes, self.row = plan[TableField.LANES], plan[TableField.COUNTER_ROW]
        self.counters = self.frame.offset(plan[TableField.COUNTERS])
        self.scratch = frame + plan[TableField.SCRATCH] + lane * plan[TableField.SCRATCH_PER_LANE]
        self.failed = Atomic(self.frame, FrameField.FAILED)

    def step(self, number: Index) -> View:
        return self.plan.offset(number * StepField.SIZE + TableField.STEPS)

    def execute(self, number: Index, begin: Index, end: Index) -> Expr:
        """Run some of a step's items. On a fault, note it and leave."""
        f, step = self.f, self.step(number)
        arguments, bases = (
            self.plan.offset(step[StepField.ARGUMENTS]),
            self.frame.offset(FrameField.BASES),
        )
        first = step[StepField.FIRST_ITEM]
        outcome = f.call(
            step[StepField.KERNEL],
            arguments.address,
            bases.address,
            first + begin,
            first + end,
            self.scratch,
        )
        with f.when(outcome == Outcome.FAULT):
            with f.when(self.failed.replace(0, number + 1)):
                for word in range(2):
                    self.frame[FrameField.FAULT + word] = View.words(self.scratch)[word]
            f.leave(Status.FAILED)
        return outcome

    def leave_if_failed(self) -> None:
        with self.f.when(self.failed.read() != 0):
            self.f.leave(Status.FAILED)

    def wait_while(self, condition: Callable[[], Expr]) -> None:
        f, spins = self.f, self.f.variable(0)
        for _ in f.as_long_as(condition):
            f.spin_hint()
            spins.value += 1
            with f.when(spins.value > PATIENT_SPINS):
                f.call(self.pool[PoolField.YIELD])


def run(f: Function, pool: Expr, frame: Expr) -> None:
    """Walk a plan from the frame's position. No worker refers to the frame once this returns."""
    call = _Call(f, pool, frame, 0)
    call.frame[FrameField.FAILED] = 0
    position, budget = (
        f.variable(call.frame[FrameField.POSITION]),
        f.variable(call.frame[FrameField.BUDGET]),
    )
    step_count = call.plan[TableField.STEP_COUNT]
    for _ in f.as_long_as(lambda: position.value < step_count):
        number = call.frame[FrameField.POSITION] = position.value
        with f.when(budget.value <= 0):
            f.leave(Status.PAUSED)
        step = call.step(number)
        budget.value -= step[StepField.CYCLES]
        for shared in f.branch(step[StepField.SPAN] > 0):
            if shared:
                _share(f, call, step[StepField.SPAN])
                position.value = number + step[StepField.SPAN]
            else:
                jumps = call.execute(number, 0, step[StepField.ITEMS]) == Outcome.JUMP
                # A branch, not a select: the next step need not wait for this one's result.
                for jumped in f.branch(jumps):
                    position.value = step[StepField.TARGET] if jumped else number + 1
    f.leave(Status.FINISHED)


def _share(f: Function, call: _Call, span: Expr) -> None:
    pool, frame = call.pool, call.frame
    for row in f.range(call.lanes + 1):
        for word in f.range(span):
            call.counters[row * call.row + word] = 0
    frame[FrameField.JOINED] = frame[FrameField.LEFT] = 0
    for on_openmp in f.branch(frame[FrameField.OPENMP] != 0):
        if on_openmp:
            frame[FrameField.POOL] = pool.address
            f.call(frame[FrameField.OPENMP], pool[PoolField.JOIN], frame.address, call.lanes, 0)
        else:
            _offer(f, call)
    call.leave_if_failed()


def _offer(f: Function, call: _Call) -> None:
    pool, frame, offer = call.pool, call.frame, call.frame.address
    with f.when(Atomic(pool, PoolField.RESTING).read() != 0):
        Atomic(pool, PoolField.RESTING).write(0)
    offers, asked = f.variable(0), f.variable(0)
    worker_count = Atomic(pool, PoolField.WORKER_COUNT).read()
    for _ in f.as_long_as(lambda: (offers.value < call.lanes - 1) & (asked.value < worker_count)):
        worker = pool.offset(asked.value * WorkerField.SIZE + PoolField.WORKERS)
        state = Atomic(worker, WorkerField.STATE)
        for was_idle in f.branch(state.replace(WorkerState.IDLE, offer)):
            if was_idle:
                offers.value += 1
                continue
            with f.when(state.replace(WorkerState.ASLEEP, offer)):
                f.call(pool[PoolField.RELEASE], worker[WorkerField.LOCK])
                offers.value += 1
        asked.value += 1

    f.call(pool[PoolField.TAKE_PART], pool.address, offer, 0)

    for number in f.range(asked.value):
        state = Atomic(pool, number * WorkerField.SIZE + PoolField.WORKERS + WorkerField.STATE)
        with f.when(state.replace(offer, WorkerState.IDLE)):
            offers.value -= 1
    call.wait_while(lambda: Atomic(frame, FrameField.LEFT).read() < offers.value)


def join(f: Function, frame_address: Expr) -> None:
    """What each thread of an OpenMP team does, the calling one included."""
    frame = View.words(frame_address)
    pool, lane = View.words(frame[FrameField.POOL]), Atomic(frame, FrameField.JOINED).add(1)
    f.call(pool[PoolField.TAKE_PART], pool.address, frame_address, lane)


def take_part(f: Function, pool: Expr, frame: Expr, lane: Expr) -> None:
    """Go through the steps of the shared span, doing whatever is left of each."""
    call = _Call(f, pool, frame, lane)
    start, lanes = call.frame[FrameField.POSITION], call.lanes

    def drain(index: Index, owner: Expr) -> Expr:
        step = call.step(start + index)
        items, grain = step[StepField.ITEMS], step[StepField.GRAIN]
        first, end = owner * items // lanes, (owner + 1) * items // lanes
        claimed, finished = Atomic(call.counters, (owner + 1) * call.row + index), f.variable(0)
        for _ in f.as_long_as(lambda: first + claimed.read() < end):
            begin = first + claimed.add(grain)
            with f.when(begin < end):
                stop = f.minimum(begin + grain, end)
                call.execute(start + index, begin, stop)
                finished.value += stop - begin
        return finished.value

    def do_step(index: Index) -> None:
        step = call.step(start + index)
        items, done = step[StepField.ITEMS], Atomic(call.counters, index)
        for shared in f.branch(step[StepField.GRAIN] > 0):
            if not shared:
                with f.when(lane == 0):
                    call.execute(start + index, 0, items)
                    done.write(items)
                continue
            for turn in f.range(lanes):
                with f.when(done.read() < items):
                    finished = drain(index, (lane + turn) % lanes)
                    with f.when(finished > 0):
                        done.add(finished)
        call.wait_while(lambda: (done.read() < items) & (call.failed.read() == 0))

    for index in f.range(call.step(start)[StepField.SPAN]):
        call.leave_if_failed()
        do_step(index)


def trap(f: Function) -> None:
    """The kernel that stands in for a branch that cannot take the call's sizes."""
    f.leave(Outcome.FAULT)


def stamp(f: Function, arguments: Expr, bases: Expr, row: Expr) -> None:
    """The kernel before each step of a profiled plan. It ends one step's time, and starts this."""
    record = View.words(View.words(bases)[FrameField.RECORD - FrameField.BASES])
    now, this = f.ticks(), record.offset(row * StampField.SIZE)
    last = record.offset(record[StampField.RUNS] * StampField.SIZE)
    last[StampField.TICKS] += now - record[StampField.TICKS]
    with f.when(this[StampField.RUNS] == 0):
        this[StampField.FIRST_TICK] = now
    this[StampField.RUNS] += 1
    record[StampField.TICKS], record[StampField.RUNS] = now, row


def ticks(f: Function) -> None:
    f.leave(f.ticks())


def serve(f: Function, worker_address: Expr) -> None:
    """A worker's whole life."""
    worker = View.words(worker_address)
    pool, state = View.words(worker[WorkerField.POOL]), Atomic(worker, WorkerField.STATE)
    spins = f.variable(0)
    for _ in f.as_long_as(lambda: f.lift(1) > 0):
        offer = state.read()
        for offered in f.branch(offer > WorkerState.BUSY):
            if offered:
                with f.when(state.replace(offer, WorkerState.BUSY)):
                    frame = View.words(offer)
                    lane = Atomic(frame, FrameField.JOINED).add(1) + 1
                    f.call(pool[PoolField.TAKE_PART], pool.address, offer, lane)
                    # Idle before leaving, so that the caller's next call finds this worker free.
                    state.write(WorkerState.IDLE)
                    Atomic(frame, FrameField.LEFT).add(1)
                spins.value = 0
                continue
            f.spin_hint()
            spins.value += 1
            with f.when((spins.value > IDLE_SPINS) | (Atomic(pool, PoolField.RESTING).read() != 0)):
                # Whoever replaces ASLEEP releases the lock once, so no wake-up is lost.
                with f.when(state.replace(WorkerState.IDLE, WorkerState.ASLEEP)):
                    f.call(pool[PoolField.ACQUIRE], worker[WorkerField.LOCK], 1)
                spins.value = 0
