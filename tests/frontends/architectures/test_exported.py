"""Architectures that go through transformers and `torch.export`, against transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from plait import BackendError, InputError, ModelError, UnsupportedError
from plait.frontends.architectures import exported
from plait.frontends.architectures.export import forward, pretrained, settings, tracing
from plait.tasks import Classifier, Embedder, Reranker, Tagger
from tests.frontends.architectures.others import (
    assert_close,
    assert_matches,
    assert_texts_match,
    noise,
    saved,
    shapes,
)
from tests.frontends.architectures.tiny import edit_config, edit_weights, interpreted
from tests.tasks.references import ERRORS, distance, embedding_error
from tests.tasks.tiny_models import ENTITIES, save_tokenizer

TOKENS = ["batch", "length"]


def long(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.long)


@pytest.fixture
def here(monkeypatch):
    """Exports in this process, since a new one takes longer to start than a tiny model takes."""
    monkeypatch.setattr(exported, "_export_in_child", tracing.import_checkpoint)


def built(folder, encoder_only=False, file="model.safetensors"):
    """The model as it would be traced."""
    checked = settings.checked_settings(json.loads((folder / "config.json").read_text()))
    loaded = pretrained.load_pretrained(folder / file, checked, encoder_only)
    return forward.Forward(loaded, encoder_only)


def without(part):
    return lambda tensors: {name: x for name, x in tensors.items() if part not in name}


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "BartForSequenceClassification",
        long("AlbertForQuestionAnswering"),
        long("DebertaV2ForTokenClassification"),
        long("LlamaForCausalLM"),
        long("MistralForSequenceClassification"),
    ],
)
def test_texts_of_any_number_and_length(name, tmp_path, here):
    model, loaded = saved(tmp_path, name), interpreted(tmp_path)
    assert all(shape == TOKENS for shape in shapes(loaded.inputs).values())
    assert ("token_type_ids" in shapes(loaded.inputs)) == name.startswith("Albert")
    for shape in shapes(loaded.outputs).values():
        assert [size for size in shape if not isinstance(size, int)] in (TOKENS, ["batch"])
    for lengths in [1], [2, 2], [13, 5, 1], [64]:
        assert_texts_match(loaded, model, lengths)
    if name.startswith("Bart"):
        ordinary = np.full((1, 4), 7)
        with pytest.raises(InputError, match="needs an eos token"):
            loaded.run({"input_ids": ordinary, "attention_mask": ordinary // 7})


@pytest.mark.long
def test_a_model_that_padding_would_change_takes_no_mask(tmp_path, here):
    model = saved(tmp_path, "GPT2ForSequenceClassification", pad_token_id=None)
    loaded = interpreted(tmp_path)
    assert shapes(loaded.inputs) == {"input_ids": TOKENS}
    assert_texts_match(loaded, model, [5, 5])


@pytest.mark.long
def test_mobilebert_takes_the_two_tokens_of_an_empty_text(tmp_path, here):
    model, loaded = saved(tmp_path, "MobileBertModel"), interpreted(tmp_path)
    for lengths in [2], [1], [5, 5], [64]:
        assert_texts_match(loaded, model, lengths)


@pytest.mark.long
def test_an_encoder_decoder_takes_its_decoders_input(tmp_path, here):
    model, loaded = saved(tmp_path, "T5ForConditionalGeneration"), interpreted(tmp_path)
    assert shapes(loaded.outputs)["logits"][:2] == ["batch", "target_length"]
    ids = np.arange(3, 21).reshape(2, 9)
    for target in ids, ids[:, :1]:
        assert_matches(
            loaded, model, input_ids=ids, attention_mask=ids * 0 + 1, decoder_input_ids=target
        )


@pytest.mark.parametrize(
    ("name", "is_fixed"),
    [
        long("ConvNextForImageClassification", False),
        long("Dinov2Model", False),
        long("ViTForImageClassification", True),
        long("SwinForImageClassification", True),
    ],
)
def test_images(name, is_fixed, tmp_path, here):
    model, loaded = saved(tmp_path, name), interpreted(tmp_path)
    sides = [32, 32] if is_fixed else ["height", "width"]
    assert shapes(loaded.inputs) == {"pixel_values": ["batch", 3, *sides]}
    for shape in [(1, 3, 32, 32), (2, 3, 32, 32) if is_fixed else (2, 3, 47, 16)]:
        assert_matches(loaded, model, pixel_values=noise(*shape))


@pytest.mark.long
def test_sound(tmp_path, here):
    model = saved(tmp_path, "Wav2Vec2ForCTC")
    assert_matches(interpreted(tmp_path), model, input_values=noise(1, 333))
    model = saved(tmp_path, "WhisperModel").get_encoder()
    assert_matches(
        interpreted(tmp_path, signature="encoder"), model, input_features=noise(1, 8, 20)
    )


@pytest.mark.long
def test_no_load_imports_torch_and_the_second_needs_only_the_cache(tmp_path):
    model, pixels = saved(tmp_path, "ResNetForImageClassification"), noise(1, 3, 40, 33)
    np.save(tmp_path / "pixels.npy", pixels)
    script = """
import json, sys, numpy, plait
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # As if they were not installed.
logits = plait.load(".").run({"pixel_values": numpy.load("pixels.npy")})["logits"]
assert not sys.modules.get("torch") and not sys.modules.get("transformers")
print(json.dumps(logits.tolist()))
"""

    def run(*hidden):
        command = [sys.executable, "-c", script, *hidden]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "run `pip install torch transformers`" in run("torch", "transformers").stderr
    for done in run(), run("torch", "transformers"):
        assert done.stderr == ""
        assert_close(np.float32(json.loads(done.stdout)), model(torch.from_numpy(pixels)).logits)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("raise OSError('no libtorch')", UnsupportedError, r"\(no libtorch\): run `pip install"),
        ("import os; os._exit(3)", BackendError, r"was lost \(exit status 3\)"),
    ],
)
def test_a_broken_installation(source, error, message, tmp_path, monkeypatch):
    saved(tmp_path, "ResNetModel")
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(error, match=message):
        interpreted(tmp_path)


def test_a_failed_export_is_one_short_error(tmp_path, here, monkeypatch):
    saved(tmp_path, "ResNetModel")

    def branching(self, pixel_values):
        return {"y": pixel_values if pixel_values.sum() > 0 else -pixel_values}

    monkeypatch.setattr(tf.ResNetModel, "forward", branching)
    with pytest.raises(UnsupportedError, match=r"^ResNetModel cannot be exported: .*data.{,400}$"):
        interpreted(tmp_path)


def test_only_the_named_weights_and_harmless_settings_count(tmp_path):
    model = saved(tmp_path, "LlamaForCausalLM", shard="2KB")
    for name in "model.safetensors", "pytorch_model.bin", "other.safetensors":
        (tmp_path / name).write_text("never read")
    for name in "adapter_config.json", "generation_config.json":
        (tmp_path / name).write_text("never read")
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation"], "no-such/kernel")
    others = {"return_dict": False, "output_hidden_states": True, "dtype": "bfloat16"}
    edit_config(tmp_path, transformers_weights="other.safetensors", **kernels, **others)
    ids = torch.tensor([[5, 6, 7]])
    results = built(tmp_path, file="model.safetensors.index.json")(input_ids=ids)
    assert list(results) == ["logits"]
    assert_close(results["logits"].numpy(), model(ids).logits)


@pytest.mark.parametrize(
    ("name", "encoder_only", "part", "outputs"),
    [
        ("AlbertForMaskedLM", False, "AlbertModel", ["last_hidden_state"]),
        ("AlbertForPreTraining", False, "AlbertModel", ["last_hidden_state", "pooler_output"]),
        ("AlbertForSequenceClassification", True, "AlbertModel", ["last_hidden_state"]),
        ("Qwen3ForCausalLM", True, "Qwen3Model", ["last_hidden_state"]),
        ("T5ForConditionalGeneration", True, "T5Stack", ["last_hidden_state"]),
        ("T5EncoderModel", True, "T5EncoderModel", ["last_hidden_state"]),
        ("BartForConditionalGeneration", True, "BartModel", ["last_hidden_state"]),
    ],
)
def test_which_part_runs(name, encoder_only, part, outputs, tmp_path):
    saved(tmp_path, name)
    model = built(tmp_path, encoder_only)
    assert type(model.model).__name__ == part
    assert list(model(input_ids=torch.tensor([[5, 2]]))) == outputs


def test_a_missing_pooler_gives_no_output_and_a_head_of_pretraining_may_stay(tmp_path):
    saved(tmp_path, "AlbertForMaskedLM")
    edit_config(tmp_path, architectures=["AlbertModel"])
    assert list(built(tmp_path)(input_ids=torch.tensor([[5]]))) == ["last_hidden_state"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (without("query.bias"), ModelError, r"lack the tensor '.*query\.bias'"),
        (without("classifier"), ModelError, r"lack the tensor 'classifier\.bias' and 1 more"),
        (without("pooler"), ModelError, r"lack the tensor 'albert\.pooler"),
        (lambda x: x | {"lora.weight": noise(2)}, UnsupportedError, r"hold the tensor 'lora"),
        (lambda x: x | {"classifier.bias": noise(7)}, ModelError, r"\[7\], but .* for \[2\]"),
        (
            lambda x: x | {"classifier.weight": np.ones((2, 16), "i1")},
            UnsupportedError,
            "quantised",
        ),
    ],
)
def test_tensors_that_do_not_fit(change, error, message, tmp_path, here):
    saved(tmp_path, "AlbertForSequenceClassification")
    edit_weights(tmp_path, change)
    with pytest.raises(error, match=message):
        interpreted(tmp_path)


def test_no_class_may_excuse_a_missing_weight_nor_a_head_that_runs_a_spare_one(
    tmp_path, monkeypatch
):
    saved(tmp_path, "LlamaForCausalLM")
    monkeypatch.setattr(tf.LlamaForCausalLM, "_keys_to_ignore_on_load_missing", ["lm_head"])
    edit_weights(tmp_path, without("lm_head"))
    with pytest.raises(ModelError, match=r"lack the tensor 'lm_head\.weight'"):
        built(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors | {"lm_head.lora": noise(2)})
    with pytest.raises(UnsupportedError, match=r"hold the tensor 'lm_head\.lora'"):
        built(tmp_path)
    assert built(tmp_path, encoder_only=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"auto_map": {"AutoModel": "own.Model"}}, UnsupportedError, "never runs"),
        ({"text_config": {"auto_map": {"AutoModel": "own.Model"}}}, UnsupportedError, "never runs"),
        ({"quantization_config": {"quant_method": "gptq"}}, UnsupportedError, "quantised"),
        ({"backbone": "no-such/backbone"}, UnsupportedError, "another repository"),
        ({"model_type": "timm_wrapper"}, UnsupportedError, "timm"),
        ({"model_type": "novel"}, UnsupportedError, "model_type 'novel'.*--upgrade"),
        ({"architectures": ["pipeline"]}, UnsupportedError, "the class 'pipeline'"),
        ({"hidden_size": "wide"}, ModelError, "transformers cannot build AlbertModel"),
    ],
)
def test_settings_that_are_refused(changes, error, message, tmp_path, here):
    saved(tmp_path, "AlbertModel")
    edit_config(tmp_path, **changes)
    with pytest.raises(error, match=message):
        interpreted(tmp_path)


def test_there_is_no_first_token_signature(tmp_path):
    saved(tmp_path, "AlbertModel")
    with pytest.raises(InputError, match=r"AlbertModel has only \['encoder'\]"):
        interpreted(tmp_path, signature="first_token")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:cut ")
@pytest.mark.parametrize(
    ("task", "name", "labels"),
    [
        (Reranker, "ElectraForSequenceClassification", ["score"]),
        long(Classifier, "DebertaV2ForSequenceClassification", ["bad", "fair", "good"]),
        long(Tagger, "AlbertForTokenClassification", ENTITIES),
        long(Embedder, "Qwen3ForCausalLM", ["unused"]),
    ],
)
def test_tasks_give_what_the_libraries_give(task, name, labels, tmp_path, here):
    saved(tmp_path, name, vocab_size=300, id2label=dict(enumerate(labels)))
    save_tokenizer(tmp_path, "bert")
    with task(tmp_path, strict=True) as loaded:
        assert ERRORS[task](loaded, tmp_path) < 1e-4


@pytest.mark.long
def test_resnet_50_gives_what_the_pipeline_gives():
    random, name = np.random.default_rng(0), "microsoft/resnet-50"
    blots = (Image.fromarray(random.integers(256, size=(6, 6, 3), dtype="u1")) for _ in range(2))
    images = list(map(Image.Image.resize, blots, [(320, 240), (150, 400)]))
    expected = tf.pipeline("image-classification", name, device="cpu")(images, top_k=3)
    with Classifier(f"hf://{name}", strict=True) as classifier:
        for found, wanted in zip(classifier(images, top=3), expected, strict=True):
            assert [x.label for x in found] == [x["label"] for x in wanted]
            assert distance([x.score for x in found], [x["score"] for x in wanted]) < 1e-4


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:cut ")
def test_the_encoder_of_t5_gives_what_sentence_transformers_gives(here):
    with Embedder("hf://google-t5/t5-small", strict=True) as embedder:
        assert embedding_error(embedder, "google-t5/t5-small") < 1e-4
