"""Variables that steps set. Each step's are a layer, which can be renewed or taken away alone."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

Values = Mapping[str, str | None]

_BLAS_VARIABLES = {
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
}
_lock = threading.Lock()
_layers: dict[Hashable, Values] = {}
_originals: dict[str, str | None] = {}
# The latest resizing of each library whose limit holds only for the thread that sets it.
_resizings: dict[str, Callable[[], object]] = {}
_this_thread = threading.local()  # those that it has run, by the same keys


def set_layer(key: Hashable, values: Values) -> None:
    """Set a layer, which keeps its place among the others. An empty one is taken away."""
    with _lock:
        names = {*_layers.get(key, ()), *values}
        _layers[key] = values
        if not values:
            del _layers[key]
        for name in names:
            _originals.setdefault(name, os.environ.get(name))
            wishes = [layer[name] for layer in _layers.values() if name in layer]
            if (value := wishes[-1] if wishes else _originals.pop(name)) is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if "TZ" in names:
            time.tzset()


def with_implied(values: Values) -> Values:
    """BLAS heeds OpenMP's variable only if its own is unset, and daskrig has set that."""
    if not (threads := _count(values.get("OMP_NUM_THREADS"))):
        return values
    return {**dict.fromkeys(_BLAS_VARIABLES.values(), str(threads)), **values}


def resize_thread_pools(values: Values, undo: ExitStack) -> bool:
    """Libraries read their variables as they load, and NumPy's have already.

    Tell whether other threads must `catch_up`.
    """
    variables = {**_BLAS_VARIABLES, "openmp": "OMP_NUM_THREADS"}
    wanted = {api: n for api, name in variables.items() if (n := _count(values.get(name)))}
    if wanted:
        from threadpoolctl import ThreadpoolController

        for library in ThreadpoolController().lib_controllers:
            if threads := wanted.get(library.internal_api):
                undo.callback(_resize, library, library.num_threads)
                _resize(library, threads)
    return bool(wanted and _resizings)


def _resize(library: Any, threads: int) -> None:
    layer = getattr(library, "threading_layer", "")
    if library.internal_api in ("openmp", "mkl") or layer == "openmp":
        _resizings[library.filepath] = partial(library.set_num_threads, threads)
        catch_up()
    else:
        library.set_num_threads(threads)


def catch_up() -> None:
    """Run each resizing once on this thread, so that a limit which the user sets later stays."""
    done = vars(_this_thread)
    for path, resize in _resizings.copy().items():
        if done.get(path) is not resize:
            done[path] = resize
            resize()


def _count(text: str | None) -> int:
    first = (text or "").partition(",")[0].strip()
    return int(first) if first.isdecimal() and len(first) < 6 else 0
