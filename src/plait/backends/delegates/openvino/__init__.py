"""Hands clusters to OpenVINO's CPU plugin."""

from __future__ import annotations

from plait.backends.delegates.openvino import library, support
from plait.backends.delegates.openvino.executable import OpenVinoExecutable
from plait.backends.protocol import Backend
from plait.ir import Graph, Node
from plait.passes.decompose import decompose
from plait.support.options import Options


class OpenVinoBackend(Backend):
    name = "openvino"
    runs_quantised = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.version = library.load().__version__

    def supports(self, node: Node) -> bool | str:
        return support.refusal(node) or True

    def prepare(self, cluster: Graph) -> Graph:
        return decompose(cluster, keep=support.runs_whole)

    def compile(self, prepared: Graph) -> OpenVinoExecutable:
        return OpenVinoExecutable(prepared, self.options)
