"""Each in a process of its own, since `install` lasts."""

import subprocess
import sys

import pytest

from tests.tflite_models import unary

INSTALLED = """
import importlib.metadata, importlib.util, multiprocessing, subprocess, sys
from pathlib import Path

def engine():
    from ai_edge_litert.interpreter import Interpreter
    return Interpreter.__module__

if __name__ == "__main__":
    {before}
    import numpy as np
    import plait.litert
    from plait.tools.bench import litert

    def check_stand_ins():
        import ai_edge_litert.interpreter
        import tflite_runtime.interpreter as tflite
        from tflite_runtime import interpreter
        assert ai_edge_litert.interpreter is tflite is interpreter is plait.litert.interpreter
        assert importlib.util.find_spec("tflite_runtime")
        assert importlib.metadata.version("tflite-runtime") == "2.14.0"

    plait.litert.install()
    plait.litert.install()
    check_stand_ins()
    from ai_edge_litert import compiled_model, schema_py_generated
    assert schema_py_generated.TensorType.INT8 == 9 and compiled_model.CompiledModel

    call = litert.prepare(Path(sys.argv[1]), dict(x=np.ones((1, 4), "f")), 1, None, True)
    assert (call()["y"] == -1).all() and "llvmlite" not in sys.modules
    check_stand_ins()
    import ai_edge_litert.metrics_portable
    assert ai_edge_litert.metrics_portable.TFLiteMetrics and not hasattr(ai_edge_litert, "absent")
    {after}
"""
CHILDREN = """
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(engine) == "plait.litert.interpreter"
    child = "from tflite_runtime.interpreter import Interpreter as x; print(x.__module__)"
    assert subprocess.check_output([sys.executable, "-c", child]).startswith(b"plait")
    child = "from plait.support.real_litert import LITERT; print(LITERT.load('interpreter'))"
    assert b"'ai_edge_litert.interpreter'" in subprocess.check_output([sys.executable, "-c", child])
"""


@pytest.mark.parametrize(
    ("before", "after"), [("", CHILDREN), ("assert not engine().startswith('plait')", "")]
)
def test_both_names_give_plait_which_still_reaches_the_real_one(before, after, tmp_path):
    (model := tmp_path / "model.tflite").write_bytes(unary(main="NEG"))
    (script := tmp_path / "script.py").write_text(INSTALLED.format(before=before, after=after))
    subprocess.run([sys.executable, script, model], check=True)
