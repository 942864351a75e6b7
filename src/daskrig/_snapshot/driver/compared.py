"""Refuse what would make `x is np.nan` false on a worker, where it is true in the loop.

`identities` keeps instances, lists and dicts one object. A number, a text or a tuple has nowhere
to hold a token, so its copy is always another object.
"""

import contextlib
import inspect
import pickle
import sys
import types
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from daskrig._snapshot.code.bytecode import reads
from daskrig._snapshot.code.instructions import Use
from daskrig._snapshot.code.user_code import cells_of, defaults_of, is_code, is_users
from daskrig._snapshot.identities import can_be_followed, is_container
from daskrig._snapshot.state.digests import NullFile, described
from daskrig._snapshot.state.pickling import ByValuePickler

Compared = dict[int, tuple[str, Any]]  # by id: each value, with its name in the code


def compared_in(name: str, value: Any, use: Use) -> Iterator[tuple[int, tuple[str, Any]]]:
    """What code tests with `is`, of one variable and its attributes, if a copy would fail that."""
    for path in use.paths_compared:
        found = value
        for step in path:
            found = inspect.getattr_static(found, step, None)
        if _arrives_as_copy(found):
            yield id(found), (".".join((name, *path)), found)


def check_item(compared: Compared, args: Any) -> None:
    _Search(compared, enters_code=False).check(args)


def check_function(compared: Compared, fn: Any) -> None:
    """Within one pickle, only numbers that were one object become several."""
    if numbers := {key: each for key, each in compared.items() if type(each[1]) in (int, float)}:
        _Search(numbers, enters_code=True).check(fn)


def _arrives_as_copy(value: Any) -> bool:
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    # Loading any other library's pickle might have effects.
    if library != "numpy" and library not in sys.stdlib_module_names:
        return False
    if is_code(value) or is_container(value) or can_be_followed(kind):
        return False
    try:
        return pickle.loads(pickle.dumps(value)) is not value
    except Exception:
        return False


class _Search(ByValuePickler):
    """Goes through all that pickle would, since it is asked for each object's persistent id."""

    def __init__(self, compared: Compared, enters_code: bool) -> None:
        super().__init__(NullFile())
        self._compared = compared
        self._enters_code = enters_code
        self._found = ""

    def check(self, value: Any) -> None:
        with contextlib.suppress(Exception):  # The real pickler says what is wrong.
            self.dump(value)
        if self._found:
            raise pickle.PicklingError(
                f"it holds `{self._found}`, which the code tests with `is`, and a worker's copy "
                "would be another object. Test with `==` or `math.isnan`, or use `object()` as a "
                "marker"
            )

    def persistent_id(self, obj: Any) -> int | None:
        """Pickle leaves out whatever has one."""
        if id(obj) in self._compared:
            self._found = self._compared[id(obj)][0]
        if self._is_entered(obj) or obj is described:
            return None
        kind = type(obj)
        is_array = issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ()))
        is_left_out = is_code(obj) or issubclass(kind, Future)
        return 0 if is_left_out or (is_array and not obj.dtype.hasobject) else None

    def reducer_override(self, obj: Any) -> Any:
        if not self._is_entered(obj):
            return super().reducer_override(obj)
        named = [obj.__globals__.get(name) for name in reads(obj.__code__).named_globals]
        # A variable is the same object as itself, also on a worker.
        held = [
            each for each in (*named, *cells_of(obj).values()) if id(each) not in self._compared
        ]
        return described, (), (defaults_of(obj), held)

    def _is_entered(self, obj: Any) -> bool:
        return self._enters_code and type(obj) is types.FunctionType and is_users(obj)
