"""Measure and end a process together with its descendants."""

import ctypes
import mmap
import os
import resource
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_LINUX = sys.platform == "linux"
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def memory_of(pid: int) -> int:
    """Resident bytes, without mapped files, which the system can drop. 0 if the process is gone."""
    try:
        if not _LINUX:
            return int(psutil.Process(pid).memory_info().rss)
        _, resident, shared, *_ = _read(f"/proc/{pid}/statm").split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    except (OSError, ValueError, psutil.Error):
        return 0


def resident_of(pids: Iterable[int]) -> int:
    """Resident bytes with mapped files, as a scheduler that polls its jobs adds them up."""
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def shared_out_memory_of(pid: int) -> int:
    """As `memory_of`, with pages that forked processes share divided between them. It is slow."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss_Anon:"):
                return int(line.split()[1]) * 1024
    return memory_of(pid)


def cpu_seconds_of(pids: Iterable[int]) -> float:
    total = 0.0
    for pid in pids:
        with suppress(psutil.Error):
            total += sum(psutil.Process(pid).cpu_times()[:4])
    return total


def is_stopped(pid: int) -> bool:
    """Whether a signal has suspended it. One that a debugger holds doesn't count."""
    try:
        if _LINUX:  # psutil takes ten times as long
            return _read(f"/proc/{pid}/stat").rpartition(b")")[2].startswith(b" T")
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except (OSError, psutil.Error):
        return False


def descendants(pid: int) -> list[int]:
    if not _LISTS_CHILDREN:
        try:  # this reads the whole process table
            return [child.pid for child in psutil.Process(pid).children(recursive=True)]
        except psutil.Error:
            return []
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with suppress(OSError):
                    found += map(int, _read(f"/proc/{parent}/task/{thread}/children").split())
    return found[1:]


def send_signal(pid: int, number: int) -> None:
    """Signal a process, or a group if `pid` is negative, unless it is gone."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_family(pid: int) -> None:
    """Kill a process, its descendants, and the group that it leads."""
    for target in [*descendants(pid), -pid, pid]:
        send_signal(target, signal.SIGKILL)


def allow_open_files(needed: int) -> int:
    """Raise this process's soft limit, if it is too low. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:
        with suppress(ValueError, OSError):  # macOS has a cap of its own
            wanted = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        return soft
    return max(soft, needed)


def die_with_parent() -> None:
    if _LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that they can be found."""
    if _LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for memory in this control group."""
    with suppress(OSError, ValueError):
        if path := _memory_events_file():
            counts = dict(row.split() for row in _read(path).splitlines())
            return int(counts.get(b"oom_kill", 0))
    return 0


@cache
def _memory_events_file() -> str | None:
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = {"": f"{group}/memory.events", "memory": f"/memory{group}/memory.oom_control"}
            path = f"/sys/fs/cgroup{name.get(controllers)}"
            if controllers in name and os.path.exists(path):
                return path
    return None


def _read(path: str) -> bytes:
    """A launcher reads thousands of these files a second, and `open` would double the cost."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 4096), b""))
    finally:
        os.close(fd)
