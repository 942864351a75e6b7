"""The user's modules on a worker: imported from the driver's text, and anew when that changes.

A generation is one consistent set of them. A call that needs another text of a module that is
already imported starts a new generation, and calls that are still running keep theirs.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import types
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path
from typing import Any

from daskrig._snapshot.code.sources import SentText, Stamp, digest_of, source_stamp
from daskrig._snapshot.code.user_code import is_users_file, is_users_module
from daskrig._snapshot.state.digests import Digest
from daskrig._snapshot.state.variables import Key, entries_of, key_of


@dataclass(eq=False, repr=False)
class _Version:
    """Which text of a module a generation has, or will import."""

    digest: bytes
    sent: SentText | None = None
    file: str = ""  # once it is imported
    stamp: Stamp | None = None


@dataclass(eq=False, repr=False)
class Generation:
    versions: dict[str, _Version] = field(default_factory=dict)
    # Digests of what each variable held after its import, with its owner to keep the id in use.
    baseline: dict[Key, tuple[bytes, Any]] = field(default_factory=dict)
    late: set[str] = field(default_factory=set)  # modules that items imported, in a call's state
    inherited: dict[str, dict[str, tuple[bytes, Any]]] = field(default_factory=dict)
    handed_on: set[Key] = field(default_factory=set)  # those of `inherited` that are in place
    set_aside: dict[str, types.ModuleType] = field(default_factory=dict)  # while not current

    def accepts(self, sources: Mapping[str, SentText]) -> bool:
        return all(starmap(self._has_room_for, sources.items()))

    def pin(self, sources: Mapping[str, SentText]) -> None:
        for name, sent in sources.items():
            if (version := self.versions.get(name)) is None:
                version = self.versions.setdefault(name, _Version(sent.digest))
            if version.sent is None or version.sent.reloads is None:
                version.sent = sent
            if sent.reloads is not None:  # The driver has it, so the call has its variables.
                self.late.discard(name)

    def is_outdated(self, but: Container[str] = ()) -> bool:
        """Whether a module that the call doesn't name, but may yet import, has been edited."""
        return any(
            version.file
            and name not in but
            and source_stamp(version.file) not in (version.stamp, None)
            for name, version in list(self.versions.items())
        )

    def _has_room_for(self, name: str, sent: SentText) -> bool:
        version = self.versions.get(name)
        if version is None or (version.file and self is current and name not in sys.modules):
            self.versions.pop(name, None)  # `Upload` removes modules.
            return _digest_of_loaded(name) in (None, sent.digest)
        if version.sent is sent:
            return True
        reloads = {version.sent and version.sent.reloads, sent.reloads} - {None}
        return version.digest == sent.digest and len(reloads) <= 1


current = Generation()
items_running = 0
is_worker = False  # Under `debug`, the modules are the driver's, and are left as they are.
first_variables: dict[str, str] = {}  # of the environment, before any setup step
_import_path: tuple[str, ...] = ()
_followed: set[str] = set()  # folders that came from drivers
_after_import: dict[str, Callable[[types.ModuleType], None]] = {}
_extensions: dict[str, Stamp | None] = {}  # the user's compiled modules, by file


def install() -> None:
    """From now on, note what the user's modules hold just after they are imported."""
    global is_worker
    if not is_worker:
        first_variables.update(os.environ)
    is_worker = True
    _add_finder()


def _add_finder() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def after_import(name: str, callback: Callable[[types.ModuleType], None]) -> None:
    _add_finder()
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        _after_import[name] = callback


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


def is_shadowed(folders: tuple[str, ...], but: Container[str] = ()) -> bool:
    """Whether these folders have a module of their own by the name of an imported one."""
    for name, version in list(current.versions.items()):
        home = os.path.dirname(version.file.removesuffix("/__init__.py"))
        if "." not in name and name not in but and home in _followed and name in sys.modules:
            found = importlib.machinery.PathFinder.find_spec(name, list(folders))
            if found and found.origin and found.origin != version.file:
                return True
    return False


def has_rebuilt_extension() -> bool:
    """Only a new process can load a compiled module again."""
    return any(source_stamp(file) not in (stamp, None) for file, stamp in list(_extensions.items()))


def begin_generation(sources: Mapping[str, SentText]) -> Generation:
    """Set the imported modules aside. What setup has put in them is handed on."""
    old = current
    new = Generation(inherited=dict(old.inherited))
    for name in sources.keys() - old.versions.keys():  # imported before `install`, or installed
        if name in sys.modules:
            old.versions[name] = _Version(_digest_of_loaded(name) or b"")
    compiled = _packages_with_extensions()
    for name, version in old.versions.items():
        if name in sys.modules:
            new.inherited[name] = _changed_since_import(sys.modules[name])
        if name.partition(".")[0] in compiled and name not in sources:
            new.versions[name] = version
    make_current(new, keep=new.versions.keys())
    importlib.invalidate_caches()
    return new


def make_current(generation: Generation, keep: Any = ()) -> None:
    global current
    for name in current.versions.keys() - keep:
        if name in sys.modules:
            current.set_aside[name] = sys.modules.pop(name)
    sys.modules.update(generation.set_aside)
    generation.set_aside.clear()
    current = generation


def forget_late_imports() -> None:
    """They saw an earlier call's variables, and may have registered themselves in its copies."""
    compiled = _packages_with_extensions() if current.late else set()
    for name in current.late:
        if name.partition(".")[0] not in compiled and name in sys.modules:
            del sys.modules[name]
            parent, _, last = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(last, None)
            current.versions[name].file = ""
    current.late.clear()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """One import may change another module's variables. That is none of setup's work."""
    known = {name for name in current.versions if name in sys.modules}
    yield
    new = [name for name in list(current.versions) if name in sys.modules and name not in known]
    for name in new if len(new) > 1 else ():
        note_baseline(vars(sys.modules[name]), name)


def note_baseline(owner: Any, module: str, depth: int = 3) -> None:
    """`owner` is a module's globals, a class, or part of something that can't be pickled."""
    for name, value in list((vars(owner) if isinstance(owner, type) else owner).items()):
        if str(name).startswith("__") or key_of(owner, name) in current.handed_on:
            continue
        digest = Digest(value)
        current.baseline[key_of(owner, name)] = (digest.bytes, owner)
        kind = type(value)
        if not depth:
            continue
        if issubclass(kind, type) and value.__module__ == module:
            note_baseline(value, module, depth - 1)
        elif not digest.is_whole and (inner := entries_of(value)) is not None:
            note_baseline(inner, module, depth - 1)


def _changed_since_import(module: types.ModuleType) -> dict[str, tuple[bytes, Any]]:
    changed = {}
    for name, value in list(vars(module).items()):
        known = current.baseline.get(key_of(vars(module), name))
        if known and known[0] != Digest(value).bytes:
            changed[name] = (known[0], value)
    return changed


def _packages_with_extensions() -> set[str]:
    """Importing part of one again may fail, since its compiled part can't be."""
    return {
        name.partition(".")[0]
        for name, module in list(sys.modules.items())
        if getattr(module, "__dict__", {}).get("__file__") in _extensions
        and is_users_module(module)
    }


def _digest_of_loaded(name: str) -> bytes | None:
    try:
        return digest_of(Path(vars(sys.modules[name])["__file__"]).read_bytes())
    except (OSError, KeyError, TypeError):
        return None


class _Finder:
    """Finds modules as Python would, and gives the user's our loader."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        others: list[Any] = [finder for finder in sys.meta_path if finder is not cls]
        specs = (
            each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is None or not spec.has_location:
            return spec
        if type(spec.loader) is importlib.machinery.SourceFileLoader:
            if name in _after_import:
                spec.loader = _NotifyingLoader(name, spec.origin)
            elif is_worker and (name in current.versions or is_users_file(spec.origin)):
                spec.loader = _UsersLoader(name, spec.origin)
        elif type(spec.loader) is importlib.machinery.ExtensionFileLoader and is_users_file(
            spec.origin
        ):
            _extensions[spec.origin] = source_stamp(spec.origin)
        return spec


class _NotifyingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        if callback := _after_import.pop(self.name, None):
            callback(module)


class _UsersLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType | None:
        stamp = source_stamp(self.path)
        on_disk = self.get_data(self.path)
        version = current.versions.setdefault(fullname, _Version(b""))
        text = zlib.decompress(version.sent.compressed) if version.sent else on_disk
        version.digest = digest_of(text)
        version.file = self.path
        version.stamp = stamp
        if not version.sent:  # No fingerprint has its code, so a checkpoint must go by the file.
            sys.audit("daskrig.import", self.path, stamp)
        # Python trusts bytecode from the same second as an edit that left the size as it was.
        compiled = source_stamp(importlib.util.cache_from_source(self.path))
        if text == on_disk and stamp and (compiled is None or compiled[1] > stamp[1]):
            code = super().get_code(fullname)
            if source_stamp(self.path) == stamp:  # Else it was edited in this very moment.
                return code
        return self.source_to_code(text, self.path)

    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        note_baseline(vars(module), self.name)
        for name, (digest, value) in current.inherited.pop(self.name, {}).items():
            if current.baseline.get(key_of(vars(module), name), (None,))[0] == digest:
                vars(module)[name] = value
                current.handed_on.add(key_of(vars(module), name))
        if items_running:
            current.late.add(self.name)
