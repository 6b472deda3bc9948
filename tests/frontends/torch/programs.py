"""Exports plain functions, and compares what Plait makes of them with eager PyTorch."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


def module_of(function, **attributes):
    """`function` takes the module first. Tensors among the attributes become buffers."""
    module = type("Model", (torch.nn.Module,), {"forward": function})()
    for name, value in attributes.items():
        is_buffer = type(value) is torch.Tensor
        (module.register_buffer if is_buffer else module.__setattr__)(name, value)
    return module.eval()


def exported(module, *examples, sizes=None, **options):
    with torch.no_grad():
        return torch.export.export(module, examples, dynamic_shapes=sizes, **options)


def saved(program, folder):
    torch.export.save(program, path := folder / "saved.pt2")
    return path


def assert_agrees(model, module, *inputs):
    found = model.run(dict(zip([x.name for x in model.inputs], tree_leaves(inputs), strict=True)))
    with torch.no_grad():
        expected = [np.asarray(x) for x in tree_leaves(module(*inputs)) if x is not None]
    for ours, theirs in zip(found.values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)
