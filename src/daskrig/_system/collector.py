"""Python's garbage collector."""

import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def call_uncollected(build: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """For what makes many objects and no garbage. It would set off passes over the whole heap."""
    if not gc.isenabled():  # by the user, or by another thread, which will enable it again
        return build(*args, **kwargs)
    try:
        gc.disable()
        return build(*args, **kwargs)
    finally:
        gc.enable()
