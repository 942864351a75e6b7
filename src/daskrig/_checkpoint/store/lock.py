"""The lock that keeps a checkpoint to one call at a time.

Kernel locks won't do: NFS and Lustre may refuse them or honour them on one node only, and forked
children inherit `flock`. So each contender makes an empty file whose name says who it is, and then
looks for the files of others. Of two that overlap, at least one sees the other.
"""

import contextlib
import hashlib
import os
import random
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from daskrig._errors import ConfigError, DaskrigError

NAME = re.compile(
    r"lock\.(?P<host>[\w-]*)\.(?P<pid>\d+)\.(?P<born>\d+)\.(?P<machine>\w+)\.(?P<inode>\d+)\.\w+"
)
BEAT_SECONDS = 1.0
SILENCE_SECONDS = 15.0
_TRIES = 5


class Lock:
    """Holds `folder` until `release`, or until this process ends."""

    def __init__(self, folder: Path, notify: Callable[[str], None]) -> None:
        self._folder = folder
        self._notify = notify
        self._pid = os.getpid()
        self._machine = _machine()
        self._inode = str(folder.stat().st_ino)
        host = re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0], flags=re.ASCII)
        who = (host, self._pid, _birth(self._pid), self._machine, self._inode, secrets.token_hex(4))
        self._path = folder / ".".join(map(str, ("lock", *who)))
        self._confirmed = time.time()
        self._released = threading.Event()
        try:
            self._take()
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._beat, name="daskrig-checkpoint-lock", daemon=True).start()

    def confirm(self) -> None:
        """Raise if another driver took over while this one was suspended or cut off."""
        if abs(time.time() - self._confirmed) > 2 * BEAT_SECONDS and not self._touch():
            raise DaskrigError(
                f"This call no longer holds the checkpoint {self._folder}: its lock file is gone.\n"
                "  The folder was removed, or a driver on another machine took it over while this "
                "one was silent. Run again when no other driver uses it."
            )

    def release(self) -> None:
        self._released.set()
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _take(self) -> None:
        for _ in range(_TRIES):
            self._path.touch(0o600, exist_ok=False)
            names = (NAME.fullmatch(name) for name in os.listdir(self._folder))
            others = (name for name in names if name and name[0] != self._path.name)
            holder = next((other for other in others if self._stands(other)), None)
            if holder is None:
                return
            # Two that start together see each other. Both step back, and one returns first.
            self._path.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0.01, 0.1))
            if holder["machine"] != self._machine and (self._folder / holder[0]).exists():
                break
        assert holder
        who = f"process {holder['pid']} on {holder['host']}"
        if (holder["machine"], int(holder["pid"])) == (self._machine, self._pid):
            who = f"another call in this process ({self._pid}), such as a stream that is still open"
            who += " (end that with its `close()`)"
        raise ConfigError(
            f"The checkpoint {self._folder} is in use by {who}.\n"
            "  Let that finish or stop it, or give this call a folder of its own."
        )

    def _stands(self, other: re.Match[str]) -> bool:
        """Whether another's lock is live. A dead one is removed."""
        path = self._folder / other[0]
        if other["machine"] == self._machine:
            # A lock with another inode came along when the folder was copied.
            live = other["inode"] == self._inode and _birth(int(other["pid"])) == int(other["born"])
        else:
            live = self._beats(path, other["host"])
        if not live:
            path.unlink(missing_ok=True)
        return live

    def _beats(self, path: Path, host: str) -> bool:
        try:
            seen = _modified(path)
            # Both times are the file server's, so the machines' clocks needn't agree.
            wait = SILENCE_SECONDS - max(0.0, _modified(self._path) - seen)
            if wait > 0:
                self._notify(
                    f"A driver on {host} used the checkpoint {self._folder} a moment ago. "
                    f"Waiting up to {wait:.0f} s to see whether it still runs."
                )
            deadline = time.monotonic() + wait
            while time.monotonic() < deadline:
                time.sleep(BEAT_SECONDS / 4)
                self._touch()
                if _modified(path) != seen:
                    return True
        except FileNotFoundError:
            pass
        return False

    def _touch(self) -> bool:
        try:
            os.utime(self._path)
        except FileNotFoundError:
            return False
        self._confirmed = time.time()
        return True

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                self._touch()


def _modified(path: Path) -> float:
    # NFS answers `stat` from a cache, but asks the server on `open`.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime


def _machine() -> str:
    """Names the space in which process ids mean something: one boot of one host or container."""
    try:
        space = Path("/proc/sys/kernel/random/boot_id").read_text()
        space += os.readlink("/proc/self/ns/pid")
    except OSError:
        space = socket.gethostname()
    return hashlib.sha256(space.encode()).hexdigest()[:12]


def _birth(pid: int) -> int | None:
    """When a running process started, which tells it from a later one with its id."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:  # There, psutil's answer moves when the clock is set.
            return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
        return int(process.create_time())
    except (psutil.Error, FileNotFoundError, ProcessLookupError, PermissionError):
        return None
