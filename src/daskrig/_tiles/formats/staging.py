"""The folder beside an output in which it is built, so that it appears only when complete.

    shade.tif.partial/lock           held while a driver uses the folder
    shade.tif.partial/<token>/data   the tiles so far
    shade.tif.partial/<token>/busy   shared by workers while they write there
    stack.h5.daskrig-lock            held for a moment, by runs that add to one file or group

The token is new for each run that doesn't resume. A worker left over from another run therefore
can't write here, and a worker that finds the path has found this very output.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from daskrig._errors import ConfigError, DaskrigError
from daskrig._system import disk
from daskrig._tiles.paths import Location, file_system

LOCK_SECONDS = 30
# Lustre and NFS may be mounted without locks.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_TOKEN = re.compile(r"[0-9a-f]{32}")


class Stage:
    def __init__(self, location: Location) -> None:
        self._location = location
        # A result in a group is staged outside it, where the group's readers don't look.
        member = hashlib.sha256(location.member.encode()).hexdigest()[:8]
        self.folder = location.path + (f".{member}" if location.member else "") + ".partial"
        # Else the data is converted or copied into place.
        self.is_renamed = location.format in ("npy", "zarr") and not location.is_url
        self.token = ""
        self._lock: int | None = None

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.token}"

    @property
    def data(self) -> str:
        return f"{self.path}/data"

    def claim(self) -> None:
        """Take the folder, or say why the output can't be written."""
        if self._location.is_url:
            return
        try:
            while self._lock is None:
                os.makedirs(self.folder, exist_ok=True)
                self._lock = _lock(f"{self.folder}/lock")
        except BlockingIOError:
            raise ConfigError(
                f"Another run is writing {self._location.text}: it holds {self.folder}/lock. "
                "Wait for it, or choose another path."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"Can't write {self._location.text}: {error}. Choose a folder that is writable."
            ) from error

    def remove_others(self) -> None:
        """Remove what other runs left."""
        for path in self._runs():
            if path != self.path:
                self._remove(path)

    def create(self) -> None:
        if not self._location.is_url:
            os.makedirs(self.path, exist_ok=True)
            open(f"{self.path}/busy", "ab").close()

    def was_moved(self) -> bool:
        """Whether the data has been renamed into place, and the rest is not yet removed."""
        return self.is_renamed and os.path.isdir(self.path) and not os.path.exists(self.data)

    def release(self, keep: bool) -> None:
        if self.token and not keep:
            self._remove(self.path)
            self.token = ""
        if self._lock is not None:
            with contextlib.suppress(OSError):
                if not self._runs():
                    os.unlink(f"{self.folder}/lock")
            os.close(self._lock)
            self._lock = None
            with contextlib.suppress(OSError):
                os.rmdir(self.folder)
        elif self._location.is_url:
            with contextlib.suppress(OSError):
                if not self._runs():
                    self._remove(self.folder)

    def _runs(self) -> list[str]:
        try:
            if self._location.is_url:
                files, folder = file_system(self.folder)
                names = [name.rstrip("/").rpartition("/")[2] for name in files.ls(folder, False)]
            else:
                names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        return [f"{self.folder}/{name}" for name in names if _TOKEN.fullmatch(name)]

    def _remove(self, path: str) -> None:
        if self._location.is_url:
            files, path = file_system(path)
            with contextlib.suppress(OSError):
                # One by one, because `rm` takes a name for a pattern.
                for name in files.find(path):
                    files.rm_file(name)
                for name in reversed(files.find(path, withdirs=True)):
                    files.rmdir(name)
            return
        # Renamed first, so that workers which are still writing lose their way to it, and so
        # that a stage which is half removed can't be resumed.
        doomed = f"{self.folder}/{os.urandom(16).hex()}"
        # A writer that never lets go can't harm what is being thrown away.
        with contextlib.suppress(DaskrigError, OSError), undisturbed(path):
            pass
        with contextlib.suppress(OSError):
            os.rename(path, doomed)
        shutil.rmtree(doomed, ignore_errors=True)


@contextlib.contextmanager
def writing_in(stage: str) -> Iterator[None]:
    """Keep a stage where it is. Zarr makes folders as it writes, and would make this one again."""
    with open(f"{stage}/busy", "rb") as busy:
        with contextlib.suppress(OSError):
            fcntl.flock(busy, fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def undisturbed(stage: str) -> Iterator[None]:
    """Turn new writers away from a stage, and wait for those in the middle of a tile."""
    # Locks are not fair: while writers can find the file, they can keep it locked.
    with contextlib.suppress(OSError):
        os.rename(f"{stage}/busy", f"{stage}/closed")
    descriptor = None
    with contextlib.suppress(FileNotFoundError):
        if os.path.exists(f"{stage}/closed"):
            descriptor = _wait_for(lambda: _lock(f"{stage}/closed"), f"{stage}/closed")
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextlib.contextmanager
def exclusive(path: str) -> Iterator[None]:
    """Keep other runs from changing the file or group at `path`, on any file system."""
    lock = f"{path}.daskrig-lock"
    descriptor = _wait_for(lambda: _lock(lock), lock)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        stack.callback(Path(lock).unlink, missing_ok=True)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            # There are no locks, but only one run can make a folder. A kill would leave it
            # behind, which is why it is the second choice.
            _wait_for(partial(_make_folder, f"{lock}ed"), f"{lock}ed")
            stack.callback(os.rmdir, f"{lock}ed")
        yield


def _make_folder(path: str) -> bool:
    os.mkdir(path)
    return True


def _wait_for(take: Callable[[], int | None], name: str) -> int:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError, FileExistsError):
            if (taken := take()) is not None:
                return taken
        time.sleep(0.01)
    raise DaskrigError(
        f"Another process has held {name} for {LOCK_SECONDS} s, so the output was left as it "
        "was. Run again when that process has ended. If there is none, remove that lock first."
    )


def _lock(path: str) -> int | None:
    """Lock a file. Return None if its last holder removed it meanwhile."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        return None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:  # Without locks, tokens still keep runs apart.
                raise
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
    except BaseException:
        os.close(descriptor)
        raise
    os.close(descriptor)
    return None


def replace_file(finished: str, path: str, durable: bool) -> None:
    """Rename a finished file into place. It gets the permissions of the one that it replaces."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(path, finished)
    if durable:
        disk.sync(finished)
    os.replace(finished, path)
    if durable:
        disk.sync_folder(os.path.dirname(path))


def replace_together(path: str, finished: Mapping[str, str | None], durable: bool) -> bool:
    """Replace a file and its companions in one move. `finished` is by name; None removes one.

    For a moment each name is a link through PATH.daskrig-swap/now, which leads to the old files
    and then to the new. After a kill, readers still find one whole set, and `settle` tidies up.
    Returns False, with nothing changed, on a file system that has no links.
    """
    home = os.path.dirname(path)
    swap = f"{path}.daskrig-swap"
    with exclusive(path):
        try:
            for side in ("old", "new"):
                os.makedirs(f"{swap}/{side}")
            os.symlink("old", f"{swap}/now")
            for name, new in finished.items():
                if os.path.exists(f"{home}/{name}"):
                    os.link(os.path.realpath(f"{home}/{name}"), f"{swap}/old/{name}")
                if new is not None:
                    with contextlib.suppress(FileNotFoundError):
                        shutil.copymode(f"{home}/{name}", new)
                    os.link(new, f"{swap}/new/{name}")
                    disk.sync(new)
        except OSError:
            _settle(swap)
            return False
        links = [(f"{os.path.basename(swap)}/now/{name}", f"{home}/{name}") for name in finished]
        for target, link in (*links, ("new", f"{swap}/now")):
            os.symlink(target, f"{swap}/link")
            os.replace(f"{swap}/link", link)
        _settle(swap)
    if durable:
        disk.sync_folder(home)
    return True


def settle(path: str) -> bool:
    """Finish a `replace_together` that was killed, and say whether there was one."""
    if not os.path.isdir(f"{path}.daskrig-swap/old"):
        return False
    with exclusive(path):
        _settle(f"{path}.daskrig-swap")
    return True


def _settle(swap: str) -> None:
    home, folder = os.path.split(swap)
    for name in {each.name for side in ("old", "new") for each in Path(swap, side).glob("*")}:
        link = Path(home, name)
        if link.is_symlink() and os.readlink(link) == f"{folder}/now/{name}":
            if link.exists():
                os.replace(link.resolve(), link)
            else:
                link.unlink()
    shutil.rmtree(swap, ignore_errors=True)
