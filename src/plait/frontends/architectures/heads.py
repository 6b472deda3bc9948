"""What follows the encoder: a classifier of sequences or tokens, or the two ends of a span."""

from __future__ import annotations

from plait import ops
from plait.frontends.architectures.config import Head
from plait.frontends.architectures.encoder import ACTIVATE, Encoder
from plait.frontends.architectures.families import Architecture
from plait.frontends.common.movement import pieces
from plait.ir import F32, Value


def reads_first_token(head: Head, design: Architecture) -> bool:
    return head is Head.SEQUENCE and not design.pools_by_mean


def head_modules(head: Head, design: Architecture) -> list[str]:
    """The beginnings of the names of its tensors."""
    names = design.names
    own = {
        Head.SEQUENCE: [names.head, names.sequence_logits],
        Head.TOKEN: ["classifier"],
        Head.SPAN: [names.span_logits],
    }
    return [f"{name}." for name in own.get(head, [])]


def outputs_of(head: Head, encoder: Encoder, states: Value, labels: int) -> dict[str, Value]:
    """They are named as in transformers, and are zeros at the padding."""
    b, design, packing = encoder.b, encoder.design, encoder.packing
    project = encoder.parameters.project
    if head is Head.NONE:
        return {"last_hidden_state": packing.padded_with_zeros(states)}
    if head is Head.SEQUENCE:
        pooled = _mean(encoder, states) if design.pools_by_mean else states
        return {"logits": project(design.names.sequence_logits, _hidden(encoder, pooled), labels)}
    states = _hidden(encoder, states) if design.head_norm else states
    if head is Head.TOKEN:
        return {"logits": packing.padded_with_zeros(project("classifier", states, labels))}
    ends = packing.padded_with_zeros(project(design.names.span_logits, states, 2))
    start, end = (b.squeeze(each, 2) for each in pieces(b, ends, [1, 1]))
    return {"start_logits": start, "end_logits": end}


def _hidden(encoder: Encoder, x: Value) -> Value:
    design = encoder.design
    x = encoder.parameters.project(design.names.head, x, design.width, design.head_bias)
    x = ACTIVATE[design.head_activation](encoder.b, x)
    return encoder.norm(design.head_norm, x) if design.head_norm else x


def _mean(encoder: Encoder, states: Value) -> Value:
    b, total = encoder.b, ops.ReduceSum((1,))
    is_token = b.unsqueeze(encoder.packing.is_token, 2)
    sums = b.apply(total, b.where(is_token, encoder.packing.padded(states), 0))
    return b.squeeze(sums / b.apply(total, b.cast(is_token, F32)), 1)
