"""openWakeWord, unmodified, hears the same on `plait.litert` as on LiteRT."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.real_models.test_packages import spoken

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is needed to make speech"),
]

# The last release with its models in the package. Their licence is not Plait's, so pip fetches it.
PACKAGE = "openwakeword==0.5.1"
PROGRAM = """
import json, sys, warnings
import numpy as np
engine, folder = sys.argv[1:]
sys.path.append(folder)
if engine == "plait":
    import plait.litert
    plait.litert.install()
    warnings.filterwarnings("error", ".*reference backend")
else:
    # LiteRT under its former name, whose last release does not run on NumPy 2.
    import ai_edge_litert.interpreter
    sys.modules["tflite_runtime"] = ai_edge_litert
    sys.modules["tflite_runtime.interpreter"] = ai_edge_litert.interpreter
import openwakeword

np.random.seed(0)  # It starts from the features of noise.
model = openwakeword.Model(["alexa", "hey_mycroft"], inference_framework="tflite")
assert type(model.preprocessor.melspec_model).__module__.startswith(engine)
frames = model.predict_clip(np.load(folder + "/speech.npy"))
print(json.dumps({word: [float(each[word]) for each in frames] for word in frames[0]}))
"""


def test_openwakeword_gives_the_same_scores(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", tmp_path, PACKAGE], check=True)
    speech = [spoken(words, tmp_path / "speech.wav") for words in ("Good morning.", "Alexa")]
    np.save(tmp_path / "speech.npy", (np.concatenate(speech) * 2**15).astype(np.int16))
    found, expected = (
        json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, engine, tmp_path]))
        for engine in ("plait", "ai_edge_litert")
    )
    assert max(found["alexa"]) > 0.5 > max(found["hey_mycroft"])
    for word, scores in expected.items():
        np.testing.assert_allclose(found[word], scores, atol=1e-4)
