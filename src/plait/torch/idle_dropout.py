"""Dropout that drops nothing returns its very input in eager mode, but a copy under tracing.

A later write in place would then miss the original, so such calls are taken out first.
"""

from __future__ import annotations

import inspect

import torch
from torch import fx
from torch.nn import functional

_FUNCTIONAL = (
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout),
)
_NATIVE = (torch.dropout, torch.feature_dropout, torch.alpha_dropout, torch.feature_alpha_dropout)


def remove_idle_dropout(module: fx.GraphModule) -> None:
    idle = [node for node in module.graph.nodes if _unchanged_input(node)]
    for node in idle:
        node.replace_all_uses_with(_unchanged_input(node) or node)
        module.graph.erase_node(node)
    if idle:
        module.recompile()


def _unchanged_input(node: fx.Node) -> fx.Node | None:
    if node.target in _FUNCTIONAL and callable(node.target):
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        x, share, is_training, _ = bound.args
    elif node.target in _NATIVE:
        named = dict(zip(("input", "p", "train"), node.args, strict=False)) | node.kwargs
        x, share, is_training = named["input"], named["p"], named["train"]
    else:
        return None
    return x if isinstance(x, fx.Node) and (is_training is False or share == 0) else None
