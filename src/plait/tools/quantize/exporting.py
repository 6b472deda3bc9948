"""Makes a network of a model that is not ONNX, through the exporter of the IR."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx import numpy_helper

from plait import passes
from plait.backends.delegates.export import export
from plait.frontends import import_model
from plait.frontends.architectures.config import ENCODER, read_config_at
from plait.frontends.architectures.exported import import_through_export
from plait.frontends.weights.safetensors import CONFIG, is_safetensors
from plait.ir import Module
from plait.support.errors import UnsupportedError
from plait.tools.quantize.dimensions import compute_sizes
from plait.tools.quantize.network import Network, flattened, kind

_ADVICE = "Name an ONNX export of it, or load it with `precision=int8`, which needs no file"


def exported(path: Path, signature: str | None) -> Network:
    module = _imported(path, signature)
    if module.state:
        raise UnsupportedError(f"the model keeps state between calls. {_ADVICE}")
    try:
        return _network(module)
    except UnsupportedError as error:
        raise UnsupportedError(f"the model has no form in ONNX ({error}). {_ADVICE}") from None


def _network(module: Module) -> Network:
    graph = passes.with_composites(passes.simplified(module.graph))
    result = export(graph)
    shell = result.model
    constants = {
        each.name: numpy_helper.to_array(each)
        for each in shell.graph.initializer
        if each.name not in result.weights
    }
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in shell.graph.node]
    for field in ("node", "initializer"):
        shell.graph.ClearField(field)
    # ONNX's own operators refuse an index that is out of range.
    del shell.graph.output[len(result.outputs) :]
    del shell.graph.input[len(result.inputs) :]
    given = [*(str(value.name) for value in graph.inputs), *module.output_names]
    names = dict(zip((*result.inputs, *result.outputs), given, strict=True))
    for declared in (*shell.graph.input, *shell.graph.output):
        declared.name = names[declared.name]
    for node in flattened(nodes):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    network = Network(shell, nodes, constants | dict(result.weights))
    compute_sizes(network, graph, result.sizes)
    _plain_max_pools(network)
    network.prune()
    return network


def _imported(path: Path, signature: str | None) -> Module:
    if is_safetensors(path):
        # Plait's own encoders pack their tokens by means that the exporter lacks.
        config = read_config_at(path.with_name(CONFIG))
        return import_through_export(path, config, {}, signature and ENCODER).giving(())
    return import_model(path, signature=signature)


def _plain_max_pools(network: Network) -> None:
    """The exporter surrounds each with arithmetic for NaN and infinity, which int8 cannot hold."""
    makers = {name: node for node in network.nodes for name in node.output}
    for last in network.nodes:
        chain = [last]
        while len(chain) < 4 and chain[-1].input and chain[-1].input[0] in makers:
            chain.append(makers[chain[-1].input[0]])
        if list(map(kind, chain)) != ["Add", "Add", "MaxPool", "Mul"]:
            continue
        _, doubling, pool, halving = chain
        if len(set(doubling.input)) == 1 and kind(makers.get(last.input[1])) == "AveragePool":
            last.op_type, last.input[:] = "MaxPool", halving.input[:1]
            last.attribute.extend(pool.attribute)
