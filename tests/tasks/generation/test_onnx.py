"""ONNX decoders: onnxruntime-genai's against itself, and Optimum's form against PyTorch."""

import copy
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.helper import make_attribute

import plait
import plait.ort
from plait.tasks import Generator
from tests.tasks.generation.language_models import build_onnx, save_tiny, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = np.random.default_rng(0).integers(3, 400, 300).tolist()
PASTS = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]
PRESENTS = [name.replace("past_key_values", "present") for name in PASTS]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def session_logits(session, chunks):
    """As users of ONNX Runtime write it."""
    feeds, logits = dict.fromkeys(PASTS, np.zeros((1, 2, 0, 16), np.float32)), []
    for chunk in chunks:
        mask = np.ones((1, feeds[PASTS[0]].shape[2] + len(chunk)), np.int64)
        feeds |= {"input_ids": np.array([chunk]), "attention_mask": mask}
        found, *presents = session.run(["logits", *PRESENTS], feeds)
        feeds |= zip(PASTS, presents, strict=True)
        logits.append(found[0])
    return np.concatenate(logits)


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("llama", "int4"), long("llama", "fp32"), long("qwen2", "int4"), long("qwen3", "fp32")],
)
def test_the_builders_models(tmp_path, kind, precision):
    import onnxruntime_genai as genai

    model = save_tiny(tmp_path, kind, head_dim=16, tie_word_embeddings=True)
    folder = build_onnx(tmp_path, tmp_path / "built", precision)
    generator, path = Generator(folder, strict=True), str(folder / "model.onnx")
    chunks = [TOKENS[:-2], TOKENS[-2:-1], TOKENS[-1:]]
    expected = session_logits(onnxruntime.InferenceSession(path), chunks)
    exact = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    # An activation near a tie rounds either way, but that is little beside the weights' error.
    bound = 1e-5 if precision == "fp32" else distance(expected, exact) / 20
    assert distance(generator.logits(TOKENS), expected) < bound
    assert distance(session_logits(plait.ort.InferenceSession(path), chunks), expected) < bound

    assert generator.context_length == 600
    parameters = genai.GeneratorParams(peer := genai.Model(str(folder)))
    parameters.set_search_options(max_length=18)
    theirs = genai.Generator(peer, parameters)
    theirs.append_tokens(TOKENS[:10])
    while not theirs.is_done():
        theirs.generate_next_token()
    reply = theirs.get_sequence(0)[10:].tolist()
    assert reply and generator.generate(TOKENS[:10], max_tokens=8).tokens[: len(reply)] == reply


@pytest.mark.long
def test_longrope_is_kept_to_its_original_context(tmp_path):
    factors = {"short_factor": [1 + i / 10 for i in range(8)], "long_factor": [3.0] * 8}
    scaling = {"type": "longrope", **factors}
    save_tiny(tmp_path, "phi3", original_max_position_embeddings=64, rope_scaling=scaling)
    folder = build_onnx(tmp_path, tmp_path / "built", "fp32")
    expected = session_logits(onnxruntime.InferenceSession(folder / "model.onnx"), [TOKENS[:64]])
    generator = Generator(folder, strict=True)
    assert generator.context_length == 64
    assert distance(generator.logits(TOKENS[:64]), expected) < 1e-5


@pytest.mark.long
def test_a_malformed_attention_is_a_clear_error(tmp_path):
    save_tiny(tmp_path, "llama")
    path = build_onnx(tmp_path, tmp_path / "built", "fp32") / "model.onnx"
    whole = onnx.load(path)
    for name, value, message in [
        ("num_heads", None, "'num_heads' is missing"),
        ("kv_num_heads", "two", "expected an integer"),
        ("local_window_size", 0, "holds no position"),
        ("smooth_softmax", 1, "takes no smooth_softmax"),
    ]:
        model = copy.deepcopy(whole)
        node = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
        kept = [each for each in node.attribute if each.name != name]
        node.ClearField("attribute")
        node.attribute.extend(kept if value is None else [*kept, make_attribute(name, value)])
        onnx.save(model, path)
        with pytest.raises(plait.PlaitError, match=message):
            Generator(path)


class Decoder(torch.nn.Module):
    """With the inputs and outputs of Optimum's exports, and one oddity at most."""

    def __init__(self, oddity):
        super().__init__()
        torch.manual_seed(0)
        self.oddity, self.embed = oddity, torch.nn.Embedding(400, 64)
        self.qkv = torch.nn.ModuleList(torch.nn.Linear(64, 128) for _ in range(2))
        self.head = torch.nn.Linear(64, 400, bias=False)

    def forward(self, ids, mask, positions, *pasts):
        (batch, length), total, presents = ids.shape, mask.shape[1], []
        own, keys = torch.arange(total - length, total)[:, None], torch.arange(total)
        positions = own.T if self.oddity == "no position_ids" else positions
        pasts = [x.half().float() for x in pasts] if self.oddity == "rounded past" else pasts
        angles = positions[:, None, :, None] * 0.5 ** torch.arange(8.0)
        angles = torch.cat([angles, angles], -1)
        x = self.embed(ids)
        for layer, qkv in enumerate(self.qkv):
            x = x / x.abs().max() if self.oddity == "one scale" else x
            q, k, v = qkv(x).view(batch, length, 8, 16).transpose(1, 2).split([4, 2, 2], 1)
            q, k = (y * angles.cos() + y.roll(8, -1) * angles.sin() for y in (q, k))
            presents += (
                torch.cat(pair, 2) for pair in zip(pasts[2 * layer :], (k, v), strict=False)
            )
            k, v = (self.repeated(y) for y in presents[-2:])
            bias = torch.where(self.sees(layer, own, keys) & (mask[:, None, None] > 0), 0.0, -3e38)
            bias = bias + (keys - own) / 4 if self.oddity == "alibi" else bias
            y = (q @ k.transpose(2, 3) / 4 + bias).softmax(-1) @ v
            x = x + y.transpose(1, 2).reshape(batch, length, 64)
        return self.head(x), *presents

    def repeated(self, x):
        if self.oddity == "tiled heads":
            return x.repeat(1, 2, 1, 1)
        return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)

    def sees(self, layer, own, keys):
        if self.oddity == "chunks":
            return (keys <= own) & (keys // 64 == own // 64)
        return (keys <= own) & (keys > own - (20 if self.oddity == "window" and layer else 1000))

    def arguments(self, tokens, past=0):
        ids, pasts = torch.tensor([tokens]), [torch.zeros(1, 2, past, 16) for _ in PASTS]
        mask = torch.ones(1, past + len(tokens), dtype=torch.long)
        return ids, mask, torch.arange(len(tokens))[None], *pasts


def export(folder, oddity=None):
    model, names = Decoder(oddity), ["input_ids", "attention_mask", "position_ids"]
    axes = {name: {0: "batch", 1: "total" if "mask" in name else "length"} for name in names}
    torch.onnx.export(
        model,
        model.arguments(TOKENS[:3], 2),
        folder / "model.onnx",
        input_names=[*names, *PASTS],
        output_names=["logits", *PRESENTS],
        dynamic_axes=axes | {name: {0: "batch", 2: "past"} for name in PASTS},
        dynamo=False,
    )
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"vocab_size": 400, "n_positions": 600}))
    return model(*model.arguments(TOKENS))[0][0].detach().numpy()


@pytest.mark.parametrize("oddity", [long(None), "window", "no position_ids", "rounded past"])
def test_an_export_gets_a_paged_cache(tmp_path, oddity):
    expected, generator = export(tmp_path, oddity), Generator(tmp_path, strict=True)
    np.testing.assert_allclose(generator.logits(TOKENS), expected, atol=1e-4, rtol=0)
    streams = [generator.stream(TOKENS[:count], max_tokens=1) for count in (5, 290)]
    assert [next(x).tokens for x in streams] == [[expected[n].argmax()] for n in (4, 289)]


def test_only_a_call_changes_the_callers_cache(tmp_path):
    export(tmp_path)
    model = Generator(tmp_path)._model
    cache = np.zeros((1, *model.inputs[-1].shape[1:]), np.float32)
    feeds = dict.fromkeys(("tokens", "positions", "sequences", "slots", "wanted"), np.array([0]))
    feeds |= {"tables": np.array([[0]]), "cache": cache}
    for look in (model.profile, model.explain, model.warmup):
        look(feeds)
        assert not cache.any()
    assert model.run(feeds)["next_cache"] is cache and cache.any()


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"backends": ["onnxruntime"]},
        {"executor": "dataflow", "pin": {"Softmax": "reference"}},
        {"executor": "parallel", "pin": {"MatMul": "reference"}},
    ],
)
def test_the_cache_is_updated_by_any_mix_of_backends(tmp_path, options):
    expected = export(tmp_path, "window")
    np.testing.assert_allclose(Generator(tmp_path, **options).logits(TOKENS), expected, atol=1e-4)


@pytest.mark.long
def test_an_export_is_quantised_at_load(tmp_path):
    expected = export(tmp_path)
    eight, four = (
        distance(Generator(tmp_path, precision=each, strict=True).logits(TOKENS), expected)
        for each in ("int8", "int4")
    )
    assert 1e-3 < eight < 0.015 < four < 0.1


@pytest.mark.parametrize(
    ("oddity", "message"),
    [
        ("alibi", "adds a bias"),
        ("chunks", "neither causal nor a sliding window"),
        ("tiled heads", "something other than its KV cache"),
        ("one scale", "may depend on others in its batch"),
    ],
)
def test_what_paging_would_change_is_refused(tmp_path, oddity, message):
    export(tmp_path, oddity)
    with pytest.raises(plait.UnsupportedError, match=message):
        Generator(tmp_path)


def test_other_files_are_refused(tmp_path):
    export(tmp_path)
    model = onnx.load(tmp_path / "model.onnx")
    model.graph.output.pop()
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(plait.UnsupportedError, match=r"no 'present\.1\.value'"):
        Generator(tmp_path)
    (tmp_path / "config.json").write_text('{"vocab_size": 400, "n_positions": "many"}')
    with pytest.raises(plait.ModelError, match="malformed setting"):
        Generator(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(plait.ModelError, match=r"no genai_config\.json or config\.json"):
        Generator(tmp_path)
    with pytest.raises(plait.ModelError, match="is not a file"):
        Generator(tmp_path / "absent.onnx")
