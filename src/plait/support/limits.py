"""How large a model and a call may be. docs/limits.md says what happens past each limit."""

from __future__ import annotations

import os
from contextlib import suppress

from plait.support.errors import InputError
from plait.support.resources import allowed_memory
from plait.support.text_tables import size

# Of a file, where the nodes of a function or a subgraph count once for each use.
MAX_NODES = 200_000
MAX_NESTING = 24
# Of an import. A node may become many ops, and a loop's body is built again until its types settle.
MAX_OPS = 1_000_000
MAX_REGIONS = 50_000  # Each counts as often as it is deep.

# Beyond these, NumPy refuses an array and arithmetic on addresses may overflow.
MAX_RANK = 32
MAX_FOOTPRINT = 2**56

# A file bounds the size of a dense constant. It does not bound a sparse one's, or a variable's.
MAX_UNSTORED_BYTES = 1 << 30

# In elements. A folded constant may outgrow all its inputs together only up to the first, and the
# largest of them only up to the second.
MAX_FOLDED_FROM_FEW = 1 << 18
MAX_FOLDED_FROM_PARTS = 1 << 26


def memory_limit() -> int:
    """In bytes. The system grants more than it has, and kills the process that then uses it."""
    if not (text := os.environ.get("PLAIT_MEMORY_GB", "").strip()):
        return min(allowed_memory(), MAX_FOOTPRINT)
    with suppress(ValueError):
        if (gigabytes := float(text)) > 0:
            return int(min(gigabytes * 1e9, MAX_FOOTPRINT))
    raise InputError(f"PLAIT_MEMORY_GB must be a positive number, found {text!r}")


def require_memory(count: int, what: str) -> None:
    """Refuse `count` bytes as an allocator would, so that callers have one failure to report."""
    if count > (limit := memory_limit()):
        raise MemoryError(
            f"{what} would take {size(count)}, but the limit (PLAIT_MEMORY_GB) is {size(limit)}"
        )
