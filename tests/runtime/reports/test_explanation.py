"""`Model.explain`."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import plait
from tests.backends.fakes import Fake, Remote, install
from tests.models import model, noise
from tests.ops.test_control_flow import BRANCH, YES, parse

LAYERS = model(
    "a = x @ V; r = Relu(a); s = Sin(r); y = s @ W",
    x="float32[n, 8]",
    V=noise(8, 16),
    W=noise(16, 48),
)
FEEDS = {"x": noise(10, 8)}


def explained(source=LAYERS, **options):
    return plait.load(source, pin={"Sin": "reference"}, **options).explain(FEEDS)


def test_clusters_have_their_nodes_arithmetic_and_reasons():
    first, second, third = explained().to_dict()["clusters"]
    assert (first["backend"], first["nodes"], first["after"]) == ("cpu", ["a", "r"], [])
    assert (second["backend"], second["after"], third["after"]) == ("reference", ["1"], ["2"])
    assert second["reasons"] == [{"reason": "pinned", "nodes": ["s"]}]
    flops = [(2 * 8 + 1) * 10 * 16, 10 * 16, 2 * 10 * 16 * 48]
    assert [each["flops"] for each in (first, second, third)] == flops
    assert third["share"] == pytest.approx(flops[2] / sum(flops))
    assert [sorted(each["op_types"]) for each in first["fusions"]] == [["MatMul", "Relu"]]


def test_the_arena_holds_the_two_tensors_between_the_clusters():
    assert explained().to_dict()["arena_bytes"] == 2 * 10 * 16 * 4


def test_transfers_are_listed_with_their_sizes(monkeypatch):
    install(monkeypatch, Fake("far", device=Remote()))
    explanation = plait.load(LAYERS, pin={"s": "far"}).explain(FEEDS)
    moves = [(t["from"], t["to"], t["bytes"]) for t in explanation.to_dict()["transfers"]]
    assert moves == [("host", "remote", 640), ("remote", "host", 640)]
    assert "a result of node 's' (Sin)" in str(explanation)


def test_a_branch_that_was_not_taken_is_shown_with_no_runs():
    source = parse(BRANCH)
    names = [each.name for each in source.graph.input]
    feeds = dict(zip(names, (YES, noise(3, 40), noise(40, 40)), strict=True))
    clusters = plait.load(source, backends=["reference"]).explain(feeds).to_dict()["clusters"]
    runs = {each["name"]: (each["backend"], each["runs"]) for each in clusters}
    assert [runs[name] for name in ("2", "2.1.1", "2.2.1")] == [
        ("host", 1),
        ("reference", 1),
        ("reference", 0),
    ]


def test_it_saves_by_the_suffix(tmp_path):
    explanation = explained()
    for name in ("plan.json", "plan.TXT"):
        explanation.save(tmp_path / name)
    assert json.loads((tmp_path / "plan.json").read_text()) == explanation.to_dict()
    assert (tmp_path / "plan.TXT").read_text() == f"{explanation}\n"
    with pytest.raises(plait.InputError, match=r"must end in \.json"):
        explanation.save(tmp_path / "plan.png")
    with pytest.raises(plait.InputError, match="cannot write"):
        explanation.save(tmp_path / "missing/plan.dot")


def named(name):
    source = model("s = Sin(x); y = Neg(s)", x="float32[n, 8]")
    source.graph.node[0].name = name
    return explained(source)


def test_a_name_cannot_act_on_the_terminal():
    assert r"a\x1b[2J\n" in str(named("a\x1b[2J\n"))


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_names_as_they_are(tmp_path):
    name = '"]; <b>&amp; \\N é\\'
    named(name).save(tmp_path / "plan.dot")
    drawing = subprocess.run(
        ["dot", "-Tsvg", tmp_path / "plan.dot"], capture_output=True, check=True
    )
    root = ElementTree.fromstring(drawing.stdout)
    assert name in [each.text for each in root.findall(".//{*}text")]
    assert {"1", "2", "1->2"} < {each.text for each in root.findall(".//{*}title")}
