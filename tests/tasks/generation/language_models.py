"""Tiny random language models, and their conversion to GGUF through the `gguf` package."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SENTENCES = Path(__file__).parents[3] / "examples" / "sentences.txt"
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def tiny_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        show_progress=False,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train([str(SENTENCES)], trainer)
    return tokenizer


def save_tiny(folder, kind="llama", **settings):
    """Gives the model as transformers has it."""
    import torch
    import transformers

    sizes = {"vocab_size": 400, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 600}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | ids | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return model


def write_gguf(folder, path, kind="F32", rule="gpt-2", edit=None):
    """With the conventions of llama.cpp's converter. `edit` may add to the writer."""
    config = json.loads((folder / "config.json").read_text())
    name = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer, heads = gguf.GGUFWriter(path, name), config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    rope = config.get("rope_parameters") or config
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if name == "gemma3":
        writer.add_sliding_window(config["sliding_window"])
    add_tokenizer(writer, folder, rule, config)
    if edit:
        edit(writer)

    number = next(key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    for source, tensor in load_file(folder / "model.safetensors").items():
        tensor = tensor.astype(np.float32) + (name == "gemma3" and source.endswith("norm.weight"))
        if name == "llama" and source.split(".")[-2] in ("q_proj", "k_proj"):
            halves = tensor.reshape(-1, 2, size // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        target = names.get_name(source, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(target, gguf.quantize(tensor, stored), raw_dtype=stored)
    return finish(writer, path)


def add_tokenizer(writer, folder, rule, config):
    spelt = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    tokens = {number: token for token, number in spelt["model"]["vocab"].items()}
    special = {token["id"] for token in spelt["added_tokens"]}
    numbers = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list([tokens.get(number, f"[PAD{number}]") for number in numbers])
    writer.add_token_types([3 if number in special else 1 for number in numbers])
    merges = spelt["model"]["merges"]
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    writer.add_chat_template(settings["chat_template"])


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def build_onnx(folder, output, precision):
    """By onnxruntime-genai's builder."""
    from onnxruntime_genai.models import builder

    arguments = None, str(folder), str(output), precision, "cpu", str(output / "scratch")
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, None))
    return output
