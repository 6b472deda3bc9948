"""Files that are missing, damaged or not ONNX, and data kept beside a model."""

import os

import numpy as np
import onnx
import pytest

import plait
from plait.frontends import import_model
from tests.models import assert_agree, model, noise

W = noise(3, 2)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n"


def load(source):
    return plait.load(source, backends=["reference"])


def product():
    return model("y = x @ W", x="float32[n, 3]", W=W)


def assert_is_product(loaded):
    assert_agree([loaded(np.eye(3))], [W])


def test_every_kind_of_source(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(product(), path)
    for source in (path, str(path), path.read_bytes(), product()):
        assert_is_product(load(source))


def test_a_proto_is_not_changed():
    proto = product()
    load(proto)
    assert proto == product()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"Just some words.\n", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(40), "not an ONNX model"),
        (b'{"model_type": "bert"}', "not an ONNX model"),
        (onnx.numpy_helper.from_array(W).SerializeToString(), "not an ONNX model"),
        (POINTER, "Git LFS pointer"),
    ],
)
def test_a_file_that_is_not_a_model(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(plait.ModelError, match=rf"model\.onnx.*{message}"):
        load(tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["absent.onnx", "folder", "null\0.onnx"])
def test_a_path_that_is_not_a_file(tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(plait.ModelError, match=name[:4]):
        load(tmp_path / name)


@pytest.mark.parametrize("source", [None, 3, onnx.GraphProto(), onnx.ModelProto()])
def test_something_else_altogether(source):
    with pytest.raises(plait.ModelError, match=r"expected a path|is empty"):
        load(source)


def test_truncation_at_every_length():
    content = product().SerializeToString()
    for length in range(len(content)):
        with pytest.raises(plait.ModelError, match="truncated"):
            load(content[:length])


def test_any_byte_but_zero_is_true():
    proto = model("y = Cast(M, to=INT32); y1 = Identity(M)", M=np.zeros(3, bool))
    proto.graph.initializer[0].raw_data = bytes([0, 1, 7])
    numbers, mask = load(proto)()
    assert numbers.tolist() == list(mask.tobytes()) == [0, 1, 1]


def save_external(folder, proto=None, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    options = {"location": location, "size_threshold": 0, "convert_attribute": True}
    onnx.save(proto or product(), folder / "model.onnx", save_as_external_data=True, **options)
    return folder / "model.onnx"


def describe_data(path, **entries):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())


def test_external_data_from_another_working_directory(tmp_path, monkeypatch):
    proto = model("y = x @ W + Constant(value=array([0, 0], 'f4'))", x="float32[n, 3]", W=W)
    save_external(tmp_path / "a", proto)
    (tmp_path / "weights.bin").write_bytes(bytes(99))
    monkeypatch.chdir(tmp_path)
    assert_is_product(load("a/model.onnx"))


def test_model_and_data_as_links_into_a_cache(tmp_path, monkeypatch):
    snapshot, blobs = tmp_path / "snapshots/main/onnx", tmp_path / "blobs"
    path = save_external(snapshot)
    blobs.mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../../blobs/{number}")
    monkeypatch.chdir(blobs)
    assert_is_product(load(path))


@pytest.mark.parametrize(
    "location", ["../weights.bin", "a/../../weights.bin", "{}/weights.bin", ""]
)
def test_data_must_lie_in_the_models_folder(tmp_path, location):
    path = save_external(tmp_path / "inner")
    (tmp_path / "inner/weights.bin").rename(tmp_path / "weights.bin")
    describe_data(path, location=location.format(tmp_path))
    with pytest.raises(plait.ModelError, match="'W' must keep its data inside the model's folder"):
        load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, r"cannot read.*absent\.bin"),
        ({"location": "."}, "cannot read"),
        ({"location": "a\0b"}, "'W' is damaged"),
        ({"offset": "4"}, "truncated"),
        ({"offset": "-4"}, "'W' is damaged"),
        ({"offset": "far"}, "'W' is damaged"),
        ({"length": "8"}, "takes 24 bytes"),
    ],
)
def test_data_that_is_described_wrongly(tmp_path, entries, message):
    path = save_external(tmp_path)
    describe_data(path, **entries)
    with pytest.raises(plait.ModelError, match=message):
        load(path)


def test_data_that_is_a_pointer(tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "weights.bin").write_bytes(POINTER)
    with pytest.raises(plait.ModelError, match=r"weights\.bin.*Git LFS pointer"):
        load(path)


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(plait.ModelError, match="load the model by its path"):
        load(save_external(tmp_path).read_bytes())


@pytest.mark.parametrize("link", ["inner/data", "inner/data/weights.bin"])
def test_a_link_cannot_lead_out_of_the_models_folder(tmp_path, link):
    (tmp_path / "inner/data").mkdir(parents=True)
    path = save_external(tmp_path / "inner", location="data/weights.bin")
    # Its name starts like the folder's.
    (tmp_path / link).rename(outside := tmp_path / "inner-not")
    (tmp_path / link).symlink_to(outside)
    for read in (load, import_model):
        with pytest.raises(plait.ModelError, match="outside the model's folder"):
            read(path)


def test_links_to_the_folder_and_within_it(tmp_path):
    save_external(folder := tmp_path / "real")
    (folder / "weights.bin").rename(folder / "content")
    (folder / "weights.bin").symlink_to("content")
    (tmp_path / "alias").symlink_to("real")
    assert_is_product(load(tmp_path / "alias/model.onnx"))


def test_in_a_cache_links_may_lead_only_to_blobs(tmp_path):
    path = save_external(snapshot := tmp_path / "models--a--b/snapshots/main")
    (tmp_path / "blobs/00").mkdir(parents=True)
    (data := snapshot / "weights.bin").rename(shared := tmp_path / "blobs/00/0")
    data.symlink_to(shared)
    assert_is_product(load(path))
    shared.rename(tmp_path / "token")
    shared.symlink_to(tmp_path / "token")
    with pytest.raises(plait.ModelError, match="outside the model's folder"):
        load(path)


def test_data_that_is_a_pipe(tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "weights.bin").unlink()
    os.mkfifo(tmp_path / "weights.bin")
    with pytest.raises(plait.ModelError, match="not a regular file"):
        load(path)


def test_an_opaque_operator_reads_nothing_from_the_working_directory(tmp_path, monkeypatch):
    def save(folder, values):
        proto = model(
            f"y = LabelEncoder(x, keys_int64s=[1], values_tensor=array({values}), "
            "default_tensor=array([0]))",
            x="int64[1]",
        )
        proto.graph.node[0].domain = "ai.onnx.ml"
        proto.opset_import.add(domain="ai.onnx.ml", version=4)
        return save_external(folder, proto)

    path = save(tmp_path / "own", [7])
    monkeypatch.chdir(save(tmp_path / "other", [9]).parent)
    assert load(path)([1]).tolist() == [7]


def test_tensors_that_all_name_the_same_bytes(tmp_path, monkeypatch):
    proto = onnx.load(path := save_external(tmp_path), load_external_data=False)
    for number in range(99):
        proto.graph.initializer.append(proto.graph.initializer[0])
        proto.graph.initializer[-1].name = f"copy{number}"
    path.write_bytes(proto.SerializeToString())
    monkeypatch.setenv("PLAIT_MEMORY_GB", "1e-6")
    with pytest.raises(plait.BackendError, match=r"external data would take 2\.4 kB"):
        load(path)
