"""What a stateful model keeps between calls.

A program is a pure function, which takes a state and gives the next. No array of a state is ever
written to, so whatever must not move the state, such as a warm-up, just drops the one that it gets.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from plait.ir import Array
from plait.runtime.program import Program
from plait.support.call_context import CallContext
from plait.support.stateful_calls import stateful_calls


class State:
    def __init__(self, values: Sequence[Array]) -> None:
        # Replaced whole, so that it can be read without waiting for a turn.
        self.values = values
        self._turn = threading.Lock()
        _all.add(self)

    def advance(
        self, program: Program, feeds: Mapping[str, Any], context: CallContext
    ) -> list[Any]:
        """The outputs of one call. Only one that succeeds moves the state."""
        stateful_calls.count += 1
        with context.turn(self._turn):
            results, count = program.run(feeds, context, self.values), len(self.values)
            self.values = results[-count:]
        return results[:-count]

    def replace(self, values: Sequence[Array]) -> None:
        """It takes a turn, or a call under way would undo it."""
        with self._turn:
            self.values = values


def _after_fork() -> None:
    """The thread whose turn it was does not exist in the child."""
    for state in _all:
        state._turn = threading.Lock()


_all: weakref.WeakSet[State] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
