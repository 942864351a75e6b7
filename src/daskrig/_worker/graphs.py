"""Compute the Dask graphs of items where the items run.

Dask would send their tasks to the cluster. There they wait behind other items, so one that hangs
would make its neighbours time out.
"""

import threading
from collections.abc import Mapping
from typing import Any

import dask
from distributed import futures_of, get_client

_lock = threading.Lock()
_batches = 0  # that are running; Dask's configuration is the whole process's
_before: Any = None


class ComputedHere:
    """Unless the user has chosen a scheduler. Making a client sets "dask.distributed"."""

    def __enter__(self) -> None:
        global _batches, _before
        config = dask.config.config
        with _lock:
            _batches += 1
            if config.get("scheduler") in (None, "dask.distributed"):
                _before = config.get("scheduler")
                config["scheduler"] = _compute

    def __exit__(self, *_: object) -> None:
        global _batches
        config = dask.config.config
        with _lock:
            _batches -= 1
            if not _batches and config.get("scheduler") is _compute:
                config["scheduler"] = _before


def _compute(graph: Any, keys: Any, **options: Any) -> Any:
    tasks = dict(graph if isinstance(graph, Mapping) else graph.__dask_graph__())
    # Only the cluster has the data of futures. Dask finds some of them only as it sets out.
    if not futures_of(tasks):
        try:
            return dask.get(tasks, keys, **options)
        except ValueError as error:
            if not str(error).startswith("Missing dependency"):
                raise
    return get_client().get(graph, keys, **options)
