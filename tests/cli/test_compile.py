"""`plait compile` and `plait cache`."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from plait import load
from plait.compiler import pipeline
from tests.models import model, noise

W = noise(8, 8)


@pytest.fixture(autouse=True)
def files(plait):
    onnx.save(model("y = x @ W", x="float32[1,8]", W=W), "model.onnx")
    np.save("x.npy", noise(5, 8))


def test_a_compiled_folder_serves_elsewhere_with_other_threads(plait, monkeypatch):
    assert "Compiled in" in plait("compile model.onnx --cache-dir built --shape x=9,8").err
    assert "Already compiled" in plait("compile model.onnx --cache-dir built").err
    assert not any(path.stat().st_mode & 0o022 for path in Path("built").rglob("*"))
    shutil.move("built", "image")
    monkeypatch.delattr(pipeline, "compile_module")
    plait("run model.onnx x.npy -o y.npz --cache-dir image --threads 7 --workers 1")
    plait("run model.onnx x.npy -o y.npz --cache-dir image --threads 7 --overwrite")
    np.testing.assert_allclose(np.load("y.npz")["y"], noise(5, 8) @ W, atol=1e-5)


@pytest.mark.parametrize(("flags", "axes"), [("0", 0), ("x=0 --batch-axes y=0", {"x": 0, "y": 0})])
def test_batch_axes_is_compiled_in(plait, monkeypatch, flags, axes):
    plait(f"compile model.onnx --batch-axes {flags}")
    monkeypatch.delattr(pipeline, "compile_module")
    assert load("model.onnx", batch_axes=axes)(noise(3, 8)).shape == (3, 8)


def test_refusals(plait):
    assert "expected --batch-axes 0" in plait.error("compile model.onnx --batch-axes first")
    assert "axis 1 must be 8" in plait.error("compile model.onnx --shape x=1,9")
    assert "cannot be cached" in plait.error("compile model.onnx --cache-dir x.npy")


def test_info_and_clear_see_only_plaits_own_files(plait):
    plait("compile model.onnx --cache-dir .")
    Path("programs/notes.txt").write_text("mine")
    info = json.loads(plait("cache info --cache-dir . --json").out)
    assert info["programs"] == 1 and info["bytes"] == sum(
        p.stat().st_size for p in Path().glob("*/*.plait")
    )
    assert "1 program," in plait("cache info --cache-dir .").out
    plait("cache clear --cache-dir .")
    assert "0 programs, 0 B of 10" in plait("cache info --cache-dir .").out
    assert Path("programs/notes.txt").exists() and Path("model.onnx").exists()
    assert "0 programs" in plait("cache info --cache-dir absent").out
