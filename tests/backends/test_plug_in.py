"""The backend in the manual, installed as another package would install it."""

import sys
import tomllib

import pytest

import plait
from tests import manual
from tests.models import assert_agree, model, noise, run_onnxruntime


@pytest.fixture
def package(tmp_path, monkeypatch):
    blocks = {kind: manual.blocks("backends.md", kind)[0] for kind in ("python", "toml")}
    ((group, points),) = tomllib.loads(blocks["toml"])["project"]["entry-points"].items()
    points |= {"broken": "blas_backend:Missing", "stranger": "builtins:repr"}
    (tmp_path / "blas_backend.py").write_text(blocks["python"])
    (info := tmp_path / "blas_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: blas-backend\nVersion: 1\n")
    lines = (f"{name} = {target}\n" for name, target in points.items())
    (info / "entry_points.txt").write_text(f"[{group}]\n{''.join(lines)}")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("blas_backend", None)


def test_the_manuals_backend_runs_its_share(package):
    text = "a = x @ V; b = a @ W; t = Tanh(b + a); y = t @ W"
    source = model(text, x="float32[n, 64]", V=noise(64, 64) / 8, W=noise(64, 64, seed=1) / 8)
    loaded, feeds = plait.load(source, backends=["blas", "cpu"], strict=True), {"x": noise(5, 64)}
    assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))
    explanation = loaded.explain(feeds)
    assert [explanation.placement[name] for name in "abty"] == ["blas", "blas", "cpu", "blas"]
    assert "blas: it runs only matrix products" in str(explanation)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("broken", "cannot start"), ("stranger", "not a Backend"), ("bals", "choose from.*'blas'")],
)
def test_a_name_that_gives_no_backend_is_an_error(package, name, complaint):
    with pytest.raises(plait.BackendError, match=complaint):
        plait.load(model("y = Neg(x)", x="float32[1]"), backends=[name])
