"""Exported programs and .pt2 files: their interface, their state, and the ways in."""

import io
import pickle
import subprocess
import sys
import zipfile
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.export import Dim

import plait
import plait.ort
from plait.frontends import import_model
from plait.loading import hub
from tests.frontends.torch.programs import assert_agrees, exported, module_of, saved

X = torch.linspace(-1, 1, 12).reshape(4, 3)
Pair = namedtuple("Pair", "left right")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


@dataclass
class Scores:
    logits: torch.Tensor
    missing: None
    hidden: tuple


torch.export.register_dataclass(Scores, serialized_type_name="tests.Scores")


def layer():
    def forward(self, x):
        hidden = self.linear(x)
        return Scores(hidden.relu(), None, (hidden.cos(),))

    return module_of(forward, linear=torch.nn.Linear(3, 2))


def counter():
    def forward(self, x):
        self.total.add_(x.sum(0))
        return x + self.total

    return module_of(forward, total=torch.ones(3))


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    return saved(
        exported(layer(), X, sizes=({0: Dim("batch")},)), tmp_path_factory.mktemp("program")
    ).read_bytes()


def shapes(specs):
    return {spec.name: spec.shape for spec in specs}


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["program", "file"])
def test_nested_inputs_and_outputs_are_flattened_and_constants_drop_out(form, tmp_path):
    def forward(self, x, extra, factor, *rest, pair):
        return {"sum": x * factor + extra["a"][1], "more": (rest[0] + pair.right, None, 7)}

    arguments, pair = (X, {"a": [X + 1, X + 2]}, 3, X + 3), Pair(X + 4, X + 5)
    program = exported(module_of(forward), *arguments, kwargs={"pair": pair})
    model = plait.load(program if form == "program" else saved(program, tmp_path))
    names = ["x", "extra.a.0", "extra.a.1", "rest_0", "pair.left", "pair.right"]
    assert [spec.name for spec in model.inputs] == names
    results = model.run({name: X + number for number, name in enumerate(names)})
    assert list(results) == ["sum", "more.0", "more.2"]
    np.testing.assert_allclose(results["sum"], X * 4 + 2, atol=1e-6)
    np.testing.assert_allclose(results["more.0"], X * 2 + 8, atol=1e-6)
    assert results["more.2"] == 7


@pytest.mark.parametrize("form", ["program", "strict", "file"])
def test_derived_sizes_and_ranges_are_checked(form, tmp_path):
    def forward(self, double, x, longer):
        return double.reshape(-1, 2).sum(1) + x + longer[1:]

    n, module = Dim("n", min=3, max=9), module_of(forward)
    sizes = {0: 2 * n}, {0: n}, {0: n + 1}
    program = exported(module, *map(torch.rand, (8, 4, 5)), sizes=sizes, strict=form == "strict")
    model = plait.load(saved(program, tmp_path) if form == "file" else program)
    if form == "program":
        assert shapes(model.inputs) == {"double": ("2*n",), "x": ("n",), "longer": ("n + 1",)}
        assert shapes(model.outputs) == {"output": ("n",)}
    for count in (3, 9):
        assert_agrees(model, module, *map(torch.rand, (2 * count, count, count + 1)))
    for lengths, complaint in {
        (9, 4, 5): "must be 8, not 9",
        (8, 4, 4): "must be 5, not 4",
        (4, 2, 3): "at least 3, not 2",
        (20, 10, 11): "10 is more than its maximum, 9",
    }.items():
        with pytest.raises(plait.InputError, match=complaint):
            model(*map(torch.rand, lengths))


def test_a_size_that_no_input_shows_by_itself(tmp_path):
    module = module_of(lambda self, x: x[1:].reshape(-1, 2).sum(1))
    model = plait.load(
        saved(exported(module, torch.rand(9), sizes=({0: 2 * Dim("n") + 1},)), tmp_path)
    )
    assert_agrees(model, module, torch.rand(13))
    with pytest.raises(plait.InputError, match="must be 11, not 12"):
        model(torch.rand(12))


@pytest.mark.parametrize("strict", [False, True])
def test_what_tracing_assumed_of_a_size_is_checked(strict, tmp_path):
    module = module_of(lambda self, d: d["x"] + 1 if d["x"].shape[0] % 3 == 1 else -d["x"])
    program = exported(module, {"x": X}, sizes=({"x": {0: Dim.AUTO}},), strict=strict)
    model = plait.load(saved(program, tmp_path))
    assert shapes(model.inputs) == {"d.x": ("d.x[0]", 3)}
    assert_agrees(model, module, {"x": torch.rand(7, 3)})
    with pytest.raises(plait.InputError, match=r"exported for .*% 3"):
        model(torch.rand(6, 3))


def test_an_integer_that_varies_is_an_input():
    module = module_of(lambda self, x, count: x.repeat(count, 1) + count)
    model = plait.load(exported(module, X, 3, sizes=(None, Dim.DYNAMIC)))
    assert_agrees(model, module, X, 5)


def test_a_changed_buffer_is_state_and_the_module_keeps_its_own():
    module, twin = counter(), counter()
    model = plait.load(exported(module, X))
    assert model.stateful
    for _ in range(2):
        assert_agrees(model, twin, X)
    assert module.total.tolist() == [1, 1, 1]
    assert_agrees(pickle.loads(pickle.dumps(model)), twin, X)
    model.reset()
    assert_agrees(model, module, X)


def test_a_changed_input_is_refused():
    with pytest.raises(plait.UnsupportedError, match="changes its input 'x' in place"):
        plait.load(exported(module_of(lambda self, x: x.add_(1) * 2), X.clone()))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_later_changes_to_the_weights_are_seen_only_by_later_loads(backend):
    module = module_of(lambda self, x: x + self.shift, shift=torch.ones(100))
    program, x = exported(module, torch.zeros(100)), np.zeros(100, np.float32)
    text = str(program)
    model = plait.load(program, backends=[backend])
    assert str(program) == text
    module.shift.add_(1)
    assert model(x)[0] == pickle.loads(pickle.dumps(model))(x)[0] == 1
    assert plait.load(program, backends=[backend])(x)[0] == 2


def test_all_unknown_operators_are_listed():
    @torch.library.custom_op("plait_programs::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    mystery.register_fake(torch.empty_like)

    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: torch.linalg.det(x) + x, lambda x: -x, (x,))
        return mystery(mystery(y))

    with pytest.raises(plait.UnsupportedError) as caught:
        plait.load(exported(module_of(forward), X[:3]))
    for part in ("mystery: node 'mystery' and 1 more", "det", 'backend="plait"'):
        assert part in str(caught.value)


def test_inner_tensors_and_pins():
    module = layer()
    program, seen = exported(module, X), {}
    model = plait.load(program, pin={"cos": "reference"})
    assert model.explain({"x": X}).placement == {"linear": "cpu", "relu": "cpu", "cos": "reference"}
    model.profile({"x": X}, on_tensor=seen.__setitem__)
    assert list(seen) == ["linear", "logits", "hidden.0"]
    np.testing.assert_allclose(seen["linear"], module.linear(X).detach(), atol=1e-6)
    assert [node.writes for node in import_model(program, ["linear"]).wiring] == [("linear",)]
    with pytest.raises(plait.ModelError, match="nothing defines the output 'linea'"):
        import_model(program, ["linea"])


def test_a_program_runs_in_workers():
    module = module_of(lambda self, x: self.linear(x), linear=torch.nn.Linear(3, 2))
    with plait.load(exported(module, X), workers=1) as model:
        assert_agrees(model, module, X)


@pytest.mark.long
def test_a_file_needs_none_of_its_classes_and_from_the_cache_no_torch(tmp_path, content):
    (path := tmp_path / "model.pt2").write_bytes(content)
    code = (
        "import sys, plait; model = plait.load(sys.argv[1], cache_dir=sys.argv[2]);"
        "print(list(model.run({'x': [[1., 2, 3]]})), 'torch' in sys.modules)"
    )
    assert python(code, path, tmp_path) == "['logits', 'hidden.0'] True\n"
    assert python(code, path, tmp_path) == "['logits', 'hidden.0'] False\n"


def load_file(folder, content):
    (path := folder / "model.pt2").write_bytes(content)
    return plait.load(path)


def test_without_torch_the_error_says_how_to_get_it(monkeypatch, tmp_path, content):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(plait.UnsupportedError, match=r"pip install torch"):
        load_file(tmp_path, content)


def with_entry(content, ending, change):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            new.writestr(name, (change if name.endswith(ending) else bytes)(old.read(name)))
    return buffer.getvalue()


def test_damage_is_a_model_error(tmp_path, content):
    with zipfile.ZipFile(io.BytesIO(content)) as file:
        weights = file.read(next(name for name in file.namelist() if name.endswith("weight_0")))
    torch.save(X, checkpoint := io.BytesIO())
    for damaged, complaint in [
        (b"", "damaged"),
        (content[:300], "damaged"),
        (content.replace(weights, weights[::-1]), "CRC"),
        (with_entry(content, "models/model.json", lambda text: text[:99]), "damaged"),
        (with_entry(content, "weight_0", lambda data: data[:4]), "damaged"),
        (checkpoint.getvalue(), "torch.export.save"),
    ]:
        with pytest.raises(plait.ModelError, match=complaint):
            load_file(tmp_path, damaged)
    with pytest.raises(plait.ModelError, match=r"cannot read .*absent"):
        plait.load(tmp_path / "absent.pt2")


def test_pickles_are_not_read(tmp_path, content):
    load_file(tmp_path, with_entry(content, "sample_inputs/model.pt", lambda _: b"no pickle"))
    pickled = with_entry(
        content,
        "weights_config.json",
        lambda text: text.replace(b'pickle": false', b'pickle": true'),
    )
    with pytest.raises(plait.UnsupportedError, match=r"'linear\.weight' as a pickle"):
        load_file(tmp_path, pickled)
    unflagged = b'{"config": {"thing": {"path_name": "opaque_obj_0", "use_pickle": false}}}'
    with pytest.raises(plait.UnsupportedError, match="'thing' as a pickle"):
        load_file(tmp_path, with_entry(content, "constants_config.json", lambda _: unflagged))


def test_a_file_is_read_as_a_program_only_when_it_is_named_as_one(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(plait.ModelError, match="ONNX"):
        plait.load(tmp_path / "model.onnx")
    load_file(tmp_path, content)  # Its being in the cache changes nothing.
    for load in (plait.load, plait.ort.InferenceSession):
        with pytest.raises(plait.ModelError, match=r"only as a path that ends in \.pt2"):
            load(content)
    files = ("model.pt2",)
    assert hub._model_file(hub.parse_address("hf://org/repo/model.pt2"), files) == "model.pt2"
    with pytest.raises(plait.ModelError, match=r"name one .*\n  hf://org/repo/model.pt2"):
        hub._model_file(hub.parse_address("hf://org/repo"), files)


def test_results_that_are_inputs_state_or_each_other_belong_to_the_caller():
    def forward(self, x):
        self.total.add_(1)
        return {"x": x, "add": (y := x.cos()), "again": y, "total": self.total}

    model, x = plait.load(exported(module_of(forward, total=torch.zeros(3)), X)), X.numpy().copy()
    for count in (1, 2):
        results = model.run({"x": x})
        for name, expected in {"x": X, "add": X.cos(), "again": X.cos(), "total": count}.items():
            np.testing.assert_allclose(results[name], expected, atol=1e-6)
            results[name][...] = 9


def test_a_changed_buffer_that_shares_memory_is_refused():
    def forward(self, x):
        self.total.add_(1)
        return x + self.part

    module = module_of(
        forward, total=(total := torch.zeros(3)), part=torch.from_numpy(total.numpy())
    )
    with pytest.raises(plait.UnsupportedError, match="'total', which shares memory with 'part'"):
        plait.load(exported(module, X))
