import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest

from plait.tasks.batch_job import writers
from tests.models import model, noise, run_onnxruntime

X = noise(5, 3, 2)
MASK = np.array([[1, 1, 1], [1, 0, 0], [0, 1, 1], [0, 0, 0], [1, 0, 1]])
RUN = "run model.onnx x.npy -o out.parquet"


def save_model(text, **inputs):
    onnx.save(model(text, x="float32[batch, n, 2]", **inputs), "model.onnx")


def result():
    return pq.read_table("out.parquet").to_pydict()


@pytest.fixture(autouse=True)
def files(plait):
    save_model("y = Neg(x)")
    np.save("x.npy", X)


def test_the_batch_is_not_split(plait, monkeypatch):
    monkeypatch.setattr(writers, "GROUP_BYTES", 2000)
    save_model("y = Softmax(x, axis=0)\ny2 = ReduceSum(x, [1, 2], keepdims=0)")
    x = noise(3000, 3, 2)
    np.save("x.npy", x)
    plait(RUN)
    assert pq.read_metadata("out.parquet").num_row_groups > 1
    assert result()["row"] == list(range(3000))
    for name, expected in zip(("y", "y2"), run_onnxruntime("model.onnx", {"x": x}), strict=True):
        np.testing.assert_allclose(result()[name], expected, rtol=1e-4, atol=1e-6)


def test_no_rows(plait):
    np.save("x.npy", X[:0])
    plait(RUN)
    assert result() == {"row": [], "y": []}


def test_one_unnamed_array_in_an_archive(plait):
    np.savez("x.npz", X.astype(">f8"))
    plait("run model.onnx x.npz -o out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["y"], -X)


def test_bfloat16_outputs_are_floats(plait):
    save_model(f"y = Cast(x, to={onnx.TensorProto.BFLOAT16})")
    np.save("x.npy", np.float32([[[2, 3], [4, -3]]]))
    plait(f"{RUN} --pool mean --normalize")
    assert result()["y"] == [[1, 0]]


def test_pooling_and_trimming_follow_the_mask(plait):
    save_model("y = Identity(x)", attention_mask="int64[batch, n]")
    np.savez("x.npz", x=np.where(MASK[..., None], X, np.nan), attention_mask=MASK)
    kept = [row[mask == 1] for row, mask in zip(X, MASK, strict=True)]
    run = "run model.onnx x.npz -o out.parquet --overwrite"
    plait(run)
    assert result()["y"] == [row.tolist() for row in kept]
    plait(f"{run} --pool cls")
    assert result()["y"] == [row[0].tolist() if len(row) else [0, 0] for row in kept]
    plait(f"{run} --pool mean --normalize")
    expected = [r.sum(0) / np.linalg.norm(r.sum(0)) if len(r) else [0, 0] for r in kept]
    np.testing.assert_allclose(result()["y"], expected, atol=1e-6)


def test_pooling_without_a_mask(plait):
    plait(f"{RUN} --pool mean")
    np.testing.assert_allclose(result()["y"], -X.mean(1), atol=1e-6)


def test_outputs_without_common_rows_need_npz(plait):
    save_model("y = Neg(x)\ny2 = ReduceMax(x, keepdims=0)")
    assert "write a .npz file" in plait.error(RUN)
    plait("run model.onnx x.npy -o out.npz")
    assert np.load("out.npz")["y2"] == X.max()


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("bad.npy", lambda p: np.save(p, np.array([{}])), "holds Python objects"),
        ("bad.npz", lambda p: np.savez(p, x=np.array([{}])), "holds Python objects"),
        ("bad.npz", lambda p: np.savez(p, z=X), "found the arrays ['z']; the model takes ['x']"),
        ("bad.npy", lambda p: np.save(p, X[0]), "of rank 3"),
        ("bad.npy", lambda p: p.write_bytes(Path("x.npy").read_bytes()[:-4]), "truncated"),
        ("bad.npz", lambda p: p.write_bytes(b"PK\3\4"), "truncated"),
        ("bad.npy", lambda p: p.write_text("1,2,3"), "not a .npy or .npz file"),
        ("bad.npy", lambda p: None, "No such file"),
        ("bad.xls", Path.touch, "expected images, or a .txt, .csv"),
    ],
)
def test_bad_inputs(plait, name, save, message):
    save(Path(name))
    assert message in plait.error(f"run model.onnx {name} -o out.npz")


def test_flags_for_text_are_refused(plait):
    assert "--max-length is for text" in plait.error(f"{RUN} --max-length 4")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("out.xlsx", "expected a .parquet, .jsonl, .csv, .tsv or .npz file"),
        ("nowhere/out.npz", "cannot write" if os.name == "nt" else "No such file or directory"),
        ("folder.npz", "is not a file"),
        ("taken.npz", "--overwrite"),
    ],
)
def test_an_output_is_refused_before_the_model_is_read(plait, output, message):
    Path("folder.npz").mkdir()
    Path("taken.npz").touch()
    assert message in plait.error(f"run missing.onnx x.npy -o {output}")


def test_a_failed_write_keeps_the_earlier_output(plait, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("out.parquet").write_text("earlier")
    before = set(Path().iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert "No space left" in plait.error(f"{RUN} --overwrite")
    assert (Path("out.parquet").read_text(), set(Path().iterdir())) == ("earlier", before)
    plait(f"{RUN} --overwrite")
    assert result()["y"] == (-X).tolist()


def test_an_error_is_one_line_with_no_traceback():
    Path("model.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    command = [sys.executable, "-m", "plait", *RUN.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ") and "model.onnx' is a Git LFS pointer" in line


def test_starting_the_command_loads_nothing_heavy():
    heavy = {
        "PIL",
        "ray",
        "onnx",
        "llvmlite",
        "pyarrow",
        "tokenizers",
        "huggingface_hub",
        "openvino",
    }
    script = f"import sys, plait.cli; assert not (found := sys.modules.keys() & {heavy}), found"
    subprocess.run([sys.executable, "-c", script], check=True)
