"""How a worker finds its own copy of a module, function or class that the driver names."""

import dataclasses
import enum
import importlib
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from daskrig._plain_data import PlainData
from daskrig._snapshot.code.user_code import is_importable, is_users, layers_of
from daskrig._snapshot.state.pickling import ATOMS
from daskrig._snapshot.state.variables import Reference, file_of


def reference_to_module(module: types.ModuleType) -> Any:
    """A module, without all of its variables."""
    is_plain = sys.modules.get(module.__name__) is module and is_importable(module)
    return Reference(importlib.import_module, (module.__name__,)) if is_plain else module


def module_globals(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(name))


def find_function(module: str, qualname: str, depth: int) -> Any:
    layers = list(layers_of(member_of(importlib.import_module(module), qualname)))
    if depth >= len(layers):
        raise pickle.UnpicklingError(f"the worker's import of {module} makes no {qualname}")
    return layers[-1 - depth]


def member_of(module: types.ModuleType, qualname: str) -> Any:
    found: Any = module
    for name in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def cell_of(fn: types.FunctionType, index: int) -> Any:
    return (fn.__closure__ or ())[index]


class Wrapper(PlainData):
    """What a decorator has made of a module's function. It may keep results, or compiled code."""

    function: Any


class Outline(PlainData):
    """What no variable can set right, if a class's file was edited after the driver imported it."""

    cls: type
    parts: dict[str, str]
    methods: tuple[str, ...]

    @staticmethod
    def of(cls: type, is_workers: Callable[[str, Any], Any] = lambda *_: False) -> "Outline":
        values: dict[str, Any] = dict(getattr(cls, "_field_defaults", {}))
        if dataclasses.is_dataclass(cls):
            values = {field.name: field.default for field in dataclasses.fields(cls)}
        if issubclass(cls, enum.Enum):
            values = {name: member.value for name, member in cls.__members__.items()}
        parts = {
            name: repr(value)
            for name, value in values.items()
            if type(value) in (*ATOMS, str) and not is_workers(f"{cls.__qualname__}.{name}", value)
        }
        parts[""] = str([[base.__name__ for base in cls.__bases__], list(values)])
        own = [name for name, member in vars(cls).items() if any(map(is_users, layers_of(member)))]
        return Outline(cls, parts, tuple(own))

    def check(self) -> None:
        """On a worker, where `cls` is the worker's own."""
        here = Outline.of(self.cls)
        if not (
            self.parts.items() <= here.parts.items() and set(here.methods) <= set(self.methods)
        ):
            raise pickle.UnpicklingError(
                f"the class {self.cls.__qualname__} was edited after the script imported "
                f"{self.cls.__module__}. Reload that with `importlib.reload`, or start again"
            )


class OpenFile(PlainData):
    """The file that one of a module's objects has open in the driver."""

    handle: Any  # on a worker, its own
    file: str

    def check(self) -> None:
        own = file_of(self.handle)
        if own and os.path.basename(own) != os.path.basename(self.file):
            raise pickle.UnpicklingError(
                f"the script has opened {self.file} where its module's import opens {own}, and an "
                "open file can't be sent. Pass the file's name, and open it inside the function"
            )
