"""Makes a Triton function of a text."""

from __future__ import annotations

import linecache
from functools import lru_cache
from typing import Any

import triton
import xxhash

from plait.backends.cuda.kernels import library
from plait.ir.printer import dump, dumping

# The device's math library would otherwise take subnormal numbers for zero. And with a fused
# multiply-add, `x * s - max(x * s)` would not be zero at the peak, and a softmax could overflow.
# Its checks for overflow take time to trace, and are then dropped unless it is debugging.
OPTIONS = {"enable_reflect_ftz": False, "enable_fp_fusion": False, "sanitize_overflow": False}


@lru_cache(maxsize=1024)
def function_of(text: str) -> Any:
    """Layers that are alike have one text, and so are compiled once."""
    name = f"plait_{xxhash.xxh3_64_hexdigest(text.encode())}"
    if dumping():
        dump(f"{name}.py", text)
    # Triton reads a function's source back through `inspect`.
    path, text = f"<{name}>", "@jit\n" + text.replace("def kernel", f"def {name}", 1)
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    names = vars(library) | {"jit": _unspecialised}
    exec(compile(text, path, "exec", dont_inherit=True), names)
    return names[name]


def _unspecialised(function: Any) -> Any:
    """By default Triton compiles again for a size that is 1, or a multiple of 16."""
    sizes = [name for name in function.__annotations__ if name != "INDEX"]
    return triton.jit(function, do_not_specialize=sizes)
