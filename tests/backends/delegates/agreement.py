"""The means to run a model on a delegate, and to compare it with the reference backend."""

import warnings

import pytest

import plait
from plait.backends.registry import start
from plait.frontends.onnx import import_model
from plait.ir import Sizes
from plait.support.options import Options
from tests.models import assert_agree, model

on_each_delegate = pytest.mark.parametrize("delegate", ["onnxruntime", "openvino"])


def load(delegate, source, **options):
    """With every node on the delegate."""
    return plait.load(source, backends=[delegate], strict=True, **options)


def helped(delegate, where=True):
    """The backends for a model of which OpenVINO refuses a part. It must get the rest right."""
    return [delegate, "reference"] if where and delegate == "openvino" else [delegate]


def compiled(delegate, source, **options):
    """The graph as it was imported, as one cluster."""
    backend = start(delegate, Options(**options))
    return backend.compile(backend.prepare(import_model(source).graph))


def bound(delegate, source, **sizes):
    return compiled(delegate, source).bind(Sizes(sizes))


def agrees(backends, source, *feeds):
    """Nothing may run on a backend that is not among `backends`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* takes no node")
        delegated = plait.load(source, backends=backends, strict=True, threads=2)
    reference = plait.load(source, backends=["reference"])
    for each in feeds:
        assert_agree(delegated.run(each).values(), reference.run(each).values())


def agrees_on(backends, text, **tensors):
    """With fixed sizes and with symbolic ones, since other rewrites fire on each."""
    feeds = {name: array for name, array in tensors.items() if name.islower()}
    for prefix in ("", "n"):
        declared = {
            name: f"{x.dtype}[{','.join(f'{prefix}{size}' for size in x.shape)}]"
            for name, x in feeds.items()
        }
        agrees(backends, model(text, **tensors | declared), feeds)
