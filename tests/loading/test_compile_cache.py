"""Programs in the cache on disk."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import plait
from plait.backends.cpu import CpuBackend
from plait.loading import compile_cache, serialisation
from plait.support import code_digest
from tests.models import assert_agree, model, noise
from tests.ops.test_control_flow import BRANCH, YES, parse

W, X = noise(64, 64), noise(3, 64)
needs_openvino = pytest.mark.skipif(sys.platform == "win32", reason="Wine's Python lacks OpenVINO")


def product(weights=W):
    return model("y = Relu(x @ W)", x="float32[n,64]", W=weights)


def check(source, weights=W, **options):
    loaded = plait.load(source, **options)
    assert_agree([loaded(X)], [np.maximum(X @ weights, 0)])
    return loaded


@pytest.fixture
def path(tmp_path):
    onnx.save(product(), path := tmp_path / "model.onnx")
    return path


def stored(cache):
    return [file.path for file in cache.files() if file.kind == "programs"]


def test_the_key_is_the_content_in_any_form(path, compilations):
    for source in (path, str(path), path.read_bytes(), product()):
        check(source)
    check(path, threads=7, batch_size=2)
    assert len(compilations) == 1


def test_a_start_from_the_cache_needs_neither_onnx_nor_the_compiler(path):
    check(path)
    script = f"""if True:
        import sys, numpy, plait
        print(plait.load({str(path)!r})(numpy.ones((1, 64), "f")).sum())
        slow = {{"onnx", "ml_dtypes", "plait.compiler.pipeline", "plait.backends.cpu.lowering"}}
        slow |= {{"plait.ops.elementwise", "plait.backends.cpu.machine_code"}}
        assert not (found := slow & sys.modules.keys()), found
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(np.maximum(W.sum(0), 0).sum(), rel=1e-5)


def test_generating_text_imports_no_op_until_it_compiles():
    script = "import sys, plait.tasks.generator; assert 'plait.ops.primitive' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.posix
def test_weights_are_mapped_for_as_long_as_the_model_is_open(cache):
    def is_mapped():
        return str(stored(cache)[0]) in Path("/proc/self/maps").read_text()

    check(product())
    with check(product()):
        assert is_mapped()
    assert not is_mapped()


def test_a_change_that_keeps_the_size_and_the_time_is_seen(path):
    check(path)
    times = path.stat()
    onnx.save(product(-W), path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    check(path, -W)


def test_external_data_is_part_of_the_key(tmp_path, compilations):
    for name, weights in ("a", W), ("b", -W), ("c", W):
        (tmp_path / name).mkdir()
        onnx.save(
            product(weights), tmp_path / name / "m.onnx", save_as_external_data=True, location="w"
        )
        check(tmp_path / name / "m.onnx", weights)
    assert len(compilations) == 2
    (tmp_path / "c/w").write_bytes((2 * W).tobytes())
    check(tmp_path / "c/m.onnx", 2 * W)
    (tmp_path / "c/w").unlink()
    with pytest.raises(plait.ModelError, match="cannot read the model's data"):
        plait.load(tmp_path / "c/m.onnx")


def test_options_the_cpu_and_the_code_are_part_of_the_key(monkeypatch, compilations):
    changes = [{}, {"backends": ["reference"]}, {"strict": True}, {"pin": {"Relu": "reference"}}]
    changes += [{"executor": "dataflow"}, {"batch_axes": 0}]
    for options in 2 * changes:
        check(product(), **options)
    assert len(compilations) == len(changes)
    start = CpuBackend.__init__
    monkeypatch.setattr(
        CpuBackend, "__init__", lambda b, o: start(b, o) or setattr(b, "version", "other")
    )
    check(product())
    monkeypatch.setattr(compile_cache, "code_digest", lambda: "edited")
    check(product())
    assert len(compilations) == len(changes) + 2


@pytest.mark.parametrize(
    "options",
    [
        {"backends": ["onnxruntime"]},
        pytest.param({"pin": {"Relu": "openvino"}, "executor": "parallel"}, marks=needs_openvino),
        {"backends": ["reference", "cpu"], "placement": "measured"},
    ],
)
def test_other_backends_come_from_the_cache_too(options, compilations):
    places = [check(product(), **options).explain({"x": X}).placement for _ in range(2)]
    assert places[0] == places[1] and len(compilations) == 1


def test_control_flow_on_the_host(compilations):
    inputs = YES, noise(3, 40), noise(40, 40)
    first, second = (plait.load(parse(BRANCH), backends=["reference"])(*inputs) for _ in range(2))
    assert np.array_equal(first, second) and len(compilations) == 1


def test_random_numbers_repeat_only_with_a_seed(compilations):
    source = model("y = RandomNormal(shape=[9], seed=1.0); y1 = RandomNormal(shape=[9])")
    (a, b), (c, d), (_, e) = (plait.load(source)() for _ in range(3))
    assert np.array_equal(a, c) and len({x.tobytes() for x in (b, d, e)}) == 3
    assert len(compilations) == 1


def test_a_fallback_is_announced_at_every_load(compilations):
    source = model("y = Det(x)", x="float32[1, 1]")
    for _ in range(2):
        with pytest.warns(UserWarning, match="slow reference backend"):
            assert plait.load(source)([[2]]) == 2
    assert len(compilations) == 1


def test_a_failure_to_compile_is_not_kept(monkeypatch, cache):
    monkeypatch.setattr(CpuBackend, "compile", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="failed to compile"):
        check(product())
    assert not stored(cache)


def test_any_damage_is_a_miss_and_is_repaired(cache, compilations):
    check(product())
    (file,) = stored(cache)
    whole = file.read_bytes()
    places = np.linspace(0, len(whole) - 1, 12, dtype=int)
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in places]
    for number, content in enumerate([b"", whole[:9], whole[:-1], whole + b"\0", *flipped], 2):
        file.unlink()
        file.write_bytes(content)
        check(product()), check(product())
        assert len(compilations) == number


def test_a_program_under_another_key_is_a_miss(cache):
    check(product())
    (first,) = stored(cache)
    check(product(-W), -W)
    (second,) = set(stored(cache)) - {first}
    first.replace(second)
    check(product(-W), -W)


def test_a_full_disk_leaves_nothing_behind(monkeypatch, cache):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    check(product())
    assert not list(cache.files())


@pytest.mark.posix
def test_a_private_file_that_is_cleared_while_written_does_not_return_public(monkeypatch, cache):
    def then_clear(*arguments, open=os.open, **options):
        descriptor = open(*arguments, **options)
        cache.clear()
        return descriptor

    monkeypatch.setattr(os, "open", then_clear)
    check(product())
    assert not [path for path in stored(cache) if path.stat().st_mode & 0o077]


def test_a_cache_that_cannot_be_written_still_serves(monkeypatch, path, compilations):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    check(path)
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(Path, "mkdir", refuse)
    check(path), check(product(-W), -W)
    assert len(compilations) == 2
    check(path, cache_dir=path)  # Not even a folder.


def test_the_least_recently_used_make_room(monkeypatch, cache, compilations):
    check(product())
    size = stored(cache)[0].stat().st_size
    monkeypatch.setenv("PLAIT_CACHE_GB", str(2.5 * size / 1e9))
    for factor in (2, 1, 3, 1):
        time.sleep(0.05)  # Files' times are coarse.
        check(product(factor * W), factor * W)
    assert len(compilations) == 3 and len(stored(cache)) == 2
    monkeypatch.setenv("PLAIT_CACHE_GB", "0")
    check(product(-W), -W)
    assert len(stored(cache)) == 2
    monkeypatch.setenv("PLAIT_CACHE_GB", "lots")
    with pytest.raises(plait.InputError, match="PLAIT_CACHE_GB"):
        plait.load(product(-W))


def test_a_process_that_was_upgraded_under_its_feet_stores_nothing(monkeypatch, cache):
    monkeypatch.setattr(code_digest, "_IMPORTED_AT", os.stat(code_digest.__file__).st_ctime_ns - 1)
    check(product())
    assert not stored(cache)


def test_false_keeps_nothing(path, cache):
    check(path, cache_dir=False)
    assert not list(cache.files())


def test_two_processes_fill_one_cache_at_once(cache, compilations):
    script = """if True:
        from tests.loading.test_compile_cache import W, check, product
        print(flush=True), input()
        for factor in range(12):
            check(product(factor * W), factor * W)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    pair = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    for step in (
        (lambda p: p.stdout.readline()),
        (lambda p: p.stdin.write(b"\n")),
        (lambda p: p.communicate()),
    ):
        list(map(step, pair))
    assert [process.returncode for process in pair] == [0, 0]
    assert sum(file.kind != "kernels" for file in cache.files()) == 12
    for factor in range(12):
        check(product(factor * W), factor * W)
    assert not compilations


@pytest.mark.parametrize(
    "name", [("os", "system"), ("plait.support.options", "os.system"), ("", "eval")]
)
def test_only_plaits_own_names_are_read(name):
    with pytest.raises((ValueError, KeyError)):
        serialisation.decode([["name", *name]], [], {})
