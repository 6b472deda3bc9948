"""Completes Triton's interpreter, and has every kernel that it runs compiled for sm_90 as well."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from plait.backends.cuda.kernels import jit, library

_MATH = "rint expm1 log1p tanh tan asin acos atan sinh cosh asinh acosh atanh fmod pow"
_builder = interpreter.InterpreterBuilder


def install(monkeypatch, machine, compile_for_gpu):
    run, cast = interpreter.InterpretedFunction.run, _builder.cast_impl
    load, store = _builder.create_masked_load, _builder.create_masked_store
    operands, written = [], {}

    def launch(function, *args, grid, warmup, **options):
        if warmup:
            return
        compile_for_gpu(_description(function, args, options))
        tensors = [x for x in args if isinstance(x, torch.Tensor)]

        def interpret():
            operands[:] = tensors
            with np.errstate(all="ignore"):
                run(function, *args, grid=grid, warmup=False, **options)
            operands.clear()
            return [written.popitem()[1] for _ in list(written)]

        machine.launch(interpret, tensors)

    def owners(pointers, mask):
        """The interpreter would read and write any address."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if not addresses.size:
            return {}
        low, high = addresses.min(), addresses.max()
        found = {
            id(x): x for x in operands if x.data_ptr() <= low <= high < x.data_ptr() + x.nbytes
        }
        assert found, "an address is out of bounds"
        return found

    def checked_load(builder, pointers, mask, *rest):
        owners(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def checked_store(builder, pointers, value, mask, *rest):
        written.update(owners(pointers, mask))
        return store(builder, pointers, value, mask, *rest)

    def rounding_cast(builder, x, type_):
        """The interpreter truncates to bfloat16, where the device rounds."""
        if type_.scalar != tl.bfloat16:
            return cast(builder, x, type_)
        return interpreter.TensorHandle(x.data.astype(ml_dtypes.bfloat16).view("u2"), tl.bfloat16)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch)
    monkeypatch.setattr(_builder, "create_masked_load", checked_load)
    monkeypatch.setattr(_builder, "create_masked_store", checked_store)
    monkeypatch.setattr(_builder, "cast_impl", rounding_cast)
    # The interpreter takes no options from a launch.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    functions = {name: partial(_in_numpy, getattr(np, name)) for name in _MATH.split()}
    monkeypatch.setattr(library, "libdevice", SimpleNamespace(**functions))
    # NumPy reduces far sooner than the interpreter does, element by element.
    monkeypatch.setattr(interpreter.ReduceOps, "generic_reduce", _reduce)


def _in_numpy(function, *blocks):
    """The interpreter has no libdevice."""
    data, dtype = function(*(x.handle.data for x in blocks)), blocks[0].dtype
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _reduce(self, blocks):
    (x,) = blocks
    combine = {library.greatest: np.maximum, library.least: np.minimum, library.times: np.multiply}
    data = combine[self.combine_fn].reduce(
        x.handle.data, self.axis, x.handle.data.dtype, keepdims=True
    )
    return self.to_tensor(data, x.dtype)


def _description(function, args, options):
    """What `hopper.compile_kernel` takes."""
    arguments = tuple(x.dtype if isinstance(x, torch.Tensor) else x for x in args)
    text = function.fn.__name__ if function.fn.__name__ in vars(library) else _text(function)
    return text, arguments, tuple(options.items())


def _text(function):
    name = function.fn.__name__
    return "".join(jit.linecache.getlines(f"<{name}>")[1:]).replace(name, "kernel")
