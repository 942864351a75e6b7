"""Lay the driver's values over a worker's variables, and put the worker's own back.

Batches on several threads may lay the same variable. The first writes it, and the last restores it.
"""

import os
import threading
from dataclasses import dataclass
from typing import Any

from daskrig._snapshot.state.digests import Digest
from daskrig._snapshot.state.variables import Key, Variable, key_of, read, write
from daskrig._snapshot.worker import modules


@dataclass(eq=False, repr=False)
class _Laid:
    variable: Variable
    resting: Any
    users: int = 0


lock = threading.RLock()  # guards the next
_laid: dict[Key, _Laid] = {}


def lay(variables: list[Variable], is_nested: bool) -> list[Key]:
    """Returns what to give `take_away`. A nested call's values are laid over the outer call's."""
    keys: list[Key] = []
    with lock:
        try:
            for variable in variables:
                key = variable.key
                while is_nested and key in _laid:
                    key = (key[0], key[1], key[2] - 1)
                if key not in _laid:
                    resting = read(variable.owner, variable.name)
                    write(variable.owner, variable.name, variable.value)
                    _laid[key] = _Laid(variable, resting)
                _laid[key].users += 1
                keys.append(key)
        except BaseException:
            take_away(keys, None)
            raise
    return keys


def hold(variable: Variable) -> Key:
    """Like `lay`, for a variable that an item is about to set itself."""
    with lock:
        resting = read(variable.owner, variable.name)
        _laid.setdefault(variable.key, _Laid(variable, resting)).users += 1
        return variable.key


def set_at_rest(owner: Any, name: Any, value: Any) -> None:
    with lock:
        if laid := _laid.get(key_of(owner, name)):
            laid.resting = value


def at_rest(owner: Any, name: Any) -> Any:
    with lock:
        laid = _laid.get(key_of(owner, name))
        return laid.resting if laid else read(owner, name)


def take_away(keys: list[Key], before: dict[Key, bytes] | None) -> None:
    """`before` has a step's digests: what the step has changed stays."""
    with lock:
        for key in reversed(keys):
            laid = _laid[key]
            laid.users -= 1
            if laid.users:
                continue
            del _laid[key]
            variable = laid.variable
            now = read(variable.owner, variable.name)
            if variable.owner is os.environ:
                if before is not None and now != variable.value:
                    continue
            elif before is not None and Digest(now).bytes != before[variable.key]:
                modules.current.baseline[variable.key] = (before[variable.key], variable.owner)
                continue
            variable.value = now  # The call's next batch goes on from here.
            write(variable.owner, variable.name, laid.resting)
