"""What this process may use of the machine that it runs on.

Dask's own `cpu_count` and `memory_limit` overlook parent control groups and batch schedulers, and
importing Dask here would hold up the start of the local launcher.
"""

import math
import os
import re
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from daskrig._spec.resources import headroom
from daskrig._system.gpus import granted_gpus, installed_gpus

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
    whole = Machine(cores, memory, installed_gpus())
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
    """Apply what a batch scheduler granted, which not every site enforces, and the GPUs."""
    if gpus := granted_gpus(environ):
        machine = machine._replace(gpus=min(map(len, gpus.values())))
    # `4(x2),2` is two nodes with four cores, and one with two.
    nodes = re.findall(_SLURM_NODES, environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    allocation = tuple(int(cores) for cores, times in nodes for _ in range(int(times or 1)))
    cores, granted = _booked(environ)
    memory = max(granted - headroom(granted), granted // 2) or machine.memory
    cores = min(machine.cores, cores or machine.cores)
    return Machine(cores, min(machine.memory, memory), machine.gpus, allocation)


def _booked(environ: Mapping[str, str]) -> tuple[int, int]:
    """Return the cores and memory of the enclosing job on this node. 0 is unknown."""

    def number(name: str, values: Mapping[str, str] = environ) -> int:
        text = values.get(name, "")
        return int(text) if re.fullmatch("[0-9]{1,15}", text) else 0

    # Only a process on one of the job's nodes has this; the shell of `salloc` may not.
    if cores := number("SLURM_CPUS_ON_NODE"):
        return cores, (number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * cores) * 2**20
    if path := environ.get("_CONDOR_MACHINE_AD"):
        slot = dict(re.findall(r"^(\w+) = (.*)", _read(Path(path)), re.MULTILINE))
        return number("Cpus", slot), number("Memory", slot) * 2**20
    if "PBS_JOBID" in environ:
        cores = number("NCPUS") or number("PBS_NUM_PPN")
    elif "LSB_JOBID" in environ:  # "first-host 4 other-host 2"
        first = re.match(r"\S+ ([0-9]{1,5})", environ.get("LSB_MCPU_HOSTS", ""))
        cores = int(first[1]) if first else 0
    elif "JOB_ID" in environ and "NSLOTS" in environ:
        cores = number("NSLOTS")
    else:
        return 0, 0
    # These three tell a job its memory only through the limits of its processes.
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_RSS, resource.RLIMIT_AS))
    return cores, min((limit for limit in limits if limit > 0), default=0)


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
