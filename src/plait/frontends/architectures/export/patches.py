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
            if getattr(owner, "trigram_input", False):
                embedded = partial(_with_trigrams, owner, owner.forward)
                stack.enter_context(patch.object(owner, "forward", embedded))
        yield


def _interpolated(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """DINOv2 and others skip this at the size of their training, unless TorchScript traces them."""
    with patch.object(torch.jit, "is_tracing", lambda: True):
        return function(*args, **kwargs)


def _shifted(filler: Any, function: Callable[..., Tensor], ids: Tensor, *args: Any) -> Tensor:
    """It slices `length - 1` tokens, and tracing would require at least two of those."""
    return function(pad(ids, (0, 1), value=filler), *args)[:, :-1]


def _with_trigrams(
    embeddings: Any,
    function: Callable[..., Tensor],
    *,
    input_ids: Tensor,
    token_type_ids: Tensor | None,
    **_: None,
) -> Tensor:
    """MobileBERT slices `length - 1` tokens too. It takes a last token's neighbour for zeros."""
    types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
    return function(
        inputs_embeds=pad(embeddings.word_embeddings(input_ids), (0, 0, 0, 1)),
        token_type_ids=pad(types, (0, 1)),
        position_ids=pad(embeddings.position_ids[:, : input_ids.shape[1]], (0, 1)),
    )[:, :-1]
