"""Each architecture against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers as tf

import plait
from plait.frontends.architectures.families import ACTIVATIONS, architecture_of
from tests.frontends.architectures import tiny
from tests.frontends.architectures.tiny import assert_matches, interpreted, saved

# The others differ from these only in their names and positions.
DISTINCT = ["bert", "mpnet", "modernbert"]
pytestmark = pytest.mark.usefixtures("each_text_compiled_once")


def with_a_key_for_every_first_position(family):
    """transformers lets a query that sees no key attend to the padding, and Plait does not."""
    return {"local_attention": 10} if family == "modernbert" else {}


@pytest.mark.long
@pytest.mark.parametrize("head", tiny.HEADS)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_with_each_head(tmp_path, family, head):
    model = saved(tmp_path, family, head, **with_a_key_for_every_first_position(family))
    assert_matches(interpreted(tmp_path), model)
    signature = "encoder" if head in ("sequence", "span") else "first_token"
    assert_matches(interpreted(tmp_path, signature=signature), model, signature=signature)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, "sequence") for family in ("roberta", "distilbert", *DISTINCT)),
        *(("bert", "span"), ("modernbert", "token"), ("xlm-roberta", "masked")),
    ],
)
def test_each_head_compiled(tmp_path, family, head):
    model = saved(tmp_path, family, head, **with_a_key_for_every_first_position(family))
    assert_matches(plait.load(tmp_path, strict=True), model)


@pytest.mark.parametrize(
    ("family", "signature"),
    [
        ("modernbert", None),
        *(pytest.param(family, None, marks=pytest.mark.long) for family in ("bert", "mpnet")),
        *(pytest.param(family, "first_token", marks=pytest.mark.long) for family in DISTINCT),
    ],
)
def test_any_length_and_batch(tmp_path, family, signature):
    """Past 128 lie MPNet's last bucket and ModernBERT's window, and past 256 a block of keys."""
    settings = {"local_attention": 256} if family == "modernbert" else {}
    model = saved(tmp_path, family, **settings)
    loaded = plait.load(tmp_path, strict=True, signature=signature)
    for length in 1, 2, 25, 140, 301:
        assert_matches(loaded, model, length, signature)

    feeds = tiny.feeds_for(model)
    whole = loaded(**feeds)
    assert loaded(**{name: x[:0] for name, x in feeds.items()}).shape == (0, *whole.shape[1:])
    # An empty row has no meaning, but must neither spread nor be NaN.
    feeds["attention_mask"][[0, 3]] = 0
    found = loaded(**feeds)
    np.testing.assert_allclose(found[[1, 2, 4]], whole[[1, 2, 4]], atol=1e-5)
    assert np.isfinite(found).all()
    feeds["attention_mask"][:] = 0
    assert np.isfinite(loaded(**feeds)).all()


def test_mpnets_buckets_at_every_distance(tmp_path):
    model = saved(tmp_path, "mpnet", num_hidden_layers=1)
    assert_matches(interpreted(tmp_path), model, 140)


@pytest.mark.parametrize(
    ("family", "most"), [("bert", tiny.POSITIONS), ("roberta", tiny.POSITIONS - 2)]
)
def test_the_longest_row(tmp_path, family, most):
    model = saved(tmp_path, family, num_hidden_layers=1)
    loaded = interpreted(tmp_path)
    assert_matches(loaded, model, most)
    with pytest.raises(plait.InputError, match=f"{most + 1} tokens in a row, but it has {most}"):
        loaded.run(tiny.feeds_for(model, most + 1))
    with pytest.raises(plait.InputError, match="at least 1 token"):
        loaded.run({name: x[:, :0] for name, x in tiny.feeds_for(model).items()})


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(tmp_path, activation):
    """The two GELUs differ by less than the usual tolerance."""
    model = saved(tmp_path, hidden_act=activation, num_hidden_layers=1)
    assert_matches(interpreted(tmp_path), model, tolerance=2e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("modernbert", {"attention_bias": True, "classifier_pooling": "mean"}),
        ("modernbert", {"mlp_bias": True, "classifier_activation": "silu"}),
        ("modernbert", {"norm_bias": True, "hidden_activation": "relu"}),
        ("modernbert", {"classifier_bias": True, "local_attention": 11}),
        ("modernbert", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("modernbert", {"num_hidden_layers": 1}),
        ("distilbert", {"activation": "relu", "sinusoidal_pos_embds": True}),
        ("roberta", {"pad_token_id": 0, "type_vocab_size": 1}),
        ("mpnet", {"pad_token_id": 0}),
        ("bert", {"num_labels": 2}),
        ("bert", {"num_labels": 1}),
    ],
    ids=str,
)
def test_settings(tmp_path, family, settings):
    saved(tmp_path, family, "sequence", **with_a_key_for_every_first_position(family) | settings)
    assert_matches(interpreted(tmp_path), reread(tmp_path, "sequence"))


def reread(folder, head="none"):
    model = tiny.HEADS[head].from_pretrained(folder, attn_implementation="eager")
    return model.requires_grad_(False)


@pytest.mark.parametrize(
    ("old", "same_as"),
    [
        ({"global_rope_theta": 50.0, "local_rope_theta": 3, "global_attn_every_n_layers": 2}, {}),
        ({"position_embedding_type": "sans_pos", "layer_norm_eps": 1.0, "causal_mask": False}, {}),
        ({"global_rope_theta": 50.0, "local_rope_theta": None}, {"local_rope_theta": 50.0}),
    ],
    ids=["angles", "defaults", "null"],
)
def test_modernberts_older_settings(tmp_path, old, same_as):
    saved(tmp_path, "modernbert", num_hidden_layers=3, local_attention=10)
    newer = ["rope_parameters", "layer_types", "global_attn_every_n_layers"]
    tiny.edit_config(tmp_path, newer, **old)
    loaded = interpreted(tmp_path)
    tiny.edit_config(tmp_path, **same_as)
    assert_matches(loaded, reread(tmp_path))


def test_modernberts_newer_angles(tmp_path):
    angles = {"full_attention": 7.0, "sliding_attention": 90.0}
    rope = {kind: {"rope_type": "default", "rope_theta": x} for kind, x in angles.items()}
    model = saved(tmp_path, "modernbert", rope_parameters=rope)
    assert_matches(interpreted(tmp_path), model, rows=[0, 1, 3, 4])


def test_distilbert_takes_berts_names_for_sizes(tmp_path):
    saved(tmp_path, "distilbert")
    tiny.edit_config(tmp_path, ["dim"], hidden_size=tiny.WIDTH, num_attention_heads=2)
    assert_matches(interpreted(tmp_path), reread(tmp_path))


def test_settings_that_repositories_carry_have_no_effect(tmp_path):
    saved(tmp_path)
    carried = """{"_name_or_path": "x", "_num_labels": 5, "gradient_checkpointing": false,
    "directionality": "bidi", "pooler_type": "first_token_transform", "pooler_fc_size": 768,
    "matryoshka_dimensions": [8], "language": "english", "name": "Bert", "output_past": true,
    "cell": {}, "emb_size": 24, "embedding_size": 24, "pre_trained": "", "structure": [],
    "transformers.js_config": {"dtype": "fp32"}, "xla_device": true, "pruned_heads": {},
    "eos_token_ids": 0, "bad_words_ids": [[3]], "max_length": 4, "max_seq_length": 4,
    "model_max_length": 4, "do_lower_case": true, "dropout_rate": 0.5, "torch_dtype": "float32",
    "position_embedding_type": "absolute", "cross_attention_hidden_size": null, "auto_map": {}}"""
    tiny.edit_config(tmp_path, **json.loads(carried))
    assert_matches(interpreted(tmp_path), reread(tmp_path))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_absent_settings_are_the_defaults_of_transformers(family):
    spelt_out = json.loads(tf.AutoConfig.for_model(family).to_json_string(use_diff=False))
    assert architecture_of({"model_type": family}) == architecture_of(spelt_out)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.long)])
def test_16_bit_weights_are_computed_in_float32(tmp_path, dtype, backend):
    model = saved(tmp_path, "mpnet", "token", dtype)
    assert b'"F32"' not in (tmp_path / "model.safetensors").read_bytes()
    assert_matches(plait.load(tmp_path, backends=[backend], strict=True), model)


def test_shards(tmp_path):
    model = saved(tmp_path, head="span", shard="20kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    for source in tmp_path, tmp_path / "model.safetensors.index.json":
        assert_matches(interpreted(source), model)


def test_an_old_checkpoint(tmp_path):
    """It has TensorFlow's names, a buffer of integers, and a head that it was pretrained with."""

    def aged(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    model = saved(tmp_path, head="sequence")
    extra = {"bert.embeddings.position_ids": np.arange(9), "cls.predictions.bias": np.ones(3)}
    tiny.edit_weights(tmp_path, lambda all: {aged(name): all[name] for name in all} | extra)
    assert_matches(interpreted(tmp_path), model)


def test_a_configuration_may_have_a_byte_order_mark(tmp_path):
    model, path = saved(tmp_path), tmp_path / "config.json"
    path.write_text(path.read_text(), "utf-8-sig")
    assert_matches(interpreted(tmp_path), model)
