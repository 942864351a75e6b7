"""Note which files items open, for checkpoints, and to know when a worker's caches are stale.

Python reports its own `open` to an audit hook. Libraries that open files from C report nothing, so
the constructors of the usual ones are wrapped. So are `os.stat` and its like, since an item may
only look for a file, or at its size.
"""

import contextlib
import functools
import os
import re
import stat
import sys
import threading
import types
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from daskrig._snapshot.code.bytecode import keeps_until
from daskrig._snapshot.code.sources import Stamp
from daskrig._snapshot.code.user_code import OWN_FOLDER, is_users_file
from daskrig._snapshot.state import mapped_arrays
from daskrig._snapshot.worker import modules

# Patterns, left to `re` to compile, since most workers never need them.
SYSTEM_FILE = r"/(proc|sys|dev(?!/shm))(/|$)|.*\.pyc(\.\d+)?$"
# What a library opens there is its own: data, caches, credentials.
_LIBRARIES = (
    rf"(/(etc|usr|run|var/(lib|cache))|{re.escape(sys.prefix)}/(lib|lib64|share|etc))/"
    rf"|{re.escape(os.path.expanduser('~'))}/\.|.*/(site|dist)-packages/"
)
_LOOKS_LIKE_PATH = r"\.{0,2}/.*|.*\.[A-Za-z]\w{0,7}"
_PLAIN = r"[\w ./~+,()-]+"
_READS_CODE = r"importlib|linecache\.py$|pkgutil\.py$"
_OWN_OPENERS = (os.path.join(OWN_FOLDER, "_tiles"), mapped_arrays.__file__)
_PATH_MODULES = {"genericpath", "posixpath", "pathlib", "pathlib._abc", "pathlib._local"}
_C_OPENERS = {"h5py": "File.__init__", "netCDF4": "Dataset.__init__", "rasterio": "open"}


@dataclass(eq=False, repr=False)
class Opened:
    """What one item did with files. A stamp of `None` is that of a file that wasn't there."""

    read: dict[str, Stamp | None] = field(default_factory=dict)  # and folders that it listed
    kept: dict[str, Stamp | None] = field(default_factory=dict)  # read for later items too
    written: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.read or self.kept or self.written)


@dataclass(eq=False, repr=False)
class _Item:
    cached_names: Container[str]  # of functions whose results are cached
    opened: Opened = field(default_factory=Opened)
    may_be_written: set[str] = field(default_factory=set)
    looked_for: set[str] = field(default_factory=set)


kept_by_caches: dict[str, Stamp | None] = {}  # all that this worker's caches were filled from
_items: dict[int, _Item] = {}  # by thread
_lock = threading.Lock()  # guards that, and whether `_LOOKERS` are wrapped
_stat = os.stat
_LOOKERS: dict[str, Any] = {"stat": os.stat, "lstat": os.lstat, "access": os.access}


def stamp_of(path: str) -> Stamp | None:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return -1, status.st_mtime_ns
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def may_be_stored(missing: str, is_name: bool) -> bool:
    """A text that names no file may be a password or a signed URL."""
    return bool(
        (is_name or re.fullmatch(_LOOKS_LIKE_PATH, missing)) and re.fullmatch(_PLAIN, missing)
    )


def run_watched(
    run: Callable[..., Any],
    cached_names: Container[str],
    report: Callable[[Opened], None] | None,
    *args: Any,
) -> Any:
    """Run an item, and report its files even if it raises."""
    _install()
    thread = threading.get_ident()
    outer = _items.get(thread)  # Under `debug`, an item may make a call of its own.
    with _lock:
        _items[thread] = item = _Item(cached_names)
        vars(os).update(_WATCHED)
    try:
        return run(*args)
    finally:
        with _lock:
            del _items[thread]
            if outer:
                _items[thread] = outer
            if not _items:  # Under `debug` this is the driver, which can't pickle the wrappers.
                vars(os).update(_LOOKERS)
        if item.opened or mapped_arrays.writable:
            opened = _settled(item)
            if report:
                report(opened)


def _settled(item: _Item) -> Opened:
    opened = item.opened
    for path, mapped in list(mapped_arrays.writable.items()):
        if stamp_of(path) != mapped:
            mapped_arrays.writable.pop(path, None)
            opened.written.add(path)
    for path in list(item.may_be_written):
        before = opened.read.get(path, opened.kept.get(path))
        if stamp_of(path) != before:
            opened.written.add(path)
        elif (
            before is None and path not in item.looked_for
        ):  # Not every word of a command is a file.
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
    for name in ("fd", "dir_fd", "follow_symlinks", "effective_ids"):
        able = vars(os)[f"supports_{name}"]  # `shutil` asks.
        able.update(_WATCHED[key] for key, look in _LOOKERS.items() if look in able)
    for name, opener in _C_OPENERS.items():
        modules.after_import(name, functools.partial(_wrap, opener))


def _watched(look: Callable[..., Any]) -> Callable[..., Any]:
    """Libraries look at many files for reasons of their own, so only the user's code counts."""

    @functools.wraps(look)
    def watched(path: Any, *args: Any, **options: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in _PATH_MODULES:
            frame = frame.f_back
        is_path = isinstance(path, os.PathLike)
        is_name = (is_path or type(path) is str) and options.get("dir_fd") is None
        # Not for daskrig's own code, since `_is_users` itself looks at files.
        if is_name and not frame.f_code.co_filename.startswith(OWN_FOLDER) and _is_users(frame):
            text = os.fsdecode(path)
            if may_be_stored(text, is_name=is_path) or stamp_of(text):
                _note(text, "look")
        return look(path, *args, **options)

    return watched


_WATCHED = {name: _watched(look) for name, look in _LOOKERS.items()}


def _is_users(frame: types.FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename) or frame.f_globals.get("__name__") == "__main__"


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
    if not given or not isinstance(given, str | bytes | os.PathLike):
        return
    try:
        path = os.path.abspath(os.fsdecode(given))
    except OSError:  # The current folder is gone. The item's own `open` will say so.
        return
    if re.match(SYSTEM_FILE, path):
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
        if how in ("either", "command", "look"):
            item.may_be_written.add(path)
        if how == "look":
            item.looked_for.add(path)


def _frames_in_item(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame and frame.f_code is not run_watched.__code__:
        yield frame
        frame = frame.f_back


def _is_library_business(innermost: types.FrameType, path: str) -> bool:
    """Whether a library opens one of its own files, Python reads code, or daskrig an array."""
    for frame in _frames_in_item(innermost):
        file = frame.f_code.co_filename
        if _is_users(frame):
            return frame is not innermost and bool(re.match(_LIBRARIES, path))
        if re.search(_READS_CODE, file) or file.startswith(_OWN_OPENERS):
            return True
    return bool(re.match(_LIBRARIES, path))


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
