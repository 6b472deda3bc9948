"""Lets the input pipeline notice a call of a stateful model, which must not run out of turn."""

import threading


class _StatefulCalls(threading.local):
    """How many this thread has made."""

    count = 0


stateful_calls = _StatefulCalls()
