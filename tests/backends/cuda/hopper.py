"""Compiles kernels for sm_90, which takes no GPU, in a process where Triton is not interpreting."""

import os


def start(folder):
    os.environ.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=folder)


def compile_kernel(text, types, constants, options):
    """Gives its PTX, having assembled that. Pointers are aligned, as PyTorch allocates them."""
    import triton
    from triton.backends.compiler import GPUTarget

    from plait.backends.cuda.kernels import jit, library

    function = vars(library).get(text) or jit.function_of(text)
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, (_, kind) in enumerate(types) if kind[0] == "*"
    }
    source = triton.compiler.ASTSource(function, dict(types), dict(constants), aligned)
    try:
        kernel = triton.compile(source, GPUTarget("cuda", 90, 32), dict(options))
    except Exception as error:
        raise RuntimeError(f"{error}\n{error.__cause__}\n{text}") from None
    assert kernel.asm["cubin"]
    return kernel.asm["ptx"]
