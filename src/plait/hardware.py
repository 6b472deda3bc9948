"""What machine this is."""

from __future__ import annotations

import platform
import re
from contextlib import suppress
from pathlib import Path


def cpu_name() -> str:
    # On Linux, `platform` knows only the architecture.
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return platform.processor() or platform.machine()
