"""What a worker's modules keep from call to call, for as long as nothing that they read changes."""

import copy
from collections.abc import Callable
from typing import Any

from daskrig._snapshot.code.bytecode import reads
from daskrig._snapshot.code.user_code import CACHED_FUNCTION, layers_of
from daskrig._snapshot.state.digests import Digest
from daskrig._snapshot.state.variables import Key, Variable, key_of, write
from daskrig._snapshot.worker import modules, opened_files


class Caches:
    """Only the thread whose turn it is to begin a batch changes it."""

    def __init__(self) -> None:
        self.wrappers: dict[int, Any] = {}
        self.variables: dict[Key, Variable] = {}  # each with the driver's empty value
        self._digests: dict[Key, bytes] = {}  # of the variables that they may have been filled from
        self._surroundings: Any = None
        self._last: list[Variable] = []  # those of the call that ran last

    @property
    def may_keep_files(self) -> bool:
        has_results = any(type(each) is CACHED_FUNCTION for each in list(self.wrappers.values()))
        return bool(has_results or self.variables or modules.current.late)

    def prepare(
        self,
        variables: list[Variable],
        digests: Callable[[], dict[Key, bytes]],
        surroundings: Any,
        afresh: bool,
    ) -> list[Any]:
        """Empty what is stale for a call. Returns Numba's functions that must be compiled again."""
        if variables is self._last:
            return []
        changed: set[Key] = set()
        if self.wrappers or self.may_keep_files:
            self._digests |= {each.key: Digest(each.value).bytes for each in self._last}
            changed = {key for key, now in digests().items() if self._digests.get(key, now) != now}
            files = list(opened_files.kept_by_caches.items())
            is_edited = any(opened_files.stamp_of(path) != stamp for path, stamp in files)
            if changed or is_edited or afresh or surroundings != self._surroundings:
                self._empty()
        self._surroundings = surroundings
        self._last = variables
        return self._drop_compiled(changed)

    def distrust(self) -> None:
        """Filling one may have had an effect that is now undone, so the next call begins anew."""
        self._surroundings = None

    def clear(self) -> None:
        """Let go of a generation's."""
        self._empty()
        self.wrappers.clear()
        self.variables.clear()
        self._digests.clear()
        self._last = []

    def _empty(self) -> None:
        for function in self.wrappers.values():
            if type(function) is CACHED_FUNCTION:
                function.cache_clear()
        for variable in self.variables.values():
            write(variable.owner, variable.name, copy.copy(variable.value))
        modules.forget_late_imports()
        opened_files.kept_by_caches.clear()

    def _drop_compiled(self, changed: set[Key]) -> list[Any]:
        """Numba and JAX compile the values of globals in."""
        if not changed or not any(changed & _globals_of(each) for each in self.wrappers.values()):
            return []
        for function in self.wrappers.values():
            getattr(function, "clear_cache", tuple)()
        # Those that were found last are called by the others. One with a signature was compiled on
        # import, in the driver too.
        return [
            each
            for each in reversed(self.wrappers.values())
            if getattr(each, "_can_compile", False)
        ]


def _globals_of(wrapper: Any) -> set[Key]:
    *_, inner = layers_of(wrapper)
    keys = set()
    for name, use in reads(inner.__code__).globals.items():
        keys.add(key_of(inner.__globals__, name))
        owner = getattr(inner.__globals__.get(name), "__dict__", None)
        keys |= {key_of(owner, path[0]) for path in use.paths if path}
    return keys


caches = Caches()
