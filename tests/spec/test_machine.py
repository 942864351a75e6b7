import os
import resource
import subprocess
import sys

import pytest

from daskrig._spec.machine import Machine, within_cgroups, within_job

GIB = 2**30
NODE = Machine(64, 256 * GIB)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, NODE),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, NODE),
        ("0::/on/the/host", {"cpu.max": "150000 100000", "memory.max": GIB}, Machine(2, GIB)),
        (
            "0::/user/job:1/step",
            {
                "user/cpu.max": "400000 100000",
                "user/job:1/memory.max": 8 * GIB,
                "user/job:1/step/memory.max": 9 * GIB,
                "user/other/memory.max": GIB,
            },
            Machine(4, 8 * GIB),
        ),
        (
            "5:memory:/a/b\n4:cpu,cpuacct:/c\n1:name=systemd:/",
            {
                "memory/a/memory.limit_in_bytes": 4 * GIB,
                "memory/a/b/memory.limit_in_bytes": 2**63 - 4096,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/c/cpu.cfs_quota_us": 300000,
                "cpu/c/cpu.cfs_period_us": 100000,
            },
            Machine(3, 4 * GIB),
        ),
    ],
    ids=["none", "unlimited", "container", "v2-nested", "v1-nested"],
)
def test_the_tightest_cgroup_limit_holds(write, tmp_path, groups, files, expected):
    write(groups, "proc/self/cgroup")
    for name, content in files.items():
        write(f"{content}\n", f"sys/fs/cgroup/{name}")
    assert within_cgroups(NODE, tmp_path) == expected


def test_a_slurm_job_gets_only_what_it_was_granted():
    job = {"SLURM_JOB_CPUS_PER_NODE": "4(x2),2", "SLURM_MEM_PER_CPU": "1024"}
    assert within_job(NODE, job) == NODE._replace(allocation=(4, 4, 2))
    job |= {"SLURM_CPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": "2,3"}
    assert within_job(NODE, job) == Machine(4, 4 * GIB, 2, (4, 4, 2))
    whole_node = {"SLURM_CPUS_ON_NODE": "64", "SLURM_MEM_PER_NODE": "0"}
    assert within_job(NODE, whole_node) == NODE


@pytest.mark.parametrize(
    "job",
    [
        {"PBS_JOBID": "9.vm", "NCPUS": "2"},
        {"PBS_JOBID": "9.vm", "PBS_NUM_PPN": "2"},
        {"LSB_JOBID": "9", "LSB_MCPU_HOSTS": "here 2 there 8"},
        {"JOB_ID": "9", "NSLOTS": "2"},
        {"_CONDOR_MACHINE_AD": "slot"},
    ],
)
def test_other_schedulers_jobs_get_what_they_booked_less_headroom(monkeypatch, tmp_path, job):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slot").write_text("TotalCpus = 64\nCpus = 2\nMemory = 1024\n")
    limits = {resource.RLIMIT_RSS: (GIB, GIB), resource.RLIMIT_AS: (-1, -1)}
    monkeypatch.setattr(resource, "getrlimit", limits.get)
    assert within_job(NODE, job) == Machine(2, 896 * 2**20)
    assert within_job(NODE, {"NCPUS": "2"}) == NODE


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_process_pinned_to_one_core_gets_one_worker():
    script = (
        "import os, daskrig; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "print(daskrig.Spec().workers)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"
