"""Imports a decoder from Optimum or onnxruntime-genai as a batch of sequences of one new token.

The graph takes `tokens`, `positions` and each layer's past keys and values. It gives `logits` and
each layer's present ones, which are a `Concat` of the past and the new. `passes/paging/` then puts
a paged cache in their place.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from plait import ops
from plait.frontends.onnx import float16
from plait.frontends.onnx.catalogue import opsets_of
from plait.frontends.onnx.importer import Source, checked_catalogue, fed_inputs, open_model
from plait.frontends.onnx.operators import control, heads, kv_cache, microsoft_decoders
from plait.frontends.onnx.operators.microsoft_decoders import group_query_attention
from plait.frontends.onnx.operators.registry import NoLowering, find_lowering
from plait.frontends.onnx.operators.unschemed import checked
from plait.frontends.onnx.scope import OnnxScope
from plait.frontends.onnx.structure import all_sources
from plait.ir import F32, I64, Declared, Module, Value, elements
from plait.ops import Builder
from plait.ops.decoder_step import FEATURES, HEADS, PAST, TOKENS, named_input
from plait.support.errors import UnsupportedError

_PAST = re.compile(r"past_key_values\.\d+\.(key|value)")
_GROUPED = "com.microsoft.GroupQueryAttention"
# Of its attributes. The last only lays out the cache that is replaced.
_COVERED = (
    *("num_heads", "kv_num_heads", "do_rotary", "rotary_interleaved"),
    *("local_window_size", "scale", "softcap", "sliding_window_cache"),
)


def import_decoder(source: Source, pins: Mapping[str, str]) -> Module:
    model, folder = open_model(source)
    catalogue, fed, b = checked_catalogue(model, folder, pins), fed_inputs(model.graph), Builder()
    cached = _cache_names(model.graph, fed)
    tokens, positions = (named_input(name, I64, TOKENS) for name in ("tokens", "positions"))
    pasts = {name: _past(name, fed[name]) for name in cached}
    given = pasts | {
        "input_ids": b.unsqueeze(tokens, 1),
        "position_ids": b.unsqueeze(positions, 1),
        "attention_mask": b.apply(ops.Expand((TOKENS, PAST + 1)), b.constant(1)),
        "use_cache_branch": b.constant([True]),
        "num_logits_to_keep": b.constant(1),
    }
    if strange := [name for name in fed if name not in given]:
        raise UnsupportedError(f"a decoder for generating takes no input {strange[0]!r}")
    limits: list[int] = []
    step = checked(group_query_attention, partial(_grouped_step, given["position_ids"]))
    own: dict[str, Callable[..., Any]] = {_GROUPED: step, "If": partial(_if_short, limits)}
    for name, function in own.items():
        general = find_lowering(name)
        assert general
        catalogue.overrides[name] = replace(general, function=function)

    values = {name: _as_declared(b, given[name], each) for name, each in fed.items()}
    scope = OnnxScope(catalogue, opsets_of(model.opset_import), b, values)
    names = "logits", *cached.values()
    outputs = [float16.unrounded(b, y) for y in scope.import_graph(model.graph, names)]
    graph = b.graph([tokens, positions, *pasts.values()], outputs)
    sources = tuple(all_sources(model.graph))
    return Module(graph, names, fed, sources, context=min(limits, default=None))


def _cache_names(graph: onnx.GraphProto, fed: Mapping[str, Declared]) -> dict[str, str]:
    """From each past input to its present output, as key and value of each layer in turn."""
    layers = range(sum(bool(_PAST.fullmatch(name)) for name in fed) // 2)
    parts = [f"{layer}.{part}" for layer in layers for part in ("key", "value")]
    names = {f"past_key_values.{part}": f"present.{part}" for part in parts}
    found = {*fed, *(info.name for info in graph.output)}
    needed = ["input_ids", "logits", "past_key_values.0.key", *names, *names.values()]
    if missing := [name for name in needed if name not in found]:
        raise UnsupportedError(
            f"generating needs a decoder with a KV cache, and this model has no {missing[0]!r}. "
            "Optimum exports one with --task text-generation-with-past"
        )
    return names


def _past(name: str, declared: Declared) -> Value:
    if len(shape := declared.shape or ()) != 4:
        raise UnsupportedError(f"expected {name!r} as [batch, heads, positions, features]")
    pairs = (shape[1], HEADS), (shape[3], FEATURES)
    count, size = (stated if isinstance(stated, int) else symbol for stated, symbol in pairs)
    return named_input(name, F32, TOKENS, count, PAST, size)


def _as_declared(b: Builder, x: Value, declared: Declared) -> Value:
    dtype = declared.dtype or x.dtype
    is_pending = x.dtype == F32 and elements.is_half(dtype)
    return float16.pending(b, x, dtype) if is_pending else b.cast(x, dtype)


def _if_short(limits: list[int], b: Builder, condition: Value, **branches: Any) -> Sequence[Value]:
    """A test for a long sequence is taken to fail, and its length is added to the `limits`.

    LongRoPE changes its tables there, which would make all the cached keys stale.
    """
    if condition.node and isinstance(condition.op, ops.Less):
        limit, total = condition.node.inputs
        is_length = total.op == ops.Extents((PAST + 1,), (), total.dtype)
        if is_length and isinstance(limit.scalar, int) and limit.scalar > 0:
            limits.append(limit.scalar)
            condition = b.constant(False)
    return control.if_(b, condition, **branches)


def _grouped_step(
    positions: Value, b: Builder, *inputs: Value | None, **attributes: Any
) -> tuple[Value, Value, Value]:
    """The lengths that the graph derives from its mask are replaced by the tokens' positions."""
    query, key, value, past_k, past_v, _, _, cos, sin, ids, bias, sink, *_ = [*inputs] + [None] * 5
    assert query
    signature = inspect.signature(group_query_attention).parameters
    usual = {name: each.default for name, each in signature.items()}
    own = usual | attributes
    if bias or sink:
        raise NoLowering(f"a paged KV cache takes no {'attention_bias' if bias else 'head_sink'}")
    if odd := [name for name in own if own[name] != usual[name] and name not in _COVERED]:
        raise NoLowering(f"a paged KV cache takes no {odd[0]}")
    q, k, v = microsoft_decoders.by_head(
        b, query, key, value, own["num_heads"], own["kv_num_heads"]
    )
    if k.shape[2] == 0:
        raise NoLowering("a paged KV cache cannot be shared between layers")
    if own["do_rotary"]:
        turned = partial(microsoft_decoders.rotated, b, cos, sin, b.cast(ids or positions, I64))
        q, k = (turned(x, bool(own["rotary_interleaved"])) for x in (q, k))
    k, v = kv_cache.append(b, k, v, past_k, past_v)
    before = microsoft_decoders.keys_before(b, own["local_window_size"])
    bounds = heads.band(b, positions, PAST + 1, before, 0)
    y = heads.attend(b, q, k, v, bounds, [], own["scale"] or None, own["softcap"])
    return heads.merge_heads(b, y), k, v
