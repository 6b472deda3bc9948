"""What sentence-transformers does around a model, against PyTorch on one unpadded row at a time."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.cli.text_models import configure, save_embedding, save_modules, save_tokenizer
from tests.models import noise

WORDS = ["[PAD]", "[CLS]", "[SEP]", "a", "b", "c"]
TABLE = noise(len(WORDS), 4)
# Close enough in length to share a batch, which then has padding.
LINES = ["a b c " * 4 + "a", "c c b " * 4, "b"]
RUN = "run model.onnx in.txt -o out.jsonl --overwrite"
MODES = {
    "cls": lambda x, first: x[first],
    "max": lambda x, first: x[first:].amax(0),
    "mean": lambda x, first: x[first:].mean(0),
    "mean_sqrt_len_tokens": lambda x, first: x[first:].sum(0) / len(x[first:]) ** 0.5,
    "weightedmean": lambda x, first: (
        sum((n + 1) * x[n] for n in range(first, len(x))) / sum(range(first + 1, len(x) + 1))
    ),
    "lasttoken": lambda x, first: x[-1],
}


@pytest.fixture(autouse=True)
def files(plait):
    save_tokenizer(WORDS, "[PAD]")
    save_embedding(TABLE)
    Path("in.txt").write_text("\n".join(LINES))
    torch.manual_seed(0)


def vectors(line):
    return torch.tensor(TABLE[[1, *map(WORDS.index, line.split()), 2]])


def assert_rows(function, prompt="", column="embedding"):
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    for row, line in zip(rows, LINES, strict=True):
        assert row["text"] == line
        expected = function(vectors(prompt + line)).detach()
        np.testing.assert_allclose(row[column], expected, atol=1e-5)


def dense(linear, activation=None, **settings):
    config = {"in_features": linear.in_features, "out_features": linear.out_features}
    config |= {"bias": linear.bias is not None, **settings}
    if activation:
        config["activation_function"] = f"{activation.__module__}.{activation.__name__}"
    return "Dense", config, {f"linear.{name}": x for name, x in linear.state_dict().items()}


@pytest.mark.parametrize("includes_prompt", [True, False])
def test_every_pooling_mode_in_the_order_given(plait, includes_prompt):
    order = list(MODES)[::-1]
    save_modules({"pooling_mode": order, "include_prompt": includes_prompt})
    plait(RUN, "--prompt", "a a ")
    first = 0 if includes_prompt else 3
    assert_rows(lambda x: torch.cat([MODES[mode](x, first) for mode in order]), "a a ")


def test_the_older_switches_have_an_order_of_their_own(plait):
    on = ["lasttoken", "mean_tokens", "weightedmean_tokens", "cls_token"]
    save_modules({f"pooling_mode_{name}": True for name in on} | {"pooling_mode_max_tokens": False})
    plait(RUN)
    order = ["cls", "mean", "weightedmean", "lasttoken"]
    assert_rows(lambda x: torch.cat([MODES[mode](x, 0) for mode in order]))


@pytest.mark.parametrize("activation", [None, nn.Identity, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU])
def test_dense(plait, activation):
    linear = nn.Linear(4, 3, bias=activation is not nn.ReLU)
    save_modules({}, dense(linear, activation))
    plait(RUN)
    assert_rows(lambda x: (activation or nn.Tanh)()(linear(x.mean(0))))


def test_a_chain_of_modules_under_each_flag(plait):
    first, skip, second, norm = (
        nn.Linear(4, 3),
        nn.Linear(4, 3, False),
        nn.Linear(3, 3),
        nn.LayerNorm(3),
    )
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    projected = dense(first, use_residual=True)
    projected[2]["residual.weight"] = skip.weight.data
    halved = dense(second.bfloat16(), use_residual=True)
    second.float()
    weights = {f"norm.{name}": x for name, x in norm.state_dict().items()}
    later = projected, "Dropout", halved, ("LayerNorm", {"dimension": 3}, weights), "Normalize"
    save_modules({"pooling_mode": "lasttoken"}, *later)
    configure("config_sentence_transformers", truncate_dim=2)

    def head(x):
        x = first(x).tanh() + skip(x)
        return nn.functional.normalize(norm(second(x).tanh() + x), dim=0)[:2]

    plait(RUN)
    assert_rows(lambda x: head(x[-1]))
    plait(f"{RUN} --pool max --normalize")
    assert_rows(lambda x: nn.functional.normalize(head(x.amax(0)), dim=0), column="y")
    plait(f"{RUN} --pool none")
    assert_rows(lambda x: x, column="y")


def test_tensors_of_tokens_get_the_modules_too(plait):
    save_modules({"pooling_mode": "lasttoken"}, "Normalize")
    np.savez("in.npz", input_ids=[[3, 4, 0], [0, 4, 5]], attention_mask=[[1, 1, 0], [0, 1, 1]])
    plait("run model.onnx in.npz -o out.npz")
    expected = nn.functional.normalize(torch.tensor(TABLE[[4, 5]]))
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-6)


@pytest.mark.parametrize("path", ["onnx/model.onnx", "0_BERT/onnx/model.onnx"])
def test_a_transformer_in_a_folder_of_its_own(plait, path):
    save_modules({"pooling_mode": "max"}, transformer="0_BERT")
    configure("0_BERT/sentence_bert_config", max_seq_length=3)
    shutil.move("tokenizer.json", "0_BERT")
    Path(path).parent.mkdir()
    shutil.move("model.onnx", path)
    plait(RUN.replace("model.onnx", path))
    assert_rows(lambda x: x[[0, 1, -1]].amax(0))


def test_a_model_that_pools_by_itself(plait):
    save_embedding(TABLE, "y = Gather(Gather(E, input_ids), 1, axis=1)")
    save_modules({})
    assert "taken to be part of the model" in plait(RUN).err
    assert_rows(lambda x: x[1])
    save_modules({}, dense(nn.Linear(4, 3)))
    assert "needs token vectors" in plait.error(RUN)


def test_prompts(plait):
    prompts = {"query": "a ", "document": "b c "}
    configure("config_sentence_transformers", prompts=prompts)
    assert "choose one with --prompt-name" in plait(RUN).err
    assert_rows(lambda x: x, column="y")
    configure("config_sentence_transformers", prompts=prompts, default_prompt_name="query")
    for flags, prompt in (
        ((), "a "),
        (("--prompt-name", "document"), "b c "),
        (("--prompt", ""), ""),
    ):
        plait(RUN, *flags)
        assert_rows(lambda x: x, prompt, "y")
    assert "no prompt 'other'; it has ['query'," in plait.error(f"{RUN} --prompt-name other")
    assert "pass one of them" in plait.error(f"{RUN} --prompt-name query --prompt a")


SIZES = {"in_features": 4, "out_features": 3}


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (({}, "LSTM"), "'sentence_transformers.models.LSTM', which Plait does not implement"),
        (({}, "pylate.models.Dense"), "'pylate.models.Dense', which Plait does not"),
        (({}, "Pooling"), "as module 2"),
        ((None,), "there is no '1_Pooling/config.json'"),
        (({"pooling_mode": "median"},), "'median' is no pooling mode"),
        (({"pooling_mode_median": True},), "is no pooling mode"),
        (({}, ("Dense", SIZES, None)), "there is no '2_Dense/model.safetensors'"),
        (({}, ("Dense", SIZES, {"linear.weight": torch.ones(3, 4)})), "lacks 'linear.bias'"),
        (({}, ("Dense", SIZES, {"linear.weight": torch.ones(4, 3)})), "[4, 3], not [3, 4]"),
        (({}, dense(nn.Linear(8, 3))), "takes vectors of 8, but gets vectors of 4"),
        (({}, dense(nn.Linear(4, 3), nn.Mish)), "with the activation"),
        (({}, ("Normalize", {"module_input_name": "token_embeddings"}, None)), "module_input_name"),
    ],
)
def test_what_cannot_be_followed_is_an_error(plait, modules, message):
    save_modules(*modules)
    assert message in plait.error(RUN)
    assert not Path("out.jsonl").exists()


def test_only_pool_none_passes_an_unknown_module(plait):
    save_modules({}, "LSTM")
    assert "--pool none" in plait.error(f"{RUN} --pool mean")
    plait(f"{RUN} --pool none")
    assert_rows(lambda x: x, column="y")
    save_modules({}, transformer="../other")
    assert "leads out of the model's folder" in plait.error(RUN)


@pytest.mark.parametrize(
    "config",
    [{"modality_config": {"message": {}}}, {"processing_kwargs": {"text": {"truncation": False}}}],
)
def test_a_way_to_tokenise_that_is_not_implemented(plait, config):
    configure("sentence_bert_config", **config)
    assert "sentence_bert_config.json asks for" in plait.error(RUN)
