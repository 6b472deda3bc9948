"""The function that `torch.compile` calls for each graph that it captures.

AOTAutograd turns the graph into ATen operators without side effects, and keeps aliasing and
in-place updates in a wrapper of its own. So what is left to get right here is values and strides.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._subclasses.fake_tensor import unset_fake_temporarily

from plait.frontends.torch.scope import decompositions, source_of
from plait.ir.source import listed
from plait.model import load
from plait.support.errors import InputError, UnsupportedError, closest, warn
from plait.support.options import Options
from plait.torch.partition import Division
from plait.torch.report import GraphReport, recorded
from plait.torch.splice import spliced
from plait.torch.weights import weights_of

# Those of `plait.load` that mean nothing for a piece of a graph.
_NOT_APPLICABLE = ("workers", "signature", "batch_axes")
_GRADIENTS = "it needs gradients"


class Backend:
    __name__ = "plait"
    _has_warned = False

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        self._has_warned = False

    def __call__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        if mode is not None:
            raise InputError(f"Plait has no mode {mode!r}: pass the options of plait.load instead")
        checked = _options(options or {})
        results = (x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes)
        if any(isinstance(x, torch.Tensor) and x.grad_fn for x in results):
            return self._with_gradients(module, checked)
        compiled: Callable[..., Any] = aot_autograd(
            inference_compiler=lambda graph, _: make_boxed_func(_divided(graph, checked)),
            fw_compiler=lambda graph, _: make_boxed_func(self._with_gradients(graph, checked)),
            decompositions=decompositions(),
            keep_inference_input_mutations=False,
        )(module, examples)
        return compiled

    def _with_gradients(self, module: fx.GraphModule, options: Options) -> Callable[..., Any]:
        remedy = "call the model under torch.no_grad() or torch.inference_mode()"
        if options.strict:
            raise UnsupportedError(f"strict is set, and a graph needs gradients: {remedy}")
        if not self._has_warned:
            self._has_warned = True
            warn(f"a graph that needs gradients runs in PyTorch, and not in Plait: {remedy}")
        return partial(recorded, GraphReport.all_left(module, _GRADIENTS), module.forward)


def _options(given: Mapping[str, Any]) -> Options:
    defaults = {**(load.__kwdefaults__ or {}), "freezing": False}
    for name in given:
        if name not in defaults:
            raise InputError(f"there is no option {name!r}{closest(name, defaults)}")
        if name in _NOT_APPLICABLE and given[name] != defaults[name]:
            raise InputError(f"the option {name!r} does not apply inside torch.compile")
    chosen = {**defaults, **given}
    if chosen["threads"] is None:
        chosen["threads"] = torch.get_num_threads()
    return Options.of(**chosen, on_openmp=True)


def _divided(module: fx.GraphModule, options: Options) -> Callable[..., Any]:
    with unset_fake_temporarily():  # The graph's constants are real.
        division = Division(module, options)
    if options.strict and division.refusals:
        refused = defaultdict(list)
        for node, reason in division.refusals.items():
            refused[reason].append(source_of(node))
        lines = (f"\n  {listed(tuple(sources))}: {reason}" for reason, sources in refused.items())
        raise UnsupportedError(f"strict is set, and these stay in PyTorch:{''.join(lines)}")
    outer = spliced(division, weights_of(module, options.freezing), options)
    return partial(recorded, GraphReport.of(division), outer.forward)


backend = Backend()
