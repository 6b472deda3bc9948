"""Times Plait beside ONNX Runtime and OpenVINO, and prints a Markdown table."""

from __future__ import annotations

import statistics
from functools import partial

from benchmarks import inputs, zoo
from benchmarks.cases import THREADS, Case, chosen
from plait.cli.comparison import machine
from plait.cli.comparison.engines import PEERS, PLAIT, Job, check_peers
from plait.cli.comparison.feeds import named_sizes
from plait.cli.comparison.rounds import Comparison, compare
from plait.cli.messages import plain_errors
from plait.formats.onnx import import_model

CASES = [
    Case("minilm", "MiniLM-L6, 1×16", partial(inputs.text, 1, 16)),
    Case("minilm", "MiniLM-L6, 32×128", partial(inputs.text, 32, 128)),
    Case("bert", "BERT-base, 1×128", partial(inputs.text, 1, 128)),
    Case("vit", "ViT-B/16, 1", partial(inputs.images, 1)),
    Case("resnet50", "ResNet-50, 1", partial(inputs.images, 1)),
    Case("mobilenetv2", "MobileNetV2, 1", partial(inputs.images, 1)),
]
TITLES = {PLAIT: "Plait", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def measure(case: Case) -> Comparison:
    path, feeds = zoo.model_path(case.model), case.feeds()
    sizes = named_sizes(import_model(path).graph, feeds)
    return compare(Job(path, feeds, sizes, THREADS, backends=("cpu",), strict=True), PEERS)


def main() -> None:
    cases = chosen(CASES, __doc__)
    check_peers(PEERS)
    # Exports print as they go, which would break up the table.
    for case in cases:
        zoo.model_path(case.model)

    engines = " | ".join(f"{title}, ms" for title in TITLES.values())
    print(f"| Model, batch × length | {engines} | Error | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    speedups = []
    for case in cases:
        result = measure(case)
        speedups.append(result.speedup(result.fastest_peer))
        times = " | ".join(f"{result.milliseconds(name):.2f}" for name in TITLES)
        error = result.errors[PLAIT]
        print(f"| {case.label} | {times} | {error:.1e} | {speedups[-1]:.2f}× |", flush=True)
    print(f"| Geometric mean | | | | | {statistics.geometric_mean(speedups):.2f}× |")

    versions = ", ".join(f"{TITLES[name]} {v}" for name, v in machine.versions(TITLES).items())
    print(f"\n{machine.cpu_name()}, {THREADS} threads, f32. {versions}.")
    print("The error is Plait's relative L2 distance from ONNX Runtime.")
    print("The speed-up is over the faster peer: the median of the rounds' ratios.")
    print(inputs.DESCRIPTION)


if __name__ == "__main__":
    with plain_errors():
        main()
