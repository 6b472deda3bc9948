"""Tiny random models of the architectures that go through the export, and checks against them."""

import numpy as np
import torch
import transformers as tf

VOCABULARY, PAD, EOS = 53, 1, 2
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": 0}
_BLOCK = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
_BLOCK |= {"num_hidden_layers": 1}
_TEXT = _IDS | _BLOCK | {"max_position_embeddings": 64}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_SEQ2SEQ = _IDS | {"d_model": 16, "max_position_embeddings": 64, "decoder_start_token_id": EOS}
for _side in ("encoder", "decoder"):
    _SEQ2SEQ |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}
_PATCHES = _BLOCK | {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_RELATIVE = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
SETTINGS = {
    "albert": _TEXT | {"embedding_size": 8},
    "electra": _TEXT | {"embedding_size": 8},
    "deberta-v2": _TEXT | _RELATIVE | {"pooler_hidden_size": 16, "norm_rel_ebd": "layer_norm"},
    "convbert": _TEXT | {"embedding_size": 16},
    "mobilebert": _TEXT | {"embedding_size": 8, "intra_bottleneck_size": 8},
    "bart": _SEQ2SEQ,
    "t5": _IDS
    | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    | {"decoder_start_token_id": PAD},
    "gpt2": _IDS | {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 64},
    "llama": _DECODER,
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 4},
    "mixtral": _DECODER | {"num_local_experts": 3},
    "gemma3_text": _DECODER | {"sliding_window": 4},
    "resnet": _STAGES | {"embedding_size": 8},
    "convnext": _STAGES | {"num_stages": 2},
    "vit": _PATCHES,
    "dinov2": _PATCHES,
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]}
    | {"window_size": 4},
    "mobilenet_v2": {"image_size": 32, "depth_multiplier": 0.1},
    "wav2vec2": _BLOCK
    | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
    | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    "whisper": _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10},
}


def saved(folder, name, shard="1GB", **settings):
    """`name` is that of a class of transformers."""
    kind = getattr(tf, name)
    torch.manual_seed(0)
    config = kind.config_class(**SETTINGS[kind.config_class.model_type] | settings)
    model = kind(config).eval().requires_grad_(False)
    # The usual zeros, ones and small weights would hide a missing bias, scale or position.
    for key, parameter in model.named_parameters():
        is_scale = "norm" in key.lower() and key.endswith("weight")
        spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2
        parameter.copy_(torch.randn_like(parameter) * spread + is_scale)
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.numpy(), rtol=1e-4, atol=1e-4, strict=True)


def assert_matches(loaded, model, **feeds):
    with torch.no_grad():
        expected = model(**{name: torch.from_numpy(array) for name, array in feeds.items()})
    for name, found in loaded.run(feeds).items():
        assert_close(found, expected[name])


def assert_texts_match(loaded, model, lengths):
    """Each text of a padded batch gets what transformers gives for it alone."""
    random, mask = np.random.default_rng(0), np.arange(max(lengths)) < np.c_[list(lengths)]
    # The padding is of an ordinary token, as a tokenizer's may be.
    ids = random.integers(3, VOCABULARY, mask.shape)
    ids[range(len(ids)), np.subtract(lengths, 1)] = EOS
    arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}
    feeds = {spec.name: arrays[spec.name] for spec in loaded.inputs}
    results = loaded.run(feeds)
    for row, length in enumerate(lengths):
        alone = {name: torch.from_numpy(x[row : row + 1, :length]) for name, x in feeds.items()}
        with torch.no_grad():
            expected = model(**alone)
        for name, found in results.items():
            wanted = expected[name][0]
            assert_close(found[row][tuple(map(slice, wanted.shape))], wanted)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def shapes(specs):
    return {spec.name: list(spec.shape) for spec in specs}
