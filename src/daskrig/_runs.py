"""Run folders: making one, finding them, telling whether a driver lives, and pruning.

`daskrig submit` makes a run too. Each cluster that its command opens has a run of its own, and the
two name each other.
"""

import json
import os
import re
import shutil
import signal
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from daskrig._errors import ConfigError
from daskrig._system.files import append_to_log, is_private

KEEP_RUNS = 100
KEEP_DAYS = 7
# Generous, because two hosts' clocks differ and NFS caches file times.
SILENCE_SECONDS = 600

RECORD = "events.jsonl"
SNAPSHOT = "status.json"
SUBMITTED = "submitted.json"
ENDED = "ended.json"
SUBMITTED_VARIABLE = "DASKRIG_JOB_RUN"  # in a submitted command: the folder of its run
LEDGER = "ledger.jsonl"
DRIVER = "driver.json"
_CANCEL = "cancel"
_CLUSTERS = "clusters"
_PARENT = "parent"
_TRIAL = "doctor"
_ATTACHED_TO = "keeper"
_FOLDERS = "folders.json"
_DAMAGE = (ValueError, LookupError, TypeError)
_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")
_OURS = re.compile(
    r"doctor|keeper|cancel|clusters|parent|growth|(driver|folders|submitted|ended)\.json"
    r"|events\.jsonl|status\.json(\.new)?|workers/[^/]+\.log|jobs/[^/]+\.(sh|log|id|out(-\d+)?)"
)


class Run(NamedTuple):
    """One run's folder."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def is_submitted(self) -> bool:
        return os.path.isfile(self.path / SUBMITTED)

    @property
    def has_jobs(self) -> bool:
        """Whether jobs of its workers may be in the queue."""
        return os.path.isfile(self.path / LEDGER)

    def is_alive(self) -> bool:
        """Tell whether the run is still going, or waits to. In doubt, it is."""
        return not os.path.isfile(self.path / ENDED) if self.is_submitted else self.has_driver()

    def has_driver(self, patience: float = SILENCE_SECONDS) -> bool:
        """Tell whether a process has this run open. In doubt, one has.

        One on another machine counts until `patience` seconds after its last `beat`.
        """
        try:
            driver = json.loads((self.path / DRIVER).read_bytes())
            beating = self.has_beaten(within=patience)
            if driver["machine"] != _machine():
                return beating
            born = _birth(driver["pid"])
            # A younger process has reused the number, unless the clock was set since.
            return born is not None and (born <= driver["started"] + 2 or beating)
        except (FileNotFoundError, NotADirectoryError, *_DAMAGE):
            return False
        except OSError:
            return True

    def local_driver(self) -> int | None:
        """Return the driver's process id, if it certainly runs on this machine."""
        with suppress(OSError, *_DAMAGE):
            driver = json.loads(self._read(DRIVER))
            if driver["machine"] == _machine() and is_private(self.path) and self.has_driver(0):
                return int(driver["pid"])
        return None

    def note_driver(self, pid: int) -> None:
        """Raises `OSError`."""
        driver = {"machine": _machine(), "pid": pid, "started": time.time()}
        write_whole(self.path / DRIVER, json.dumps(driver).encode())

    def forget_driver(self) -> None:
        self._remove(DRIVER)

    def beat(self) -> None:
        """Show other machines that the driver lives."""
        with suppress(OSError):
            os.utime(self.path / DRIVER)

    def has_beaten(self, within: float) -> bool:
        with suppress(OSError):
            return time.time() - (self.path / DRIVER).stat().st_mtime < within
        return False

    def ask_to_cancel(self) -> None:
        """Raises `OSError`."""
        (self.path / _CANCEL).touch()

    def is_cancelled(self) -> bool:
        return os.path.isfile(self.path / _CANCEL)

    def take_cancel(self) -> bool:
        """Tell whether `daskrig cancel` has asked. Only one caller is told, so one signal goes."""
        return self._remove(_CANCEL)

    def obey_cancel(self) -> None:
        """In the driver: `daskrig cancel` can't send a signal from another machine."""
        if self.take_cancel():
            os.kill(os.getpid(), signal.SIGTERM)

    def clusters(self) -> list["Run"]:
        """List the runs that a submitted command has opened, oldest first."""
        folders = self._read(_CLUSTERS).split(b"\0")
        return [run for folder in folders if folder and (run := at(os.fsdecode(folder)))]

    def parent(self) -> "Run | None":
        """Return the submitted run whose command opened this one."""
        folder = self._read(_PARENT)
        return at(os.fsdecode(folder)) if folder else None

    def mark_as_trial(self) -> None:
        """Keep a run of `daskrig doctor` from hiding the one that the user wants explained."""
        append_to_log(self.path / _TRIAL, b"")

    def note_attached_to(self, folder: str) -> None:
        """Name the run of the `daskrig up` or `daskrig run` that this one is attached to."""
        append_to_log(self.path / _ATTACHED_TO, os.fsencode(folder))

    def attached_to(self) -> str | None:
        return os.fsdecode(self._read(_ATTACHED_TO)) or None

    def note_folders(self, *folders: str) -> None:
        """List the run's folders elsewhere on this machine, for `daskrig clean`."""
        noted = {_machine(): [*folders, *self._folders()]}  # each pool adds its own
        with suppress(OSError):
            (self.path / _FOLDERS).write_text(json.dumps(noted))

    def remove_leftovers(self) -> None:
        """Remove a dead run's `private/`, and the folders that it noted on this machine.

        Without the first, a job that starts after all ends at once.
        """
        shutil.rmtree(self.path / "private", ignore_errors=True)
        with suppress(OSError, *_DAMAGE):
            # Or somebody else may have written the list.
            if is_private(self.path) and (folders := self._folders()):
                for folder in map(Path, folders):
                    if folder.name.startswith("daskrig-"):
                        shutil.rmtree(folder, ignore_errors=True)
                self._remove(_FOLDERS)

    def finish(self) -> None:
        self._remove(_FOLDERS)
        self.forget_driver()

    def _folders(self) -> list[str]:
        with suppress(*_DAMAGE):
            return list(json.loads(self._read(_FOLDERS))[_machine()])
        return []

    def _read(self, name: str) -> bytes:
        with suppress(OSError):
            return (self.path / name).read_bytes()
        return b""

    def _remove(self, name: str) -> bool:
        with suppress(OSError):
            (self.path / name).unlink()
            return True
        return False


def write_whole(path: Path, data: bytes, mode: int | None = None) -> None:
    """Nobody reads half of it, and a full disk leaves the old file. Raises `OSError`."""
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                draft.chmod(mode)
            file.write(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def create(runs_dir: Path, *, is_cluster: bool = True) -> Run:
    """Make a private folder for a new run, marked as live. Raises `OSError`."""
    runs_dir = runs_dir.absolute()
    runs_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    now = time.time()
    while True:
        # UTC and the fraction of the second keep the names in order.
        path = runs_dir / f"{_stamp(now)}-{int(now % 1 * 0x10000):04x}"
        with suppress(FileExistsError):
            path.mkdir(mode=0o700)
            break
        now += 1 / 0x10000
    try:
        Run(path).note_driver(os.getpid())
        for folder in ("workers", "jobs"):
            (path / folder).mkdir(mode=0o700)
    except OSError:  # a full disk may still allow an empty file
        shutil.rmtree(path, ignore_errors=True)
        raise
    if is_cluster and (parent := os.environ.get(SUBMITTED_VARIABLE)):
        append_to_log(path / _PARENT, os.fsencode(parent))
        append_to_log(Path(parent, _CLUSTERS), os.fsencode(path) + b"\0")
    return Run(path)


def create_spare(runs_dir: Path) -> Run:
    """Make a run among the temporary files, where `all_runs(runs_dir)` finds it too."""
    try:
        folder = spare_for(runs_dir)
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        return create(folder if is_private(folder) else Path(tempfile.mkdtemp(prefix="daskrig-")))
    except OSError as error:
        raise ConfigError(
            f"Neither {runs_dir} nor a temporary folder can be written ({error.strerror}). "
            "Set `runs_dir` to a folder of yours that has room."
        ) from None


def spare_for(folder: Path) -> Path:
    """Name this user's stand-in for a folder that can't be written, as in a read-only home."""
    digest = zlib.crc32(os.fsencode(folder.absolute()))
    return Path(tempfile.gettempdir(), f"daskrig-{os.getuid()}-{digest:08x}")


def all_runs(runs_dir: Path) -> list[Run]:
    """List this user's runs, newest first."""
    paths: list[Path] = []
    with suppress(OSError):
        paths += runs_dir.absolute().iterdir()
    with suppress(OSError):
        if is_private(spare := spare_for(runs_dir)):
            paths += spare.iterdir()
    paths.sort(key=lambda path: path.name, reverse=True)
    return [Run(path) for path in paths if _NAME.fullmatch(path.name) and _is_run(path)]


def at(folder: str) -> Run | None:
    """Return the run in this folder, if it is one."""
    path = Path(os.path.expanduser(folder))
    return Run(path.resolve()) if _is_run(path) else None


def find(runs_dir: Path, wanted: str | None) -> Run:
    """Find a run by its name or the start of it; by default, the latest."""
    runs = all_runs(runs_dir)
    matches = [run for run in runs if run.name.startswith(wanted or "")]
    if matches and (not wanted or len(matches) == 1):
        # The latest is the last that the user started, not one that a driver's job did meanwhile.
        chosen = (run for run in matches if not ((run.path / _TRIAL).exists() or run.parent()))
        run = next(chosen, matches[0])
        return Run(run.path.resolve()) if run.is_submitted else run  # which may be a link
    if matches:
        names = ", ".join(run.name for run in matches[:5])
        raise ConfigError(f"{len(matches)} runs start with {wanted!r}: {names}. Give more of one.")
    problem = f"There is no run {wanted!r} in" if wanted else "There are no runs in"
    latest = f" The latest are {', '.join(run.name for run in runs[:3])}." if runs else ""
    raise ConfigError(
        f"{problem} {runs_dir}.{latest}\n"
        "  If it is elsewhere, give its folder (`cluster.run_dir`) or the profile that it used."
    )


def prune(runs_dir: Path, stop: Callable[[], bool] = lambda: False) -> list[Run]:
    """Delete the runs that are neither among the newest nor recently written, and return them.

    A run stays whole if it is live, may have left jobs, or holds a file that isn't ours.
    """
    pruned = []
    if not any(map(_holds_old_runs, (runs_dir, spare_for(runs_dir)))):
        return []
    for run in all_runs(runs_dir)[KEEP_RUNS:]:
        if stop():
            break
        with suppress(OSError):  # another driver may be pruning too
            if _is_spent(run):
                shutil.rmtree(run.path)
                pruned.append(run)
    return pruned


def _holds_old_runs(folder: Path) -> bool:
    """A quick look, since every start pays for it. The first name is that of the oldest run."""
    recent = time.time() - KEEP_DAYS * 86400
    with suppress(OSError, ValueError):
        oldest = min(filter(_NAME.fullmatch, os.listdir(folder)))
        return oldest < _stamp(recent) or (folder / oldest).lstat().st_mtime <= recent
    return False


def _stamp(moment: float) -> str:
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime(moment))


def _is_spent(run: Run) -> bool:
    recent = time.time() - KEEP_DAYS * 86400
    if run.path.is_symlink() or run.path.stat().st_mtime > recent or run.is_alive():
        return False
    for path in run.path.rglob("*"):
        name = path.relative_to(run.path).as_posix()
        if path.is_symlink() or path.stat().st_mtime > recent:
            return False
        if name in ("workers", "jobs") or name.partition("/")[0] == "private":
            continue
        if not _OURS.fullmatch(name):  # as `ledger.jsonl`, which stays while jobs may be left
            return False
    return True


def _is_run(path: Path) -> bool:
    # Unlike Path.exists, this is False for a colleague's private folder.
    names = (RECORD, DRIVER, SUBMITTED, LEDGER)
    return any(os.path.isfile(path / name) for name in names)


def _machine() -> str:
    """Name the space in which our process id means something. Containers have their own."""
    try:
        return f"{os.uname().nodename} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return os.uname().nodename


def _birth(pid: int) -> float | None:
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except psutil.NoSuchProcess:
        return None
    except psutil.AccessDenied:
        return 0.0
