"""Turn the keywords of Dask's `LocalCluster` into settings."""

import contextlib
import inspect
import math
from collections.abc import Mapping
from typing import Any

from daskrig._errors import ConfigError
from daskrig._spec.machine import Machine
from daskrig._spec.messages import did_you_mean, quoted
from daskrig._spec.steps import Env

# A script that was written for a batch cluster should still run on a laptop.
_BATCH_KEYWORDS = (
    *("account", "cores", "env_extra", "job_extra", "job_extra_directives", "job_script_prologue"),
    *("log_directory", "max_workers", "mem", "memory", "min_workers", "ncpus", "project", "queue"),
    *("threads", "walltime", "worker_extra_args"),
)


def local_settings(
    keywords: Mapping[str, Any], machine: Machine
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings, and the keywords that have no effect."""
    left = dict(keywords)
    cores = machine.cores
    workers = left.pop("n_workers", None)
    threads = left.pop("threads_per_worker", None)
    for name, count in (("n_workers", workers), ("threads_per_worker", threads)):
        if count is not None and not (hasattr(count, "__index__") and count >= 0):
            raise ConfigError(f"{name} must be a whole number, not {quoted(count)}.")
    merged = 1  # how many of Dask's workers one of ours stands for
    if left.pop("processes", None) is False:
        merged = workers or 1
        threads = merged * (threads or 1) if workers or threads else cores
        workers = 1
    elif workers is None and not threads:
        from daskrig._dask.internals import nprocesses_nthreads

        workers, threads = nprocesses_nthreads(cores)
    elif workers is None:
        workers = max(1, cores // threads)
    elif not threads:
        threads = math.ceil(cores / workers) if workers else 1

    settings = {"workers": workers, "threads": threads}
    if memory := _memory(left.pop("memory_limit", None), machine.memory):
        settings["memory"] = f"{memory * merged}B"
    if resources := left.pop("resources", None):
        settings["resources"] = resources
    if "dashboard_address" in left:
        address = left.pop("dashboard_address")
        settings["dashboard"] = False if address is None else str(address)
    variables = {name: str(value) for name, value in (left.pop("env", None) or {}).items()}
    settings["setup"] = [*([Env(**variables)] if variables else []), *left.pop("plugins", ())]
    if left:
        _check_names(left)
    return settings, [name for name, value in left.items() if value is not None]


def _memory(limit: Any, whole: int) -> int | None:
    """Read a limit as Dask does: bytes, text, or a fraction of the machine."""
    from dask.utils import parse_bytes

    if not limit or limit == "auto":
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(limit) <= 1:
            return int(float(limit) * whole)
    try:
        return int(parse_bytes(limit if isinstance(limit, str) else float(limit)))
    except (TypeError, ValueError, OverflowError):
        raise ConfigError(f"memory_limit can't be {quoted(limit)}. Write '8GB'.") from None


def _check_names(keywords: Mapping[str, Any]) -> None:
    from distributed import LocalCluster, Nanny, Worker

    known = set(_BATCH_KEYWORDS).union(
        *(inspect.signature(kind).parameters for kind in (LocalCluster, Nanny, Worker))
    )
    for name in keywords:
        if name not in known:
            raise ConfigError(
                f"local_cluster has no keyword {quoted(name)}.{did_you_mean(name, known)} "
                "Use those of Dask's LocalCluster."
            )
