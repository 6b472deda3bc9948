"""The CUDA backend in float16, against eager PyTorch and against Inductor with graphs and freezing.

The models have random weights, so nothing is downloaded. Each engine has a process of its own, and
imports this module there. So only functions import Plait, or its first result would be spared that.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers

MODELS, BATCHES = ("resnet50", "bert"), (1, 64)
ENGINES = ("eager", "inductor", "plait")
BOUNDS = {"f16": 1e-2, "f32": 1e-4}
DEVICE, IMAGES, TURN_SECONDS, ROUNDS = "cuda", 4096, 0.2, 9

# In an engine's process: one call of its model, for each batch.
_calls: dict[int, Callable[[], Any]] = {}
# Told at the end, so that the other rows are still measured.
_wrong: list[str] = []


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> Any:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def network(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    if name == "bert":
        config = transformers.BertConfig()
        return _FirstOutput(transformers.BertModel(config, add_pooling_layer=False)).eval()
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for key, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            # With branches as strong as their shortcuts, a random network magnifies every rounding.
            torch.nn.init.constant_(module.weight, 0.2 if key.endswith("2.normalization") else 1)
    with torch.no_grad():
        model.train()(*inputs(name, 8))  # Gives each batch norm the statistics of its input.
    return _FirstOutput(model).eval()


def inputs(name: str, batch: int) -> tuple[torch.Tensor, ...]:
    random = torch.Generator().manual_seed(batch)
    if name == "resnet50":
        return (torch.randn(batch, 3, 224, 224, generator=random),)
    lengths = torch.randint(96, 129, (batch, 1), generator=random)
    tokens = torch.randint(30000, (batch, 128), generator=random)
    return tokens, (torch.arange(128) < lengths).long()


def loaded(model: torch.nn.Module, name: str, precision: str) -> Any:
    import plait

    example, batch = inputs(name, 2), {0: torch.export.Dim("batch")}
    program = torch.export.export(model, example, dynamic_shapes=[batch] * len(example))
    return plait.load(program, backends=["cuda:0"], strict=True, precision=precision)


def _in_float16(x: Any) -> Any:
    is_image = isinstance(x, torch.nn.Module) or x.is_floating_point()
    return x.to(torch.float16, memory_format=torch.channels_last) if is_image else x


def _start(engine: str, name: str, scratch: str) -> tuple[float, list[Any]]:
    """The seconds from a module to its first result, with empty caches, and each batch's result."""
    folders = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PLAIT_CACHE_DIR"
    os.environ.update({folder: f"{scratch}/{folder}" for folder in folders})
    torch.set_grad_enabled(False)
    model = network(name)
    feeds = {batch: [x.to(DEVICE) for x in inputs(name, batch)] for batch in BATCHES}
    started = time.perf_counter()
    if engine == "plait":
        run = loaded(model, name, "f16")
    else:
        torch.backends.cudnn.benchmark = True
        run = _in_float16(model.to(DEVICE))
        feeds = {batch: list(map(_in_float16, tensors)) for batch, tensors in feeds.items()}
    if engine == "inductor":
        from torch._inductor import config

        config.freezing = True
        run = torch.compile(run, mode="reduce-overhead", fullgraph=True, dynamic=False)
    _calls.update({batch: partial(run, *tensors) for batch, tensors in feeds.items()})
    _calls[BATCHES[0]]().cpu()
    seconds = time.perf_counter() - started
    for batch in BATCHES:
        _time(batch)
    return seconds, [_calls[batch]().float().cpu().numpy() for batch in BATCHES]


def _time(batch: int) -> float:
    return latency(_calls[batch])


def latency(call: Callable[[], Any], least: int = 5) -> float:
    """The median, of calls that each wait for their result."""
    times, end = [], time.perf_counter() + TURN_SECONDS
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(name: str) -> list[float]:
    """Prints a row for each batch, and returns the speed-ups over torch.compile."""
    from plait.tools.bench.agreement import relative_error
    from plait.tools.bench.rounds import median_ratio

    model = network(name)
    exact = loaded(model, name, "f32")
    with ExitStack() as stack:
        context, processes, cold, results = multiprocessing.get_context("spawn"), {}, {}, {}
        for engine in ENGINES:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            processes[engine] = process = stack.enter_context(ProcessPoolExecutor(1, context))
            cold[engine], results[engine] = process.submit(_start, engine, name, scratch).result()
        speedups = []
        for batch, rough in zip(BATCHES, results["plait"], strict=True):
            expected = model(*inputs(name, batch)).detach().numpy()
            found = {"f16": rough, "f32": exact(*inputs(name, batch))}
            errors = {key: relative_error(y, expected) for key, y in found.items()}
            if not all(errors[key] <= bound for key, bound in BOUNDS.items()):
                _wrong.append(f"{name} at batch {batch} is wrong: {errors}")
            turns = [
                [processes[engine].submit(_time, batch).result() for engine in ENGINES]
                for _ in range(ROUNDS)
            ]
            *peers, ours = times = list(zip(*turns, strict=True))
            ratios = [median_ratio(peer, ours) for peer in peers]
            cells = [f"{name}, {batch}", *(f"{1e3 * statistics.median(t):.3f}" for t in times)]
            cells += [*(f"{r:.2f}×" for r in ratios), *(f"{e:.0e}" for e in errors.values())]
            cells += [f"{cold[engine]:.1f}" for engine in ENGINES[1:]]
            print(f"| {' | '.join(cells)} |", flush=True)
            speedups.append(ratios[-1])
    return speedups


def from_the_host() -> None:
    model, (few,) = loaded(network("resnet50"), "resnet50", "f16"), inputs("resnet50", 256)
    plain = few.repeat(IMAGES // len(few), 1, 1, 1).numpy()
    (pinned := model.buffer(plain.shape, plain.dtype))[...] = plain
    resident, source = torch.from_numpy(plain).to(DEVICE), torch.from_numpy(pinned)
    calls = {
        "copying alone": partial(resident.copy_, source, non_blocking=True),
        "computing alone": partial(model, resident),
        "from an array": partial(model, plain),
        "from model.buffer": partial(model, pinned),
    }
    rates = {title: IMAGES / latency(call) for title, call in calls.items()}
    limit = min(rates["copying alone"], rates["computing alone"])
    print(f"\n| {IMAGES} images | Per second | Of the slower alone |\n|---|--:|--:|")
    for title, rate in rates.items():
        print(f"| {title} | {rate:.0f} | {rate / limit:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*MODELS, "host"])
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("there is no NVIDIA GPU that PyTorch can use")
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    if names := [name for name in MODELS if only in (None, name)]:
        titles = ["Model, batch", *(f"{engine}, ms" for engine in ENGINES)]
        titles += ["Over eager", "Over inductor", "Error in f16", "In f32"]
        titles += [f"{engine}'s first result, s" for engine in ENGINES[1:]]
        print(f"| {' | '.join(titles)} |\n|---|" + "--:|" * (len(titles) - 1), flush=True)
        speedups = [speedup for name in names for speedup in compare(name)]
        print(f"\nGeometric mean over inductor: {statistics.geometric_mean(speedups):.2f}×")
    if only in (None, "host"):
        from_the_host()
    if _wrong:
        raise SystemExit("\n".join(_wrong))


if __name__ == "__main__":
    main()
