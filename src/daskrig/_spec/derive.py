"""What follows from the given settings and the machine."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from daskrig._errors import ConfigError
from daskrig._spec.machine import Machine
from daskrig._spec.messages import prefix
from daskrig._spec.quantities import Share, Wanted, WorkerRange
from daskrig._spec.settings import SETTINGS, Layer, Resolved, kind_of
from daskrig._units import count_text, size_text

_BATCH_MEMORY_PER_CORE = 2 * 2**30
_LOCAL_MEMORY = Share(90)
# An idle Dask worker with NumPy loaded takes most of this.
_LEAST_MEMORY = 128 * 2**20

Workers = int | tuple[int, int]


def derive(given: Layer, machine: Machine, mistakes: list[str]) -> Resolved:
    """Fill in every setting. What can't be is added to `mistakes`."""
    values = {name: copy.copy(setting.default) for name, setting in SETTINGS.items()}
    origins = dict.fromkeys(SETTINGS, "default")
    for name, (value, origin) in given.items():
        if value is not None:
            values[name] = copy.copy(value)
            origins[name] = origin
    kind = kind_of(values["backend"])
    notices: list[str] = []

    def wrong(name: str, message: object) -> None:
        mistakes.append(f"{prefix(name, origins[name])}{message}")

    values["runs_dir"] = values["runs_dir"] or _default_runs_dir()
    values["cores"] = values["cores"] or values["threads"]

    wanted = values["workers"]
    if wanted is None:
        wanted = _default_workers(kind, values["hosts"], machine)
    try:
        values["workers"] = count_workers(wanted, values, machine)
    except ConfigError as error:
        wrong("workers", error)
        values["workers"] = 1

    for name in ("memory", "max_memory"):
        if isinstance(values[name], Share) and kind != "local":
            if SETTINGS[name].is_used_by(values["backend"]):
                wrong(name, f"'{values[name]}' of a machine works only locally. Write '7GiB'.")
            values[name] = None
    if isinstance(values["max_memory"], Share):
        values["max_memory"] = max(1, values["max_memory"].of(machine.memory))
    memory = values["memory"]
    ceiling = values["max_memory"]
    if isinstance(memory, int) and ceiling and ceiling < memory:
        wrong(
            "max_memory",
            f"{size_text(ceiling)} is less than memory, {size_text(memory)} "
            f"({origins['memory']}). Raise max_memory, or lower memory.",
        )

    if kind == "local":
        asked = values["workers"]
        values["workers"], values["memory"], notices = _fit_in_memory(asked, memory, machine)
        if values["workers"] != asked:
            origins["workers"] += ", cut to fit in memory"
        notices += _too_few_gpus(values["workers"], values["gpus"], machine)
    elif kind == "batch" and memory is None:
        values["memory"] = _BATCH_MEMORY_PER_CORE * values["cores"]
    if ceiling and values["memory"]:
        values["memory"] = min(values["memory"], ceiling)
    return Resolved(values, dict(given), origins, tuple(notices))


def _default_runs_dir() -> Path:
    import platformdirs  # not above: see the package's docstring

    return platformdirs.user_state_path("daskrig") / "runs"


def _default_workers(kind: str, hosts: tuple[str, ...], machine: Machine) -> int | Share:
    if kind == "local" or (kind == "allocation" and machine.allocation):
        return Share(100)
    return len(hosts) if kind == "ssh" and hosts else 1


def count_workers(wanted: Wanted, values: Mapping[str, Any], machine: Machine) -> Workers:
    """Turn shares into numbers, and round up to whole jobs."""
    if not isinstance(wanted, WorkerRange):
        return _count(wanted, values, machine)
    low = _count(wanted.low, values, machine)
    high = _count(wanted.high, values, machine)
    # Only a share can put the ends out of order, and then the number is the firmer wish.
    return (min(low, high), high) if isinstance(wanted.low, Share) else (low, max(low, high))


def _count(wanted: int | Share, values: Mapping[str, Any], machine: Machine) -> int:
    kind = kind_of(values["backend"])
    if isinstance(wanted, int):
        per_job: int = values["workers_per_job"] if kind == "batch" else 1
        return math.ceil(wanted / per_job) * per_job
    if kind in ("debug", "attach"):
        return 1
    if kind == "local":
        room = machine.cores // values["cores"]
        if values["gpus"] and machine.gpus:
            room = min(room, machine.gpus // values["gpus"])
    elif kind == "allocation" and machine.allocation:
        room = sum(cores // values["cores"] for cores in machine.allocation)
    elif kind == "allocation":
        raise ConfigError(f"'{wanted}' needs an enclosing Slurm job. Run under sbatch or salloc.")
    else:
        raise ConfigError(
            f"'{wanted}' is a share of one machine, which means nothing on {values['backend']}. "
            "Write a number such as 8, or a range such as '2-20'."
        )
    return max(1, wanted.of(room))


def _too_few_gpus(workers: Workers, each: int, machine: Machine) -> list[str]:
    most = workers if isinstance(workers, int) else workers[1]
    if most * each <= machine.gpus:
        return []
    if not machine.gpus:
        return ["No NVIDIA or AMD GPU is visible on this machine, so `gpus` is ignored."]
    return [
        f"This machine has {count_text(machine.gpus, 'visible GPU')}, not the {most * each:,} that "
        "`workers` and `gpus` ask for. The workers share what there is."
    ]


def _fit_in_memory(
    workers: Workers, memory: int | Share | None, machine: Machine
) -> tuple[Workers, int, list[str]]:
    """Cut local workers to what fits in memory, and give each its part."""
    most = workers if isinstance(workers, int) else workers[1]
    if isinstance(memory, int):
        available = machine.memory
        need = memory
    else:
        available = (memory or _LOCAL_MEMORY).of(machine.memory)
        need = _LEAST_MEMORY
    fits = min(most, max(1, available // need))
    notices = []
    if fits < most:
        notices.append(
            f"Using {count_text(fits, 'worker')}, not {most:,}: each needs {size_text(need)} of "
            f"memory, and there is {size_text(available)} for them on this machine."
        )
    elif available < need:
        notices.append(
            f"A worker needs {size_text(need)} of memory, "
            f"but there is only {size_text(available)} for it on this machine."
        )
    # A cluster that starts empty will be scaled later, most likely to one worker for each core.
    each = memory if isinstance(memory, int) else max(1, available // (fits or machine.cores))
    workers = fits if isinstance(workers, int) else (min(workers[0], fits), fits)
    return workers, each, notices
