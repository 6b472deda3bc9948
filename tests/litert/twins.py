"""Makes each call on Plait's interpreter and on LiteRT's, and requires the same outcome."""

import numpy as np
from ai_edge_litert import interpreter as real

from plait import PlaitError, litert

ERRORS = (ValueError, RuntimeError, TypeError, OSError)


def assert_same(ours, theirs):
    """In types too, all the way down."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, np.ndarray | np.generic):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)
        else:
            np.testing.assert_array_equal(ours, theirs)
    else:
        assert ours == theirs


def error_of(action, *arguments):
    try:
        action(*arguments)
    except ERRORS as error:
        return error.with_traceback(None)  # LiteRT counts the references in its frames.
    raise AssertionError("it did not fail")


class Twins:
    def __init__(self, content, **choices):
        """LiteRT runs its reference kernels, so that no delegate replaces any operator."""
        self.ours, self.theirs = (
            each.Interpreter(
                model_content=content,
                experimental_op_resolver_type=each.OpResolverType.BUILTIN_REF,
                **choices,
            )
            for each in (litert, real)
        )

    def __getattr__(self, method):
        return lambda *args, **named: self.do(lambda each: getattr(each, method)(*args, **named))

    def do(self, action):
        assert_same(result := action(self.ours), action(self.theirs))
        return result

    def fail(self, action):
        """Gives Plait's message."""
        ours, theirs = error_of(action, self.ours), error_of(action, self.theirs)
        assert isinstance(ours, type(theirs))
        assert isinstance(ours, PlaitError | TypeError)
        return str(ours)

    def run(self, *inputs):
        for details, array in zip(self.get_input_details(), inputs, strict=True):
            self.set_tensor(details["index"], array)
        self.invoke()
        return [self.get_tensor(details["index"]) for details in self.get_output_details()]

    def compare_tensor_details(self, subgraph=0):
        """LiteRT's kernels add tensors of their own at the end."""
        ours = self.ours.get_tensor_details(subgraph)
        assert_same(ours, self.theirs.get_tensor_details(subgraph)[: len(ours)])
        return ours
