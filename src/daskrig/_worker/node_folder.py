"""A private folder that one run's workers on a node share, so that they unpack and install once.

Each worker holds a lock on it. Whoever leaves sweeps away the folders that nobody holds, which
also collects those of runs that were killed.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from daskrig._system.files import is_private

parent: str | None = None  # where such folders go, on a worker that daskrig started


def parent_for(launcher_scratch: str) -> str:
    return os.environ.get("DASKRIG_NODE_SCRATCH") or os.path.dirname(launcher_scratch)


class NodeFolder:
    def __init__(self, parent: str, run: str, fallback: Path) -> None:
        """`fallback` is the worker's own. It serves where files can't be locked."""
        self.path = Path(parent, f"{_prefix()}{run}")
        try:
            self._held: int | None = self._hold()
        except OSError:
            self.path = fallback
            self._held = None

    def once(self, name: str, fill: Callable[[Path], None]) -> Path:
        """Return the folder `name`, which the first worker to ask has filled."""
        folder = self.path / name
        done = self.path / f"{name}.done"
        with open(self.path / f"{name}.lock", "w") as lock:
            if self._held is not None:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel frees it if its holder dies
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                try:
                    fill(folder)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                done.touch()
        return folder

    def release(self) -> None:
        if self._held is not None:
            os.close(self._held)

    def _hold(self) -> int:
        for _ in range(10):  # a sweep may take it from under us
            self.path.mkdir(mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                if not is_private(self.path):
                    break
                fd = os.open(self.path / "held", os.O_RDWR | os.O_CREAT, 0o600)
                try:
                    fcntl.flock(fd, fcntl.LOCK_SH)
                    if os.path.samestat(os.fstat(fd), os.stat(self.path / "held")):
                        return os.dup(fd)
                finally:
                    os.close(fd)
        raise PermissionError(self.path)


def sweep(parent: str) -> None:
    for folder in Path(parent).glob(f"{_prefix()}*"):
        with suppress(OSError), open(folder / "held", "r+") as held:
            if is_private(folder):
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Moved first, so that a newcomer never sees half of it.
                with tempfile.TemporaryDirectory(prefix="daskrig-", dir=parent) as bin:
                    folder.rename(Path(bin, "old"))


def _prefix() -> str:
    return f"daskrig-node-{os.getuid()}-{os.uname().nodename}-"
