"""Changes to the code of transformers that keep its results, and let a trace suit more sizes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad

from plait.frontends.architectures.export.forward import Forward


@contextmanager
def freeing_sizes(forward: Forward) -> Iterator[None]:
    shifted = partial(_shifted, getattr(forward.config, "pad_token_id", None))
    wrappers: dict[str, Callable[..., Tensor]] = {
        "interpolate_pos_encoding": _interpolated,
        "shift_tokens_right": shifted,
        "_shift_right": shifted,
    }
    with ExitStack() as stack:
        for owner in sys.modules[type(forward.model).__module__], *forward.model.modules():
            for name, wrapper in wrappers.items():
                if callable(function := getattr(owner, name, None)):
                    stack.enter_context(patch.object(owner, name, partial(wrapper, function)))
        yield


def _interpolated(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """DINOv2 and others skip this at the size of their training, unless TorchScript traces them."""
    with patch.object(torch.jit, "is_tracing", lambda: True):
        return function(*args, **kwargs)


def _shifted(filler: Any, function: Callable[..., Tensor], ids: Tensor, *args: Any) -> Tensor:
    """It slices `length - 1` tokens, and tracing would require at least two of those."""
    return function(pad(ids, (0, 1), value=filler), *args)[:, :-1]
