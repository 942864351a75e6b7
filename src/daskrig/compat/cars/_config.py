"""Check the orchestrator's configuration, fill it in, and turn it into a `Spec`."""

import copy
import math
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from daskrig._errors import ConfigError
from daskrig._spec import Spec
from daskrig._spec.messages import did_you_mean, quoted, refuse
from daskrig._spec.settings import SETTINGS
from daskrig._spec.steps import Env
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


class _Key(NamedTuple):
    default: Any
    accepts: Callable[[Any], object]
    expected: str


def _is(kind: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


_DEFAULT_MEGABYTES = 2000
_KEYS = {
    "nb_workers": _Key(2, lambda n: type(n) is int and n > 0, "a whole number above 0"),
    "task_timeout": _Key(600, _is_positive, "a number of seconds above 0"),
    "max_ram_per_worker": _Key(_DEFAULT_MEGABYTES, _is_positive, "a number of megabytes above 0"),
    "walltime": _Key("00:59:00", _is(str), "HH:MM:SS, in quotes"),
    "use_memory_logger": _Key(False, _is(bool), "true or false"),
    "config_name": _Key("unknown", lambda x: _is(str)(x) and "/" not in x, "text without a slash"),
    "activate_dashboard": _Key(False, _is(bool), "true or false"),
    "python": _Key(None, _is(str | list | None), "a path or a command"),
    "profiling": _Key({}, _is(dict), "a mapping"),
}
_MORE_KEYS = {"slurm_dask": ("account", "qos"), "daskrig": ("profile",)}


def read_conf(conf: Mapping[str, Any], environ: Mapping[str, str]) -> tuple[dict[str, Any], Spec]:
    """Return the configuration with its defaults, and the settings.

    CARS saves the first, and gives it back later: that must give the same settings.
    """
    mode = conf["mode"]
    keys = _KEYS | dict.fromkeys(_MORE_KEYS.get(mode, ()), _Key(None, _is(str | None), "text"))
    _check(conf, keys)
    defaults = {name: copy.copy(key.default) for name, key in keys.items()}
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


def _check(conf: Mapping[str, Any], keys: Mapping[str, _Key]) -> None:
    mode = conf["mode"]
    known = {"mode", *keys, *(SETTINGS if mode == "daskrig" else ())}
    mistakes = []
    for key, value in conf.items():
        if key not in known:
            fix = did_you_mean(str(key), known) or " Remove it."
            mistakes.append(f"{mode} has no key {quoted(key)}.{fix}")
        elif key in keys and not keys[key].accepts(value):
            mistakes.append(f"{key} can't be {quoted(value)}. Write {keys[key].expected}.")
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
    spec = with_defaults(spec, memory=_memory(_DEFAULT_MEGABYTES * spec.threads))
    # A value that only repeats the profile's must not turn its range into a number.
    if conf.get("nb_workers") not in (None, _sizes(spec)["nb_workers"]):
        if "workers" in settings:
            raise ConfigError("`nb_workers` and `workers` disagree. Keep one of them.")
        spec = Spec.load(spec, workers=conf["nb_workers"])
    limit = _sizes(spec)["max_ram_per_worker"]
    megabytes = conf.get("max_ram_per_worker", limit)
    if "memory" in settings and megabytes > limit:  # less is fine: tiles are sized for less
        raise ConfigError("`max_ram_per_worker` and `memory` disagree. Keep one of them.")
    if "memory" not in settings and megabytes != limit:
        spec = Spec.load(spec, memory=_memory(megabytes * spec.threads))
    return spec


def _sizes(spec: Spec) -> dict[str, int]:
    """What CARS needs to know of the workers, to size its tiles."""
    most = spec.workers if isinstance(spec.workers, int) else spec.workers[1]
    # Each task that runs at the same time gets an equal part of its worker.
    megabytes = (spec.memory or 0) // _MEGABYTE // spec.threads
    return {"nb_workers": max(1, most), "max_ram_per_worker": megabytes or _DEFAULT_MEGABYTES}


def _memory(megabytes: float) -> str:
    return f"{math.ceil(megabytes * _MEGABYTE)}B"
