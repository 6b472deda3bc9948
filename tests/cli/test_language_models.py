"""The commands on a language model, against a `Generator` that is given each prompt alone."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from plait.loading.model_files import locate
from plait.model import Model
from plait.tasks import Generation, Generator
from plait.tasks.batch_job import sheet_writer
from plait.tasks.batch_job.destination import Destination
from plait.tasks.generation import generation_job
from plait.tasks.recipe import is_language_model
from tests.cli.text_models import save_embedding, save_tokenizer
from tests.models import model
from tests.tasks.generation.language_models import save_tiny, write_gguf

PROMPTS = ["The kettle leaks.", "Why?", "A warm jacket, " * 20, "Tea ", "Why?", "Grüße, 世界"]
RUN = "run model.gguf in.csv --column prompt"
SEEDED = {"max_tokens": 12, "seed": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"), num_hidden_layers=1)
    write_gguf(folder, folder / "model.gguf", "Q8_0")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with Generator(folder / "model.gguf") as generator:
        yield generator


@pytest.fixture(autouse=True)
def files(plait, folder):
    shutil.copy(folder / "model.gguf", ".")
    write_prompts(PROMPTS)


@pytest.fixture
def steps(monkeypatch):
    """The number of sequences in each."""
    run, counts = Model.run, []
    monkeypatch.setattr(Model, "run", lambda m, x: counts.append(len(x["tables"])) or run(m, x))
    return counts


def write_prompts(prompts):
    with open("in.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "prompt"), *enumerate(prompts)])


def read(path="out.jsonl"):
    return list(map(json.loads, Path(path).read_bytes().splitlines()))


def replies(rows):
    return [(row["reply"], row["finish_reason"]) for row in rows]


def alone(llm, prompts, **choices):
    return [(x.text, x.finish_reason) for x in (llm.generate(p, **choices) for p in prompts)]


def chat(text, *before):
    return [*before, {"role": "user", "content": text}]


def system(text):
    return {"role": "system", "content": text}


def test_rows_run_together_and_each_gets_the_reply_that_it_would_alone(plait, llm, steps):
    plait(f"{RUN} --keep id --max-tokens 40 --seed 0 --stop e --stop th -o out.parquet")
    assert max(steps) > 2
    rows = pq.read_table("out.parquet").to_pylist()
    assert list(rows[0]) == ["id", "line", "text", "reply", "finish_reason"]
    assert [(row["id"], row["text"]) for row in rows] == [
        (str(i), x) for i, x in enumerate(PROMPTS)
    ]
    assert replies(rows) == alone(llm, map(chat, PROMPTS), max_tokens=40, seed=0, stop=["e", "th"])


def test_the_shortest_replies_are_batched_too(plait, steps):
    write_prompts(list("abcdefgh"))
    plait(f"{RUN} --raw --max-tokens 1 -o out.csv")
    assert steps == [8]


def test_concurrency_and_the_window_bound_the_rows_under_way(plait, llm, steps, monkeypatch):
    expected = alone(llm, map(chat, PROMPTS), **SEEDED)
    for flags, window in ("--concurrency 2", 1024), ("", 2):
        monkeypatch.setattr(generation_job, "WINDOW_ROWS", window)
        steps.clear()
        plait(f"{RUN} --max-tokens 12 --seed 0 {flags} --overwrite -o out.jsonl")
        assert (max(steps), replies(read())) == (2, expected)


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        ("--raw --prompt Say:", lambda x: f"Say:{x}"),
        ("--system Brief.", lambda x: chat(x, system("Brief."))),
    ],
)
def test_what_a_text_becomes(plait, llm, flags, prompt):
    plait(f"{RUN} --max-tokens 12 --temperature 0 {flags} -o out.jsonl")
    assert replies(read()) == alone(llm, map(prompt, PROMPTS), max_tokens=12, temperature=0)


def test_safetensors_without_a_template_continue_the_text(plait, folder):
    shutil.copytree(folder, "base")
    Path("base/tokenizer_config.json").write_text("{}")
    command = "run base in.csv --column prompt --max-tokens 5"
    assert "has no chat template" in plait(f"{command} -o out.jsonl").err
    with Generator("base") as base:
        assert replies(read()) == alone(base, PROMPTS, max_tokens=5)
    assert "--system needs a chat template" in plait.error(f"{command} --system a -o x.csv")


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_cell_may_hold_messages(plait, llm, name):
    cells = [chat("Why?"), chat("Why?", system("Own."))]
    pq.write_table(pa.table({"prompt": cells}), "in.parquet")
    Path("in.jsonl").write_text("".join(json.dumps({"prompt": x}) + "\n" for x in cells))
    plait(f"run model.gguf {name} --column prompt --system A --max-tokens 12 --seed 0 -o out.jsonl")
    assert [json.loads(row["text"]) for row in read()] == cells
    assert replies(read()) == alone(llm, [chat("Why?", system("A")), cells[1]], **SEEDED)


def test_a_text_that_spells_messages_is_a_text_and_broken_messages_are_a_bad_row(plait, llm):
    cells = [json.dumps(chat("Why?")), [{"role": "user"}], [1, 2]]
    Path("in.jsonl").write_text("".join(json.dumps({"p": x}) + "\n" for x in cells))
    plait("run model.gguf in.jsonl --column p --max-tokens 12 --seed 0 --skip-errors -o out.jsonl")
    first, second, third = read()
    assert replies([first]) == alone(llm, [chat(cells[0])], **SEEDED)
    assert "line 2 gets no reply: message 0 must have a role and a content" in second["error"]
    assert "which is not text" in third["error"]


def test_replies_follow_a_schema(plait):
    Path("schema.json").write_text('{"enum": ["yes", "no"]}')
    plait(f"{RUN} --schema schema.json -o out.jsonl")
    assert set(replies(read())) <= {('"yes"', "stop"), ('"no"', "stop")}


def test_a_prompt_past_the_context_is_a_bad_row_and_those_before_it_are_saved(plait, llm):
    write_prompts(["Why?", "", "世" * 300, "Tea"])
    command = f"{RUN} --max-tokens 12 --seed 0 -o out.jsonl"
    message = plait.error(command)
    assert "'in.csv', line 4 gets no reply" in message
    assert "the model's context is 600 tokens" in message
    assert "Resuming after 2 rows" in plait(f"{command} --resume --skip-errors").err
    first, last = alone(llm, [chat("Why?"), chat("Tea")], **SEEDED)
    assert replies(read()) == [first, (None, None), (None, None), last]


def test_empty_cells_alone_still_give_the_columns(plait):
    write_prompts([""])
    plait(f"{RUN} -o out.parquet")
    assert pq.read_schema("out.parquet").field("reply").type == pa.string()


def test_an_interrupted_run_resumes_only_with_the_same_settings(plait, llm, monkeypatch):
    run, calls = Model.run, []

    def interrupted(model, feeds):
        calls.append(None)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return run(model, feeds)

    monkeypatch.setattr(Model, "run", interrupted)
    monkeypatch.setattr(generation_job, "SAVE_INTERVAL", 0)
    command = f"{RUN} --max-tokens 12 -o out.jsonl --resume"
    plait(f"{command} --seed 0 --concurrency 2", status=130)
    assert len(calls) == 20
    Path("schema.json").write_text("{}")
    changes = {
        "": "--seed was 0, and is now not set",
        "--seed 0 --temperature 0": "--temperature was not set, and is now 0.0",
        "--seed 0 --system=": "--system was not set, and is now ''",
        "--seed 0 --stop a": "--stop was not set",
        "--seed 0 --raw": "--raw was not set",
        "--seed 0 --schema schema.json": "the schema has changed",
    }
    for flags, reason in changes.items():
        assert reason in plait.error(f"{command} {flags}")
    assert "Resuming after" in plait(f"{command} --seed 0").err
    assert replies(read()) == alone(llm, map(chat, PROMPTS), **SEEDED)


def test_a_reply_is_text_in_every_format(plait, monkeypatch):
    def echo(self, prompt, **choices):
        return self._scheduler.run([0], lambda _: (Generation(prompt, [0], "stop"), None))

    monkeypatch.setattr(Generator, "stream", echo)
    write_prompts(texts := ["=1+1", 'a\n"b", 世'])
    plait(f"{RUN} --raw -o out.csv")
    with open("out.csv", newline="", encoding="utf-8-sig") as file:
        assert replies(csv.DictReader(file)) == [("'=1+1", "stop"), (texts[1], "stop")]
    plait(f"{RUN} --raw -o out.npz")
    assert np.load("out.npz")["reply"].tolist() == texts
    monkeypatch.setattr(sheet_writer, "CELL_CHARACTERS", 6)
    assert "a row of 'reply' takes more than" in plait.error(f"{RUN} --raw -o short.csv")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-length 5", "--max-length does not apply to generating text"),
        ("--workers 2", "--workers does not apply"),
        ("--ray", "--ray does not apply"),
        ("--normalize", "this run's task is generate"),
        ("--column id", "not a pair"),
        ("--task embed", "a GGUF file only generates"),
        ("--task embed --seed 0", "--seed is for --task generate"),
        ("--raw --system a", "--system needs a chat template"),
        ("--stop= --skip-errors", "error: a stop string cannot be empty"),
        ("--schema none.json", "cannot read the schema 'none.json'"),
        ("--schema in.csv", "is not JSON"),
    ],
)
def test_run_refuses(plait, flags, message):
    assert message in plait.error(f"{RUN} -o out.csv {flags}")
    assert not list(Path().glob("out.*"))


def test_which_files_are_a_language_model(plait, folder):
    onnx.save(model("y = Neg(x)", x="float32[3]"), "model.onnx")
    assert not is_language_model(locate("model.onnx"))
    assert "--seed is for --task generate" in plait.error(
        "run model.onnx in.csv --column prompt --seed 0 -o out.csv"
    )
    assert "--rounds is for a language model" in plait.error("bench model.onnx --rounds 2")
    Path("genai_config.json").write_text("{}")
    assert is_language_model(locate("model.onnx"))

    shutil.copytree(folder, "other")
    assert is_language_model(locate("other"))
    config = json.loads(Path("other/config.json").read_text())
    for change in {"model_type": "gpt_neox"}, {"architectures": ["LlamaForSequenceClassification"]}:
        Path("other/config.json").write_text(json.dumps(config | change))
        assert not is_language_model(locate("other"))


def test_a_run_that_saved_a_models_own_outputs_goes_on_with_them(plait):
    save_embedding(np.ones((5, 2), np.float32))
    save_tokenizer(list("01234"), "0")
    Path("in.jsonl").write_text('{"p": "1 2"}\n' + json.dumps({"p": chat("1")}))
    command = "run model.onnx in.jsonl --column p --skip-errors --resume -o out.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Destination, "write", lambda *_: None)
        plait(command)
    Path("genai_config.json").write_text("{}")
    assert "Resuming after 2 rows" in plait(command).err
    good, bad = read()
    assert good["y"] == [[1, 1], [1, 1]]
    assert "line 2 has a list of messages, which only --task generate takes" in bad["error"]


def test_bench_counts_the_tokens_that_it_times(plait, steps):
    command = "bench model.gguf --prompt-tokens 300 --max-tokens 6 --concurrency 3 --rounds 2"
    report = json.loads(plait(f"{command} --json").out)
    rows = [report["prompt"], report["decoding"], *report["concurrent"]]
    assert [(row["requests"], row["tokens"]) for row in rows] == [(1, 300), (1, 6), (3, 6)]
    for row in rows:
        seconds = np.median(row["rounds_seconds"])
        assert row["tokens_per_second"] == pytest.approx(row["requests"] * row["tokens"] / seconds)
    # A prompt takes two steps every time, so none was reused. Each case has a short trial first.
    assert (sum(steps), max(steps)) == (3 * 2 + (2 + 2 * 6) + 3 * (4 + 2 * 6), 3)
    assert plait(command).out.splitlines()[-1].split()[:3] == ["decoding", "3", "6"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench model.gguf --shape tokens=3", "--shape does not apply to generating text"),
        ("bench model.gguf --against onnxruntime", "--against does not apply"),
        ("bench model.gguf --batch-size 2", "--batch-size does not apply"),
        ("bench model.gguf --concurrency 0", "--concurrency takes numbers"),
        ("bench model.gguf --prompt-tokens 600", "the model's context allows 599"),
        ("profile model.gguf --shape slots=3", "as in --shape tokens=128"),
    ],
)
def test_the_other_commands_refuse(plait, command, message):
    assert message in plait.error(command)


def test_the_reports_are_of_one_step(plait):
    assert "cpu" in plait("explain model.gguf").out
    assert json.loads(plait("profile model.gguf --shape tokens=300 --json").out)
    assert "with its weights" in plait("compile model.gguf --shape tokens=8").err
