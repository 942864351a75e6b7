"""Keep a worker's imports like the driver's: follow its import path, and notice edited modules."""

import os
import sys
from importlib.machinery import PathFinder

_stamps: dict[str, tuple[int, int]] = {}  # by file
_origins: dict[str, str] = {}  # the files of top-level modules
_modules_seen = 0
_import_path: tuple[str, ...] = ()
_followed: set[str] = set()  # folders that came from drivers


def start_from(folders: tuple[str, ...]) -> None:
    """Note the driver's folders that `sys.path` has already."""
    global _import_path
    _import_path = folders
    _followed.update(folders)


def follow(folders: tuple[str, ...]) -> None:
    """Put the folders on `sys.path` in the driver's order, behind whatever setup has put first."""
    if folders != _import_path:
        first = next((at for at, folder in enumerate(sys.path) if folder in _followed), 0)
        sys.path[first:] = [*folders, *(rest for rest in sys.path[first:] if rest not in folders)]
        start_from(folders)


def note_imports(folders: tuple[str, ...]) -> None:
    global _modules_seen
    if len(sys.modules) == _modules_seen:
        return
    _modules_seen = len(sys.modules)
    own = tuple(os.path.join(folder, "") for folder in folders)
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, type(sys)) else None
        # The folder of a script may hold its environment too.
        if not isinstance(file, str) or not file.startswith(own) or "-packages/" in file:
            continue
        if file not in _stamps and name.partition(".")[0] != "daskrig" and (stamp := _stamp(file)):
            _stamps[file] = stamp
            if "." not in name:
                _origins[name] = file


def any_outdated(folders: tuple[str, ...]) -> bool:
    """Whether one has been edited, or another script has a module of its own by that name."""
    for name, file in list(_origins.items()):
        found = PathFinder.find_spec(name, list(folders))
        if found and found.origin and found.origin != file:
            return True
    return any(_stamp(file) not in (stamp, None) for file, stamp in list(_stamps.items()))


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        with open(file, "rb", buffering=0) as opened:  # NFS answers a plain `stat` from its cache
            status = os.fstat(opened.fileno())
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
