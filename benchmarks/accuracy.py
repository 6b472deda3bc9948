"""Checks the CPU backend against ONNX Runtime on real models, and fails if they disagree."""

from __future__ import annotations

import sys
from functools import partial
from itertools import groupby
from operator import attrgetter

import plait
from benchmarks import inputs, zoo
from benchmarks.cases import THREADS, Case, chosen
from benchmarks.decoding import Decoding
from plait.support.options import Options
from plait.tools.bench import engines
from plait.tools.bench.agreement import relative_error

TOLERANCE = 1e-4


def _text_cases(model: str, title: str, *shapes: tuple[int, int]) -> list[Case]:
    return [
        *(Case(model, f"{title}, {b}×{n}", partial(inputs.text, b, n)) for b, n in shapes),
        Case(model, f"{title}, 4×37, padded", partial(inputs.text, 4, 37, [37, 20, 3, 36])),
        Case(model, f"{title}, 3×50, a row masked", partial(inputs.text, 3, 50, [50, 0, 17])),
        Case(model, f"{title}, 1×9, all masked", partial(inputs.text, 1, 9, [0])),
    ]


def _image_cases(model: str, title: str) -> list[Case]:
    return [Case(model, f"{title}, {batch}", partial(inputs.images, batch)) for batch in (1, 3)]


def _decoding_case(batch: int, steps: list[int], title: str) -> Case:
    label = f"distilgpt2, {batch}×{sum(steps)}, {title}"
    text = partial(inputs.gpt2_text, batch, sum(steps))
    return Case("distilgpt2", label, text, Decoding(tuple(steps)))


CASES = [
    *_text_cases("minilm", "MiniLM-L6", (1, 16), (32, 128), (7, 3), (1, 512)),
    *_text_cases("bert", "BERT-base", (1, 128), (5, 23)),
    *_image_cases("vit", "ViT-B/16"),
    *_image_cases("resnet50", "ResNet-50"),
    *_image_cases("mobilenetv2", "MobileNetV2"),
    Case("detr", "DETR, 1×480×640", partial(inputs.images, 1, 480, 640)),
    Case("detr", "DETR, 2×333×257", partial(inputs.images, 2, 333, 257)),
    Case("whisper", "Whisper-tiny encoder, 1", partial(inputs.spectrograms, 1)),
    Case("whisper", "Whisper-tiny encoder, 2", partial(inputs.spectrograms, 2)),
    _decoding_case(1, [1], "one token, no past"),
    _decoding_case(1, [23], "a prompt, no past"),
    _decoding_case(1, [1] * 20, "token by token"),
    _decoding_case(3, [17, 1, 1, 5, 1], "a prompt and four steps"),
]


def worst_error(model: plait.Model, case: Case) -> float:
    """Over outputs and rows: in a whole batch, the right rows would dilute a wrong one."""
    feeds = case.feeds()
    job = engines.Job(zoo.model_path(case.model), feeds, {}, Options(threads=THREADS), case.script)
    expected = engines.start("onnxruntime", job).outputs()
    found = case.script.play(model.run, feeds) if case.script else model.run(feeds)
    return max(
        relative_error(ours, theirs)
        for name, output in found.items()
        for ours, theirs in zip(output, expected[name], strict=True)
    )


def main() -> None:
    cases = chosen(CASES, __doc__)
    engines.check_peers(("onnxruntime",))
    paths = {case.model: zoo.model_path(case.model) for case in cases}

    print("| Model, batch × length | Relative L2 error of the worst row |\n|---|--:|", flush=True)
    failed = []
    for name, group in groupby(cases, attrgetter("model")):
        # One load for all shapes, as a user would have it.
        with plait.load(paths[name], backends=["cpu"], strict=True, threads=THREADS) as model:
            for case in group:
                error = worst_error(model, case)
                print(f"| {case.label} | {error:.1e} |", flush=True)
                if error > TOLERANCE:
                    failed.append(case.label)
    print(f"\n{inputs.DESCRIPTION}")
    if failed:
        sys.exit(f"error: above {TOLERANCE:.0e}: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
