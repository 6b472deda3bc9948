"""The option `pin`."""

import numpy as np
import pytest

import plait
from tests.backends.fakes import Fake, install
from tests.models import assert_agree, model, noise, run_onnxruntime

GELU = "e = Erf(x / 1.4142135); y = x * (e + 1.0) * 0.5"
ATTENTION = "s = q @ Transpose(q, perm=[0, 2, 1]); p = Softmax(s * 0.25, axis=-1); y = p @ q"


def placed(source, feeds, **options):
    loaded = plait.load(source, strict=True, **options)
    assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))
    return loaded.explain(feeds).placement


@pytest.mark.parametrize(
    ("text", "tensors", "pinned", "op_type"),
    [
        (GELU, {"x": "float32[3, 5]"}, "e", "Erf"),
        (ATTENTION, {"q": "float32[2, 5, 16]"}, "p", "Softmax"),
        ("c = Conv(x, W); y = c * 2.0", {"x": "float32[1, 2, 4]", "W": noise(3, 2, 1)}, "y", "Mul"),
        ("t = Transpose(x); y = Exp(Transpose(t))", {"x": "float32[3, 5]"}, "t", None),
    ],
)
def test_a_pin_holds_where_a_fusion_would_have_swallowed_the_node(text, tensors, pinned, op_type):
    source = model(text, **tensors)
    feeds = {spec.name: noise(*spec.shape) for spec in plait.load(source).inputs}
    for word in filter(None, (pinned, op_type)):
        placement = placed(source, feeds, pin={word: "reference"})
        assert placement.pop(pinned) == "reference"
        assert set(placement.values()) == {"cpu"}


def test_a_name_beats_an_op_type():
    source = model("a = Exp(x); b = Exp(a); y = Sin(b)", x="float32[2]")
    placement = placed(source, {"x": noise(2)}, pin={"Exp": "reference", "b": "cpu"})
    assert placement == {"a": "reference", "b": "cpu", "y": "cpu"}


def test_nodes_with_one_pin_still_fuse():
    source = model(GELU, x="float32[3, 5]")
    pin = dict.fromkeys(("Div", "Erf", "Add", "Mul"), "reference")
    (cluster,) = plait.load(source, pin=pin).explain({"x": noise(3, 5)}).to_dict()["clusters"]
    assert [fusion["into"] for fusion in cluster["fusions"]] == ["Gelu"]


def loop():
    body = model(
        "y = Identity(go); t = Sin(s); y2 = t + s", i="int64[]", go="bool[]", s="float32[2]"
    )
    source = model("y3 = Loop(3, array(True), x)", x="float32[2]")
    body.graph.node[0].name = "again"
    source.graph.node[0].attribute.add(name="body", type="GRAPH").g.CopyFrom(body.graph)
    return source


@pytest.mark.parametrize(
    ("pin", "expected"),
    [
        ({}, {"y3": "cpu", "t": "cpu", "y2": "cpu"}),
        ({"Sin": "reference"}, {"y3": "host", "t": "reference", "y2": "cpu"}),
        ({"Loop": "reference"}, {"y3": "host", "t": "reference", "y2": "reference"}),
        ({"Loop": "reference", "t": "cpu"}, {"y3": "host", "t": "cpu", "y2": "reference"}),
    ],
)
def test_pins_reach_into_a_loop(pin, expected):
    loaded, x = plait.load(loop(), strict=True, pin=pin), noise(2)
    assert loaded.explain({"x": x}).placement == expected
    found = loaded(x)
    for _ in range(3):
        x = np.sin(x) + x
    assert_agree([found], [x])


@pytest.mark.parametrize(
    ("pin", "error", "message"),
    [
        ({"Expp": "cpu"}, plait.InputError, "no node or op type 'Expp'; the closest are 'Exp'"),
        ({"Exp": "gpu"}, plait.BackendError, "there is no backend 'gpu'"),
        ({"Exp": "idle"}, plait.UnsupportedError, "pinned to 'idle', which refuses it: not to its"),
        (["Exp"], plait.InputError, "pin must be a dict"),
    ],
)
def test_a_pin_that_cannot_hold_is_an_error(monkeypatch, pin, error, message):
    install(monkeypatch, Fake("idle", lambda node: False))
    with pytest.raises(error, match=message):
        plait.load(model("a = Exp(x); b = Exp(x); y = a + b", x="float32[2]"), pin=pin)


@pytest.mark.parametrize(
    ("pin", "expected"),
    [
        ({"a": "reference"}, ("reference", "cpu")),
        ({"a": "cpu", "b": "reference"}, ("cpu", "reference")),
        ({"Exp": "reference", "a": "cpu"}, ("cpu", "reference")),
    ],
)
def test_equal_nodes_keep_their_own_pins(pin, expected):
    loaded = plait.load(model("a = Exp(x); b = Exp(x); y = a + b", x="float32[2]"), pin=pin)
    placement = loaded.explain({"x": noise(2)}).placement
    assert (placement["a"], placement["b"]) == expected


def test_a_pin_on_a_node_that_is_folded_away_is_reported():
    source = model("y = x + Erf(W)", x="float32[2]", W=noise(2))
    with pytest.warns(UserWarning, match="the pin on 'Erf' has no effect"):
        plait.load(source, pin={"Erf": "reference"})
