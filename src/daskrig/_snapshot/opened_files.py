"""Note which files items open, for checkpoints, and to know when a worker's caches are stale.

Python reports its own `open` to an audit hook. Libraries that open files from C report nothing, so
the constructors of the usual ones are wrapped.
"""

import contextlib
import functools
import os
import re
import stat
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from daskrig._snapshot import modules
from daskrig._snapshot.bytecode import keeps_until
from daskrig._snapshot.sources import Stamp
from daskrig._snapshot.user_code import OWN_FOLDER, is_users_file

SYSTEM_FILE = re.compile(r"/(proc|sys|dev(?!/shm))(/|$)|.*\.pyc(\.\d+)?$")
# What a library opens there is its own: data, caches, credentials.
_LIBRARIES = re.compile(
    rf"(/(etc|usr|run|var/(lib|cache))|{re.escape(sys.prefix)}/(lib|lib64|share|etc))/"
    rf"|{re.escape(os.path.expanduser('~'))}/\.|.*/(site|dist)-packages/"
)
_READS_CODE = re.compile(r"importlib|linecache\.py$|pkgutil\.py$")
_C_OPENERS = {"h5py": "File.__init__", "netCDF4": "Dataset.__init__", "rasterio": "open"}


@dataclass
class Opened:
    """What one item did with files. A stamp of `None` is that of a file that wasn't there."""

    read: dict[str, Stamp | None] = field(default_factory=dict)  # and folders that it listed
    kept: dict[str, Stamp | None] = field(default_factory=dict)  # read for later items too
    written: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.read or self.kept or self.written)


@dataclass
class _Item:
    cached_names: frozenset[str]  # of functions whose results are cached
    opened: Opened = field(default_factory=Opened)
    may_be_written: set[str] = field(default_factory=set)


kept_by_caches: dict[str, Stamp | None] = {}  # all that this worker's caches were filled from
_items: dict[int, _Item] = {}  # by thread
_mapped: dict[str, Stamp | None] = {}  # writable mappings, until they are seen to change
_quiet = threading.local()


def stamp_of(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return -1, status.st_mtime_ns
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def run_watched(
    run: Callable[..., Any],
    cached_names: frozenset[str],
    report: Callable[[Opened], None],
    *args: Any,
) -> Any:
    """Run an item, and report its files even if it raises."""
    _install()
    thread = threading.get_ident()
    outer = _items.get(thread)  # Under `debug`, an item may make a call of its own.
    _items[thread] = item = _Item(cached_names)
    try:
        return run(*args)
    finally:
        del _items[thread]
        if outer:
            _items[thread] = outer
        if item.opened or _mapped:
            report(_settled(item))


def note_mapped(file: str) -> None:
    _mapped[file] = stamp_of(file)


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    _quiet.on = True
    try:
        yield
    finally:
        _quiet.on = False


def _settled(item: _Item) -> Opened:
    opened = item.opened
    for path, before in list(_mapped.items()):
        if stamp_of(path) != before and _mapped.pop(path, None):
            opened.written.add(path)
    for path in list(item.may_be_written):
        before = opened.read.get(path, opened.kept.get(path))
        if stamp_of(path) != before:
            opened.written.add(path)
        elif before is None:  # Not every word of a command is a file.
            opened.read.pop(path, None)
            opened.kept.pop(path, None)
    kept_by_caches.update({k: v for k, v in opened.kept.items() if k not in opened.written})
    # Copies, since a thread that the item left behind may still be adding to these.
    written = {path for path in list(opened.written) if os.path.lexists(path)}
    return Opened(dict(opened.read), dict(opened.kept), written)


@functools.cache
def _install() -> None:
    """An audit hook can't be removed, and slows a process a little. So it is added when needed."""
    sys.addaudithook(_hear)
    for name, opener in _C_OPENERS.items():
        modules.after_import(name, functools.partial(_wrap, opener))


def _wrap(opener: str, module: types.ModuleType) -> None:
    *outer, name = opener.split(".")
    owner = functools.reduce(getattr, outer, module)
    original = getattr(owner, name)

    @functools.wraps(original)
    def open_file(*args: Any, **kwargs: Any) -> Any:
        given = args[len(outer) :]  # without `self`
        path = given[0] if given else next(iter(kwargs.values()), None)
        mode = given[1] if given[1:] else kwargs.get("mode", "r")
        if _items:
            _note(path, "read" if mode == "r" else "either" if "r" in str(mode) else "write")
        return original(*args, **kwargs)

    with contextlib.suppress(TypeError):  # Some builds make a class that can't be changed.
        setattr(owner, name, open_file)


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if not _items:
        return
    if event == "open":
        path, _, flags = args
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            _note(path, "write")
        else:
            _note(path, "either" if flags & os.O_RDWR else "read")
    elif event in ("os.listdir", "os.scandir"):
        _note(args[0] or ".", "list")
    elif event in ("os.rename", "os.link", "os.symlink"):
        _note(args[1], "write")
    elif event == "daskrig.import":
        for item in list(_items.values()):
            item.opened.kept.setdefault(*args)
    elif event == "os.mkdir":
        _note(args[0], "make")
    elif event == "sqlite3.connect":
        _note(args[0], "either")
    elif event in ("subprocess.Popen", "os.system"):
        command = args[1] if event == "subprocess.Popen" else [args[0]]
        for argument in map(os.fsdecode, command):
            for word in {argument, *re.split(r"[\s=<>|;'\"]+", argument)}:
                _note(word, "command")


def _note(given: Any, how: str) -> None:
    if (
        not given
        or not isinstance(given, str | bytes | os.PathLike)
        or getattr(_quiet, "on", False)
    ):
        return
    try:
        path = os.path.abspath(os.fsdecode(given))
    except OSError:  # The current folder is gone. The item's own `open` will say so.
        return
    if SYSTEM_FILE.match(path):
        return
    this_thread = threading.get_ident()
    if this_thread in _items:
        frames = {this_thread: sys._getframe(2)}
    elif _is_library_business(sys._getframe(2), path):
        return
    else:  # Zarr and fsspec read on threads of their own, for whichever item is waiting.
        frames = sys._current_frames()
    for thread, item in list(_items.items()):
        if thread in frames:
            _note_for(item, frames[thread], path, how)


def _note_for(item: _Item, frame: types.FrameType, path: str, how: str) -> None:
    if _is_library_business(frame, path):
        return
    stamp = stamp_of(path)
    is_folder = stamp is not None and stamp[0] < 0
    if how == "write" or (how == "make" and stamp is None):
        item.opened.written.add(path)
    elif how != "make" and is_folder == (how == "list"):
        is_kept = any(_keeps(each, item) for each in _frames_in_item(frame))
        (item.opened.kept if is_kept else item.opened.read).setdefault(path, stamp)
        if how in ("either", "command"):
            item.may_be_written.add(path)


def _frames_in_item(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame and frame.f_code is not run_watched.__code__:
        yield frame
        frame = frame.f_back


def _is_library_business(innermost: types.FrameType, path: str) -> bool:
    """Whether a library opens one of its own files, Python reads code, or `tiles` its source."""
    for frame in _frames_in_item(innermost):
        file = frame.f_code.co_filename
        if is_users_file(file) or frame.f_globals.get("__name__") == "__main__":
            return frame is not innermost and bool(_LIBRARIES.match(path))
        if _READS_CODE.search(file) or file.startswith(os.path.join(OWN_FOLDER, "_tiles")):
            return True
    return bool(_LIBRARIES.match(path))


def _keeps(frame: types.FrameType, item: _Item) -> bool:
    """Whether this function may keep what it reads, for items that will not open the file."""
    code = frame.f_code
    if code.co_name == "__get__" and code.co_filename.endswith("functools.py"):
        return True  # `cached_property`
    if not is_users_file(code.co_filename):
        return False
    if code.co_name in item.cached_names or code.co_name == "<module>":
        return True
    return frame.f_lasti <= keeps_until(code) and code.co_name != "__init__"
