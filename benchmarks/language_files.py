"""The language models of the benchmark, made once and kept in `models/`."""

from __future__ import annotations

import ctypes
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 that safetensors asks for by name.
import numpy as np
from huggingface_hub import snapshot_download

from plait.ops.encodings import HALF, ggml_encodings
from tests.tasks.generation.language_models import add_tokenizer, build_onnx, finish, write_gguf

FOLDER = Path(__file__).parents[1] / "models" / "language"
SMOLLM = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}


def source(size: str) -> Path:
    return Path(snapshot_download(SMOLLM[size], allow_patterns=["*.json", "model.safetensors"]))


def path_of(size: str, kind: str) -> Path:
    if not (path := FOLDER / f"{size}-{kind}.gguf").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if size not in SMOLLM:
            _random_1b(partial)
        elif kind == "F16":
            write_gguf(source(size), partial, kind, "smollm")
        else:
            _quantise(path_of(size, "F16"), partial, kind)
        partial.rename(path)
    return path


def onnx_folder(size: str) -> Path:
    """In int4, as onnxruntime-genai's builder writes it by default."""
    if not (folder := FOLDER / f"{size}-int4").exists():
        with redirect_stdout(sys.stderr):
            build_onnx(source(size), folder.with_suffix(".partial"), "int4").rename(folder)
    return folder


def _quantise(original: Path, path: Path, kind: str) -> None:
    """By llama.cpp itself, which chooses each tensor's type."""
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(original), bytes(path), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp cannot quantise {original}")


def _random_1b(path: Path) -> None:
    """Llama 3.2 1B's shape, with random blocks of the types that Q4_K_M gives each tensor."""
    width, inner, layers, vocabulary = 2048, 8192, 16, 128_256
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(131_072)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000)
    config = json.loads((source("135M") / "config.json").read_text())
    add_tokenizer(writer, source("135M"), "smollm", config | {"vocab_size": vocabulary})

    def add_matrix(name: str, rows: int, columns: int, is_fine: bool = False) -> None:
        encoding = ggml_encodings()["Q6_K" if is_fine else "Q4_K"]
        stored = random.integers(0, 256, (rows, columns // 256 * encoding.size), np.uint8)
        # A Q4_K block's minimum is of the size that centres its levels.
        factors = [1e-5] if is_fine else [5e-5, 7.5 * 5e-5]
        floats = (segment for segment in encoding.split(stored) if segment.dtype == HALF)
        for segment, factor in zip(floats, factors, strict=True):
            segment[...] = np.float16(factor).view(HALF)
        kind = gguf.GGMLQuantizationType[encoding.name]
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=kind)

    add_matrix("token_embd", vocabulary, width, is_fine=True)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for number in range(layers):
        at, eighth = f"blk.{number}.", layers // 8
        is_fine = not eighth <= number < 7 * eighth or (number - eighth) % 3 == 2
        for name in "attn_norm", "ffn_norm":
            writer.add_tensor(f"{at}{name}.weight", np.ones(width, np.float32))
        rows = {"attn_q": width, "attn_k": 512, "attn_v": 512, "attn_output": width}
        for name, count in (rows | {"ffn_gate": inner, "ffn_up": inner}).items():
            add_matrix(at + name, count, width, is_fine and name == "attn_v")
        add_matrix(f"{at}ffn_down", width, inner, is_fine)
    finish(writer, path)
