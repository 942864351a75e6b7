"""Make daskrig importable in a process that may not have it.

This file's text is sent, and run before daskrig exists there, so it imports nothing of daskrig.
"""

import json
import pkgutil
import sys
import zlib
from importlib import metadata
from importlib.abc import ExecutionLoader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, spec_from_loader
from pathlib import Path
from typing import Any


class _Sources(MetaPathFinder, ExecutionLoader):
    """Imports from memory, so that there is no file to leave behind."""

    def __init__(self, version: str, packed: bytes) -> None:
        self.daskrig_version = version
        self.packed = packed
        self._files: dict[str, str] = json.loads(zlib.decompress(packed))

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> "ModuleSpec | None":
        return spec_from_loader(fullname, self) if self.get_filename(fullname) else None

    def get_filename(self, fullname: str) -> str:
        stem = fullname.replace(".", "/")
        return next((n for n in (f"{stem}.py", f"{stem}/__init__.py") if n in self._files), "")

    def is_package(self, fullname: str) -> bool:
        return self.get_filename(fullname).endswith("/__init__.py")

    def get_source(self, fullname: str) -> str:
        return self._files[self.get_filename(fullname)]

    def are_installed(self) -> bool:
        """The version is no proof: two installs from git may share one."""
        if not (spec := find_spec("daskrig")) or not spec.origin:
            return False
        root = Path(spec.origin).parents[1]
        try:
            return all((root / n).read_text("utf-8") == text for n, text in self._files.items())
        except OSError:
            return False


def load_remote(version: str, packed: bytes, name: "str | None") -> Any:
    """Return the object called `name`, or else a worker plugin that does nothing."""
    try:
        _install(version, packed)
    except Exception:
        # A plugin's error would stop the worker's start. It is reported when the guard goes in.
        if name:
            raise
    found = pkgutil.resolve_name(name or "distributed:WorkerPlugin")
    return found if name else found()


def _install(version: str, packed: bytes) -> None:
    """Make the driver's code importable, unless it is already, or another copy is in use."""
    sent: Any = next((f for f in sys.meta_path if hasattr(f, "daskrig_version")), None)
    if sent and sent.packed == packed:
        return
    if not sent and "daskrig" in sys.modules:
        # None: a checkout on the import path, whose version nothing records.
        if (present := _installed_version()) not in (version, None):
            raise ImportError(f"it has loaded daskrig {present}, and the driver has {version}")
        return
    if any(getattr(sys.modules.get(module), name, None) for module, name in _SIGNS_OF_USE):
        if (used := sent.daskrig_version) != version:
            raise ImportError(f"another driver uses it with daskrig {used}, and this has {version}")
        return
    sources = _Sources(version, packed)
    if sent or not sources.are_installed():
        for module in [module for module in sys.modules if module.partition(".")[0] == "daskrig"]:
            del sys.modules[module]
        sys.meta_path[:] = [sources, *(finder for finder in sys.meta_path if finder is not sent)]


_SIGNS_OF_USE = (("daskrig._worker.batch", "guard"), ("daskrig._attach.external_proxy", "hosted"))


def _installed_version() -> "str | None":
    try:
        return metadata.version("daskrig")
    except metadata.PackageNotFoundError:
        return None
