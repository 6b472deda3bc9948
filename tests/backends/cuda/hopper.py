"""Compiles kernels for sm_90, which takes no GPU, in a process where Triton is not interpreting."""

import os
from types import SimpleNamespace


def start(folder):
    os.environ.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="1")
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )


def compile_kernel(text, arguments, options):
    """Gives its PTX, bound and assembled as for a launch. A type stands for an aligned tensor."""
    from plait.backends.cuda.kernels import jit, library

    function = vars(library).get(text) or jit.function_of(text)
    try:
        kernel = function.warmup(*arguments, grid=(1,), **dict(options))
    except Exception as error:
        raise RuntimeError(f"{error}\n{error.__cause__}\n{text}") from None
    assert kernel.asm["cubin"]
    return kernel.asm["ptx"]
