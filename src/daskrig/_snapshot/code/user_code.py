"""Tell the user's own code from that of Python and of installed libraries."""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

OWN_FOLDER = str(Path(__file__).resolve().parents[2])
_PYTHONS_FOLDER = os.path.dirname(os.path.realpath(os.__file__))
CACHED_FUNCTION = type(functools.cache(abs))
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built into Python or an extension


@functools.lru_cache(16384)
def is_users_file(filename: str) -> bool:
    """Editable installs are the user's own."""
    if filename.startswith("<"):
        return not filename.startswith("<frozen ")
    return _is_users_folder(os.path.dirname(os.path.abspath(filename)))


@functools.lru_cache(4096)
def _is_users_folder(folder: str) -> bool:
    folder = _real_folder(folder)
    inside = os.path.join(folder, "")
    is_library = "/site-packages/" in inside or "/dist-packages/" in inside
    if is_library or inside.startswith((f"{_PYTHONS_FOLDER}/", f"{OWN_FOLDER}/")):
        return False
    path = Path(folder)
    if os.path.exists(path / "__init__.py") and path.parent != path:
        # `pip install --target` puts a package beside its record, in a folder of any name.
        is_installed = any(path.parent.glob(f"{path.name}-*.dist-info"))
        return not is_installed and _is_users_folder(str(path.parent))
    return True


@functools.lru_cache(4096)
def _real_folder(folder: str) -> str:
    """`realpath` would look at the same parents again, for each of a hundred packages."""
    parent, name = os.path.split(folder)
    if not name or os.path.islink(folder):
        return os.path.realpath(folder)
    return os.path.join(_real_folder(parent), name)


def is_users_module(module: types.ModuleType | None) -> bool:
    if module is None:  # Loaded from a path, or by `exec`.
        return True
    names = getattr(module, "__dict__", {})
    if (name := names.get("__name__", "")) == "__main__":
        return True
    if isinstance(file := names.get("__file__"), str):
        return is_users_file(file)
    if folder := next(iter(names.get("__path__", ())), None):
        return is_users_file(os.path.join(folder, "__init__.py"))
    package = str(name).partition(".")[0]
    if package != name and package in sys.modules:  # Extensions make submodules with no file.
        return is_users_module(sys.modules[package])
    return package not in sys.stdlib_module_names


def is_importable(module: Any) -> bool:
    """Whether this is a module of the user's that workers import, unlike the script."""
    if not isinstance(module, types.ModuleType):
        return False
    name = vars(module).get("__name__", "")
    if name == "__main__" or sys.modules.get(name) is not module or not is_users_module(module):
        return False
    send_whole_unless_importable(name)
    by_value = cloudpickle.list_registry_pickle_by_value()
    return not by_value or not any(f"{name}.".startswith(f"{other}.") for other in by_value)


@functools.cache
def send_whole_unless_importable(name: str) -> None:
    """A file that was loaded by its path, as plugins and tests often are, is like the script."""
    module = sys.modules.get(name)
    package = name.partition(".")[0]
    if name != "__main__" and str(getattr(module, "__file__", "")).endswith(".py"):
        with contextlib.suppress(Exception):
            if not any(finder.find_spec(package, None) for finder in sys.meta_path):
                cloudpickle.register_pickle_by_value(module)


def module_of(namespace: dict[str, Any]) -> types.ModuleType | None:
    """The importable module of the user's that has these globals."""
    if (name := namespace.get("__name__")) == "__main__":
        return None
    module = sys.modules.get(str(name))
    return (
        module if getattr(module, "__dict__", None) is namespace and is_importable(module) else None
    )


def is_library_function(fn: Any) -> bool:
    """Whether a library's module offers this function under its name."""
    module = sys.modules.get(fn.__module__)
    return not is_users_module(module) and getattr(module, fn.__name__, None) is fn


def is_users(thing: Any) -> bool:
    """Whether this is a function or a class of the user's."""
    if type(thing) is types.FunctionType:
        if thing.__globals__.get("__name__") == "__main__":
            return True
        return is_users_file(thing.__code__.co_filename) and not is_library_function(thing)
    if not issubclass(type(thing), type):
        return False
    module = sys.modules.get(thing.__module__)
    # `make_dataclass` and `new_class` give their own module to the classes that they make.
    made = thing.__module__ in ("types", "abc") and thing.__name__ not in vars(module)
    return bool(thing.__flags__ & _HEAP_TYPE) and (made or is_users_module(module))


def is_code(value: Any) -> bool:
    """Not by `isinstance`, which would wake a lazy proxy."""
    return issubclass(type(value), (type, types.FunctionType, types.ModuleType))


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_generated(fn: Any) -> bool:
    """Whether `dataclass`, `NamedTuple` or the like wrote this method, as each version pleases."""
    inner = inspect.unwrap(fn)
    if not inspect.isfunction(inner):
        return False
    code = inner.__code__
    if not is_users(inner):
        return "<locals>" not in code.co_qualname or inner.__name__.startswith("_")
    # attrs writes a number into `__hash__` that differs from run to run.
    is_attrs_hash = code.co_filename.startswith("<attrs") and code.co_name == "__hash__"
    in_named_tuple = str(inner.__globals__.get("__name__")).startswith("namedtuple_")
    return is_attrs_hash or in_named_tuple or code.co_qualname.startswith("__create_fn__")


def functions_in(member: Any) -> list[Any]:
    """The callables behind a member of a class, such as a property's getter and setter."""
    kind = type(member)  # Not `isinstance`, which would wake a lazy proxy.
    if issubclass(kind, staticmethod | classmethod):
        return [member.__func__]
    if issubclass(kind, property):
        return [fn for fn in (member.fget, member.fset, member.fdel) if fn]
    if issubclass(kind, functools.cached_property):
        return [member.func]
    if issubclass(kind, functools.partialmethod):
        return [functools.partial(member.func, *member.args, **member.keywords)]
    if issubclass(kind, functools.singledispatchmethod):
        return [member.dispatcher]
    if kind is types.FunctionType or (callable(member) and wrapped_by(member) is not None):
        return [member]
    return []


def wrapped_by(wrapper: Any) -> Any:
    """As `functools.wraps` notes it. This runs none of the wrapper's own code."""
    try:
        return object.__getattribute__(wrapper, "__dict__").get("__wrapped__")
    except (AttributeError, TypeError):
        return None


def innermost(wrapper: Any) -> Any:
    inner = wrapped_by(wrapper)
    return wrapper if inner is None else innermost(inner)


def layers_of(member: Any) -> Iterator[Any]:
    """A decorated function, and everything beneath it down to the `def`."""
    for layer in functions_in(member):
        while layer is not None:
            yield layer
            layer = wrapped_by(layer)


def cells_of(fn: types.FunctionType) -> dict[str, Any]:
    """The variables that a function closes over, without those that are still empty."""
    found = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def defaults_of(fn: types.FunctionType) -> dict[str, Any]:
    positional = reversed(fn.__code__.co_varnames[: fn.__code__.co_argcount])
    defaults = dict(zip(positional, reversed(fn.__defaults__ or ()), strict=False))
    return defaults | (fn.__kwdefaults__ or {})
