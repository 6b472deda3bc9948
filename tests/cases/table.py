"""The one table of op cases, which runs on every backend.

A case is a model in the notation of `tests.models`, and its tensors: weights have names in upper
case, and inputs in lower case. ONNX Runtime gives the expected results, unless the case has a
NumPy function for them: where ONNX Runtime lacks a kernel, or leaves the result open.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.models import model, noise, run_onnxruntime

# How the size of each axis of each input is declared.
DECLARATIONS = {
    "static": lambda name, axis, size: str(size),
    "shared": lambda name, axis, size: f"n{size}",
    "symbolic": lambda name, axis, size: f"{name}_{axis}",
}


@dataclass(frozen=True)
class Case:
    text: str
    tensors: dict[str, np.ndarray]
    opset: int
    expect: Callable | None
    falls_back: bool  # Whether the CPU backend may leave some of it to the reference backend.
    fixed: str  # An input whose last size the operator needs to know at load.

    @property
    def feeds(self):
        return {name: array for name, array in self.tensors.items() if name.islower()}

    def model(self, declaration="static"):
        def declare(name, array):
            sizes = [DECLARATIONS[declaration](name, *axis) for axis in enumerate(array.shape)]
            if name == self.fixed:
                sizes[-1] = str(array.shape[-1])
            return f"{array.dtype}[{','.join(sizes)}]"

        inputs = {name: declare(name, array) for name, array in self.feeds.items()}
        return model(self.text, self.opset, **self.tensors | inputs)

    def expected(self):
        if self.expect is None:
            return run_onnxruntime(self.model(), self.feeds)
        with np.errstate(all="ignore"):
            results = self.expect(*self.tensors.values())
        return results if isinstance(results, tuple) else [results]

    def __str__(self):
        types = (f"{array.dtype}{list(array.shape)}" for array in self.tensors.values())
        return " ".join([self.text, *types, f"opset{self.opset}"]).replace(" ", "")


CASES: list[Case] = []


def case(text, *, opset=21, expect=None, falls_back=False, fixed="", **tensors):
    """Add a case. A tuple stands for float32 noise of that shape."""
    arrays = {
        name: noise(*given, seed=seed) if isinstance(given, tuple) else np.asarray(given)
        for seed, (name, given) in enumerate(tensors.items())
    }
    CASES.append(Case(text, arrays, opset, expect, falls_back, fixed))


def f32(*values):
    return np.array(values, np.float32)


def extremes(dtype):
    info = np.iinfo(dtype)
    return np.array([info.min, info.min + 1, 0, 1, 7, info.max - 1, info.max], dtype)


SPECIAL = f32(np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2.5, 20, -20, 100, -100, 1e30, -1e30)
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
OTHER_FLOATS = ("float16", "float64")
TYPES = ("bool", *INTEGERS, "float32", *OTHER_FLOATS)
END = 2**63 - 1
