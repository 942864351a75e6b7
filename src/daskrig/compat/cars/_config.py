"""Check the orchestrator's configuration, fill it in, and turn it into a `Spec`."""

import copy
import math
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from daskrig._errors import ConfigError
from daskrig._spec import Spec
from daskrig._spec.messages import did_you_mean, quoted, refuse
from daskrig._spec.settings import SETTINGS
from daskrig._steps import Env
from daskrig.compat._settings import job_settings, with_defaults

_BACKENDS = {"local_dask": "local", "pbs_dask": "pbs", "slurm_dask": "slurm"}
MODES = ("daskrig", *_BACKENDS)

_MEGABYTE = 10**6
# Read before Python starts, so the job's script must set them.
_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV")
_VARIABLES = re.compile(r"GDAL_.*|.*_(NUM|NUMBER_OF)_THREADS|NUMBA_THREADING_LAYER")
# CARS turns spilling off. Under a memory limit, results that wait for the driver need it.
_SPILL = {"distributed.worker.memory.target": 0.6, "distributed.worker.memory.spill": 0.7}


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


Rule = tuple[Callable[[Any], object], str]
_FLAG: Rule = (lambda value: isinstance(value, bool), "true or false")
_TEXT_OR_NONE: Rule = (lambda value: value is None or isinstance(value, str), "text")
_KEYS: dict[str, tuple[Any, Rule]] = {
    "nb_workers": (2, (lambda value: type(value) is int and value > 0, "a whole number above 0")),
    "task_timeout": (600, (_is_positive, "a number of seconds above 0")),
    "max_ram_per_worker": (2000, (_is_positive, "a number of megabytes above 0")),
    "walltime": ("00:59:00", (lambda value: isinstance(value, str), "HH:MM:SS, in quotes")),
    "use_memory_logger": (False, _FLAG),
    "config_name": (
        "unknown",
        (lambda value: isinstance(value, str) and "/" not in value, "text without a slash"),
    ),
    "activate_dashboard": (False, _FLAG),
    "python": (None, (lambda value: isinstance(value, str | list | None), "a path or a command")),
    "profiling": ({}, (lambda value: isinstance(value, dict), "a mapping")),
}
_MORE_KEYS = {"slurm_dask": ("account", "qos"), "daskrig": ("profile",)}


def read_conf(conf: Mapping[str, Any], environ: Mapping[str, str]) -> tuple[dict[str, Any], Spec]:
    """Return the configuration with its defaults, and the settings.

    CARS saves the first, and gives it back later: that must give the same settings.
    """
    mode = conf["mode"]
    keys = _KEYS | dict.fromkeys(_MORE_KEYS.get(mode, ()), (None, _TEXT_OR_NONE))
    _check(conf, keys)
    defaults = {key: copy.copy(default) for key, (default, _) in keys.items()}
    if mode == "daskrig":
        spec = _profile_spec(conf)
        defaults |= _sizes(spec)
        del defaults["walltime"]
        filled = {**defaults, **conf}
    else:
        filled = {**defaults, **conf}
        spec = _dask_mode_spec(filled, environ)
    variables = {name: value for name, value in environ.items() if _VARIABLES.fullmatch(name)}
    steps = [Env(**variables)] if variables and spec.backend not in ("attach", "gateway") else []
    more = {"dashboard": spec.dashboard or True} if filled["activate_dashboard"] else {}
    return filled, Spec.load(
        spec, dask=_SPILL | dict(spec.dask), setup=[*steps, *spec.setup], **more
    )


def _check(conf: Mapping[str, Any], keys: Mapping[str, tuple[Any, Rule]]) -> None:
    mode = conf["mode"]
    known = {"mode", *keys, *(SETTINGS if mode == "daskrig" else ())}
    mistakes = []
    for key, value in conf.items():
        if key not in known:
            fix = did_you_mean(str(key), known) or " Remove it."
            mistakes.append(f"{mode} has no key {quoted(key)}.{fix}")
        elif key in keys and not keys[key][1][0](value):
            mistakes.append(f"{key} can't be {quoted(value)}. Write {keys[key][1][1]}.")
    if mode == "slurm_dask" and not conf.get("account"):
        mistakes.append("slurm_dask needs an `account`. Add the one to charge the jobs to.")
    refuse(mistakes)


def _dask_mode_spec(conf: Mapping[str, Any], environ: Mapping[str, str]) -> Spec:
    backend = _BACKENDS[conf["mode"]]
    settings: dict[str, Any] = {}
    if backend != "local":
        settings, _ = job_settings(backend, backend, {})
    given = {
        "queue": environ.get(f"CARS_{backend.upper()}_QUEUE"),
        **{key: conf.get(key) for key in ("walltime", "python", "account", "qos")},
    }
    settings |= {name: value for name, value in given.items() if value}
    settings |= {"workers_per_job": 1, "threads": 1, "cores": 1, "workers": conf["nb_workers"]}
    spec = Spec.load(backend, **settings, memory=_memory(conf["max_ram_per_worker"]))
    exports = [
        f"export {name}={shlex.quote(environ[name])}" for name in _PATHS if environ.get(name)
    ]
    return spec if backend == "local" else Spec.load(spec, prologue=[*exports, *spec.prologue])


def _profile_spec(conf: Mapping[str, Any]) -> Spec:
    settings = {key: value for key, value in conf.items() if key in SETTINGS and value is not None}
    spec = Spec.load(conf.get("profile"), **settings)
    default = _KEYS["max_ram_per_worker"][0]
    spec = with_defaults(spec, memory=_memory(default * spec.threads))
    for key, name in (("nb_workers", "workers"), ("max_ram_per_worker", "memory")):
        # A value that only repeats the profile's must not turn its range into a number.
        if key in conf and conf[key] != _sizes(spec)[key]:
            if name == "memory" and name in settings and conf[key] < _sizes(spec)[key]:
                continue  # tiles are sized for less than the limit
            if name in settings:
                raise ConfigError(f"`{key}` and `{name}` disagree. Keep one of them.")
            value = conf[key] if name == "workers" else _memory(conf[key] * spec.threads)
            spec = Spec.load(spec, **{name: value})
    return spec


def _sizes(spec: Spec) -> dict[str, int]:
    """What CARS needs to know of the workers, to size its tiles."""
    most = spec.workers if isinstance(spec.workers, int) else spec.workers[1]
    # Each task that runs at the same time gets an equal part of its worker.
    megabytes = (spec.memory or 0) // _MEGABYTE // spec.threads
    return {
        "nb_workers": max(1, most),
        "max_ram_per_worker": megabytes or _KEYS["max_ram_per_worker"][0],
    }


def _memory(megabytes: float) -> str:
    return f"{math.ceil(megabytes * _MEGABYTE)}B"
