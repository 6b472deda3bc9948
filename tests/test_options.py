"""The options of `plait.load`, and the default number of threads."""

import pytest

import plait
from plait import options
from tests.models import model

MODEL = model("y = Abs(x)", x="float32[n]")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("backends", value) for value in ([], None, [["cpu"]], b"cpu")),
        *(("threads", value) for value in (0, -1, 1.5, "2", True, 10**6)),
        ("strict", "false"),
        ("precision", "int8"),
        ("signature", 0),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(plait.InputError, match=name):
        plait.load(MODEL, **{name: value})


def test_an_unknown_backend():
    with pytest.raises(plait.BackendError, match="no backend 'tpu'"):
        plait.load(MODEL, backends=["reference", "tpu"])


def first_version(quota):
    return {"cpu,cpuacct/a/cpu.cfs_quota_us": quota, "cpu,cpuacct/a/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/\n", {"cpu.max": "1000 100000\n"}, [1]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b:c\n", {"a/b:c/cpu.max": "800 100\n", "a/cpu.max": "300 100\n"}, [8, 3]),
        ("0::/hidden/from/a/container\n", {"cpu.max": "200 100\n"}, [2]),
        ("4:memory:/a\n3:cpu,cpuacct:/a\n", first_version("400000"), [4]),
        ("3:cpu,cpuacct:/a\n", first_version("-1\n"), []),
        ("0::/\n", {"cpu.max": "100 0\n"}, []),
        ("nonsense\n", {"cpu.max": "1 two\n"}, []),
        (None, {}, []),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quotas):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": membership} if membership else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(options.cgroup_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "threads"), [([], 6), ([8, 3], 3), ([8], 6)])
def test_the_tightest_limit_sets_the_threads(monkeypatch, quotas, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(options, "cgroup_quotas", lambda: quotas)
    assert options.allowed_threads() == threads


def test_the_precision_is_part_of_the_caches_key():
    keys = [options.Options(precision=each).compiled_in for each in options.PRECISIONS]
    assert len(set(map(repr, keys))) == 3
