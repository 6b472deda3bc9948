"""The fused layers of `torch.nn` run in Plait, and agree with their own kernels."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from plait.torch import explain

CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)
PADDING = torch.arange(5) >= torch.tensor([[5], [2], [4]])


def check(model, *inputs, **named):
    torch.compiler.reset()
    fast = torch.compile(model.eval(), backend="plait")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.3)
        assert_close(fast(*inputs, **named), model(*inputs, **named))
        assert explain(fast, *inputs, **named).to_dict()["share"] > 0.95


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({}, {}),
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": PADDING}),
        ({}, {"src_mask": CAUSAL, "src_key_padding_mask": PADDING}),
    ],
)
def test_an_encoder_layer(settings, masks):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True, **settings)
    check(layer, torch.randn(3, 5, 16), **masks)


@pytest.mark.parametrize(
    "named",
    [{"attn_mask": CAUSAL}, {"average_attn_weights": False}, {"need_weights": False}],
)
def test_attention_on_itself(named):
    check(nn.MultiheadAttention(16, 4, batch_first=True), *[torch.randn(3, 5, 16)] * 3, **named)
