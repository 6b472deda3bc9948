"""The fused operators that `torch.nn`'s transformer layers call in inference, taken apart again.

PyTorch has no decompositions for them, and they hold all of such a model's arithmetic.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1  # The `mask_type` of [batch, keys]. The others broadcast as they are.


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (
        functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:  # Even a mask of floats only says which keys are hidden.
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    return result, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    *rest: Any,
) -> Tensor:
    first_norm, second_norm, expansion, contraction = (rest[i : i + 2] for i in range(0, 8, 2))
    mask, mask_type = (*rest[8:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = functional.linear(x, *expansion)
        return functional.linear(functional.gelu(wide) if use_gelu else wide.relu(), *contraction)

    for branch, (scale, shift) in (attend, first_norm), (feed_forward, second_norm):
        if norm_first:
            x = x + branch(functional.layer_norm(x, [width], scale, shift, eps))
        else:
            x = functional.layer_norm(x + branch(x), [width], scale, shift, eps)
    return x.contiguous()


DECOMPOSITIONS = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
