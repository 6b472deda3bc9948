"""Libraries that call ONNX Runtime give the same results on `plait.ort`, unmodified."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from plait.tools.bench.agreement import relative_error
from tests.libraries.face_models import save_face_models

pytestmark = pytest.mark.long

PROJECT = Path(__file__).parents[2]
LIBRARIES = PROJECT / "build" / "libraries"
TOLERANCE = 1e-4


@pytest.fixture
def agreed(tmp_path, cache):
    """The results of one of `uses.py`, once both engines have given them."""
    assert LIBRARIES.is_dir(), "run `make build/libraries/.installed` first"
    path = os.pathsep.join(filter(None, [str(LIBRARIES), os.environ.get("PYTHONPATH")]))

    def run(engine, use):
        command = [sys.executable, "-m", "tests.libraries.uses", engine, use, tmp_path]
        subprocess.run(command, cwd=PROJECT, env=os.environ | {"PYTHONPATH": path}, check=True)
        has_compiled = any(file.kind == "programs" for file in cache.files())
        assert has_compiled == (engine == "plait")
        return dict(np.load(tmp_path / f"{engine}.npz"))

    def compare(use):
        expected, found = run("onnxruntime", use), run("plait", use)
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            assert array.size and found[name].dtype == array.dtype, name
            if array.dtype.kind == "f":
                assert relative_error(found[name], array) < TOLERANCE, name
            else:
                np.testing.assert_array_equal(found[name], array, name)
        return found

    return compare


def test_optimum_classifies(agreed):
    assert list(agreed("optimum_classifier")["labels"][[0, 2]]) == ["POSITIVE", "NEGATIVE"]


def test_optimum_generates_with_a_kv_cache(agreed):
    found = agreed("optimum_distilgpt2")
    assert len(found["logits"]) == 12
    np.testing.assert_array_equal(found["bound tokens"], found["tokens"])


def test_optimum_translates_with_beams(agreed):
    assert agreed("optimum_t5")["texts"][0].startswith("Der Zug zur Küste")


def test_optimum_transcribes(agreed):
    assert "the train to the coast" in agreed("optimum_whisper")["texts"][0].lower()


@pytest.mark.parametrize("use", ["sentence_transformers", "fastembed", "fastembed_in_children"])
def test_embeddings(agreed, use):
    assert agreed(use)["embeddings"].shape == (4, 384)


def test_piper_speaks(agreed):
    assert len(agreed("piper")["audio"]) > 2 * 22050


def test_insightface_finds_the_same_faces(agreed, tmp_path):
    save_face_models(tmp_path)
    assert agreed("insightface")["embedding, dynamic"].shape == (3, 128)
