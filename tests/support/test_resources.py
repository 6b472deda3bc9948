"""The default number of threads."""

import pytest

from plait.support import resources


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
    assert list(resources.cgroup_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "threads"), [([], 6), ([8, 3], 3), ([8], 6)])
def test_the_tightest_limit_sets_the_threads(monkeypatch, quotas, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(resources, "cgroup_quotas", lambda: quotas)
    assert resources.allowed_threads() == threads
