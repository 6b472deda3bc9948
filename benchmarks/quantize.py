"""Makes an int8 ResNet-50 with `plait quantize`, and prints its quality and speed in Markdown."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks import inputs, table, zoo
from benchmarks.cases import THREADS
from plait.frontends import import_model
from plait.support.hardware import cpu_name
from plait.support.options import Options
from plait.tools.bench.engines import PEERS, PLAIT, Job, check_peers, versions
from plait.tools.bench.rounds import compare
from plait.tools.bench.standards import standard_for
from plait.tools.sample_inputs import named_sizes

REPOSITORY = "microsoft/resnet-50"
# The default bound on the share of labels that change, and one that leaves every layer in int8.
BOUNDS = (0.02, 0.25)
# The photographs that packages ship: by package, their folder and their names.
PHOTOGRAPHS = {
    "sklearn": ("datasets/images", "china.jpg flower.jpg"),
    "matplotlib": ("mpl-data/sample_data", "grace_hopper.jpg"),
    "skimage": (
        "data",
        "astronaut.png camera.png chelsea.png coffee.png coins.png motorcycle_left.png rocket.jpg",
    ),
}


def photographs() -> list[Image.Image]:
    found = []
    for package, (folder, names) in PHOTOGRAPHS.items():
        if not (spec := find_spec(package)) or not spec.origin:
            sys.exit(f"The photographs of {package} are needed: run `make bench-quantize`.")
        paths = (Path(spec.origin).parent / folder / name for name in names.split())
        found += [Image.open(path).convert("RGB") for path in paths]
    return found


def save_crops(folder: Path, count: int) -> None:
    """Squares of half to all of the shorter side, of which half are mirrored."""
    random, whole = np.random.default_rng(0), photographs()
    folder.mkdir()
    for number in range(count):
        image = whole[number % len(whole)]
        side = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in image.size)
        crop = image.crop((left, top, left + side, top + side))
        crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop
        crop.save(folder / f"{number:04}.bmp")


def quantise(output: Path, crops: int, max_loss: float) -> None:
    from huggingface_hub import hf_hub_download

    with TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(zoo.model_path("resnet50").parent, Path(scratch, "float")))
        for name in ("config.json", "preprocessor_config.json"):
            shutil.copyfile(hf_hub_download(REPOSITORY, name), folder / name)
        save_crops(samples := Path(scratch, "crops"), crops)
        command = [sys.executable, "-c", "from plait.cli import main; main()", "quantize"]
        flags = f"--overwrite --json --max-loss {max_loss} --max-samples {crops}".split()
        arguments = [str(folder), str(samples), "-o", str(output), "--threads", str(THREADS)]
        done = subprocess.run([*command, *arguments, *flags], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    report = json.loads(done.stdout)
    (quality,) = report["quality"]
    print(
        f"On {report['samples']['held_out']} held-out crops, {1 - quality['loss']:.1%} "
        f"± {quality['standard_error']:.1%} of the top labels are the float model's, and the KL "
        f"divergence is {quality['kl_divergence']:.2g}. {len(report['int8_layers'])} layers are "
        f"int8 and {len(report['float_layers'])} float, in {report['int8_bytes'] / 1e6:.1f} MB. "
        "The crops that were calibrated on are of the same ten photographs.\n",
        flush=True,
    )


def print_table(path: Path) -> None:
    names, module = (PLAIT, *PEERS), import_model(path)
    columns = [f"{table.TITLES[name]}, {unit}" for unit in ("ms", "error") for name in names]
    print(f"| ResNet-50 from `plait quantize` | {' | '.join(columns)} | Speed-up |")
    print("|---|" + "--:|" * (len(columns) + 1), flush=True)
    for batch in (1, 16):
        feeds, options = inputs.images(batch), Options(strict=True, threads=THREADS)
        job = Job(path, feeds, named_sizes(module.graph, feeds), options)
        result = compare(job, PEERS, standard_for(job, module, PEERS, zoo.model_path("resnet50")))
        cells = [f"{result.milliseconds(name):.3f}" for name in names]
        cells += [f"{result.errors[name]:.1e}" for name in names]
        speedup = result.speedup(result.fastest_peer)
        print(f"| Batch {batch} | {' | '.join(cells)} | {speedup:.2f}× |", flush=True)
    found = ", ".join(f"{table.TITLES[name]} {v}" for name, v in versions(names).items())
    print(f"\n{cpu_name()}, {THREADS} threads. {found}.")
    print("An error is the relative L2 distance from the f32 original, on synthetic images.")
    print("The speed-up is over the faster peer: the median of the rounds' ratios.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crops", type=int, default=1000)
    parser.add_argument("--max-loss", type=float, nargs="+", default=BOUNDS)
    parser.add_argument("--reuse", action="store_true", help="Only time the last run's files.")
    arguments = parser.parse_args()
    check_peers(PEERS)
    for bound in arguments.max_loss:
        folder = zoo.model_path("resnet50").parent.with_name(f"resnet50-quantized-{bound}")
        print(f"With --max-loss {bound}:\n", flush=True)
        if not arguments.reuse:
            quantise(folder / "model.onnx", arguments.crops, bound)
        print_table(folder / "model.onnx")


if __name__ == "__main__":
    main()
