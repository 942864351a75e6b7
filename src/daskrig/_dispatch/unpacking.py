"""Load, in the driver, the values that a batch has brought back."""

import io
import pickle
from typing import Any

from daskrig._dispatch.failures import raise_if_ctrl_c
from daskrig._dispatch.work import ItemError, Results
from daskrig._events import Bus
from daskrig._snapshot.items import PLAIN_RESULTS
from daskrig._worker.exceptions import Failure, summary

_STANDARD = {"builtins", "collections", "datetime", "pathlib"}


def unpack(bus: Bus, results: Results, position: int) -> Any:
    """Return one value, or the `ItemError` that stands in for it."""
    value = results.values[position]
    try:
        return value if type(value) in PLAIN_RESULTS else results.load(value)
    except BaseException as problem:
        raise_if_ctrl_c(problem)
        failure = Failure(
            "pickle",
            f"returned a result that can't be unpickled in the driver ({summary(problem)})",
        )
        error = ItemError(
            results.work,
            results.indices[position],
            failure,
            results.seconds[position],
            results.worker,
        )
        error.announce(bus)
        return error


def unpack_all(results: Results) -> list[Any] | None:
    """`None` if one of the values can't be loaded."""
    if PLAIN_RESULTS.issuperset(map(type, results.values)):
        return results.values
    load = results.load
    try:
        return [each if type(each) in PLAIN_RESULTS else load(each) for each in results.values]
    except BaseException as problem:
        raise_if_ctrl_c(problem)
        return None


def unpack_if_standard(results: Results) -> list[Any] | None:
    """`None` unless all is of Python's or NumPy's own types, whose loading never blocks."""
    if results.table:
        return None
    try:
        return [
            _StandardUnpickler(io.BytesIO(each)).load() if type(each) is bytes else each
            for each in results.values
        ]
    except BaseException:  # `unpack` meets it again, and says whose it is.
        return None


class _StandardUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package == "numpy":
            return super().find_class(module, name)
        # Only classes, since a function such as `eval` may run anything.
        if package in _STANDARD and type(found := super().find_class(module, name)) is type:
            return found
        raise pickle.UnpicklingError(module)
