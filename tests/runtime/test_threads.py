"""How many threads the pool gets."""

import math
import os

import pytest
from compiler.harness import python

from murni.runtime import threads


@pytest.fixture
def machine(monkeypatch):
    def pretend(cores, quota=math.inf, variable=""):
        monkeypatch.setenv("MURNI_NUM_THREADS", variable)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
        monkeypatch.setattr(threads, "cgroup_quota", lambda: quota)

    return pretend


@pytest.mark.parametrize(
    ("cores", "quota", "variable", "expected"),
    [
        (6, math.inf, "", 6),
        (64, 4, "", 4),
        (64, 2.5, "", 3),
        (64, 0.1, "", 1),
        (2, 16, "", 2),
        (2000, math.inf, "", threads.MAX_THREADS),
        (2, 1, "5", 5),
        (8, math.inf, " 1 ", 1),
    ],
)
def test_the_variable_wins_and_otherwise_the_tightest_limit(machine, cores, quota, variable, expected):
    machine(cores, quota, variable)
    assert threads.thread_count() == expected


@pytest.mark.parametrize("variable", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_variable_is_explained(machine, variable):
    machine(4, variable=variable)
    with pytest.raises(ValueError, match=f"MURNI_NUM_THREADS is '{variable}'. Set it to"):
        threads.thread_count()


V1 = "5:memory:/other\n4:cpu,cpuacct:/job\n1:name=systemd:/job\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, math.inf),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/a/b\n", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "100000 50000", "c/cpu.max": "1 100"}, 2),
        ("0::/a/b\n", {"a/b/cpu.max": "50000 100000", "a/cpu.max": "max 100000"}, 0.5),
        (V1, {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"}, 3),
        (V1, {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"}, math.inf),
        # A container sees the host's name for its group, but has that group mounted as the root.
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "150000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 1.5),
        ("nonsense\n0::/\n", {"cpu.max": "100 0"}, math.inf),
        ("0::/\n", {"cpu.max": ""}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.cgroup_quota(tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_a_process_held_to_one_core_starts_no_workers():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(int(jit(mnp.sum)(np.ones(10**6))), murni.runtime.native.runtime().threads)
    """
    assert python(code, MURNI_NUM_THREADS="") == "1000000 1"
