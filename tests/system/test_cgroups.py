"""The limits of control groups, on copies of the files that the kernel provides."""

import math
import os
import sys

import pytest
from support import select_node_cases

from onnx_matrix.backends import machine
from onnx_matrix.system import cgroups

GB = 2**30
V1_UNLIMITED = 9223372036854771712
V2_MOUNTS = [("/", "v2 mount", "cgroup2 cgroup2 rw")]
# Runs the command with sys.argv[1] in place of /proc/self, on a host with 64 processors.
COMMAND_SOURCE = """
import os, pathlib, sys
from onnx_matrix import cli
from onnx_matrix.system import cgroups
cgroups.PROC_DIRECTORY = pathlib.Path(sys.argv.pop(1))
os.sched_getaffinity = lambda _: range(64)
sys.exit(cli.main())
"""
ADAPTER_SOURCE = """
import os, time
def prepare(model, device):
    if model.graph.name == "test_abs":
        data = b"x" * 400_000_000
        time.sleep(30)
    raise RuntimeError("threads=" + os.environ["OMP_NUM_THREADS"])
"""


def write_cgroup_files(project, groups, mounts, files):
    """Write imitations of /proc/self and of the cgroup `files`, and return the former's path."""
    project.write("proc/cgroup", groups)
    lines = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw"]
    for root, name, filesystem in mounts:
        mount_point = str(project.directory / name).replace(" ", r"\040")
        lines.append(f"30 22 0:26 {root} {mount_point} rw shared:4 - {filesystem}")
    project.write("proc/mountinfo", "\n".join(lines))
    for name, value in files.items():
        project.write(name, f"{value}\n")
    return project.directory / "proc"


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "expected"),
    [
        pytest.param(
            "0::/pod/container",
            V2_MOUNTS,
            {
                "v2 mount/pod/cpu.max": "150000 100000",
                "v2 mount/pod/memory.max": 4 * GB,
                "v2 mount/pod/container/cpu.max": "max 100000",
                "v2 mount/pod/container/memory.max": 8 * GB,
                "v2 mount/other/memory.max": GB,
            },
            (1.5, 4 * GB),
            id="v2 nested",
        ),
        pytest.param(
            "0::/",
            V2_MOUNTS,
            {"v2 mount/cpu.max": "max 100000", "v2 mount/memory.max": "max"},
            (math.inf, math.inf),
            id="v2 unlimited",
        ),
        pytest.param(
            "4:memory:/docker/id\n3:cpuset:/\n2:cpu,cpuacct:/docker/id/job\n0::/",
            [
                ("/docker/id", "memory", "cgroup cgroup rw,memory"),
                ("/docker/id", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
                *V2_MOUNTS,
            ],
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/job/cpu.cfs_quota_us": 200000,
                "cpu/job/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {4 * GB}",
            },
            (2, 4 * GB),
            id="v1 with a hidden parent",
        ),
        pytest.param("", [], {}, (math.inf, math.inf), id="no cgroups"),
    ],
)
def test_lowest_limit_of_all_ancestors_applies(
    project, monkeypatch, groups, mounts, files, expected
):
    monkeypatch.setattr(
        cgroups, "PROC_DIRECTORY", write_cgroup_files(project, groups, mounts, files)
    )
    assert (cgroups.read_cpu_limit(), cgroups.read_memory_limit()) == expected


@pytest.mark.parametrize(("quota", "memory_gb", "expected"), [(2, 64, 2), (64, 2, 1), (0.5, 4, 1)])
def test_worker_count_follows_limits(project, monkeypatch, quota, memory_gb, expected):
    files = {"v2 mount/cpu.max": f"{int(quota * 1000)} 1000", "v2 mount/memory.max": memory_gb * GB}
    monkeypatch.setattr(
        cgroups, "PROC_DIRECTORY", write_cgroup_files(project, "0::/", V2_MOUNTS, files)
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert machine.compute_max_worker_count([]) == expected


def test_run_takes_thread_count_and_memory_limit_from_container(project):
    files = {"v2 mount/cpu.max": "300000 100000", "v2 mount/memory.max": 300_000_000}
    proc_directory = write_cgroup_files(project, "0::/", V2_MOUNTS, files)
    project.write("adapter.py", ADAPTER_SOURCE)
    project.env.pop("OMP_NUM_THREADS", None)
    command = [sys.executable, "-c", COMMAND_SOURCE, proc_directory]
    project(
        "run", "adapter.py", *select_node_cases("test_abs", "test_neg"), command=command, status=1
    )

    results = project.read_results()
    assert results["test_neg"]["message"].endswith("threads=3")
    assert "memory" in results["test_abs"]["message"]
