"""What follows from the given settings and the machine."""

import copy
from collections.abc import Mapping
from typing import Any

import platformdirs

from daskrig._errors import ConfigError
from daskrig._spec.machine import Machine, this_machine
from daskrig._spec.messages import prefix
from daskrig._spec.quantities import Share, Span, parse_wanted
from daskrig._spec.spec import SETTINGS, Given, Resolved, Spec, kind_of
from daskrig._units import count_text, size_text

_BATCH_MEMORY_PER_CORE = 2 * 2**30
_LOCAL_MEMORY = Share(90)
# An idle Dask worker with NumPy loaded takes most of this.
_LEAST_MEMORY = 128 * 2**20

Workers = int | tuple[int, int]


def derive(given: Mapping[str, Given], machine: Machine, mistakes: list[str]) -> Resolved:
    """Fill in every setting. What can't be is added to `mistakes`."""
    values = {name: copy.copy(setting.default) for name, setting in SETTINGS.items()}
    origins = dict.fromkeys(SETTINGS, "default")
    for name, (value, origin) in given.items():
        if value is not None:
            values[name], origins[name] = copy.copy(value), origin
    kind = kind_of(values["backend"])
    notices: list[str] = []

    def wrong(name: str, message: object) -> None:
        mistakes.append(f"{prefix(name, origins[name])}{message}")

    values["runs_dir"] = values["runs_dir"] or platformdirs.user_state_path("daskrig") / "runs"
    values["cores"] = values["cores"] or values["threads"]

    wanted = values["workers"]
    if wanted is None:
        fills = kind == "local" or (kind == "allocation" and machine.allocation)
        wanted = Share(100) if fills else max(1, len(values["hosts"])) if kind == "ssh" else 1
    try:
        values["workers"] = _workers(wanted, values, machine)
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
    memory, ceiling = values["memory"], values["max_memory"]
    if isinstance(memory, int) and ceiling and ceiling < memory:
        wrong(
            "max_memory",
            f"{size_text(ceiling)} is less than memory, {size_text(memory)} "
            f"({origins['memory']}). Raise max_memory, or lower memory.",
        )

    if kind == "local":
        asked = values["workers"]
        values["workers"], values["memory"], notices = _fit(asked, memory, machine)
        if values["workers"] != asked:
            origins["workers"] += ", cut to fit in memory"
    elif kind == "batch" and memory is None:
        values["memory"] = _BATCH_MEMORY_PER_CORE * values["cores"]
    if ceiling and values["memory"]:
        values["memory"] = min(values["memory"], ceiling)
    return Resolved(values, dict(given), origins, tuple(notices))


def parse_workers(spec: Spec, value: object) -> Workers:
    """Read a number, share or range of workers for a running cluster, in whole jobs."""
    try:
        return _workers(parse_wanted(value), vars(spec), this_machine())
    except ConfigError as error:
        raise ConfigError(f"workers: {error}") from None


def _workers(wanted: int | Share | Span, values: Mapping[str, Any], machine: Machine) -> Workers:
    if not isinstance(wanted, Span):
        return _count(wanted, values, machine)
    low, high = (_count(end, values, machine) for end in wanted)
    # Only a share can put the ends out of order, and then the number is the firmer wish.
    return (min(low, high), high) if isinstance(wanted.low, Share) else (low, max(low, high))


def _count(wanted: int | Share, values: Mapping[str, Any], machine: Machine) -> int:
    kind = kind_of(values["backend"])
    if isinstance(wanted, int):
        return wanted + -wanted % (values["workers_per_job"] if kind == "batch" else 1)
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


def _fit(
    workers: Workers, memory: int | Share | None, machine: Machine
) -> tuple[Workers, int, list[str]]:
    """Cut local workers to what fits in memory, and give each its part."""
    most = workers if isinstance(workers, int) else workers[1]
    if isinstance(memory, int):
        pool, need = machine.memory, memory
    else:
        pool, need = (memory or _LOCAL_MEMORY).of(machine.memory), _LEAST_MEMORY
    fits = min(most, max(1, pool // need))
    notices = []
    if fits < most:
        notices.append(
            f"Using {count_text(fits, 'worker')}, not {most:,}: each needs {size_text(need)} of "
            f"memory, and there is {size_text(pool)} for them on this machine."
        )
    elif pool < need:
        notices.append(
            f"A worker needs {size_text(need)} of memory, "
            f"but there is only {size_text(pool)} for it on this machine."
        )
    # A cluster that starts empty will be scaled later, most likely to one worker for each core.
    each = memory if isinstance(memory, int) else max(1, pool // (fits or machine.cores))
    return (fits if isinstance(workers, int) else (min(workers[0], fits), fits)), each, notices
