"""Lowers the paged KV cache: writes leave it where it is, and attention reads it there."""

from __future__ import annotations

from plait.backends.cpu.kernels import kv_cache
from plait.backends.cpu.lowering.rules import float32_only, lowers
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.tensor import Tensor
from plait.ir import F32, Node, dims
from plait.ops.kv_cache import KEY_PANEL, PAGE, PagedAttention, WriteKv

# The most lanes of any target.
_WIDEST = 16


def _unfit_cache(node: Node) -> str | None:
    cache = node.inputs[isinstance(node.op, PagedAttention)]
    return None if cache.dtype.name in ("float32", "float16") else f"no kernel for {cache.dtype}"


def _unfit_heads(node: Node) -> str | None:
    *_, share, features = node.output.shape
    if not isinstance(share, int) or not isinstance(features, int) or features % _WIDEST:
        return "its heads are not whole vectors"
    return float32_only(node) or _unfit_cache(node)


@lowers(WriteKv, refusal=_unfit_cache)
def write(site: Site, op: WriteKv, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> Tensor:
    s = site.s
    if not _is_spent(site):
        # A caller that gives the input's own memory for the result is spared the copy.
        old, cache, size = cache, s.new(cache.dtype, cache.shape), dims.product(cache.shape)
        s.add(kv_cache.copy_unless_same, *(s.reshaped(x, (size,)) for x in (cache, old)))
    k, v = (s.with_innermost(x, 2) for x in (k, v))
    s.add(kv_cache.write_kv, *_keys_and_values(cache, op.layer), k, v, slots)
    return cache


@lowers(PagedAttention, refusal=_unfit_heads)
def attend(site: Site, op: PagedAttention, q: Tensor, cache: Tensor, *places: Tensor) -> Tensor:
    s, out = site.s, site.s.new(F32, site.value.shape)
    keys, values = _keys_and_values(s.with_innermost(cache, 4), op.layer)
    s.add(
        kv_cache.paged_attention, out, s.with_innermost(q, 3), keys, values, *places, scale=op.scale
    )
    return out


def _keys_and_values(cache: Tensor, layer: int) -> tuple[Tensor, Tensor]:
    """[pages, heads, panels, features, KEY_PANEL] and [pages, heads, PAGE, features]"""
    features, own = cache.shape[4] // PAGE, cache.sliced(1, layer, 1)
    keys, values = (
        own.sliced(2, part, 1).strided(own.axes[axis] for axis in (0, 3, 4)) for part in range(2)
    )
    return keys.split(2, PAGE // KEY_PANEL, features, KEY_PANEL), values.split(2, PAGE, features)


def _is_spent(site: Site) -> bool:
    """Whether the cache that is written to has memory of its own, which nothing else needs."""
    graph, cache = site.fixer.graph, site.node.inputs[0]
    readers = [node for node in graph.nodes if cache in node.inputs]
    return (
        isinstance(cache.op, WriteKv)
        and cache not in graph.outputs
        and readers[-1] is site.node
        and all(isinstance(node.op, PagedAttention) for node in readers[:-1])
    )
