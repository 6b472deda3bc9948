"""Tiny random encoders as transformers saves them, with inputs and its results for them."""

import json

import numpy as np
import torch
import transformers as tf
from safetensors.numpy import load_file, save_file

import plait

FAMILIES = ["bert", "distilbert", "roberta", "camembert", "xlm-roberta", "mpnet", "modernbert"]
HEADS = {
    "none": tf.AutoModel,
    "masked": tf.AutoModelForMaskedLM,
    "sequence": tf.AutoModelForSequenceClassification,
    "token": tf.AutoModelForTokenClassification,
    "span": tf.AutoModelForQuestionAnswering,
}
VOCABULARY, WIDTH, POSITIONS, PAD = 53, 24, 310, 1
_SIZES = {
    "distilbert": {"dim": WIDTH, "n_heads": 3, "hidden_dim": 40, "n_layers": 2},
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2, "norm_eps": 0.01}
    | {f"{name}_token_id": 2 for name in ("bos", "eos", "cls", "sep")},
}


def saved(folder, family="bert", head="none", dtype=torch.float32, shard="1GB", **settings):
    """Gives the model in float32, with its weights rounded to `dtype`."""
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 3, "intermediate_size": 40}
    sizes |= {"num_hidden_layers": 2} | _SIZES.get(family, {"layer_norm_eps": 0.01})
    sizes = _SIZES[family] if family == "distilbert" else sizes
    common = {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, "pad_token_id": PAD}
    common |= {} if head == "span" else {"num_labels": 5}
    config = tf.AutoConfig.for_model(family, **sizes | common | settings)
    torch.manual_seed(0)
    model = HEADS[head].from_config(config, attn_implementation="eager").eval()
    # The usual zeros, ones and small weights would hide a missing bias, scale or position.
    for name, parameter in model.requires_grad_(False).named_parameters():
        is_scale = "norm" in name.lower() and name.endswith("weight")
        drawn = torch.randn_like(parameter) * (1 if "embeddings" in name else 0.3) + is_scale
        parameter.copy_(drawn.to(dtype))
    model.save_pretrained(folder, max_shard_size=shard)
    if dtype != torch.float32:
        HEADS[head].from_pretrained(folder, dtype=dtype).save_pretrained(folder)
    return model


def feeds_for(model, length=13):
    """Rows that are full, padded on the right and on the left, with holes, and of one token."""
    random, columns = np.random.default_rng(length), np.arange(length)
    holes = (random.random(length) < 0.6) | (columns == 0)
    mask = np.array([columns >= 0, columns <= length // 2, columns >= length // 3, holes])
    mask = np.vstack([mask, columns == 0])
    ids = np.where(mask, random.integers(2, VOCABULARY, mask.shape), PAD)
    # Where positions count tokens, they go by the ids and not by the mask.
    ids[0, 2::5], ids[3, ~holes] = PAD, 7
    feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    types = {"token_type_ids": random.integers(2, size=mask.shape)}
    return feeds | (types if model.config.model_type == "bert" else {})


def expected(model, feeds, signature=None):
    """Results at the padding are zeros, but for a row's first position."""
    is_bare = signature or type(model).__name__.endswith("MaskedLM")
    results = (model.base_model if is_bare else model)(
        **{name: torch.from_numpy(array) for name, array in feeds.items()}
    )
    kept = feeds["attention_mask"].astype(bool)
    kept[:, 0] = True
    found = {name: x.numpy() for name, x in results.items() if name != "pooler_output"}
    for name, x in found.items():
        if x.ndim == 3 or name != "logits":
            x[~kept] = 0
    return {name: x[:, :1] for name, x in found.items()} if signature == "first_token" else found


def assert_matches(loaded, model, length=13, signature=None, tolerance=1e-4, rows=slice(None)):
    feeds = {name: array[rows] for name, array in feeds_for(model, length).items()}
    found, wanted = loaded.run(feeds), expected(model, feeds, signature)
    assert list(found) == list(wanted)
    for name, x in wanted.items():
        np.testing.assert_allclose(found[name], x, rtol=tolerance, atol=tolerance, strict=True)


def interpreted(source, **options):
    """On the reference backend, which has nothing to compile."""
    return plait.load(source, backends=["reference"], cache_dir=False, **options)


def edit_config(folder, without=(), **settings):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | settings))


def edit_weights(folder, change, file="model.safetensors"):
    """`change` takes the tensors by name, and gives those to save."""
    save_file(change(load_file(folder / file)), folder / file, {"format": "pt"})
