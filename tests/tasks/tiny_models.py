"""Random models of a few thousand weights, saved as their own libraries save them."""

import json
import string
import warnings

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

ENTITIES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
LIMIT = 48
_LETTERS = string.ascii_letters + ".,'москва"
_ENDS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def configure(path, **settings):
    """Adds to a JSON file, or makes it."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def _wordpiece(folder):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [*special, "the", "and", "in", "京", *_LETTERS, *(f"##{each}" for each in _LETTERS)]
    (folder / "vocab.txt").write_text("\n".join(words), "utf-8")
    return "BertTokenizer"


def _bpe(folder):
    merges = ["Ġ t", "h e", "Ġt he", "a n", "i n", "Ġ in", "Ġ Ġ"]
    tokens = [*_ENDS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [merge.replace(" ", "") for merge in merges]
    configure(folder / "vocab.json", **{token: number for number, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")
    return "RobertaTokenizer"


def _unigram(folder):
    """As transformers 4 wrote it, with steps for spaces that transformers 5 replaces."""
    pieces = [*_ENDS, "▁", "▁the", "▁in", "an", *_LETTERS, *(f"▁{x}" for x in "TOCfrm")]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3, False))
    tokenizer.normalizer = normalizers.Replace(Regex(" {2,}"), " ")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.add_special_tokens(_ENDS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return "XLMRobertaTokenizer"


TOKENIZERS = {"bert": _wordpiece, "roberta": _bpe, "xlm-roberta": _unigram}


def save_tokenizer(folder, family, **settings):
    settings |= {"tokenizer_class": TOKENIZERS[family](folder), "model_max_length": LIMIT}
    configure(folder / "tokenizer_config.json", **settings)


def save_model(folder, family="bert", head="", labels=("no", "yes")):
    """`head` is the ending of its class, such as `ForTokenClassification`."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=300,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=LIMIT + 2 * (family != "bert"),
        initializer_range=0.3,  # Large enough for each token to matter.
        id2label=dict(enumerate(labels)),
    )
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    model.save_pretrained(folder)
    save_tokenizer(folder, family)
    return model


def export(model, folder):
    """Adds `onnx/model.onnx` to a BERT's folder."""
    inputs = ["input_ids", "attention_mask", "token_type_ids"]
    output = "logits" if hasattr(model, "classifier") else "last_hidden_state"

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            return self.model(**dict(zip(inputs, tensors, strict=True)))[output]

    ones = torch.ones(2, 5, dtype=torch.int64)
    example, module = (ones, ones.tril(3), ones * 0), Positional().eval()
    axes = dict.fromkeys([*inputs, output], {0: "batch", 1: "length"})  # noqa: RUF024
    axes |= {output: {0: "batch"}} if module(*example).ndim == 2 else {}
    (folder / "onnx").mkdir()
    model.set_attn_implementation("eager")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            example,
            folder / "onnx/model.onnx",
            input_names=inputs,
            output_names=[output],
            dynamic_axes=axes,
            dynamo=False,
        )
