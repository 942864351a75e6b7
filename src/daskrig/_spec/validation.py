"""Check the settings that one source gives: keywords, variables, or a profile."""

from collections.abc import Collection, Mapping

from daskrig._errors import ConfigError
from daskrig._spec import values as v
from daskrig._spec.messages import KEYWORD, MOST_SHOWN, nearest, prefix, printable, quoted
from daskrig._spec.settings import CLUSTER_WIDE, SETTINGS, Given, Layer

# What Dask, dask-jobqueue, joblib and the schedulers call the same things.
_KNOWN_AS = {
    "n_workers": "workers",
    "n_jobs": "workers",
    "max_workers": "workers",
    "min_workers": "workers",
    "threads_per_worker": "threads",
    "nthreads": "threads",
    "cpus": "cores",
    "ncpus": "cores",
    "mem": "memory",
    "ram": "memory",
    "memory_limit": "memory",
    "partition": "queue",
    "project": "account",
    "time": "walltime",
    "time_limit": "walltime",
    "processes": "workers_per_job",
    "local_directory": "scratch",
    "log_directory": "runs_dir",
    "env_extra": "prologue",
    "job_script_prologue": "prologue",
    "job_extra": "directives",
    "job_extra_directives": "directives",
    "dashboard_address": "dashboard",
    "env": "setup",
}
_CALL_OPTIONS = ("retries", "timeout", "errors", "checkpoint", "if_changed", "affinity")
# Where these words can't be a name or a value, they mean "not set".
_NOTHING = ("none", "null", "auto", "default")
_TEXT_PARSERS = (v.parse_text, v.parse_path, v.parse_shell, v.parse_directives, v.parse_hosts)


def canonical(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split()) or name


def nearest_setting(name: str, cutoff: float = 0.6) -> str | None:
    return _KNOWN_AS.get(name) or nearest(name, SETTINGS, cutoff)


def check(layer: Layer, mistakes: list[str], skip: Collection[str] = ()) -> Layer:
    """Parse the settings that are right, and add the others to `mistakes`."""
    given: Layer = {}
    for written, (value, origin) in layer.items():
        name = canonical(written)
        if len(mistakes) > MOST_SHOWN:
            break
        if name not in SETTINGS:
            mistakes.append(_unknown(written, origin))
        elif name in given:
            mistakes.append(f"{prefix(name, origin)}given twice. Keep one.")
        elif name not in skip:
            try:
                given[name] = Given(_parse(name, value), origin)
            except ConfigError as error:
                mistakes.append(f"{prefix(name, origin)}{error}")
    if "pools" in given and given["pools"].value:
        pools, origin = given["pools"]
        checked = {
            name: check(_pool_layer(name, own, origin, mistakes), mistakes, skip)
            for name, own in pools.items()
        }
        given["pools"] = Given(checked, origin)
    return given


def _pool_layer(
    pool: str, settings: Mapping[str, object], origin: str, mistakes: list[str]
) -> Layer:
    origin = f"pool {pool}" if origin == KEYWORD else f"{origin}, pool {pool}"
    layer = {}
    for written, value in settings.items():
        given = value if isinstance(value, Given) else Given(value, origin)  # a file's has a line
        if (name := canonical(written)) in CLUSTER_WIDE:
            mistakes.append(
                f"{prefix(name, given.origin)}all pools share this setting. Give it to the cluster."
            )
        else:
            layer[written] = given
    return layer


def _parse(name: str, value: object) -> object:
    parse = SETTINGS[name].parse
    word = value.strip().lower() if isinstance(value, str) else None
    if value is None or word == "":
        return None
    # A file that was written by a Python script may say `queue: None`.
    is_pythons_none = isinstance(value, v.Unquoted) and value == "None"
    is_nothing = word in _NOTHING and (parse not in _TEXT_PARSERS or is_pythons_none)
    if is_nothing and name != "memory_request":
        return None
    return parse(value)


def _unknown(written: str, origin: str) -> str:
    name = canonical(written)
    if name in _CALL_OPTIONS:
        advice = f"It is an option of each call: cluster.map(fn, items, {name}=…)."
    elif name == "pool":
        advice = "Define `pools`, and choose one in each call: cluster.map(fn, items, pool=…)."
    elif match := nearest_setting(name):
        advice = f"Did you mean '{match}'?"
    else:
        advice = "`daskrig config` lists the settings."
    where = "" if origin == KEYWORD else f"{printable(origin)}: "
    # With a space missing after the colon, YAML makes the value part of the name.
    shown = written.replace("=", ":").partition(":")[0]
    if shown != written:
        advice = "Write `name: value`, with a space after the colon."
    return f"{where}unknown setting {quoted(shown)}. {advice}"
