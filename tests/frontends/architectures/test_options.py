"""A model from safetensors, with the options, reports and commands that any model has."""

import json
import pickle
import re
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import plait
import plait.ort
import plait.ray
from plait import ops
from plait.backends import cpu
from plait.cli import main
from plait.frontends import import_model
from plait.loading.model_source import ModelSource
from plait.runtime.batching.shard_sizes import Workload
from plait.support.options import Options
from plait.tools.bench.agreement import relative_error
from tests.backends.cpu.xeon import host_or_emulated
from tests.backends.cuda.conftest import compile_for_hopper, gpu, simulated  # noqa: F401
from tests.frontends.architectures import tiny
from tests.frontends.architectures.tiny import assert_matches, interpreted, saved
from tests.manual import blocks, run

pytestmark = pytest.mark.usefixtures("each_text_compiled_once")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, saved(folder, head="token")


def test_inputs_and_outputs(bert):
    loaded = interpreted(bert[0])
    names = ["input_ids", "attention_mask", "token_type_ids"]
    specs = [(spec.name, spec.dtype, spec.shape) for spec in loaded.inputs + loaded.outputs]
    assert specs[:3] == [(name, np.int64, ("batch", "length")) for name in names]
    assert specs[3:] == [("logits", np.float32, ("batch", "length", 5))]


@pytest.mark.parametrize("signature", [None, "first_token"])
def test_padding_reaches_no_gemm(bert, signature):
    """Their rows are the count of tokens, which data decides, or else one for each text."""
    graph = import_model(bert[0] / "model.safetensors", signature=signature).graph
    shapes = [node.inputs[0].shape for node in graph.nodes if isinstance(node.op, ops.MatMul)]
    rows = [str(count) for count, _ in shapes]
    assert [each for each in rows if not each.startswith("#")] == ["batch"] * 4 * bool(signature)
    assert len(rows) == 9


def test_shards_are_sized_for_rows_without_padding(bert):
    work = Workload.of(import_model(bert[0] / "model.safetensors").graph)
    (tokens,) = work.ceilings
    assert [work.sizes({"batch": 1, "length": n}).values[tokens] for n in (3, 500)] == [3, 500]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_id_out_of_range(bert, backend):
    loaded = plait.load(bert[0], backends=[backend])
    for name, wrong in ("input_ids", tiny.VOCABULARY), ("input_ids", -1), ("token_type_ids", 2):
        feeds = tiny.feeds_for(bert[1])
        feeds[name][1, 1] = wrong
        with pytest.raises(plait.InputError, match=r"_embeddings.*(range|bounds)"):
            loaded.run(feeds)
    assert_matches(loaded, bert[1])


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2},
        {"pin": {"Attention": "reference", "classifier": "reference"}},
        pytest.param({"workers": 1}, marks=pytest.mark.long),
        pytest.param({"executor": "parallel", "threads": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_options(bert, options):
    with plait.load(bert[0], strict=True, **options) as loaded:
        assert_matches(loaded, bert[1])
        placement = loaded.explain(tiny.feeds_for(bert[1])).placement
    pinned = {"classifier", "encoder.layer.0.attention", "encoder.layer.1.attention"}
    assert {n for n in placement if placement[n] != "cpu"} == (
        pinned if "pin" in options else set()
    )


@pytest.mark.long
def test_bf16(bert, monkeypatch):
    feeds = tiny.feeds_for(bert[1])
    with host_or_emulated(lambda host: host.dot("bfloat")) as target:
        monkeypatch.setattr(cpu, "chosen_target", lambda: replace(target, has_matrix_unit=False))
        found = plait.load(bert[0], precision="bf16", cache_dir=False)(**feeds)
    assert 1e-4 < relative_error(found, tiny.expected(bert[1], feeds)["logits"]) < 0.03


# A delegate may leave the counting of tokens to another backend.
@pytest.mark.parametrize(
    "family", ["bert", *(pytest.param(x, marks=pytest.mark.long) for x in ("mpnet", "modernbert"))]
)
@pytest.mark.parametrize("name", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.long)])
def test_delegates(tmp_path, name, family):
    model = saved(tmp_path, family)
    loaded = plait.load(tmp_path, backends=[name, "cpu"], strict=True)
    for length in 13, 5:
        assert_matches(loaded, model, length, rows=[0, 1, 3, 4])
    assert name in loaded.explain(tiny.feeds_for(model)).placement.values()


@pytest.mark.long
@pytest.mark.parametrize(("family", "head"), [("mpnet", "sequence"), ("modernbert", "none")])
def test_cuda(tmp_path, gpu, family, head):  # noqa: F811
    model = saved(tmp_path, family, head, num_hidden_layers=1 + (family == "modernbert"))
    loaded = plait.load(tmp_path, backends=["cuda", "cpu"], strict=True)
    assert_matches(loaded, model, 7, rows=[1, 3])
    feeds = {name: x[:1] for name, x in tiny.feeds_for(model, 2).items()}
    assert "cuda" in loaded.explain(feeds).placement.values()


def test_a_profile_gives_each_norms_packed_result(bert):
    folder, model = bert
    feeds, seen = tiny.feeds_for(model), {}
    profile = interpreted(folder).profile(feeds, on_tensor=seen.__setitem__)
    assert "reference" in str(profile)
    states = tiny.expected(model, feeds, "encoder")["last_hidden_state"]
    last = seen["encoder.layer.1.output.LayerNorm"]
    np.testing.assert_allclose(last, states[states.any(2)], atol=1e-4)
    assert len(seen) == 5


def test_a_pickle_keeps_the_signature(bert):
    copy = pickle.loads(pickle.dumps(interpreted(bert[0], signature="first_token")))
    assert_matches(copy, bert[1], signature="first_token")


def test_every_file_is_in_the_caches_key(tmp_path):
    def digest():
        return ModelSource.of(tmp_path, Options.of()).identity.digest

    saved(tmp_path, shard="20kB")
    digests = [digest(), digest()]
    pickled = pickle.dumps(interpreted(tmp_path))
    tiny.edit_config(tmp_path, hidden_act="relu")
    digests.append(digest())
    shard = max(tmp_path.glob("*.safetensors")).name
    tiny.edit_weights(tmp_path, lambda old: {name: -x for name, x in old.items()}, shard)
    assert digests[0] == digests[1]
    assert len({"", digest(), *digests}) == 4
    with pytest.raises(plait.ModelError, match="has changed since"):
        pickle.loads(pickled)


def test_a_change_misses_the_cache_and_a_copy_does_not(tmp_path):
    def is_new(folder, **options):
        return ModelSource.of(folder, Options.of(backends=["reference"], **options)).obtain().is_new

    saved(folder := tmp_path / "model")
    assert is_new(folder)
    assert not is_new(shutil.copytree(folder, tmp_path / "copy"))
    assert is_new(folder, signature="first_token")
    tiny.edit_config(folder, hidden_act="relu")
    assert is_new(folder)


def test_rays_parcel_carries_the_shards_and_the_configuration(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(put=bytes, get=bytes))
    model = saved(folder := tmp_path / "model", shard="20kB")
    parcel = plait.ray._Parcel.of(plait.ray._origin(folder, {"backends": ["reference"]}))
    shutil.rmtree(folder)
    assert_matches(parcel.load(), model)


def test_a_session_takes_only_onnx(bert):
    with pytest.raises(plait.UnsupportedError, match=r"is safetensors: use plait\.load"):
        plait.ort.InferenceSession(bert[0])


def command(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, words)))
    return stop.value.code, *capsys.readouterr()


@pytest.mark.parametrize("name", ["explain", "profile"])
def test_reports(bert, capsys, name):
    code, printed, error = command(capsys, name, bert[0], "--json", "--shape", "input_ids=2,9")
    assert code == 0, error
    assert "encoder.layer.1.attention" in str(json.loads(printed))


def test_compile(bert, capsys):
    code, _, error = command(capsys, "compile", bert[0])
    assert code == 0, error
    assert not ModelSource.of(bert[0], Options.of()).obtain().is_new


def test_the_manuals_example(tmp_path):
    saved(tmp_path, "distilbert", "sequence", vocab_size=2400, num_labels=2)
    example = re.sub('"hf://.*"', "folder, backends=['reference']", blocks("models.md")[0])
    assert run(example, folder=tmp_path)["logits"].shape == (1, 2)
