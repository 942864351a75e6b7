"""Read a step as a profile writes it. A mistaken entry may be a secret, so none is echoed."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from daskrig._errors import ConfigError
from daskrig._spec.messages import nearest
from daskrig._spec.steps import Aws, Env, Install, Secret, Step, Upload


def from_data(entry: object) -> Step:
    """Turn `{"upload": "analysis.py"}` and the like into a step."""
    if isinstance(entry, str) and entry.strip().lower() == "aws":
        return Aws()
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise ConfigError(
            "a step is a function, a Dask plugin, a step such as Env(...), or in a profile one "
            f"of {', '.join(_READERS)} with its value. Give each a line: `- upload: analysis.py`."
        )
    ((key, value),) = entry.items()
    kind = str(key).strip().lower()
    if kind == "preload":
        raise ConfigError("`Preload` takes a function, so it belongs in the script.")
    if kind not in _READERS:
        raise ConfigError(f"no such step.{_guess(kind, list(_READERS))}")
    if value in (None, "", [], {}) and kind != "aws":
        raise ConfigError(f"`{kind}` needs a value after its colon.")
    return _READERS[kind](value)


def _env(value: Any) -> Env:
    names: list[str] = []
    values: dict[str, Any] = {}
    for part in _listed(value):
        if isinstance(part, Mapping):
            values |= {str(name): text for name, text in part.items()}
        else:
            names.append(part)
    return Env(*names, **values)


def _secret(value: Any) -> Secret:
    fields = _fields("secret", value, ["path", "env"])
    if "path" not in fields:
        raise ConfigError("`secret` needs a path: `secret: {path: ~/.token, env: TOKEN_FILE}`.")
    return Secret(**fields)


def _fields(kind: str, value: Any, names: list[str]) -> dict[str, Any]:
    """A lone value is the first field's."""
    given = value if isinstance(value, Mapping) else {names[0]: value}
    fields = {str(name).lower(): text for name, text in given.items() if text not in (None, "")}
    for name, text in fields.items():
        if name not in names:
            raise ConfigError(f"`{kind}` has no such field.{_guess(name, names)}")
        if name in ("path", "file") and isinstance(text, str):
            fields[name] = os.path.expandvars(text)
    return fields


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _guess(name: str, names: list[str]) -> str:
    close = nearest(name, names)
    return f" Did you mean `{close}`?" if close else f" Choose from {', '.join(names)}."


_READERS: dict[str, Callable[[Any], Step]] = {
    "env": _env,
    "upload": lambda value: Upload(_fields("upload", value, ["path"]).get("path", "")),
    "secret": _secret,
    "aws": lambda value: Aws(**_fields("aws", value, ["profile", "region", "endpoint", "file"])),
    "install": lambda value: Install(*_listed(value)),
}
