"""Compares published models under `torch.compile(backend="plait")` with eager mode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import transformers as tf

from benchmarks import exports, inputs
from benchmarks.measures import print_tables
from plait.tools.bench.rounds import TOLERANCE
from plait.torch import explain

LEAST_SHARE, NEW_TOKENS = 0.95, 64


def _speech() -> dict[str, object]:
    return inputs.spectrograms(1) | {"decoder_input_ids": [[50258, 50259, 50359, 50363]]}


MODELS = {
    "microsoft/resnet-50": (tf.AutoModelForImageClassification, lambda: inputs.images(2)),
    "google-bert/bert-base-uncased": (tf.AutoModel, lambda: inputs.text(2, 128)),
    "google/vit-base-patch16-224": (tf.AutoModelForImageClassification, lambda: inputs.images(1)),
    exports.WHISPER: (tf.WhisperForConditionalGeneration, _speech),
    exports.GPT2: (tf.AutoModelForCausalLM, lambda: {"input_ids": _prompt()}),
}


def _prompt() -> torch.Tensor:
    return torch.as_tensor(inputs.gpt2_text(1, 16)["input_ids"])


@torch.no_grad()
def results() -> Iterator[Sequence[object]]:
    yield "Inside torch.compile", "Error", "Arithmetic in Plait", "Clusters"
    for name, (kind, feeds) in MODELS.items():
        torch.compiler.reset()
        model = kind.from_pretrained(name)
        given = {k: torch.as_tensor(v) for k, v in feeds().items()}
        compiled, expected = torch.compile(model, backend="plait"), model(**given)[0]
        error = float((compiled(**given)[0] - expected).norm() / expected.norm())
        report = explain(compiled, **given).to_dict()
        yield name, f"{error:.1e}", f"{report['share']:.1%}", len(report["clusters"])
        if not (error <= TOLERANCE and report["share"] >= LEAST_SHARE):
            raise SystemExit(f"{name} is outside its bounds")


def generation() -> Iterator[Sequence[object]]:
    yield "Greedy generation", "The same tokens", "Graphs compiled"
    model = tf.AutoModelForCausalLM.from_pretrained(exports.GPT2)
    counts = torch._dynamo.utils.counters["stats"]
    settings = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    expected, before = model.generate(_prompt(), **settings), counts["unique_graphs"]
    model.forward = torch.compile(model.forward, backend="plait", options={"strict": True})
    if not model.generate(_prompt(), **settings).equal(expected):
        raise SystemExit("the tokens differ")
    yield exports.GPT2, NEW_TOKENS, counts["unique_graphs"] - before


if __name__ == "__main__":
    print_tables([results, generation], __doc__)
