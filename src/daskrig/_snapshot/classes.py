"""Classes that workers can't import, such as the script's.

One travels whole once for each call, which gets a copy of its own. After that it goes by a token,
in both directions. That is much faster, and results come back as instances of the driver's own
class, even from a checkpoint.

A class that a setup step carries is the exception. It stays on the worker and calls share it, or a
preloaded object would be no instance of the class that an item knows.
"""

import contextlib
import enum
import functools
import pickle
import sys
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from daskrig._snapshot.state.variables import Variable

_tokens: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
_from_steps: WeakValueDictionary[str, type] = WeakValueDictionary()
_ENUMS_OWN = {"_value_", "_name_", "_sort_order_", "__objclass__", "_inverted_"}


@dataclass(eq=False, repr=False)
class Copies:
    """One call's or step's copies, on a worker."""

    for_step: bool = False
    classes: dict[str, type] = field(default_factory=dict)
    sentinels: dict[int, object] = field(default_factory=dict)
    namespaces: dict[int, dict[str, Any]] = field(default_factory=dict)  # the script's globals
    carried: dict[Any, Any] = field(default_factory=dict)  # by the tokens of `identities`
    variables: list[Variable] = field(default_factory=list)  # to lay over classes from steps


current: ContextVar[Copies | None] = ContextVar("copies", default=None)


def named_class(token: str) -> type:
    """Find a class by `module:qualname:id`. Checkpoints refer to this function by its name."""
    copies = current.get()
    if copies and token in copies.classes:
        return copies.classes[token]
    if (known := _classes.get(token)) is not None:
        return known
    module, qualname, _ = token.split(":")
    with contextlib.suppress(KeyError, AttributeError):
        found: Any = functools.reduce(getattr, qualname.split("."), sys.modules[module])
        if isinstance(found, type):
            return found
    for other, cls in reversed(list(_classes.items())):
        if other.startswith(f"{module}:{qualname}:"):
            return cls
    raise pickle.UnpicklingError(f"the class {module}.{qualname} is not defined")


def script_globals(key: int, new: dict[str, Any]) -> dict[str, Any]:
    """The call's one copy of the globals whose id in the driver is `key`."""
    copies = current.get()
    return copies.namespaces.setdefault(key, new) if copies else new


def token_for(cls: type) -> str:
    if cls not in _tokens:
        token = f"{cls.__module__}:{cls.__qualname__}:{uuid.uuid4().hex[:12]}"
        _classes[token] = cls
        _tokens.setdefault(cls, token)  # Another thread may have been first.
    return _tokens[cls]


def is_known(cls: type) -> bool:
    """Under `debug`, items run beside the script, whose classes need not have been sent."""
    return cls in _tokens or vars(sys.modules["__main__"]).get(cls.__qualname__) is cls


def reduce_to_token(cls: type) -> tuple[Any, ...]:
    return named_class, (token_for(cls),)


def reduce_to_copy(cls: type, whole: tuple[Any, ...], for_step: bool) -> tuple[Any, ...]:
    """Change cloudpickle's account of a class, which would share one copy among all calls."""
    make, arguments, state, *_, fill = whole
    if not for_step:
        arguments = (*arguments[:-2], None, arguments[-1])  # without cloudpickle's tracking id
    members = {}
    if issubclass(cls, enum.Enum):  # cloudpickle leaves out what `__init__` gave each member
        members = {name: own_attributes(member) for name, member in cls.__members__.items()}
    return _make, (token_for(cls), make, arguments), (fill, state, members), None, None, _fill


def own_attributes(member: enum.Enum) -> dict[str, Any]:
    return {name: value for name, value in vars(member).items() if name not in _ENUMS_OWN}


def keep_original(token: str) -> type:
    """Under `debug`, a step uses the driver's own class."""
    _from_steps[token] = _classes[token]
    return _classes[token]


def sentinel(number: int) -> object:
    """`object()` has only its identity, so the function and the items must get the same copy."""
    copies = current.get()
    return copies.sentinels.setdefault(number, object()) if copies else object()


def _make(token: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    copies = current.get()
    assert copies is not None
    cls = _from_steps.get(token)
    if cls is None:
        cls = make(*arguments)
        _tokens[cls] = token
        _classes.setdefault(token, cls)
    if copies.for_step:
        _from_steps[token] = cls
    copies.classes[token] = cls
    return cls


def _fill(cls: Any, parts: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    fill, state, members = parts
    copies = current.get()
    assert copies is not None
    if copies.for_step or _from_steps.get(_tokens[cls]) is not cls:
        fill(cls, state)
        for name, attributes in members.items():
            vars(getattr(cls, name)).update(attributes)
        return
    for name, value in state[0].items():
        is_enums_own = isinstance(cls, enum.EnumType) and (name.startswith("_") or name in members)
        if name != "_abc_impl" and not is_enums_own:
            copies.variables.append(Variable(cls, name, value))
