"""Reads a model's `config.json`, so that no setting that might change its results goes unread."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from plait.support.errors import ModelError, UnsupportedError

T = TypeVar("T")

# The entry points that leave out the head: each token's vector, or that of the first alone.
ENCODER, FIRST_TOKEN = "encoder", "first_token"
DECODER = "decoder"  # One step of a language model, over a KV cache.

# Settings that leave the forward pass as it is.
_RECORDS = """architectures model_type transformers_version torch_dtype dtype name_or_path name
language finetuning_task total_flos model_name unsloth_fixed unsloth_version"""
_FOR_TASKS = """id2label label2id num_labels problem_type function_to_apply task_specific_params
tokenizer_class processor_class sentence_transformers sbert_ce_default_activation_function
matryoshka_dimensions do_lower_case model_max_length max_seq_length transformers.js_config"""
_FOR_TRAINING = """initializer_range initializer_cutoff_factor gradient_checkpointing decoder_bias
tie_word_embeddings tie_weights_ tie_encoder_decoder sparse_prediction sparse_pred_ignore_index
repad_logits_with_grad tf_legacy_loss sinusoidal_pos_embds"""
_FOR_PYTORCH = """use_cache output_past output_attentions output_hidden_states return_dict
torchscript use_bfloat16 attn_implementation chunk_size_feed_forward reference_compile
deterministic_flash_attn xla_device keys_to_ignore_at_inference"""
_FOR_GENERATING = """max_length min_length do_sample early_stopping num_beams num_beam_groups
diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty prefix
no_repeat_ngram_size encoder_no_repeat_ngram_size num_return_sequences remove_invalid_values
output_scores return_dict_in_generate bad_words_ids suppress_tokens begin_suppress_tokens
exponential_decay_length_penalty encoder_repetition_penalty epsilon_cutoff eta_cutoff"""
# Google's first BERT and Huawei's TinyBERT wrote these, and transformers does not read them.
_VESTIGIAL = """directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers
pooler_size_per_head pooler_type cell pre_trained structure"""
_INERT = " ".join([_RECORDS, _FOR_TASKS, _FOR_TRAINING, _FOR_PYTORCH, _FOR_GENERATING, _VESTIGIAL])
_INERT_PATTERNS = ("_.*", ".*dropout(_prob|_rate)?", ".*_token_ids?")
_INERT_NAME = re.compile("|".join([*map(re.escape, _INERT.split()), *_INERT_PATTERNS]))


class Head(StrEnum):
    """What follows the encoder, by the ending of the name of its class in transformers."""

    NONE = "Model"
    SEQUENCE = "ForSequenceClassification"
    TOKEN = "ForTokenClassification"
    SPAN = "ForQuestionAnswering"
    IMAGE = "ForImageClassification"
    OTHER = ""

    @staticmethod
    def of(config: Mapping[str, Any]) -> Head:
        """Heads that serve only in pretraining count as none."""
        name = re.sub("For(MaskedLM|PreTraining)$", Head.NONE, class_name(config) or Head.NONE)
        found = next(head for head in Head if name.endswith(head))
        return Head.OTHER if name.endswith("LMHeadModel") else found


def class_name(config: Mapping[str, Any]) -> str | None:
    match config.get("architectures"):
        case [str(name), *_]:
            return name
    return None


def label_count(config: Mapping[str, Any]) -> int:
    """transformers leaves the labels out of the file where they are its default two."""
    labels = config.get("id2label")
    return len(labels) if isinstance(labels, dict) else Settings(config).count("num_labels", 2)


def read_config_at(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ModelError(
            f"there is no {str(path)!r}: safetensors hold weights alone, and need it beside them"
        ) from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the configuration {str(path)!r}: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ModelError(
            f"the configuration {str(path)!r} names no model_type, as those of transformers do: "
            "export a model of timm or another library to ONNX, and load that"
        )
    return config


class Settings:
    """Each getter takes the default of transformers. A null counts as a setting that is absent."""

    def __init__(self, config: Mapping[str, Any], file: str = "config.json") -> None:
        self._file, self._given = file, config.keys()
        self._unread = {key: value for key, value in config.items() if value is not None}
        self.nulls = config.keys() - self._unread.keys()

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def take(self, key: str, default: Any = None) -> Any:
        return self._unread.pop(key, default)

    def count(self, key: str, default: int, least: int = 1) -> int:
        if type(value := self.take(key, default)) is not int or value < least:
            raise self._malformed(key, value, f"a whole number of at least {least}")
        return value

    def number(self, key: str, default: float) -> float:
        if type(value := self.take(key, default)) not in (int, float) or not 0 < value < math.inf:
            raise self._malformed(key, value, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        return self.choice(key, False, [False, True])

    def choice(self, key: str, default: T, choices: Collection[T] = ()) -> T:
        """With no `choices`, only the default is implemented."""
        value: T = self.take(key, default)
        if value not in (known := list(choices) or [default]):
            raise UnsupportedError(
                f"{self._file} sets {key} to {json.dumps(value):.80}, "
                f"and Plait implements only {', '.join(map(json.dumps, known))}"
            )
        return value

    def section(self, key: str) -> Settings:
        if not isinstance(value := self.take(key, {}), dict):
            raise self._malformed(key, value, "an object")
        return Settings(value, self._file)

    def refuse_remote_code(self) -> None:
        if self.take("auto_map"):
            raise UnsupportedError(
                "config.json has an auto_map, so the model is defined by code in its repository, "
                "which Plait never runs: export it to ONNX, and load that"
            )

    def refuse_unread(self) -> None:
        if unknown := [key for key in self._unread if not _INERT_NAME.fullmatch(key)]:
            raise UnsupportedError(
                f"{self._file} has {unknown}, which Plait does not understand. If they have no "
                "effect on the results, remove them from a copy of the model's folder"
            )

    def _malformed(self, key: str, value: object, expected: str) -> ModelError:
        found = f"{json.dumps(value):.80}" if key in self._given else "nothing"
        return ModelError(f"{self._file} sets {key} to {found}, but it must be {expected}")
