"""Times Plait beside ONNX Runtime and OpenVINO, and prints Markdown tables."""

from __future__ import annotations

import os
import statistics
from functools import partial

from benchmarks import inputs, zoo
from benchmarks.cases import THREADS, Case, chosen
from benchmarks.decoding import Decoding
from plait.backends.cpu.target import chosen_target, host_targets
from plait.frontends.onnx import import_model
from plait.support.hardware import cpu_name
from plait.support.options import Options
from plait.tools.bench.engines import PEERS, PLAIT, Job, check_peers, versions
from plait.tools.bench.rounds import Comparison, compare
from plait.tools.sample_inputs import named_sizes

CASES = [
    Case("minilm", "MiniLM-L6, 1×16", partial(inputs.text, 1, 16)),
    Case("minilm", "MiniLM-L6, 32×128", partial(inputs.text, 32, 128)),
    Case("bert", "BERT-base, 1×128", partial(inputs.text, 1, 128)),
    Case("vit", "ViT-B/16, 1", partial(inputs.images, 1)),
    Case("resnet50", "ResNet-50, 1", partial(inputs.images, 1)),
    Case("resnet50", "ResNet-50, 16", partial(inputs.images, 16)),
    Case("mobilenetv2", "MobileNetV2, 1", partial(inputs.images, 1)),
    Case("silero", "Silero VAD, one chunk", inputs.silero_chunk),
    Case("ocr-detection", "PP-OCRv4 detection, 640×640", partial(inputs.printed, 1, 640, 640)),
    Case("ocr-recognition", "PP-OCRv4 recognition, 6×48×320", partial(inputs.printed, 6, 48, 320)),
]
# Other architectures, widths and sizes.
FURTHER_CASES = [
    Case("convnext", "ConvNeXt-T, 1", partial(inputs.images, 1)),
    Case("efficientnet", "EfficientNet-B0, 1", partial(inputs.images, 1)),
    Case("regnet", "RegNetY-400MF, 1", partial(inputs.images, 1)),
    Case("resnet18", "ResNet-18 at 0.75 width, 161×161", partial(inputs.images, 1, 161, 161)),
    Case("detr", "DETR, 333×427", partial(inputs.images, 1, 333, 427)),
    Case("minilm", "MiniLM-L6, 3×77", partial(inputs.text, 3, 77)),
    Case("whisper", "Whisper-tiny's encoder, 30 s", partial(inputs.spectrograms, 1)),
    Case("wav2vec2", "wav2vec2, four layers, 1.5 s", partial(inputs.waveform, 1.5)),
]
# Where the cost is in control flow, in the call itself, or in meeting a new shape.
DYNAMIC_CASES = [
    Case("loop", "Loop of 10,000 additions of 16 floats", partial(inputs.additions, 10_000)),
    # The package silero-vad asks for one thread.
    Case("silero", "Silero VAD, one chunk, one thread", inputs.silero_chunk, threads=1),
    Case(
        "distilgpt2",
        "distilgpt2, 128 tokens, each at a new shape",
        partial(inputs.gpt2_text, 1, 128),
        Decoding((1,) * 128, cold=True),
    ),
]
TITLES = {PLAIT: "Plait", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def measure(case: Case, peers: tuple[str, ...]) -> Comparison:
    path, feeds = zoo.model_path(case.model), case.feeds()
    sizes = {} if case.script else named_sizes(import_model(path).graph, feeds)
    job = Job(path, feeds, sizes, Options(strict=True, threads=case.threads), case.script)
    return compare(job, peers)


def print_rows(heading: str, cases: list[Case], peers: tuple[str, ...]) -> list[float]:
    """Returns the speed-ups."""
    names = (PLAIT, *peers)
    engines = " | ".join(f"{TITLES[name]}, ms" for name in names)
    print(f"| {heading} | {engines} | Error | Speed-up |")
    print("|---|" + "--:|" * (len(names) + 2), flush=True)
    speedups = []
    for case in cases:
        result = measure(case, peers)
        speedups.append(result.speedup(result.fastest_peer))
        times = " | ".join(f"{result.milliseconds(name):#.4g}".rstrip(".") for name in names)
        error = result.errors[PLAIT]
        print(f"| {case.label} | {times} | {error:.1e} | {speedups[-1]:.2f}× |", flush=True)
    return speedups


def main() -> None:
    cases = chosen(CASES + FURTHER_CASES + DYNAMIC_CASES, __doc__)
    check_peers(PEERS)
    peers = PEERS
    if is_held := chosen_target().name == "avx2" != host_targets()[0].name:
        # ONNX Runtime cannot be held to it, so OpenVINO is the one peer.
        os.environ["ONEDNN_MAX_CPU_ISA"], peers = "AVX2", ("openvino",)
        # Held so, OpenVINO 2026.5 dies of a segmentation fault on this one.
        cases = [case for case in cases if case.model != "ocr-recognition"]
        cases = [case for case in cases if case not in DYNAMIC_CASES]
    # Exports print as they go, which would break up the table.
    for case in cases:
        zoo.model_path(case.model)

    for heading, group in ("Model, batch × length", CASES), ("Further models", FURTHER_CASES):
        if static := [case for case in cases if case in group]:
            mean = statistics.geometric_mean(print_rows(heading, static, peers))
            print(f"| Geometric mean |{' |' * (len(peers) + 2)} {mean:.2f}× |\n")
    if dynamic := [case for case in cases if case in DYNAMIC_CASES]:
        print_rows("Control flow and changing shapes", dynamic, ("onnxruntime",))
        print()

    found = ", ".join(f"{TITLES[name]} {v}" for name, v in versions(TITLES).items())
    print(f"{cpu_name()}, {THREADS} threads, f32{', held to AVX2' * is_held}. {found}.")
    print("The error is Plait's relative L2 distance from the first peer.")
    print("The speed-up is over the faster peer: the median of the rounds' ratios.")
    print(inputs.DESCRIPTION)


if __name__ == "__main__":
    main()
