"""The names under which `daskrig up` and `daskrig run` keep clusters, one private file each."""

import json
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import platformdirs

from daskrig._errors import ConfigError, StartupError
from daskrig._runs import Run, spare_for
from daskrig._system.files import is_private, write_private

_NAME = re.compile(r"\w[\w.-]{0,63}")
_ELSEWHERE = "Set XDG_STATE_HOME to a folder that has room, for the command and for its scripts."


@dataclass(frozen=True)
class Entry:
    host: str
    pid: int
    run_dir: str = ""  # empty while the cluster starts
    address: str = ""
    key_file: str | None = None
    dashboard: str | None = None

    @property
    def holder(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_alive(self) -> bool:
        if self.run_dir:
            return Run(Path(self.run_dir)).is_alive()
        if self.host != socket.gethostname():
            return True
        try:
            os.kill(self.pid, 0)
        except OSError:
            return False
        return True


def path_of(name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise ConfigError(
            f"{name[:80]!r} can't name a cluster. Use up to 64 letters, digits, '_', '.' and '-'."
        )
    usual = platformdirs.user_state_path("daskrig") / "clusters"
    for folder in (usual, spare_for(usual)):  # the home may be read-only
        path = folder / f"{name}.json"
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (folder == usual or is_private(folder)) and (
                os.access(folder, os.W_OK) or path.exists()
            ):
                return path
    raise StartupError(f"{usual}, where clusters' names are kept, can't be written. {_ELSEWHERE}")


def look_up(name: str) -> Entry:
    """The entry of a cluster that lives, though it may still be starting."""
    path = path_of(name)
    entry = _read(path)
    start = f"`daskrig up --name {name}`"
    if entry is None:
        running = [
            p.stem for p in sorted(path.parent.glob("*.json")) if (e := _read(p)) and e.is_alive()
        ]
        others = f" Running now: {', '.join(running)}." if running else ""
        raise StartupError(f"No cluster is named {name!r}.{others} Start it with {start}.")
    if not entry.is_alive():
        raise StartupError(
            f"The name {name!r} is stale: its cluster was kept by {entry.holder}, which has ended. "
            f"Start it again with {start}."
        )
    return entry


@contextmanager
def claim(name: str) -> Iterator[None]:
    """Hold the name, taking it over if it is stale."""
    path = path_of(name)
    own = Entry(socket.gethostname(), os.getpid())
    try:
        while not _create(path, own):
            if (other := _read(path)) and other.is_alive():
                raise ConfigError(
                    f"A cluster named {name!r} is already running, kept by {other.holder}. "
                    f"Attach to it, stop it, or choose another name. (Its file is {path}.)"
                )
            # Look again: another process may have replaced the stale file meanwhile.
            if _read(path) == other:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise StartupError(f"The cluster's name can't be stored: {error}. {_ELSEWHERE}") from None
    try:
        yield
    finally:
        if (entry := _read(path)) and entry.holder == own.holder:
            path.unlink(missing_ok=True)


def announce(
    name: str, run_dir: Path, address: str, key_file: str | None, dashboard: str | None
) -> None:
    """Say where the cluster of a name that was claimed is."""
    entry = Entry(socket.gethostname(), os.getpid(), str(run_dir), address, key_file, dashboard)
    os.replace(_draft(path := path_of(name), entry), path)


def _draft(path: Path, entry: Entry) -> Path:
    draft = path.with_suffix(f".{entry.host}-{entry.pid}")
    write_private(draft, json.dumps(asdict(entry)).encode())
    return draft


def _create(path: Path, entry: Entry) -> bool:
    """Linking is atomic on NFS too, and shows no half-written file."""
    draft = _draft(path, entry)
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        draft.unlink()
    return True


def _read(path: Path) -> Entry | None:
    with suppress(OSError, ValueError, TypeError):
        return Entry(**json.loads(path.read_bytes()))
    return None
