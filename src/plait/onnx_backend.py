"""ONNX's standard backend interface. The module itself serves as a backend, as does its class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from plait.frontends.onnx import import_model
from plait.model import Model, load
from plait.support.errors import BackendError, InputError, UnsupportedError

__all__ = [
    "PlaitBackend",
    "PlaitRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_LOAD_OPTIONS = load.__kwdefaults__ or {}


class PlaitRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [spec.name for spec in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list, a dict or one array. The results are indexed by position or by name."""
        feeds = _by_name([spec.name for spec in self.model.inputs], inputs)
        results = self.model.run(feeds, timeout=kwargs.get("timeout"))
        return self._outputs(*results.values())


class PlaitBackend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            import_model(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PlaitRep:
        """Passes on the options of `plait.load`. ONNX's test runner adds others of its own."""
        if not cls.supports_device(device):
            raise BackendError(f"there is no device {device!r}: Plait runs on 'CPU'")
        return PlaitRep(load(model, **{k: v for k, v in kwargs.items() if k in _LOAD_OPTIONS}))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs, **kwargs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs at `opset_version`, or else the newest. Outputs' types are inferred."""
        feeds = _by_name([name for name in node.input if name], inputs)
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [_described(name, value) for name, value in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opsets = {"": onnx.defs.onnx_opset_version()}
        schemas = (each for each in onnx.defs.get_all_schemas() if each.domain == node.domain)
        newest = max((schema.since_version for schema in schemas), default=1)
        opsets[node.domain] = kwargs.get("opset_version", opsets.get(node.domain, newest))
        imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
        model = onnx.helper.make_model(graph, opset_imports=imports)
        return cls.run_model(model, feeds, device, **kwargs)


def _by_name(names: list[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise InputError(f"found {len(values)} inputs; the model takes {names}")
    return dict(zip(names, values, strict=False))


def _described(name: str, value: Any) -> onnx.ValueInfoProto:
    """A list of arrays is a sequence. Anything else is a tensor."""
    is_sequence = isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value)
    try:
        array = np.asarray(next(iter(value), np.float32(0)) if is_sequence else value)
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    except (KeyError, ValueError) as error:
        raise InputError(f"input {name!r} has no ONNX type: {error}") from None
    if is_sequence:
        return onnx.helper.make_tensor_sequence_value_info(name, code, None)
    return onnx.helper.make_tensor_value_info(name, code, array.shape)


is_compatible = PlaitBackend.is_compatible
prepare = PlaitBackend.prepare
run_model = PlaitBackend.run_model
run_node = PlaitBackend.run_node
supports_device = PlaitBackend.supports_device
