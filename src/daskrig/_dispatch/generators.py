"""Notice a random generator that would be copied to every worker."""

import inspect
import random
from contextlib import suppress
from functools import partial
from typing import Any


def carried_generator(fn: Any) -> str | None:
    """Name a generator that the function itself refers to. One deeper down may be unused."""
    carried: dict[str, Any] = {}
    while isinstance(fn, partial):
        carried |= {f"argument {n}": value for n, value in enumerate(fn.args, 1)} | fn.keywords
        fn = fn.func
    if inspect.isfunction(fn):
        with suppress(ValueError):  # a cell is empty
            names = inspect.getclosurevars(fn)
            carried |= names.nonlocals
            # An imported module makes its own on each worker.
            carried |= names.globals if fn.__module__ == "__main__" else {}
    return next((name for name, value in carried.items() if _is_generator(value)), None)


def _is_generator(value: Any) -> bool:
    kind = type(
        value.__self__ if inspect.isroutine(value) and hasattr(value, "__self__") else value
    )
    return kind is random.Random or (
        kind.__module__.startswith("numpy.random") and kind.__name__ in ("Generator", "RandomState")
    )
