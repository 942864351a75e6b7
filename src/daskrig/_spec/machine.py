"""What this process may use of the machine that it runs on."""

import glob
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_SLURM_NODES = r"([0-9]{1,5})(?:\(x([0-9]{1,5})\))?"


class Machine(NamedTuple):
    cores: int
    memory: int
    gpus: int = 0
    allocation: tuple[int, ...] = ()  # the cores on each node of the enclosing Slurm job


def this_machine() -> Machine:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    whole = Machine(cores, memory, len(glob.glob("/dev/nvidia[0-9]*")))
    return within_job(within_cgroups(whole, Path("/")), os.environ)


def within_cgroups(machine: Machine, root: Path) -> Machine:
    """Apply the tightest limits of this process's control groups, v1 or v2, and their parents."""
    cores = machine.cores
    memory = machine.memory
    for folder in _groups(root, "cpu"):
        quota = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and all(part.isdecimal() and int(part) for part in quota):
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    for folder in _groups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = _read(folder / name)
            if limit.isdecimal() and int(limit):
                memory = min(memory, int(limit))
    return machine._replace(cores=cores, memory=memory)


def within_job(machine: Machine, environ: Mapping[str, str]) -> Machine:
    """Apply what Slurm granted, which not every site enforces, and the choice of GPUs."""

    def number(name: str) -> int:
        text = environ.get(name, "")
        return int(text) if re.fullmatch("[0-9]{1,15}", text) else 0

    if "CUDA_VISIBLE_DEVICES" in environ:
        devices = environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
        machine = machine._replace(gpus=sum(not device.startswith("-") for device in devices))
    # `4(x2),2` is two nodes with four cores, and one with two.
    nodes = re.findall(_SLURM_NODES, environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    allocation = tuple(int(cores) for cores, times in nodes for _ in range(int(times or 1)))
    # Only a process on one of the job's nodes has this; the shell of `salloc` may not.
    cores = number("SLURM_CPUS_ON_NODE")
    if not cores:
        return machine._replace(allocation=allocation)
    granted = (number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * cores) * 2**20
    memory = min(machine.memory, granted or machine.memory)
    return Machine(min(machine.cores, cores), memory, machine.gpus, allocation)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        # A container sees its own group at the top, where the path from the host doesn't exist.
        folder = root / "sys/fs/cgroup" / (controller if controllers else "")
        yield folder
        for part in group.strip("/").split("/"):
            if part in ("", ".."):
                break
            folder /= part
            yield folder


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
