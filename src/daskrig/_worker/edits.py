"""Notice that a module of the user's has been edited since this worker imported it."""

import os
import sys

_stamps: dict[str, tuple[int, int]] = {}  # by file
_modules_seen = 0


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


def any_edited() -> bool:
    return any(_stamp(file) not in (stamp, None) for file, stamp in list(_stamps.items()))


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        with open(file, "rb", buffering=0) as opened:  # NFS answers a plain `stat` from its cache
            status = os.fstat(opened.fileno())
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
