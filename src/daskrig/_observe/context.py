"""The settings, Dask's configuration and versions, as the record keeps them: without secrets."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from daskrig._observe import schema
from daskrig._spec import Spec, explain
from daskrig._spec.display import plain_value

LEFT_OUT = "***"
# Other packages keep their settings in Dask's too, under names that we can't judge.
_DASK_SECTIONS = frozenset(
    [
        "admin",
        "array",
        "dataframe",
        "distributed",
        "optimization",
        "temporary-directory",
        "tokenize",
        "visualization",
    ]
)
_SECRET_NAME = re.compile(
    r"secret|passw|credential|cookie|preload|auth|(?<![a-z])(token|key|tls|env|environ)s?(?![a-z])",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(r"-----BEGIN|://.{0,2000}[@?]|(token|secret|passw|key)\w{0,40}=", re.I)
_PACKAGES = ("dask", "distributed", "cloudpickle", "tornado", "numpy")


def run_line(spec: Spec, started: float) -> schema.RunLine:
    rows = explain(spec)
    profile = {}
    for name, text, origin, used in rows:
        if name == "backend" or (used and origin != "default"):
            value = plain_value(spec, name)
            is_whole = isinstance(value, list | dict | bool) and name not in ("workers", "ports")
            profile[name] = LEFT_OUT if name == "setup" else value if is_whole else text
    return schema.RunLine(
        format=schema.FORMAT,
        started=started,
        host=os.uname().nodename,
        pid=os.getpid(),
        backend=spec.backend,
        rate=spec.rate,
        walltime=spec.walltime.total_seconds(),
        settings=[(name, text[:4000], origin, used) for name, text, origin, used in rows],
        profile=profile,
    )


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        str(name): _screened(value) if name in _DASK_SECTIONS else LEFT_OUT
        for name, value in config.items()
    }


def _screened(value: object) -> object:
    if isinstance(value, Mapping):
        return {
            str(name): LEFT_OUT if inner and _SECRET_NAME.search(str(name)) else _screened(inner)
            for name, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [_screened(inner) for inner in value]
    if isinstance(value, str):
        return LEFT_OUT if _SECRET_TEXT.search(value) else value[:1000]
    return value if value is None or isinstance(value, int | float) else type(value).__name__


def dask_line(config: dict[str, Any], address: str) -> schema.DaskLine:
    from importlib import metadata

    versions = {"python": sys.version.split()[0]}
    for name in ("daskrig", *_PACKAGES):
        loaded = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
        with suppress(metadata.PackageNotFoundError):
            versions[name] = str(loaded or metadata.version(name))
    return schema.DaskLine(address=str(_screened(address)), versions=versions, config=config)
