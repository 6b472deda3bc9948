"""Tiny models give what their own libraries give, whatever their files and settings."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

from plait import InputError, UnsupportedError
from plait.loading.model_files import LocalModel
from plait.tasks import Classifier, Embedder, Reranker, Tagger
from plait.tasks.text.config import load_text_config
from plait.tasks.text.tokenizer import Tokenizer, read_tokenizer
from tests.tasks import references
from tests.tasks.references import ERRORS, PAIRS, TEXTS
from tests.tasks.tiny_models import LIMIT, configure, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:cut ", "ignore:Tokenizer does not support real")
# Where the arithmetic is not the point, this saves compiling.
UNCOMPILED = {"backends": ["reference"]}


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """On models this small, PyTorch's other threads only spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("task", ERRORS)
def test_on_safetensors(task, saved, loaded):
    assert ERRORS[task](loaded(task), saved(task)) < 1e-4


@pytest.mark.parametrize("task", ERRORS)
def test_on_onnx(task, saved):
    exported = task(saved(task) / "onnx/model.onnx", **UNCOMPILED)
    assert ERRORS[task](exported, saved(task)) < 1e-4


def test_classifying_pairs(saved, loaded):
    assert references.classifying_error(loaded(Classifier), saved(Classifier), PAIRS) < 1e-4


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_the_kind_of_problem_decides_the_scores(problem, copied):
    configure((folder := copied(Classifier)) / "config.json", problem_type=problem)
    assert references.classifying_error(Classifier(folder, **UNCOMPILED), folder) < 1e-4


def test_logits_that_look_like_probabilities_are_still_logits(copied):

    weights = load_file(path := copied(Classifier) / "model.safetensors")
    weights["classifier.weight"] *= 0
    weights["classifier.bias"] = torch.tensor([0.2, 0.5, 0.3])
    save_file(weights, other := path.with_name("other"), {"format": "pt"})
    other.replace(path)
    assert references.classifying_error(Classifier(path, **UNCOMPILED), path.parent) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [("roberta", {}), ("roberta", {"add_prefix_space": True}), ("xlm-roberta", {})],
)
def test_spans_where_tokens_bear_no_mark_of_a_subword(family, settings, copied):
    configure((folder := copied(Tagger, family)) / "tokenizer_config.json", **settings)
    assert references.tagging_error(Tagger(folder, **UNCOMPILED), folder) < 1e-4


def test_spans_of_a_text_that_loses_its_beginning(copied):
    configure((folder := copied(Tagger)) / "tokenizer_config.json", truncation_side="left")
    assert references.tagging_error(Tagger(folder, **UNCOMPILED), folder) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {}),
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("roberta", {}),
        ("roberta", {"add_prefix_space": True}),
        ("xlm-roberta", {}),
    ],
)
def test_tokens_are_those_of_transformers(family, settings, tmp_path):

    save_tokenizer(tmp_path, family, **settings)
    theirs, places = AutoTokenizer.from_pretrained(tmp_path), [LocalModel(tmp_path / "model")]
    config = load_text_config(places, None)
    for rows in [(text,) for text in TEXTS], PAIRS:
        ours = Tokenizer(read_tokenizer(places, None, config), config, len(rows[0]))
        expected = theirs(*map(list, zip(*rows, strict=True)), truncation=True).input_ids
        assert [tokens.ids.tolist() for tokens in ours.encode(rows, LIMIT)] == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}},
    ],
)
def test_a_rerankers_activation(settings, copied):
    configure((folder := copied(Reranker)) / "config.json", **settings)
    assert references.reranking_error(Reranker(folder, **UNCOMPILED), folder) < 1e-4


def test_a_reranker_as_sentence_transformers_saves_it(saved, tmp_path):
    library = references.CrossEncoder(str(saved(Reranker)), activation_fn=torch.nn.Identity())
    library.save(str(tmp_path), create_model_card=False)
    assert references.reranking_error(Reranker(tmp_path, **UNCOMPILED), tmp_path) < 1e-4
    configure(tmp_path / "config_sentence_transformers.json", activation_fn="own.Sigmoid")
    with pytest.raises(UnsupportedError, match=r"activation is 'own\.Sigmoid'"):
        Reranker(tmp_path, **UNCOMPILED)


@pytest.mark.parametrize("settings", [{}, {"model_input_names": ["input_ids", "token_type_ids"]}])
def test_the_generic_tokenizer_gives_token_types_on_request(settings, copied):
    AutoTokenizer.from_pretrained(folder := copied(Reranker)).backend_tokenizer.save(
        str(folder / "tokenizer.json")
    )
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    configure(folder / "tokenizer_config.json", **generic, **settings)
    assert references.reranking_error(Reranker(folder, **UNCOMPILED), folder) < 1e-4


def test_roberta_refuses_token_types_that_it_would_lose(copied):
    folder = copied(Reranker, "roberta")
    assert references.reranking_error(Reranker(folder, **UNCOMPILED), folder) < 1e-4
    save_tokenizer(folder, "bert")
    with pytest.raises(UnsupportedError, match=r"2 token types .* takes no token_type_ids"):
        Reranker(folder, **UNCOMPILED).score(PAIRS)


def save_embedder(source, folder, *later, **settings):
    layers = [modules.Transformer(str(source)), *later]
    library = SentenceTransformer(modules=layers, device="cpu", **settings)
    library.save(str(folder), create_model_card=False)


def test_cls_pooling_computes_only_the_first_token(saved, tmp_path):
    later = modules.Pooling(32, "cls"), modules.Dense(32, 200), modules.Dense(200, 70)
    save_embedder(saved(Embedder), tmp_path, *later, modules.Normalize())
    with Embedder(tmp_path, strict=True) as embedder:
        assert embedder.model.outputs[0].shape[1] == 1
        assert references.embedding_error(embedder, tmp_path) < 1e-4
        # BLAS would round the Dense modules by the number of rows.
        texts = references.many_texts()
        assert embedder(texts).tolist() == [embedder(text).tolist() for text in texts]


@pytest.mark.parametrize(("mode", "includes"), [("mean", True), ("mean", False), ("cls", False)])
def test_prompts(mode, includes, saved, tmp_path):
    prompts = {"prompts": {"query": "find: ", "document": "in "}, "default_prompt_name": "query"}
    pooling = modules.Pooling(32, mode, include_prompt=includes)
    save_embedder(saved(Embedder), tmp_path, pooling, **prompts)
    embedder = Embedder(tmp_path, **UNCOMPILED)
    for arguments in {}, {"prompt_name": "document"}, {"prompt": "the "}, {"prompt": ""}:
        assert references.embedding_error(embedder, tmp_path, **arguments) < 1e-4
    with pytest.raises(InputError, match="no prompt 'passage'"):
        embedder.encode(TEXTS, prompt_name="passage")
