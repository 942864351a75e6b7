"""Refuse an item for which `x is MISSING` would be false on a worker, and true in the loop.

`identities` keeps instances, lists and dicts one object, and `nans` NumPy's and Python's NaN. Any
other number, text or tuple has nowhere to hold a token, so its copy is another object.
"""

import contextlib
import inspect
import pickle
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from daskrig._snapshot.code.instructions import Use
from daskrig._snapshot.code.user_code import is_code
from daskrig._snapshot.identities import can_be_followed, is_array, is_container
from daskrig._snapshot.items import pack_result
from daskrig._snapshot.state.digests import NullFile
from daskrig._snapshot.state.pickling import ByValuePickler

Compared = dict[int, tuple[str, Any]]  # by id: each value, with its name in the code


class ComparedByIdentity(pickle.PicklingError):
    """Its text follows an item's name."""

    fix = "Test with `==`, or make the marker None or a member of an Enum."


def compared_in(name: str, value: Any, use: Use) -> Iterator[tuple[int, tuple[str, Any]]]:
    """What code tests with `is`, of one variable and its attributes, if a copy would fail that."""
    for path in use.paths_compared:
        found = value
        for step in path:
            found = inspect.getattr_static(found, step, None)
        if _arrives_as_copy(found):
            yield id(found), (".".join((name, *path)), found)


def check_item(compared: Compared, args: Any) -> None:
    search = _Search(compared)
    with contextlib.suppress(Exception):  # The real pickler says what is wrong.
        search.dump(args)
    if name := search.found:
        raise ComparedByIdentity(
            f"holds `{name}`, and the code tests `is {name}`, which a worker's copy would fail"
        )


def _arrives_as_copy(value: Any) -> bool:
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    # Loading any other library's pickle might have effects.
    if library != "numpy" and library not in sys.stdlib_module_names:
        return False
    if is_code(value) or is_container(value) or can_be_followed(kind):
        return False
    try:
        return pickle.loads(pack_result(value)) is not value
    except Exception:
        return False


class _Search(ByValuePickler):
    """Goes through all that pickle would, since it is asked for each object's persistent id."""

    def __init__(self, compared: Compared) -> None:
        super().__init__(NullFile())
        self.found = ""
        self._compared = compared

    def persistent_id(self, obj: Any) -> int | None:
        """Pickle leaves out whatever has one."""
        if id(obj) in self._compared:
            self.found = self._compared[id(obj)][0]
        is_left_out = is_code(obj) or issubclass(type(obj), Future)
        return 0 if is_left_out or (is_array(obj) and not obj.dtype.hasobject) else None
