"""SmolLM2 as GGUF, against the same model in transformers."""

from pathlib import Path

import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 that safetensors asks for by name.
import pytest
import torch
from huggingface_hub import snapshot_download

from plait.tasks import Generator
from tests.tasks.generation.language_models import SENTENCES, write_gguf
from tests.tasks.generation.test_architectures import divergence, expected_logits

pytestmark = pytest.mark.long

TEXT = " ".join((Path(__file__).parents[3] / "LICENSE").read_text("utf-8").split())[:2500]
# Measured with llama-cpp-python 0.3.38 on these files and this text. It takes minutes to build.
LLAMA_CPP_DIVERGENCE = {"Q8_0": 0.00490, "Q4_0": 0.3287}


@pytest.fixture(scope="module")
def folder():
    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.mark.parametrize("kind", LLAMA_CPP_DIVERGENCE)
def test_it_is_as_near_to_float32_as_llama_cpp_and_has_the_same_tokens(folder, tmp_path, kind):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    generator = Generator(write_gguf(folder, tmp_path / "model.gguf", kind, "smollm"), strict=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    odd = ["  a\n\n\tb  ", "1234567 3.14", "naïve 日本語 🙂\r\n", "<|im_start|>x <|im_end|> it's"]
    for text in [TEXT, *odd, *SENTENCES.read_text("utf-8").splitlines()]:
        assert generator.tokenize(text) == tokenizer(text)["input_ids"]
    chat = [{"role": "user", "content": odd[2]}]
    theirs = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    assert generator.tokenize(chat) == theirs["input_ids"]

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = expected_logits(model, generator.tokenize(TEXT))
    assert divergence(expected, generator.logits(TEXT)) < 1.1 * LLAMA_CPP_DIVERGENCE[kind]
