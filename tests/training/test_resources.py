"""What the machine offers: memory and cores under cgroups, and the doctor's report."""

import os

import psutil
import pytest
import support

from carla_rl import CarlaRLError, train
from carla_rl.training.runtime import cgroups, resources

GB = 10**9
HOST_MEMORY = 512 * GB
HOST_CORES = 64
NO_LIMIT = 9223372036854771712  # as v1 writes it
JOB = "slurm/uid_1000/job_7"
TASK = f"{JOB}/step_0/task_0"


def mount(point, controllers=None, root="/"):
    """A line of mountinfo. Without controllers, it is for v2."""
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
    return f"30 24 0:26 {root} /sys/fs/cgroup{point} rw,nosuid shared:4 master:1 - {kind}"


V1_MOUNTS = [mount("/cpuset", "cpuset"), mount("/cpu,cpuacct", "cpu,cpuacct"), mount("/memory", "memory")]
SLURM_V1_GROUPS = [f"7:memory:/{TASK}", "5:cpuset:/other", f"4:cpu,cpuacct:/{TASK}", "1:name=systemd:/system.slice"]
SLURM_V1_FILES = {
    "memory/memory.limit_in_bytes": NO_LIMIT,
    f"memory/{JOB}/memory.limit_in_bytes": 8 * GB,
    f"memory/{TASK}/memory.limit_in_bytes": NO_LIMIT,
    "memory/slurm/uid_1000/job_8/memory.limit_in_bytes": GB,
    f"cpu,cpuacct/{JOB}/cpu.cfs_quota_us": 250000,
    f"cpu,cpuacct/{JOB}/cpu.cfs_period_us": 100000,
    f"cpu,cpuacct/{TASK}/cpu.cfs_quota_us": -1,
    f"cpu,cpuacct/{TASK}/cpu.cfs_period_us": 100000,
}

# /proc/self/cgroup, mountinfo, the files below /sys/fs/cgroup, and the memory and cores that they leave.
MACHINES = {
    "Slurm under v1": (SLURM_V1_GROUPS, V1_MOUNTS, SLURM_V1_FILES, (8 * GB, 3)),
    "hybrid": ([*SLURM_V1_GROUPS, "0::/system.slice"], [mount("/unified"), *V1_MOUNTS], SLURM_V1_FILES, (8 * GB, 3)),
    "v2 with a tighter ancestor": (
        [f"0::/{TASK}"],
        [mount("")],
        {
            f"{JOB}/memory.max": 4 * GB,
            f"{JOB}/step_0/memory.max": 16 * GB,
            f"{TASK}/memory.max": "max",
            "slurm/cpu.max": "100000 50000",
            f"{JOB}/cpu.max": "800000 100000",
            f"{TASK}/cpu.max": "max 100000",
        },
        (4 * GB, 2),
    ),
    "v2 throttled below its maximum": (
        ["0::/a:b"],
        [mount("")],
        {"a:b/memory.high": 2 * GB, "a:b/memory.max": 3 * GB},
        (2 * GB, HOST_CORES),
    ),
    "v2 in a namespace": (["0::/"], [mount("")], {"memory.max": 6 * GB, "cpu.max": "50000 100000"}, (6 * GB, 1)),
    "a v1 container, which sees no ancestor": (
        ["7:memory:/docker/c0ffee/inner"],
        [mount("/memory", "memory", root="/docker/c0ffee")],
        {
            "memory/memory.limit_in_bytes": 9 * GB,
            "memory/inner/memory.stat": f"cache 1\nhierarchical_memory_limit {5 * GB}\nhierarchical_memsw_limit 2",
        },
        (5 * GB, HOST_CORES),
    ),
    "a namespace with the host's mount": (
        ["0::/"],
        [mount("", root="/../..")],
        {
            "job_6/memory.max": GB,
            "job_6/step/cgroup.procs": os.getpid() + 1,
            "job_7/memory.max": 7 * GB,
            "job_7/step/cgroup.procs": f"1\n{os.getpid()}",
        },
        (7 * GB, HOST_CORES),
    ),
    "moved out of its namespace": (["0::/../other"], [mount("")], {"memory.max": GB}, (HOST_MEMORY, HOST_CORES)),
    "another group's mount": (["0::/a"], [mount("", root="/b")], {"memory.max": GB}, (HOST_MEMORY, HOST_CORES)),
    "a mount point with a space": (
        ["3:memory,cpu:/job"],
        [mount(r"/site\040groups", "cpu,memory")],
        {"site groups/job/memory.limit_in_bytes": 3 * GB},
        (3 * GB, HOST_CORES),
    ),
    "limits above the machine": (
        ["0::/"],
        [mount("")],
        {"memory.max": 2 * HOST_MEMORY, "cpu.max": "9900000 100000"},
        (HOST_MEMORY, HOST_CORES),
    ),
    "no cgroups": ([], [], {}, (HOST_MEMORY, HOST_CORES)),
}


def fake_machine(root, monkeypatch, groups, mounts, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if groups:
        contents["proc/self/cgroup"] = "\n".join(groups)
        contents["proc/self/mountinfo"] = "\n".join(["24 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts])
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    memory = psutil.virtual_memory()._replace(total=HOST_MEMORY)
    monkeypatch.setattr(cgroups, "ROOT", root)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(HOST_CORES))


@pytest.mark.parametrize("name", MACHINES)
def test_the_tightest_limit_of_a_job_or_container_counts(name, tmp_path, monkeypatch):
    *machine, expected = MACHINES[name]
    fake_machine(tmp_path, monkeypatch, *machine)
    assert (resources.memory(), resources.cores()) == expected


def test_a_replay_buffer_too_large_for_a_slurm_job_is_refused(tmp_path, monkeypatch):
    fake_machine(tmp_path, monkeypatch, SLURM_V1_GROUPS, V1_MOUNTS, SLURM_V1_FILES)
    with pytest.raises(CarlaRLError, match=r"has 8\.0 GB of memory"):
        train.main(["--task", "Straight", "--device", "cpu", "--set", "collect.replay_size=2e7", "--print-config"])


def test_doctor_reports_on_every_part(lite):
    server = lite()
    output = support.command("doctor", "--servers", server.address).stdout
    for part in (
        "Python:",
        "torch:",
        "GPUs:",
        "shared memory:",
        "CARLA client:",
        f"{server.address} answers as",
        "ports:",
        "H.264",
    ):
        assert part in output
