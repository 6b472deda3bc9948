"""An entry is no more readable than its model, and only trusted code is loaded."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import onnx
import pytest

import plait
import plait.ort
from tests.loading.test_compile_cache import X, check, product

NOBODY = 65534
as_root = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="only root can act as another user"
)


@pytest.fixture
def home():
    """A folder that everyone can enter, unlike pytest's own, and the laxest umask."""
    before, folder = os.umask(0), Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o755)
    (folder / "models").mkdir(0o755)
    onnx.save(product(), folder / "models/m.onnx", save_as_external_data=True, location="weights")
    for file in (folder / "models").iterdir():
        file.chmod(0o644)
    yield folder
    os.umask(before)
    shutil.rmtree(folder)


def load(home, **options):
    return check(home / "models/m.onnx", cache_dir=home / "cache", **options)


def modes(home, pattern):
    return {stat.S_IMODE(path.stat().st_mode) for path in home.glob(f"cache/{pattern}")}


def test_a_public_model_has_public_entries_that_nobody_else_can_write(home):
    load(home)
    assert (modes(home, "*/*"), modes(home, "*"), modes(home, "")) == ({0o644}, {0o755}, {0o755})


@pytest.mark.parametrize(
    ("name", "mode"), [("m.onnx", 0o600), ("m.onnx", 0o640), ("weights", 0o600), ("", 0o750)]
)
@pytest.mark.parametrize("was_public", [False, True])
def test_a_private_model_has_private_entries(home, name, mode, was_public):
    if was_public:
        load(home)
    (home / "models" / name).chmod(mode)
    load(home)
    assert modes(home, "programs/*") == {0o600}


def test_every_kind_of_entry_follows_the_model(home):
    (home / "models").chmod(0o700)
    load(home, backends=["cpu", "onnxruntime"], placement="measured")
    assert modes(home, "timings/*") == modes(home, "locations/*") == {0o600}


def test_a_link_is_as_private_as_its_file(home):
    (home / "secret").mkdir(0o700)
    onnx.save(product(), home / "secret/m.onnx")
    (home / "link.onnx").symlink_to(home / "secret/m.onnx")
    check(home / "link.onnx", cache_dir=home / "cache")
    assert modes(home, "*/*") == {0o600}


def test_a_model_in_memory_is_private(home, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(home / "cache"))
    check(product())
    plait.ort.InferenceSession(product(-X.T).SerializeToString())
    assert len(list(home.glob("cache/programs/*"))) == 2
    assert modes(home, "*/*") == {0o600}


def test_loading_the_same_content_from_memory_leaves_an_entry_public(home):
    onnx.save(product(), path := home / "whole.onnx")
    for source in (path, path.read_bytes()):
        check(source, cache_dir=home / "cache")
    assert modes(home, "programs/*") == {0o644}


def through_a_link(entry):
    entry.symlink_to(entry.rename(entry.with_name("elsewhere")))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry.chmod(0o664),
        lambda entry: entry.chmod(0o646),
        lambda entry: entry.parent.chmod(0o777),
        through_a_link,
        pytest.param(lambda entry: os.chown(entry, NOBODY, -1), marks=as_root),
    ],
)
def test_what_another_user_could_have_written_is_compiled_again(home, spoil, compilations):
    load(home)
    spoil(*home.glob("cache/programs/*"))
    load(home), load(home)
    assert len(compilations) == 2


@as_root
def test_another_users_folder_is_neither_read_nor_written(home, compilations):
    load(home)
    (entry,) = home.glob("cache/programs/*")
    os.chown(entry.parent, NOBODY, -1)
    load(home)
    entry.unlink()
    load(home)
    assert len(compilations) == 3
    assert not list(entry.parent.iterdir())


@as_root
def test_what_root_has_compiled_starts_as_another_user(home, compilations):
    load(home), load(home)  # All that a start needs is imported while it can be read.
    os.seteuid(NOBODY)
    try:
        load(home)
    finally:
        os.seteuid(0)
    assert len(compilations) == 1
