"""Make daskrig importable in a process that may not have it.

This file's text is sent, and run before daskrig exists there, so it imports nothing of daskrig.
"""

import json
import pkgutil
import sys
import zlib
from contextlib import suppress
from importlib import metadata
from importlib.abc import ExecutionLoader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from typing import Any


class _Sources(MetaPathFinder, ExecutionLoader):
    """Imports from memory, so that there is no file to leave behind."""

    def __init__(self, version: str, packed: bytes) -> None:
        self.daskrig_version = version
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


def arrive(version: str, packed: bytes, name: str) -> Any:
    """Return the object called `name`."""
    _install(version, packed)
    return pkgutil.resolve_name(name)


def arrive_as_plugin(version: str, packed: bytes) -> Any:
    """An error here would stop the worker's start. It is reported when the worker is enlisted."""
    with suppress(Exception):
        _install(version, packed)
    return pkgutil.resolve_name("distributed:WorkerPlugin")()


def _install(version: str, packed: bytes) -> None:
    sent = [finder for finder in sys.meta_path if hasattr(finder, "daskrig_version")]
    present = getattr(sent[0], "daskrig_version", None) if sent else _installed_version()
    if present == version:
        return
    if not sent and "daskrig" in sys.modules:
        if present is None:
            return  # a checkout on the import path, whose version nothing records
        raise ImportError(f"it has loaded daskrig {present}, and the driver has {version}")
    if any(getattr(sys.modules.get(module), name, None) for module, name in _SIGNS_OF_USE):
        raise ImportError(f"another driver uses it with daskrig {present}, and this has {version}")
    for module in [module for module in sys.modules if module.partition(".")[0] == "daskrig"]:
        del sys.modules[module]
    sys.meta_path[:] = [_Sources(version, packed), *(f for f in sys.meta_path if f not in sent)]


_SIGNS_OF_USE = (("daskrig._worker.batch", "guard"), ("daskrig._backends.attach.foreign", "hosted"))


def _installed_version() -> "str | None":
    try:
        return metadata.version("daskrig")
    except metadata.PackageNotFoundError:
        return None
