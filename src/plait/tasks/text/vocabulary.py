"""Builds a tokenizer from the vocabulary that older models have in place of tokenizer.json."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from plait.loading.model_files import Place, find_file
from plait.support.errors import ModelError, UnsupportedError
from plait.tasks.text.config import TextConfig
from plait.tasks.text.tokenizer_overrides import BERT, family_of

_BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"pad": "<pad>", "unk": "<unk>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"}


def from_vocabulary(places: Sequence[Place], config: TextConfig) -> Tokenizer:
    """With its class's defaults. The settings that override them are applied later."""
    family = family_of(config)
    names = ["vocab.json", "merges.txt"] if family == "roberta" else ["vocab.txt"]
    paths = [str(path) for name in names if (path := find_file(places, name))]
    if family not in (*BERT, "mpnet", "roberta") or len(paths) < len(names):
        if any(find_file(places, name) for name in ("tokenizer_config.json", "vocab.txt")):
            raise UnsupportedError(
                "found no tokenizer.json with the model: write one with transformers' "
                "AutoTokenizer.from_pretrained(...).save_pretrained(...), and name it with "
                "`tokenizer=`"
            )
        raise ModelError("found no tokenizer.json with the model: name one with `tokenizer=`")
    usual = _BERT_TOKENS if family in BERT else _ROBERTA_TOKENS
    usual = usual | {"unk": "[UNK]"} if family == "mpnet" else usual
    tokens = {role: config.named_token(f"{role}_token") or text for role, text in usual.items()}
    try:
        tokenizer = _bpe(*paths) if family == "roberta" else _wordpiece(paths[0], tokens["unk"])
    # The library has no error type of its own.
    except Exception as error:
        raise ModelError(f"cannot read the vocabulary {paths[0]!r}: {error}") from None
    if lacking := [tokens[r] for r in ("cls", "sep") if tokenizer.token_to_id(tokens[r]) is None]:
        raise ModelError(f"the vocabulary {paths[0]!r} lacks the token {lacking[0]!r}")
    tokenizer.add_special_tokens(list(tokens.values()))
    ends = [(tokens[role], tokenizer.token_to_id(tokens[role])) for role in ("sep", "cls")]
    template: Any = processors.BertProcessing if family in BERT else processors.RobertaProcessing
    tokenizer.post_processor = template(*ends)
    return tokenizer


def _wordpiece(vocabulary: str, unknown: str) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece.from_file(vocabulary, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _bpe(vocabulary: str, merges: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer
