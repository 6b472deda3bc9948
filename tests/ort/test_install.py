"""Each in a process of its own, since `install` lasts."""

import subprocess
import sys

import onnx
import pytest

from tests.models import model, noise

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
from importlib import metadata
import plait.ort
from plait.support import real_onnxruntime
sys.path[:] = [entry for entry in sys.path if "-packages" not in entry]
sys.meta_path.append(type("OldFinder", (), dict(find_module=lambda *_: None))())
plait.ort.install()
import onnxruntime
assert onnxruntime is plait.ort and not real_onnxruntime.is_installed()
assert metadata.version("onnxruntime") == onnxruntime.__version__
assert not hasattr(onnxruntime, "quantization")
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


TOOLS = """
import sys
import numpy as np
{before}
import onnxruntime
from onnxruntime import quantization
from onnxruntime.capi import _pybind_state
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.quant_utils import optimize_model
from pathlib import Path

assert _pybind_state.get_available_providers() == onnxruntime.get_available_providers()
assert list(Path(onnxruntime.__path__[0], "capi").glob("*onnxruntime_providers_shared*"))
source, folder = map(Path, sys.argv[1:])

class Reader(quantization.CalibrationDataReader):
    rows = iter(np.arange(-64, 64, dtype="f").reshape(2, 1, 64))

    def get_next(self):
        return next((dict(x=row) for row in self.rows), None)

quantization.quantize_static(source, folder / "static.onnx", Reader())
quantization.quantize_dynamic(source, folder / "dynamic.onnx")
optimize_model(source, folder / "optimised.onnx")
import onnx
blocks = MatMulBnb4Quantizer(onnx.load(source), 1, 16)
blocks.process()
onnx.save(blocks.model.model, folder / "blocks.onnx")
"""
INSTALL = "import plait.ort; plait.ort.install()"


def test_the_real_package_s_tools_write_the_same_files(tmp_path, cache):
    """The weights are whole numbers, so that calibration finds the same ranges on both."""
    source = model("y = Identity(x @ W)", x="float32[1, 64]", W=(4 * noise(64, 8)).round())
    source.ir_version, files = 10, []
    onnx.save(source, path := tmp_path / "model.onnx")
    for before in ("", INSTALL):
        (folder := tmp_path / str(len(files))).mkdir()
        subprocess.run(
            [sys.executable, "-c", TOOLS.format(before=before), path, folder], check=True
        )
        files.append({file.name: file.read_bytes() for file in folder.iterdir()})
        assert bool(list(cache.files())) == bool(before)
    assert len(files[0]) == 4 and files[0] == files[1]


@pytest.mark.long
def test_a_tool_that_was_imported_earlier_stays_the_same():
    program = f"""
from onnxruntime.quantization import QuantType
{INSTALL}
import onnxruntime.quantization
from onnxruntime.transformers.io_binding_helper import InferenceSession
assert onnxruntime.quantization.QuantType is QuantType
assert InferenceSession is plait.ort.InferenceSession
"""
    subprocess.run([sys.executable, "-c", program], check=True)


PARENT = """
import multiprocessing, subprocess, sys

def check():
    from plait.support import real_onnxruntime
    assert real_onnxruntime.load().__name__ == "onnxruntime"
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    assert InferenceSession.__module__ == "plait.ort.session"

def name_in_child(prelude=""):
    program = prelude + "import onnxruntime; print(onnxruntime.__name__, end='')"
    return subprocess.check_output([sys.executable, "-c", program], text=True)

if __name__ == "__main__":
    first = sys.path[0]
    import plait.ort
    plait.ort.install()
    assert sys.path[0] == first
    assert name_in_child() == "plait.ort"
    assert name_in_child("import sys; sys.modules['plait'] = None; ") == "onnxruntime"
    for method in {"spawn", "forkserver"}.intersection(multiprocessing.get_all_start_methods()):
        child = multiprocessing.get_context(method).Process(target=check)
        child.start()
        child.join()
        assert child.exitcode == 0
"""


def test_children_use_plait_if_they_have_it(tmp_path):
    (script := tmp_path / "parent.py").write_text(PARENT)
    subprocess.run([sys.executable, script], check=True)
