"""Operators that stay in PyTorch on purpose. An entry also keeps one from being decomposed."""

from __future__ import annotations

from functools import partial
from typing import NoReturn

from plait.frontends.torch.registry import AtenCall, lowers
from plait.support.errors import UnsupportedError

_REASONS = {
    "it draws from PyTorch's random numbers": """
        bernoulli exponential multinomial normal normal_functional rand rand_like randint
        randint_like randn randn_like randperm uniform
    """,
    "it updates running statistics, as in training": """
        _batch_norm_with_update_functional _native_batch_norm_legit_functional
    """,
    "it depends on how a tensor lies in memory": "as_strided as_strided_copy as_strided_scatter",
    "data decides the size of its result": "_unique2 masked_select nonzero unique_consecutive",
}


def decline(reason: str, c: AtenCall, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(reason)


for _reason, _names in _REASONS.items():
    lowers(*_names.split())(partial(decline, _reason))
