import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, pre_tokenizers

from tests.cli.text_models import save_tokenizer
from tests.models import model, noise, run_onnxruntime

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "a", "b", "c", "é"]
TABLE = noise(len(WORDS), 4)
LINES = ["a b", "c " * 19 + "é", "b", "a b c " * 6 + "a", "[/bold] 007", "c a"]
RUN = "run model.onnx in.txt -o out.parquet"


def save_model(
    text="y = Gather(E, input_ids)",
    shape="batch, length",
    mask=True,
    path="model.onnx",
    **constants,
):
    names = ["input_ids", "attention_mask"] if mask else ["input_ids"]
    onnx.save(model(text, E=TABLE, **constants, **dict.fromkeys(names, f"int64[{shape}]")), path)


def vectors(line, limit=None):
    """What the model gives for a line, worked out without the tokenizer."""
    ids = [WORDS.index(word) if word in WORDS else 3 for word in line.split()]
    return TABLE[[1, *ids[: limit and limit - 2], 2]]


def result():
    return pq.read_table("out.parquet").to_pydict()


def assert_tokens(lines, limit=None):
    for found, line in zip(result()["y"], lines, strict=True):
        np.testing.assert_array_equal(found, vectors(line, limit))


@pytest.fixture(autouse=True)
def files(plait):
    tokenizer = save_tokenizer(WORDS, "[UNK]")
    tokenizer.enable_padding(length=6)
    tokenizer.enable_truncation(6)
    tokenizer.save("tokenizer.json")
    save_model()
    Path("in.txt").write_text("\n".join(LINES) + "\n", "utf-8")


@pytest.mark.long
def test_the_main_job():
    repo = "Xenova/all-MiniLM-L6-v2"
    sentences = Path(__file__).parents[2] / "examples" / "sentences.txt"
    arguments = ["run", f"hf://{repo}", sentences, "--pool", "mean", "-o", "out.parquet"]
    done = subprocess.run([sys.executable, "-m", "plait", *arguments], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr.decode()

    lines = sentences.read_text("utf-8").splitlines()
    encodings = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json")).encode_batch(lines)
    ids, mask = np.array([[e.ids, e.attention_mask] for e in encodings]).transpose(1, 0, 2)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
    (hidden,) = run_onnxruntime(hf_hub_download(repo, "onnx/model.onnx"), feeds)
    expected = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    table = result()
    assert list(table) == ["line", "text", "last_hidden_state"]
    assert table["text"] == lines
    errors = np.linalg.norm(table["last_hidden_state"] - expected, axis=1)
    assert (errors < 1e-4 * np.linalg.norm(expected, axis=1)).all()


def test_token_outputs_keep_their_order_and_hold_no_padding(plait):
    assert "Cut" not in plait(RUN).err
    assert result()["text"] == LINES
    assert result()["tokens"] == [len(line.split()) + 2 for line in LINES]
    assert_tokens(LINES)


def test_npz_is_padded_with_zeros_and_needs_no_pickle(plait):
    plait("run model.onnx in.txt -o out.NPZ")
    with np.load("out.NPZ", allow_pickle=False) as table:
        assert table["text"].tolist() == LINES
        for row, count, line in zip(table["y"], table["tokens"], LINES, strict=True):
            np.testing.assert_array_equal(row[:count], vectors(line))
            assert not row[count:].any()


def test_every_token_axis_is_trimmed(plait):
    save_model("h = Gather(E, input_ids)\ny = h @ Transpose(h, perm=[0, 2, 1])")
    plait(RUN)
    for found, line in zip(result()["y"], LINES, strict=True):
        np.testing.assert_allclose(found, vectors(line) @ vectors(line).T, atol=1e-5)


@pytest.mark.parametrize("shape", ["batch, length", "1, length", "4, length", "4, 24", "batch, 24"])
def test_mean_pooling_whatever_the_model_fixes(plait, shape):
    save_model(shape=shape)
    plait(f"{RUN} --pool mean")
    assert list(result()) == ["line", "text", "y"]
    np.testing.assert_allclose(result()["y"], [vectors(x).mean(0) for x in LINES], atol=1e-6)


def test_cls_pooling_and_unit_length(plait):
    plait(f"{RUN} --pool cls --normalize")
    np.testing.assert_allclose(result()["y"], [TABLE[1] / np.linalg.norm(TABLE[1])] * 6, atol=1e-6)


def test_a_model_without_a_mask_is_never_padded(plait):
    save_model("y = ReduceSum(Gather(E, input_ids), [1], keepdims=0)", mask=False)
    plait(RUN)
    np.testing.assert_allclose(result()["y"], [vectors(x).sum(0) for x in LINES], atol=1e-4)


@pytest.mark.parametrize(
    ("configs", "flag", "limit"),
    [
        ({"config": {"max_position_embeddings": 9}}, "--max-length 12", 12),
        ({"config": {"n_positions": 9}, "tokenizer_config": {"model_max_length": 1e30}}, "", 9),
        ({"config": {"max_position_embeddings": 9, "model_type": "roberta"}}, "", 7),
        ({"config": {"max_position_embeddings": 9, "model_type": "longformer"}}, "", 7),
        ({"config": {"n_positions": 9}, "tokenizer_config": {"model_max_length": 8}}, "", 8),
        ({"config": {"n_positions": 9}, "sentence_bert_config": {"max_seq_length": 4}}, "", 4),
    ],
)
def test_long_lines_are_cut_and_counted(plait, configs, flag, limit):
    for name, config in configs.items():
        Path(f"{name}.json").write_text(json.dumps(config))
    printed = plait(f"{RUN} {flag}")
    assert f"Cut 2 of 6 lines at {limit} tokens; the first is line 2" in printed.err
    assert_tokens(LINES, limit)


@pytest.mark.parametrize(
    ("stored", "config", "kept"),
    [
        ("left", {}, "b c"),
        ("right", {"truncation_side": "left"}, "b c"),
        ("left", {"truncation_side": "right"}, "a b"),
    ],
)
def test_the_tokenizer_says_which_end_is_cut(plait, stored, config, kept):
    tokenizer = Tokenizer.from_file("tokenizer.json")
    tokenizer.enable_truncation(99, direction=stored)
    tokenizer.save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps(config))
    Path("in.txt").write_text("a b c")
    plait(f"{RUN} --max-length 4")
    assert_tokens([kept])


def test_a_fixed_length_cuts(plait):
    save_model(shape="batch, 8")
    assert "Cut 2 of 6 lines at 8 tokens" in plait(RUN).err
    assert_tokens(LINES, 8)


def test_finding_the_tokenizer(plait):
    for folder in ("onnx", "other"):
        Path(folder).mkdir()
        save_model(path=f"{folder}/model.onnx")
    plait("run onnx/model.onnx in.txt -o a.npz")
    assert "--tokenizer" in plait.error("run other/model.onnx in.txt -o b.npz")
    plait("run other/model.onnx in.txt -o b.npz --tokenizer tokenizer.json")


@pytest.mark.parametrize(
    ("content", "flag", "numbers"),
    [
        ("a é\nb".encode(), "", [1, 2]),
        ("a é\r\nb\r\n".encode("utf-8-sig"), "", [1, 2]),
        ("a é\rb\r".encode(), "", [1, 2]),
        ("\na é\n \t\n\nb\n\n".encode(), "", [2, 5]),
        ("a é\r\nb".encode("cp1252"), "--encoding cp1252", [1, 2]),
        ("a é\r\nb".encode("utf-16"), "--encoding utf-16", [1, 2]),
    ],
)
def test_text_as_people_save_it(plait, content, flag, numbers):
    Path("saved.TXT").write_bytes(content)
    plait(f"run model.onnx saved.TXT -o out.parquet {flag}")
    assert (result()["line"], result()["text"]) == (numbers, ["a é", "b"])
    assert_tokens(["a é", "b"])


def test_trailing_spaces_make_no_tokens(plait):
    tokenizer = Tokenizer.from_file("tokenizer.json")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "isolated")
    tokenizer.save("tokenizer.json")
    Path("in.txt").write_text("a  \n")
    plait(RUN)
    assert result()["text"] == ["a  "]
    assert_tokens(["a"])


def test_only_newlines_split_lines(plait):
    line = " a\u2028b\x0cc\x85a\x1c "
    Path("in.txt").write_text(line, "utf-8")
    plait(RUN)
    assert result()["text"] == [line]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\né b".encode("cp1252"), "not UTF-8 (byte 0xe9 on line 2): name its encoding"),
        ("a".encode("utf-16"), "--encoding utf-16"),
        ("a".encode("utf-16-le"), "--encoding utf-16"),
        (b"\n \n", "holds no text"),
    ],
)
def test_unreadable_text(plait, content, message):
    Path("in.txt").write_bytes(content)
    assert message in plait.error(RUN)


@pytest.mark.parametrize(
    ("options", "flag", "message"),
    [
        ({}, "--encoding klingon", "not a known text encoding"),
        ({}, "--max-length 2", "no room for text"),
        ({}, "--tokenizer in.txt", "is not a tokenizer.json"),
        ({}, "--tokenizer [/red]", "'[/red]'"),
        ({}, "--backends quantum", "no backend 'quantum'"),
        ({}, "--threads 0", "threads must be"),
        ({"shape": "batch, 8"}, "--max-length 9", "takes only 8 tokens"),
        ({"shape": "batch, 8", "mask": False}, "", "line 1 has 4 tokens"),
        ({"shape": "length"}, "", "text needs a model that takes input_ids"),
        ({"text": "y = Gather(E, input_ids + 9)"}, "", "out of range"),
        ({"text": "y = ReduceSum(Gather(E, input_ids))"}, "", "cannot be split by line"),
        ({"text": "y = Neg(input_ids)"}, "--pool mean", "--pool needs"),
        ({"text": "y = Neg(input_ids)"}, "--normalize", "--normalize needs"),
    ],
)
def test_refusals_leave_no_file(plait, options, flag, message):
    save_model(**options)
    before = set(Path().iterdir())
    assert message in plait.error(f"{RUN} {flag}")
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("output", ["out.parquet", "out.npz"])
def test_names_that_collide_lose_nothing(plait, output):
    names = ["text", "_text", "line", "tokens", "file", "allow_pickle"]
    text = "\n".join(f"y{i} = input_ids + {i}" for i in range(len(names)))
    source = model(text, input_ids="int64[batch, length]")
    for node, declared, name in zip(source.graph.node, source.graph.output, names, strict=True):
        node.output[0] = declared.name = name
    onnx.save(source, "model.onnx")
    plait(f"run model.onnx in.txt -o {output}")
    table = result() if output == "out.parquet" else dict(np.load(output))
    assert list(table) == ["_line", "__text", "_tokens", *names]
    assert list(table["__text"]) == LINES
    assert [table[name][0][0] for name in names] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("declared", "used"), [(3, 3), (-1, 0), (len(WORDS), 0), (None, 0)])
def test_padding_has_the_id_that_the_model_looks_for(plait, declared, used):
    save_model("y = ReduceSum(input_ids, one, keepdims=0)", one=np.array([1]))
    Path("config.json").write_text(json.dumps({"pad_token_id": declared}))
    Path("in.txt").write_text("a " * 19 + "\n" + "a " * 18)
    plait(RUN)
    longer, padded = result()["y"]
    assert padded == longer - WORDS.index("a") + used
