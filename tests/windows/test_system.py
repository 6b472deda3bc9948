"""What Windows does otherwise: files in use, code pages, environments, and the machine's facts."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import onnx
import psutil
import pytest

import plait
from plait.support import files, hardware, resources
from tests.cli.conftest import plait as command  # noqa: F401
from tests.cli.test_run_resume import RUN, TABLE, assert_finished, save_lines
from tests.cli.text_models import save_embedding, save_tokenizer
from tests.loading.test_weight_files import W, check, stored
from tests.models import assert_agree, model, noise


def python(*arguments, program=sys.executable):
    done = subprocess.run([program, *arguments], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_the_machine_is_known():
    assert 128 << 10 <= hardware.l2_bytes() <= 64 << 20
    assert " Family " not in hardware.cpu_name()  # As `platform` would have it.
    assert resources.allowed_threads() == len(psutil.Process().cpu_affinity())


def test_threads_keep_to_the_affinity_mask():
    process = psutil.Process()
    process.cpu_affinity((before := process.cpu_affinity())[:1])
    try:
        assert resources.allowed_threads() == 1
    finally:
        process.cpu_affinity(before)


@pytest.mark.parametrize("name", [r"..\x", r"a\..\..\x", "/x", r"\x", "C:x", r"C:\x"])
def test_names_that_leave_a_folder(name):
    assert files.leaves_folder(name)
    assert not files.leaves_folder(r"a\b/x")


def test_a_cache_that_is_in_use_is_cleared_and_filled_again(command, cache):  # noqa: F811
    check()
    with check() as running:
        assert "Removed" in command("cache clear").err
        assert not list(cache.root.glob("*/*.plait"))
        assert_agree([running(W.T[:1])], [(W.T[:1] @ W).clip(0)])
        check()
        assert len(list(cache.root.glob("weights/*.plait"))) == 1
    assert "still use" not in command("cache clear").err
    assert not list(cache.files())


def test_an_entry_that_is_in_use_is_replaced(cache):
    cache.write("programs", "key", b"old")
    with cache.open("programs", "key") as old:
        cache.write("programs", "key", b"new")
        assert (old.read(), cache.path("programs", "key").read_bytes()) == (b"old", b"new")


def test_weights_that_are_in_use_make_room(cache, monkeypatch):
    check()
    with check():
        (old,) = stored(cache)
        monkeypatch.setenv("PLAIT_CACHE_GB", str(1.5 * W.nbytes / 1e9))
        check(weights=-W)
        assert not old.exists() and len(list(cache.root.glob("programs/*.plait"))) == 1


def test_an_output_that_another_program_has_open(command):  # noqa: F811
    import _winapi

    save_tokenizer(list(map(str, range(len(TABLE)))), "0")
    save_embedding(TABLE)
    expected = save_lines(3)
    Path("out.parquet").touch()
    share_read = 1  # As Excel opens a file.
    how = _winapi.GENERIC_READ, share_read, 0, _winapi.OPEN_EXISTING, 0, 0
    handle = _winapi.CreateFile("out.parquet", *how)
    try:
        assert "close it there" in command.error(f"{RUN} --overwrite")
        assert not Path("out.parquet.partial").exists()
    finally:
        _winapi.CloseHandle(handle)
    command(f"{RUN} --overwrite")
    assert_finished(expected)


def test_a_pipe_gets_utf8_and_arguments_are_not_expanded(tmp_path):
    name = "%OS%名前"
    source = model("y = Neg(x)", x="float32[2]")
    source.graph.node[0].name = name
    onnx.save(source, path := tmp_path / "modèle 模型.onnx")
    assert os.environ["OS"]
    assert name in python("-m", "plait", "explain", path, "--pin", f"{name}=reference")


def test_a_worker_runs_in_its_parents_virtual_environment(tmp_path):
    venv.create(tmp_path, system_site_packages=True)
    script = """if True:
        import json, os, sys, plait.data
        facts = plait.data.from_items([0]).map(lambda _: (sys.prefix, os.getppid()), processes=True)
        print(json.dumps([*next(iter(facts)), os.getpid()]))
    """
    prefix, parent, script_id = json.loads(
        python("-c", script, program=tmp_path / "Scripts/python.exe")
    )
    assert tmp_path.samefile(prefix) and parent == script_id


def test_a_worker_takes_a_buffer():
    with plait.load(model("y = Neg(x)", x="float32[n]"), workers=1) as loaded:
        (x := loaded.buffer(5, "float32"))[:] = noise(5)
        assert_agree([loaded(x)], [-x])
