"""The ids and the token types that reach the model, against those of transformers."""

import csv
import json
from pathlib import Path
from unittest.mock import DEFAULT, Mock

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from plait.loading.hub import HubModel, Snapshot
from plait.tasks.batch_job import request, task_choice
from plait.tasks.text import long_text, tokenizer_overrides
from tests.cli.text_models import configure
from tests.models import model

NAMES = ["input_ids", "token_type_ids", "attention_mask", "position_ids"]
LETTERS = [*"abcefABCÉé.中文"]
TEXTS = ["ab Café.", "ABC 中文 É", " a  b", "a [SEP]</s> <new>c", "fab.AB"]


def save_model(shape="batch, length"):
    text = "\n".join(f"y_{name} = Identity({name})" for name in NAMES)
    onnx.save(model(text, **dict.fromkeys(NAMES, f"int64[{shape}]")), "model.onnx")


def wordpiece():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{c}" for c in LETTERS)]
    tokenizer = Tokenizer(models.WordPiece({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(words[:5])
    return tokenizer


def byte_level():
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    words = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġa"]
    merges = [("a", "b"), ("Ġ", "a")]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(special)
    return tokenizer


def unigram():
    special = ["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = Tokenizer(models.Unigram([(w, -1.0) for w in [*special, "▁", "▁a", *LETTERS]], 1))
    steps = [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]
    tokenizer.normalizer = normalizers.Sequence(steps)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(special)
    return tokenizer


def llama():
    words = ["<unk>", "<s>", "</s>", "▁", "▁a", *LETTERS]
    vocabulary = {word: i for i, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], fuse_unk=True, byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(words[:3])
    return tokenizer


@pytest.fixture(autouse=True)
def files(plait):
    save_model()
    wordpiece().save("tokenizer.json")


def run(plait, rows, flags=""):
    with open("in.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["first", "second"][: len(rows[0])], *rows])
    columns = "--column first" + " --column second" * (len(rows[0]) - 1)
    plait(f"run model.onnx in.csv {columns} -o out.parquet --overwrite {flags}")
    return pq.read_table("out.parquet").to_pydict()


def assert_as_transformers(plait, rows, limit=None):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(".")
    table = run(plait, rows, f"--max-length {limit}" if limit else "")
    for row, ids, types in zip(rows, table["y_input_ids"], table["y_token_type_ids"], strict=True):
        expected = reference(*row, truncation=True, max_length=limit)
        assert ids == expected["input_ids"]
        assert types == expected.get("token_type_ids", [0] * len(ids))


NEW = {"content": "b.a", "normalized": True, "special": False}


@pytest.mark.parametrize(
    ("stored", "name", "config"),
    [
        (wordpiece, "Bert", {}),
        (wordpiece, "Bert", {"do_lower_case": True, "strip_accents": False}),
        (wordpiece, "Bert", {"do_lower_case": False, "tokenize_chinese_chars": False}),
        (wordpiece, "Bert", {"split_special_tokens": True, "cls_token": "[MASK]", "max_len": 5}),
        (wordpiece, "Bert", {"additional_special_tokens": ["<new>"], "unk_token": "[PAD]"}),
        (wordpiece, "PreTrained", {"do_lower_case": True}),
        (byte_level, "Roberta", {"add_prefix_space": True, "do_lower_case": True}),
        (unigram, "Albert", {"do_lower_case": False, "add_prefix_space": False}),
        (unigram, "Albert", {"keep_accents": True}),
        (llama, "Llama", {"legacy": False}),
        (llama, "Llama", {"legacy": True}),
        (llama, "Llama", {"add_prefix_space": False}),
    ],
)
def test_what_the_configuration_overrides(plait, stored, name, config):
    stored().save("tokenizer.json")
    configure("tokenizer_config", tokenizer_class=f"{name}TokenizerFast", **config)
    assert_as_transformers(plait, [[text] for text in TEXTS])


@pytest.mark.parametrize(
    "sides",
    [
        {"special_tokens_map": {"additional_special_tokens": ["<new>"]}},
        {"added_tokens": {"<new>": 31, "caf": 32}},
    ],
)
def test_added_tokens_in_files_of_their_own(plait, sides):
    configure("tokenizer_config", tokenizer_class="BertTokenizer")
    for name, content in sides.items():
        configure(name, **content)
    assert_as_transformers(plait, [[text] for text in TEXTS])


def test_a_listed_token_is_matched_after_lower_casing(plait):
    listed = {
        n: {"content": t.content, "special": True}
        for n, t in wordpiece().get_added_tokens_decoder().items()
    }
    configure(
        "tokenizer_config", tokenizer_class="BertTokenizer", added_tokens_decoder=listed | {31: NEW}
    )
    assert_as_transformers(plait, [["fab.AB"]])
    assert 31 in pq.read_table("out.parquet")["y_input_ids"][0].as_py()


@pytest.mark.parametrize(
    "config",
    [
        {"do_lower_case": True, "max_seq_length": 5},
        {"tokenizer_args": {"do_lower_case": True, "model_max_length": 5}, "max_seq_length": 9},
    ],
)
def test_sentence_transformers_overrides_both(plait, config):
    configure("sentence_bert_config", **config)
    assert run(plait, [["A B C A"]])["y_input_ids"] == [wordpiece().encode("a b c").ids]


def test_an_end_token_that_is_not_added_is_pointed_out(plait):
    llama().save("tokenizer.json")
    configure("tokenizer_config", add_bos_token=True, add_eos_token=True)
    Path("in.txt").write_text("a")
    printed = plait("run model.onnx in.txt -o out.npz").err
    assert "add_eos_token" in printed and "add_bos_token" not in printed


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("stored", "name"), [(wordpiece, "Bert"), (byte_level, "Roberta")])
def test_pairs_and_long_texts_are_cut_as_if_they_were_read_whole(
    plait, monkeypatch, stored, name, side
):
    monkeypatch.setattr(long_text, "PIECE", 300)
    monkeypatch.setattr(long_text, "_SPARE_TOKENS", 4)
    stored().save("tokenizer.json")
    configure("tokenizer_config", tokenizer_class=f"{name}Tokenizer", truncation_side=side)
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice([*"abc. ", " ", "ab"], n)) + "." for n in (2, 30, 150, 290, 400)]
    odd = [
        "a" * 7000 + " b c",
        "b c " + "a" * 7000,
        "a" + " " * 9000 + "b",
        "a" + "\x01" * 5000 + "b",
    ]
    assert_as_transformers(plait, [[text] for text in texts + odd], 40)
    for limit in 40, 41:
        assert_as_transformers(plait, [[a, b] for a in texts for b in texts], limit)


@pytest.mark.parametrize("unit", ["a b ", "a", " ", "中"])
def test_little_of_a_long_text_is_tokenised_at_once(plait, monkeypatch, unit):
    overridden, sizes = tokenizer_overrides.overridden, []

    def measured(*arguments):
        tokenizer, changes = overridden(*arguments)
        spy = Mock(wraps=tokenizer)
        for method in spy.encode_batch, spy.encode_batch_fast:
            method.side_effect = lambda texts, **_: sizes.append(sum(map(len, texts))) or DEFAULT
        return spy, changes

    monkeypatch.setattr(long_text, "PIECE", 4000)
    monkeypatch.setattr(tokenizer_overrides, "overridden", measured)
    text = f"b {unit * 100_000} c"
    assert run(plait, [[text]], "--max-length 16")["text"] == [text]
    assert 0 < max(sizes) < 10_000


def test_a_text_that_cannot_be_tokenised_whole_is_a_bad_row(plait, monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.1")
    errors = run(plait, [["a " * 500_000], ["b"]], "--skip-errors")["error"]
    assert "line 2 is too long" in errors[0] and "--max-length" in errors[0]
    assert errors[1] is None


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_pairs_in_other_tables(plait, name):
    rows = [{"p": "b c", "q": "a"}, {"p": None, "q": "a"}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    command = f"run model.onnx {name} --column q --column p --skip-errors -o out.jsonl"
    assert "the two of a pair" in plait.error(f"{command} --column r")
    plait(command, "--prompt", "f ")
    good, bad = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert (good["text"], good["text_pair"]) == ("a", "b c")
    assert good["y_input_ids"] == wordpiece().encode("f a", "b c").ids
    assert good["y_token_type_ids"] == [0, 0, 0, 0, 1, 1, 1]
    assert "no text in column 'p'" in bad["error"]


def test_a_tokenizer_may_give_no_token_types(plait):
    names = ["input_ids", "attention_mask"]
    configure("tokenizer_config", tokenizer_class="BertTokenizer", model_input_names=names)
    assert_as_transformers(plait, [["a", "b"]])


def test_padding_on_the_left(plait):
    configure("tokenizer_config", padding_side="left", pad_token="[MASK]")
    configure("config", model_type="roberta")
    save_model("batch, 5")
    table = run(plait, [["a"]])
    assert [table[f"y_{name}"][0] for name in NAMES] == [
        *([4, 4, 2, 5, 3], [0] * 5, [0, 0, 1, 1, 1], [0, 0, 2, 3, 4])
    ]
    # A model that reads the last position, where there must be no padding.
    inputs = dict.fromkeys(NAMES, "int64[batch, length]")
    onnx.save(model("y = Gather(input_ids, -1, axis=1)", **inputs), "model.onnx")
    assert run(plait, [["a " * 20], ["a " * 19]])["y"] == [3, 3]


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("sentence_bert_config", {"max_seq_length": "6"}, "max_seq_length = '6', which is not a"),
        ("sentence_bert_config", {"do_lower_case": "false"}, "must be true or false"),
        ("tokenizer_config", {"truncation_side": "Left"}, 'must be "left" or "right"'),
        ("tokenizer_config", {"added_tokens_decoder": [1]}, "has a malformed setting"),
    ],
)
def test_a_misspelt_setting_does_not_pass_for_another(plait, name, config, message):
    configure(name, **config)
    Path("in.txt").write_text("a")
    assert message in plait.error("run model.onnx in.txt -o out.npz")


def test_offline_only_the_files_that_repeat_the_tokenizer_may_be_missing(plait, monkeypatch):
    def offline(*names):
        files = HubModel(
            Path("model.onnx"), "model.onnx", Snapshot("org/repo", "0" * 40, names, "it is down")
        )
        for module in request, task_choice:
            monkeypatch.setattr(module, "locate", lambda *_, **__: files)

    Path("in.txt").write_text("a")
    command = "run model.onnx in.txt --tokenizer tokenizer.json -o out.npz --overwrite"
    offline("special_tokens_map.json")
    assert "using the added tokens of tokenizer.json" in plait(command).err
    offline("modules.json")
    assert "'modules.json' of hf://org/repo: it is not in the cache" in plait.error(command)
