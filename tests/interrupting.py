"""Two ways to interrupt the main thread: at each instant in turn, and by real signals at random."""

import gc
import inspect
import random
import signal
import sys
import threading
from contextlib import contextmanager
from itertools import count

PATIENCE = 60


class Overdue(TimeoutError):
    """What a handler of SIGALRM usually raises. It is an `Exception`, and an `OSError` too."""


ERRORS = KeyboardInterrupt, Overdue


@contextmanager
def _watched():
    """A hang, or an interrupt that never arrives, fails the test instead of blocking the suite."""

    def fail(number, frame):
        raise SystemExit("it hung")

    before = signal.signal(signal.SIGUSR1, fail)
    progress, stop = threading.Semaphore(0), threading.Event()

    def context():
        while not stop.is_set():
            if not progress.acquire(timeout=PATIENCE):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    (watchdog := threading.Thread(target=context)).start()
    gc.disable()  # Other tests' finalizers would swallow interrupts.
    try:
        yield progress.release
    finally:
        gc.enable()
        stop.set()
        progress.release()
        watchdog.join()
        signal.signal(signal.SIGUSR1, before)


@contextmanager
def _dropped(may_drop_stages=False):
    """The interrupts that land in a finalizer, which Python itself drops."""
    dropped, before = [], sys.unraisablehook

    def hook(report):
        is_stage = inspect.isgenerator(report.object) and report.object.__name__ != "<genexpr>"
        if isinstance(report.exc_value, ERRORS) and (may_drop_stages or not is_stage):
            dropped.append(report.exc_type)
        else:
            before(report)

    sys.unraisablehook = hook
    try:
        yield dropped
    finally:
        sys.unraisablehook = before


def at_each_instant(action, *, before=lambda: None, after=lambda: None, step=1, drops=False):
    """Run `action` again and again, and interrupt it a little later each time.

    The instants are those at which a handler can run: where a function starts, and where a call of
    C code has returned. `drops` says that the action leaves a pipeline to the collector.
    Gives the number of interrupts.
    """
    with _watched() as progress, _dropped(drops) as dropped:
        for number in count():
            before()
            error, left = ERRORS[number % 2], number * step
            dropped.clear()

            def handler(frame, event, argument, error=error):
                nonlocal left
                if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
                    left -= 1
                    if left < 0:
                        raise error

            try:
                sys.setprofile(handler)
                action()
                sys.setprofile(None)
            except error:
                assert left < 0
            else:
                assert left >= 0 or dropped, f"interrupt {number} was swallowed"
            finally:
                sys.setprofile(None)
            after()
            progress()
            if left >= 0:
                return number
    raise AssertionError


def at_random(action, signals, seconds, *, before=lambda: None, after=lambda: None, errors=ERRORS):
    """Repeat `action` until a signal interrupts it, within `seconds`, so many times.

    Every third signal is followed by a burst of others, which land in the clean-up.
    """
    chance, sent, armed = random.Random(0), [], []

    def handler(number, frame):
        if armed and len(sent) < armed[0] and _is_below(frame, repeat):
            sent.append(errors[(trial + len(sent)) % len(errors)])
            raise sent[-1]

    def repeat(delay):
        signal.setitimer(signal.ITIMER_REAL, delay, chance.uniform(3e-5, 3e-4))
        while not sent:
            action()

    earlier = signal.signal(signal.SIGALRM, handler)
    try:
        with _watched() as progress, _dropped() as dropped:
            for trial in range(signals):
                before()
                sent.clear()
                dropped.clear()
                armed.append(4 if trial % 3 == 0 else 1)
                try:
                    repeat(1e-6 + chance.random() * seconds)
                except ERRORS:
                    pass
                else:
                    assert dropped, f"signal {trial} was swallowed"
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    armed.clear()
                after()
                progress()
    finally:
        signal.signal(signal.SIGALRM, earlier)


def _is_below(frame, function):
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    return bool(frame)


def on_another_thread(function):
    """Its result. A lock that the main thread has kept shows only there, if it is reentrant."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(PATIENCE / 2)
    assert results, "it hung or failed"
    return results[0]
