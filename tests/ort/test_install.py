"""Each in a process of its own, since `install` lasts."""

import subprocess
import sys

import onnx
import pytest

from tests.models import model

INSTALLED = """
import importlib.util, sys
from pathlib import Path
import numpy as np
import plait.ort
from plait.support import real_onnxruntime
from plait.tools.bench import engines

{before}
plait.ort.install()
plait.ort.install()

def check_stand_in():
    import onnxruntime
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    assert onnxruntime is plait.ort and InferenceSession is plait.ort.InferenceSession
    assert InvalidArgument is plait.InputError and importlib.util.find_spec("onnxruntime")

check_stand_in()
assert "onnx" not in sys.modules and "llvmlite" not in sys.modules
real = real_onnxruntime.load()
assert real is real_onnxruntime.load()
assert real.InferenceSession.__module__.startswith("onnxruntime")
assert "onnxruntime" in engines.installed_peers()
options = plait.support.options.Options()
job = engines.Job(Path(sys.argv[1]), dict(x=np.ones(1, "f")), dict(), options)
assert engines.start("onnxruntime", job).outputs()["y"] == -1
assert "llvmlite" not in sys.modules
check_stand_in()
"""
ALONE = """
import sys
import plait.ort
from plait.support import real_onnxruntime
sys.path.clear()
plait.ort.install()
import onnxruntime
assert onnxruntime is plait.ort and not real_onnxruntime.is_installed()
try:
    real_onnxruntime.load()
except ModuleNotFoundError:
    assert sys.modules["onnxruntime"] is plait.ort
else:
    raise AssertionError("the stand-in passed for the real package")
"""


@pytest.mark.parametrize("before", ["", "import onnxruntime"])
def test_plait_still_reaches_the_real_package(before, tmp_path):
    onnx.save(model("y = Neg(x)", x="float32[1]"), path := tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-c", INSTALLED.format(before=before), path], check=True)


def test_the_real_package_need_not_be_there():
    subprocess.run([sys.executable, "-c", ALONE], check=True)
