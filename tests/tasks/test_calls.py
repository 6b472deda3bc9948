"""What the tasks promise beyond their numbers: independence, threads, pickles and clear errors."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pytest
from PIL import Image

from plait import InputError, ModelError, PlaitError
from plait.tasks import Classifier, Embedder, Hit, Reranker, Tagger
from tests.models import model
from tests.tasks.references import TEXTS, many_texts
from tests.tasks.tiny_models import LIMIT, configure

TASKS = [Embedder, Reranker, Classifier, Tagger]


def inputs_for(task, count=40):
    return [("in", text) for text in many_texts(count)] if task is Reranker else many_texts(count)


def plain(results):
    return results.tolist() if isinstance(results, np.ndarray) else results


@pytest.mark.parametrize("task", TASKS)
def test_a_result_is_the_same_bits_among_any_neighbours_and_on_any_thread(task, loaded):
    call, inputs = loaded(task), inputs_for(task)
    alone = [plain(call([each]))[0] for each in inputs]
    assert plain(call(inputs * 8)) == alone * 8
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda start: plain(call(inputs[start::3])), range(24))
        assert list(found) == [alone[start::3] for start in range(24)]


@pytest.mark.parametrize("task", TASKS)
def test_a_pickle_holds_the_source_and_the_options(task, saved, monkeypatch):
    monkeypatch.chdir(saved(task))
    original = task(".", threads=1)
    monkeypatch.undo()
    pickled = pickle.dumps(original)
    assert len(pickled) < 500
    inputs = inputs_for(task, 4)
    copy = pickle.loads(pickled)
    assert (copy.model.threads, plain(copy(inputs))) == (1, plain(original(inputs)))


def test_one_input_alone_or_none(loaded):
    embedder, text = loaded(Embedder), "the ferry"
    assert embedder(text).shape == (32,) and embedder([]).shape == (0, 32)
    assert loaded(Reranker)([]).shape == (0,) and loaded(Reranker).rank(text, []) == []
    for call in loaded(Classifier), loaded(Tagger):
        assert call([]) == [] and [call(text)] == call([text])


def test_any_kind_of_list(loaded):
    embedder, texts = loaded(Embedder), many_texts(3)
    for kind in tuple, iter, np.array, pa.array:
        assert embedder(kind(texts)).tolist() == embedder(texts).tolist()


def test_ranking(loaded):
    reranker, passages = loaded(Reranker), many_texts(6)
    scores = reranker.score([("in", text) for text in passages]).tolist()
    hits = sorted(map(Hit, range(6), scores, passages), key=lambda hit: -hit.score)
    assert reranker.rank("in", passages) == hits
    assert reranker.rank("in", iter(passages), top=2) == hits[:2]


def test_cut_texts_give_one_warning_in_the_callers_name(loaded, recwarn):
    loaded(Embedder)(["a " * (LIMIT - 2)])
    loaded(Embedder)(["a", "a " * (LIMIT - 1), TEXTS[-1]])
    loaded(Reranker)([("a b c", "d e f")], max_length=8)
    ours = [each for each in recwarn if each.filename == __file__]
    assert [str(each.message) for each in ours] == [
        f"cut 2 of 3 texts at {LIMIT} tokens; the first is item 1",
        "cut 1 of 1 pair at 8 tokens; the first is item 0",
    ]


def test_progress_is_shown_on_request(loaded, capsys):
    embedder = loaded(Embedder)
    capsys.readouterr()
    embedder(many_texts())
    assert capsys.readouterr() == ("", "")
    embedder(many_texts(), progress=True)
    printed, shown = capsys.readouterr()
    assert not printed and "40/40" in shown


@pytest.mark.parametrize(
    ("task", "inputs", "arguments", "message"),
    [
        (Embedder, None, {}, "texts must be a list, found NoneType"),
        (Embedder, {"a", "b"}, {}, "must be a list, found set"),
        (Embedder, pa.table({"a": ["b"]}), {}, "must be a list, found Table"),
        (Embedder, ["a", None], {}, "item 1 must be a text, found None"),
        (Embedder, [b"a"], {}, "item 0 must be a text, found b'a'"),
        (Embedder, ["\ud800"], {}, "item 0 has half of a surrogate pair"),
        (Embedder, ["a"], {"prompt": "\ud800"}, "prompt has half of a surrogate pair"),
        (Embedder, ["a"], {"prompt": "b", "prompt_name": "c"}, "without prompt_name"),
        (Embedder, ["a"], {"max_length": 0}, "max_length must be a whole number"),
        (Embedder, ["a"], {"max_length": 2}, "leaves no room for text"),
        (Embedder, ["a " * 60], {"max_length": 99}, f"item 0 .* {LIMIT} positions"),
        (Reranker, ["ab"], {}, "item 0 must be a pair of texts"),
        (Reranker, [{"a", "b"}], {}, "item 0 must be a pair of texts"),
        (Classifier, ["a", ("b", "c")], {}, "item 1 must be a text"),
        (Classifier, Path("a.png"), {}, "item 0 must be a text"),
        (Classifier, ["a"], {"top": 0}, "top must be a whole number"),
        (Tagger, ["a"], {"aggregation": "mean"}, "aggregation must be one of"),
    ],
)
def test_bad_inputs(task, inputs, arguments, message, loaded):
    with pytest.raises(InputError, match=message):
        loaded(task)(inputs, **arguments)


@pytest.mark.parametrize(
    ("task", "made_for", "file", "message"),
    [
        (Reranker, Embedder, "", "is a BertModel, but to rerank takes .*ForSequenceClassification"),
        (Classifier, Tagger, "", "is a BertForTokenClassification, but to classify takes"),
        (Tagger, Classifier, "", "to tag takes .*ForTokenClassification"),
        (Reranker, Classifier, "", "where a reranker gives one: classify the pairs"),
        (Embedder, Classifier, "onnx/model.onnx", "embedding needs token vectors"),
        (Reranker, Embedder, "onnx/model.onnx", "embedding needs|reranker gives one"),
        (Classifier, Tagger, "onnx/model.onnx", r"shape \[batch, classes\]"),
        (Tagger, Classifier, "onnx/model.onnx", "tagging needs an output 'logits'"),
    ],
)
def test_the_wrong_kind_of_model(task, made_for, file, message, saved):
    with pytest.raises(InputError, match=message):
        task(saved(made_for) / file, backends=["reference"])(inputs_for(task, 2))


@pytest.mark.parametrize("task", [Reranker, Classifier, Tagger])
def test_pooling_does_not_make_an_encoder_fit_other_tasks(task, copied):
    folder = copied(Embedder)
    listed = [("", "Transformer"), ("1_Pooling", "Pooling")]
    entries = [f'{{"path": "{x}", "type": "sentence_transformers.{kind}"}}' for x, kind in listed]
    (folder / "modules.json").write_text(f"[{', '.join(entries)}]")
    configure(folder / "1_Pooling/config.json", pooling_mode="mean")
    with pytest.raises(InputError, match="is a BertModel, but to"):
        task(folder)


def test_mistakes_in_loading(copied):
    folder = copied(Embedder)
    with pytest.raises(InputError, match="expected a hub address or a path"):
        Embedder(b"")
    with pytest.raises(InputError, match="no option 'device'"):
        Embedder(folder, device="cpu")
    with Embedder(folder, backends=["reference"]) as embedder:
        pass
    with pytest.raises(PlaitError, match="closed"):
        embedder(["a"])
    for name in "vocab.txt", "tokenizer_config.json":
        (folder / name).unlink()
    with pytest.raises(ModelError, match=r"found no tokenizer\.json"):
        Embedder(folder, backends=["reference"])(["a"])


def test_images_in_every_form(tmp_path):
    brightest = model("y = ReduceMean(x, [2, 3], keepdims=0)", x="float32[n, 3, 8, 8]")
    onnx.save(brightest, tmp_path / "model.onnx")
    configure(tmp_path / "config.json", id2label=dict(enumerate(["red", "green", "blue"])))
    sizes = {"size": {"height": 8, "width": 8}, "image_mean": 0.5, "image_std": 0.5}
    configure(tmp_path / "preprocessor_config.json", **sizes)
    (image := Image.new("RGB", (20, 10), "blue")).save(path := tmp_path / "blue.png")
    classifier, pixels = Classifier(tmp_path, backends=["reference"]), np.asarray(image)

    best, second = expected = classifier(image, top=2)
    assert best.label == "blue" and best.score == pytest.approx(second.score * np.e**2)
    forms = [path, str(path), path.read_bytes(), image, image.convert("RGBA"), pixels]
    assert [classifier(each, top=2) for each in forms] == [expected] * len(forms)
    assert classifier(forms, top=2) == [expected] * len(forms)
    assert classifier(np.stack([pixels, pixels[..., ::-1]]))[1][0].label == "red"
    assert image.size == (20, 10) and image.getpixel((0, 0)) == (0, 0, 255)

    for wrong in b"no image", tmp_path / "absent.png", pixels / 255, None:
        with pytest.raises(InputError, match="cannot be read as an image"):
            classifier([image, wrong])
    with pytest.raises(InputError, match="max_length is for texts"):
        classifier(image, max_length=5)


def test_safetensors_need_none_of_the_large_libraries(saved):
    script = f"""
import sys
from plait.tasks import Embedder, Tagger
Embedder({str(saved(Embedder))!r})(["the ferry"])
Tagger({str(saved(Tagger))!r}, backends=["reference"])(["the ferry"])
print({{"torch", "transformers", "onnx", "pyarrow"}} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr
