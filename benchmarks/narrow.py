"""Times TFLite models, quantised ONNX models and bf16, and prints Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from benchmarks import inputs, table, zoo
from benchmarks.cases import THREADS, Case, chosen
from plait.frontends import import_model
from plait.support.hardware import cpu_name
from plait.support.options import Options
from plait.tools.bench.engines import PEERS, PLAIT, TFLITE_PEERS, Job, check_peers, versions
from plait.tools.bench.rounds import Comparison, compare
from plait.tools.bench.standards import standard_for
from plait.tools.sample_inputs import named_sizes

TITLES = table.TITLES | {"litert": "LiteRT"}


@dataclass(frozen=True)
class Table:
    heading: str
    cases: list[Case]
    peers: tuple[str, ...]
    note: str
    precision: str = "f32"
    originals: Mapping[str, str] = field(default_factory=dict)  # The f32 source of each model.


def _tflite(name: str, label: str) -> Case:
    model = f"{name}.tflite"
    return Case(model, f"{label}, TFLite", partial(inputs.image_for, model))


TABLES = [
    Table(
        "TFLite",
        [
            _tflite("vww_96_float", "Visual wake words, f32"),
            _tflite("vww_96_int8", "Visual wake words, int8"),
            _tflite("movenet_single_pose_lightning_ptq", "MoveNet Lightning, int8"),
            _tflite("deeplabv3_mnv2_dm05_pascal_quant", "DeepLabV3, uint8"),
        ],
        TFLITE_PEERS,
        "Errors are against LiteRT's reference kernels; for DeepLab, the share of pixels that "
        "differ. LiteRT is timed with XNNPACK. The image has a drawn figure in it.",
    ),
    Table(
        "Quantised ONNX",
        [
            Case("minilm-int8", "MiniLM-L6, dynamic int8, 32×128", partial(inputs.text, 32, 128)),
            Case("resnet50-int8", "ResNet-50, static int8, 1", partial(inputs.images, 1)),
        ],
        PEERS,
        "Errors are against the f32 original.",
        originals={"minilm-int8": "minilm", "resnet50-int8": "resnet50"},
    ),
    Table(
        "bf16",
        [
            Case("resnet50", "ResNet-50, bf16, 1", partial(inputs.images, 1)),
            Case("bert", "BERT-base, bf16, 1×128", partial(inputs.text, 1, 128)),
            Case("minilm", "MiniLM-L6, bf16, 1×16", partial(inputs.text, 1, 16)),
            Case("minilm", "MiniLM-L6, bf16, 32×128", partial(inputs.text, 32, 128)),
        ],
        ("openvino",),
        "Errors are against OpenVINO in f32.",
        precision="bf16",
    ),
]


def measure(case: Case, of: Table) -> Comparison:
    path, feeds = zoo.model_path(case.model), case.feeds()
    module = import_model(path)
    options = Options(strict=True, threads=case.threads, precision=of.precision)
    job = Job(path, feeds, named_sizes(module.graph, feeds), options)
    original = zoo.model_path(of.originals[case.model]) if of.originals else None
    return compare(job, of.peers, standard_for(job, module, of.peers, original))


def print_table(of: Table, cases: list[Case]) -> None:
    names = (PLAIT, *of.peers)
    columns = [f"{TITLES[name]}, {unit}" for unit in ("ms", "error") for name in names]
    print(f"| {of.heading} | {' | '.join(columns)} | Speed-up |")
    print("|---|" + "--:|" * (len(columns) + 1), flush=True)
    speedups = []
    for case in cases:
        result = measure(case, of)
        speedups.append(result.speedup(result.fastest_peer))
        cells = [f"{result.milliseconds(name):.3f}" for name in names]
        cells += [f"{result.errors[name]:.1e}" for name in names]
        print(f"| {case.label} | {' | '.join(cells)} | {speedups[-1]:.2f}× |", flush=True)
    print(f"| Geometric mean |{' |' * len(columns)} {statistics.geometric_mean(speedups):.2f}× |")
    print(f"\n{of.note}\n")


def main() -> None:
    wanted = chosen([case for each in TABLES for case in each.cases], __doc__)
    tables = [each for each in TABLES if any(case in wanted for case in each.cases)]
    peers = tuple(dict.fromkeys(name for each in tables for name in each.peers))
    check_peers(peers)
    # Exports print as they go, which would break up a table.
    for case in wanted:
        zoo.model_path(case.model)
    for each in tables:
        print_table(each, [case for case in each.cases if case in wanted])

    found = versions((PLAIT, *peers)).items()
    print(f"{cpu_name()}, {THREADS} threads. {', '.join(f'{TITLES[n]} {v}' for n, v in found)}.")
    print("An error is a relative L2 distance.")
    print("The speed-up is over the faster peer: the median of the rounds' ratios.")
    print(inputs.DESCRIPTION)


if __name__ == "__main__":
    main()
